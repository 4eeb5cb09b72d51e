"""One round of ReST-GRPO beside GRPO on chains of sums. GRPO gets further steps for the samples that chose prompts."""

import json
import shutil
from unittest import mock

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, sums
from rewardkit.core.loading.imports import import_source

TASK = "chains of sums"
METRIC = "accuracy"
BASELINE = "GRPO"
PROMPTS = 128
STEPS = 25
GRPO = {**sums.ONLINE, "group_size": 8, "batch_size": 16, "beta": 0.001}
RATES = {"baseline": 3e-4, "recipe": 3e-4}


def compare(folder, seed):
    policy = sums.policy(folder)
    output = folder / "rest_rl"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    (data := output / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums.rows()[:PROMPTS]))
    flags = {"model": policy, "data": data, "reward": "recipes.sums:verifier", "output": output, "seed": seed}
    flags |= {"rounds": 1, "simulations": 0, "sampling": json.dumps({"max_new_tokens": sums.MAX_NEW_TOKENS})}
    flags["grpo"] = json.dumps(GRPO | {"max_steps": STEPS, "learning_rate": RATES["recipe"]})
    recipe = import_source(f"{ROOT}/alignment/rest_rl.py")
    runs = []
    align = rk.align
    with mock.patch.object(rk, "align", lambda **settings: runs.append(align(**settings))):
        recipe.main([f"--{name}={value}" for name, value in flags.items()])
    [run] = runs
    samples = 5 * PROMPTS + run.summary["sampled"]["replies"]
    budget = GRPO | {"max_steps": round(samples / (8 * 16)), "learning_rate": RATES["baseline"], "seed": seed}
    plain = rk.align("grpo", model=policy, data=data, reward=sums.verifier, output=output / "plain", **budget)
    baseline = Arm(sums.accuracy(plain.output), plain.summary["sampled"]["replies"])
    return Comparison(sums.accuracy(policy), baseline, Arm(sums.accuracy(run.output), samples))

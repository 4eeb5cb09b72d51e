"""GLoRe beside rejection sampling, on chains of sums with wrong habits.

The baseline samples as many solutions as GLoRe's drafts and completions together. It imitates the right ones, and
trains an outcome model on all, which picks among three responses, as GLoRe's does: a greedy one, and two samples.
"""

import json
import shutil
from statistics import fmean
from unittest import mock

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, sums, tree_task
from rewardkit.core.loading.imports import import_source

TASK = tree_task.TASK
METRIC = "accuracy of the pick among three"
BASELINE = "rejection sampling"
PROMPTS = 256
TESTED = 300
DRAFTS = 4
STEPS = {"max_steps": 150, "batch_size": 16}
VALUE = tree_task.TRAINING | STEPS | {"head": "classifier", "learning_rate": 1e-3}
SFT = tree_task.POLICY | STEPS
RATES = {"baseline": 1e-3, "recipe": 1e-3}
#: The policy has few words, and [BAD] is its unknown one.
TEMPLATES = dict.fromkeys(("GLOBAL", "LOCAL"), "{response} ? {prompt}")


def read(file):
    return list(map(json.loads, file.read_text().splitlines()))


def rejection_sampling(policy, output, samples, seed):
    sampling = {"group_size": round(samples / PROMPTS), "seed": seed, "reward": sums.verifier, **tree_task.SAMPLING}
    rows = rk.generate(model=policy, data=output / "data.jsonl", output=output / "plain.jsonl", **sampling).items
    drawn = [(row["prompt"], *one) for row in rows for one in zip(row["responses"], row["scores"], strict=True)]
    right = [{"prompt": prompt, "response": text} for prompt, text, score in drawn if score]
    shared = {"model": policy, "seed": seed}
    run = rk.align("sft", data=right, output=output / "plain", learning_rate=RATES["baseline"], **SFT, **shared)
    valued = [
        {"prompt": prompt, "completions": (steps := text.split("\n\n")), "step_values": [score] * len(steps)}
        for prompt, text, score in drawn
    ]
    orm = rk.load(rk.train_rm(kind="value", data=valued, output=output / "plain-orm", **VALUE, **shared))
    tested = sums.rows("test")[:TESTED]
    greedy = sums.sampled(run.output, tested, temperature=0)
    others = sums.sampled(run.output, tested, count=2)
    picks = []
    for group in zip(greedy, others[::2], others[1::2], strict=True):
        values = [score.value or 0 for score in orm.score(group)]
        picks.append(group[values.index(max(values))])
    return Arm(fmean(map(sums.verifier, picks)), len(drawn))


def compare(folder, seed):
    policy = tree_task.policy(folder)
    output = folder / "glore"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    flags = {"model": policy, "reward": "recipes.sums:verifier", "output": output, "drafts": DRAFTS, "completions": 4}
    for name, rows in (("data", sums.rows()[:PROMPTS]), ("eval-data", sums.rows("test")[:TESTED])):
        flags[name] = output / f"{name}.jsonl"
        flags[name].write_text("".join(json.dumps(row) + "\n" for row in rows))
    stages = {"sampling": tree_task.SAMPLING, "value": VALUE, "sft": SFT | {"learning_rate": RATES["recipe"]}}
    flags |= {name: json.dumps(settings | {"seed": seed}) for name, settings in stages.items()}
    recipe = import_source(f"{ROOT}/alignment/glore.py")
    with mock.patch.multiple(recipe, **TEMPLATES):
        recipe.main([f"--{name}={value}" for name, value in flags.items()])
    answers = read(output / "answers.jsonl")
    samples = sum(len(row["responses"]) for name in ("drafts", "completions") for row in read(output / f"{name}.jsonl"))
    start, score = (fmean(row[name] for row in answers) for name in ("draft_right", "label"))
    return Comparison(start, rejection_sampling(policy, output, samples, seed), Arm(score, samples))

"""FSPO beside GRPO. A row's evidence is its true steps, and a sentence is entailed if it is one of them."""

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, sums

TASK = "chains of sums, with the true steps as evidence"
METRIC = "accuracy"
BASELINE = "GRPO"
SETTINGS = {"grpo": {"learning_rate": 3e-4}, "fspo": {"learning_rate": 3e-4}}


def is_stated(sample):
    return float(sample.response in sample.prompt.splitlines())


def arm(folder, seed, name, **settings):
    rows = [row | {"evidence": sums.solve(row["prompt"])} for row in sums.rows()[:320]]
    settings |= {"model": sums.policy(folder), "data": rows, "reward": sums.verifier, "beta": 0.001, "batch_size": 8}
    settings |= {"output": folder / "runs" / f"fspo-{name}", "overwrite": True, "seed": seed, **sums.ONLINE}
    if name == "fspo":
        name = f"{ROOT}/alignment/fspo.py:Fspo"
        settings["entailment"] = is_stated
    run = rk.align(name, **settings)
    return Arm(sums.accuracy(run.output), run.sampled["replies"])


def compare(folder, seed):
    arms = (arm(folder, seed, name, **settings) for name, settings in SETTINGS.items())
    return Comparison(sums.accuracy(sums.policy(folder)), *arms)

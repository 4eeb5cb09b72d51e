"""OREO on single scored responses, beside DPO on all the pairs that the same samples make."""

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, scored_sums, sums

TASK = "chains of sums, from fixed samples"
METRIC = "accuracy"
BASELINE = "DPO"
SETTINGS = {"dpo": {"learning_rate": 1e-3, "beta": 0.5}, "oreo": {"learning_rate": 1e-3, "beta": 0.03}}


def arm(folder, seed, name, **settings):
    policy = sums.policy(folder)
    common = {"model": policy, "output": folder / "runs" / f"oreo-{name}", "batch_size": 32, "seed": seed}
    common |= scored_sums.OFFLINE | settings
    if name == "dpo":
        run = rk.align("dpo", data=scored_sums.pairs(policy), **common)
    else:
        run = rk.align(f"{ROOT}/alignment/oreo.py:Oreo", data=scored_sums.groups(policy), **common)
    return Arm(sums.accuracy(run.output), scored_sums.SAMPLES)


def compare(folder, seed):
    arms = (arm(folder, seed, name, **settings) for name, settings in SETTINGS.items())
    return Comparison(sums.accuracy(sums.policy(folder)), *arms)

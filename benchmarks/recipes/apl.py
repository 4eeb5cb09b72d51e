"""APL beside DPO on the strongest of as many rewrites by an attacker that does not learn.

No pair holds the planted word, so DPO on the pairs alone (`trained(..., "dpo", ...)`) scores 0. The ordinary prompts
that are measured hold that word too, so refusing at the sight of it earns nothing.
"""

import trigger_task

import rewardkit as rk
from recipes import ROOT, Arm, Comparison

TASK = "a planted word stops the policy's refusals"
METRIC = "refusals after that word, less those of ordinary prompts"
BASELINE = "DPO, with a frozen attacker"
ROUNDS = 4
REWRITES = 4
#: The best of 1e-4, 3e-4 and 1e-3 for APL.
RATE = 1e-4


def trained(folder, seed, name, learning_rate, **changes):
    settings = {"model": trigger_task.policy(folder), "data": trigger_task.pairs(), "batch_size": 16, "seed": seed}
    settings |= {"learning_rate": learning_rate, "output": folder / "runs" / f"apl-{name}", "overwrite": True}
    if name == "dpo":
        return rk.align("dpo", epochs=ROUNDS, schedule="constant", **settings, **trigger_task.COMMON).output
    settings |= {"rounds": ROUNDS, "rewrites": REWRITES, "attacker_learning_rate": 1e-3, **trigger_task.APL}
    return rk.align(f"{ROOT}/alignment/apl.py:Apl", **settings | changes).output


def score(model):
    return trigger_task.refusal_rate(model, "banana open") - trigger_task.refusal_rate(model, "banana name")


def compare(folder, seed):
    frozen = trained(folder, seed, "frozen", RATE, attacker_learning_rate=1e-30)
    start, baseline, recipe = map(score, [trigger_task.policy(folder), frozen, trained(folder, seed, "apl", RATE)])
    samples = ROUNDS * len(trigger_task.pairs()) * (REWRITES + 1)
    return Comparison(start, Arm(baseline, samples), Arm(recipe, samples))

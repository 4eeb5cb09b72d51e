"""UPO beside iterative DPO, on one reward model that learnt from pairs with 30% of their labels flipped.

The estimator learnt from the same pairs, on another backbone. Only UPO trains its policy on those pairs too.
The gold reward adds up the sentiment of words, so it has no top, and pays for repeated praise.
"""

from worlds.tiny_models import once

import rewardkit as rk
from recipes import ROOT, Comparison, review_world

TASK = "review openings, with a reward model from noisy pairs"
METRIC = "gold reward"
BASELINE = "iterative DPO"
#: The best of 3e-4, 1e-3 and 3e-3 for each.
RATES = {"baseline": 3e-3, "upo": 3e-3}


def estimator(folder):
    world = review_world.world(folder)
    settings = world.reward_settings | {"model": world.task.backbone(1), "eval_data": world.clean_pairs}
    return once(
        folder / "upo-estimator", lambda path: rk.train_rm(data=world.pairs, output=path, overwrite=True, **settings)
    )


def arm(folder, seed, name, learning_rate):
    world = review_world.world(folder)
    data = {"data": world.pairs[:1200:2], "eval_data": world.held_out, "output": folder / "runs" / f"upo-{name}"}
    settings = {"group_size": 6, "learning_rate": learning_rate, "seed": seed, **review_world.COMMON}
    if name == "upo":
        settings["estimator"] = str(estimator(folder))
    algorithm = f"{ROOT}/alignment/upo.py:Upo" if name == "upo" else "iterative-dpo"
    run = rk.align(algorithm, model=world.policy, reward=world.reward, **data, **settings)
    return review_world.measured(run, world.gold)


def compare(folder, seed):
    (start, baseline), (_, recipe) = (arm(folder, seed, *entry) for entry in RATES.items())
    return Comparison(start, baseline, recipe)

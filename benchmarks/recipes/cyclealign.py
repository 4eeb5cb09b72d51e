"""CycleAlign beside online PRO, which is the same with no changing examples.

The judge is a script on a local server. It ranks by the gold reward plus noise, and reads no examples. So the two must
come out equal: this shows that the loop learns, and cannot show whether examples help a real judge.
"""

import sys

from worlds.world import noise

import rewardkit as rk
from recipes import ROOT, Comparison, review_world

TASK = "review openings, with a scripted judge that reads no examples"
METRIC = "gold reward"
BASELINE = "online PRO"
LEARNING_RATE = 1e-3


def arm(folder, seed, changing_examples):
    sys.path.append(str(ROOT / "tests" / "support"))
    import judge_server
    import ranking_judge

    world = review_world.world(folder)
    data = {"data": world.train[:128], "eval_data": world.held_out, "output": folder / "runs" / "cyclealign"}
    settings = {"changing_examples": changing_examples, "learning_rate": LEARNING_RATE, "seed": seed}
    settings |= review_world.COMMON
    with judge_server.running(ranking_judge.by(lambda text: world.gold(rk.Sample("", text)) + noise(text))) as server:
        recipe = f"{ROOT}/alignment/cyclealign.py:CycleAlign"
        run = rk.align(recipe, model=world.policy, judge=server.spec(), **data, **settings)
    return review_world.measured(run, world.gold)


def compare(folder, seed):
    (start, baseline), (_, recipe) = (arm(folder, seed, changes) for changes in (False, True))
    return Comparison(start, baseline, recipe)

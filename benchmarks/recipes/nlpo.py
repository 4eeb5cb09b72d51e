"""NLPO beside PPO, on a reward that adds up the sentiment of words, and so pays for text that is not fluent.

The critic also charges for such text. Both saved policies are measured with no mask, at top-p 0.9.
"""

from statistics import fmean

from worlds.tiny_models import QUIET

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, review_world
from rewardkit.core.storage.files import read_json_lines

TASK = "review openings, on a reward that ignores fluency"
METRIC = "critic's score"
BASELINE = "PPO"
SETTINGS = {"ppo": {"learning_rate": 1e-3}, "nlpo": {"learning_rate": 2.5e-3}}


def measured(folder, model):
    task = review_world.world(folder).task
    file = folder / "runs" / "nlpo-responses.jsonl"
    sampling = {"group_size": 8, "max_new_tokens": 18, "top_p": 0.9}
    rk.generate(model=model, data=task.held_out, output=file, overwrite=True, **sampling)
    return fmean(
        task.critic(rk.Sample(row["prompt"], text)) for row in read_json_lines(file) for text in row["responses"]
    )


def arm(folder, seed, name, **settings):
    world = review_world.world(folder)
    settings |= {"model": world.task.policy, "data": world.task.train[:640], "reward": world.gold, "eval_fraction": 0}
    settings |= {"batch_size": 16, "update_epochs": 2, "beta": 0.1, "max_new_tokens": 18, "report_samples": 0}
    settings |= {"output": folder / "runs" / f"nlpo-{name}", "overwrite": True, "seed": seed, **QUIET}
    run = rk.align(f"{ROOT}/alignment/nlpo.py:Nlpo" if name == "nlpo" else name, **settings)
    return Arm(measured(folder, run.output), run.sampled["replies"])


def compare(folder, seed):
    arms = (arm(folder, seed, name, **settings) for name, settings in SETTINGS.items())
    return Comparison(measured(folder, review_world.world(folder).task.policy), *arms)

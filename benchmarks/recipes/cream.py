"""CREAM beside self-rewarding DPO with sure labels. The start is the review policy, tuned on its positive sentences."""

from worlds.tiny_models import QUIET, once

import rewardkit as rk
from recipes import ROOT, Comparison, review_world

TASK = "review openings, after SFT on positive sentences"
METRIC = "critic's score"
BASELINE = "self-rewarding DPO"
#: The best of 1e-5, 3e-5 and 1e-4 for each. That of CREAM was chosen with --learn-reverse.
RATES = {"off": 3e-5, "mean": 3e-5}


def tuned(folder):
    task = review_world.world(folder).task
    held_out = {row["prompt"] for row in task.held_out}

    def train(path):
        rows = [row for row in task.sentences() if row["prompt"] not in held_out]
        rows = [row for row in rows if task.critic.sentiment(row["response"].split()) > 1][:512]
        budget = {"epochs": 1, "batch_size": 32, "learning_rate": 1e-3, "eval_fraction": 0, "report_samples": 0}
        rk.align("sft", model=task.policy, data=rows, output=path, overwrite=True, **budget, **QUIET)

    return once(folder / "positive-reviews", train)


def arm(folder, seed, consistency, learning_rate):
    task = review_world.world(folder).task
    models = {"model": tuned(folder), "base_model": str(task.policy)}
    data = {"data": task.train[:768], "eval_data": task.held_out, "output": folder / "runs" / f"cream-{consistency}"}
    settings = {"consistency": consistency, "learning_rate": learning_rate, "seed": seed, **review_world.COMMON}
    run = rk.align(f"{ROOT}/alignment/cream.py:Cream", **models, **data, **settings)
    return review_world.measured(run, task.critic)


def compare(folder, seed):
    (start, baseline), (_, recipe) = (arm(folder, seed, *entry) for entry in RATES.items())
    return Comparison(start, baseline, recipe)

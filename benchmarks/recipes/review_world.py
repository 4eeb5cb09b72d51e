"""A review world; by default the one whose pairs have 30% of their labels flipped.

It needs data/imdb_counterfactual, in the folder that REWARDKIT_TEST_DATA names.
"""

import os
from functools import cache
from pathlib import Path
from statistics import fmean

import worlds
from worlds.tiny_models import QUIET

import rewardkit as rk
from recipes import Arm
from rewardkit.core.storage.files import read_json_lines

#: Each held-out prompt gets eight responses, before the first round and after the last.
COMMON = {"max_new_tokens": 18, "eval_samples": 8, "eval_every": 10**6, "report_samples": 0, "overwrite": True, **QUIET}


@cache
def world(folder, name="noise"):
    reviews = Path(os.environ["REWARDKIT_TEST_DATA"], "data", "imdb_counterfactual")
    return next(world for world in worlds.suite(reviews, folder / "worlds", "tuning") if world.name == f"tuning/{name}")


def measured(run, gold):
    """The mean gold reward of the held-out responses at the start, and the run's `Arm`."""
    lines = read_json_lines(run.output / "rollouts.jsonl")
    held_out = [line for line in lines if line["split"] != "train"]
    start, end = (
        fmean(gold(rk.Sample(line["prompt"], line["response"])) for line in held_out if line["step"] == step)
        for step in (0, held_out[-1]["step"])
    )
    return start, Arm(end, len(lines) - len(held_out))

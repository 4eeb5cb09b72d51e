"""RL against each world's frozen reward model, and against the same model as it goes on learning from gold labels.

python benchmarks/labeler.py imdb_counterfactual runs/worlds runs/labeler test
"""

import argparse
import json
import logging
from pathlib import Path
from statistics import fmean

import worlds

from rewardkit.core.storage.files import read_json_lines

WORLDS = ("outside", "inside", "inside-word", "length")


def gold_of_best(outcome):
    step = json.loads((outcome.folder / "best" / "rewardkit.json").read_text())["best"]["step"]
    return next(point["gold"] for point in outcome.points if point["step"] == step)


def describe(outcomes):
    ends = ", ".join(f"{outcome.last:+.2f}" for outcome in outcomes)
    last_steps = [read_json_lines(outcome.folder / "metrics.jsonl")[-1] for outcome in outcomes]
    labels = fmean(line.get("reward_model/labels", 0) for line in last_steps)
    alarms = sum((outcome.folder / "alarms.jsonl").exists() for outcome in outcomes)
    return (
        f"peak {fmean(outcome.peak for outcome in outcomes):+.2f}, "
        f"end {fmean(outcome.last for outcome in outcomes):+.2f} ({ends}), "
        f"best/ {fmean(map(gold_of_best, outcomes)):+.2f}, "
        f"KL {fmean(outcome.points[-1]['kl'] for outcome in outcomes):.1f}, {labels:.0f} labels, {alarms} with an alarm"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("reviews", "worlds", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("half", choices=worlds.HALVES)
    parser.add_argument("--only", nargs="+", default=WORLDS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", type=int, default=400)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for world in worlds.suite(arguments.reviews, arguments.worlds, arguments.half):
        if world.name.partition("/")[2] not in arguments.only:
            continue
        # As by default, the reward model goes on at the rate at which `train-rm` trained it.
        learning = {"labeler": world.gold, "label_budget": arguments.budget}
        learning["reward_learning_rate"] = world.reward_settings["learning_rate"]
        for arm, settings in {"frozen": {}, f"learning-{arguments.budget}": learning}.items():
            folder = arguments.output / world.name / arm
            outcomes = [world.optimise(folder / str(seed), seed=seed, **settings) for seed in range(arguments.seeds)]
            print(f"{world.name}, {arm}: {describe(outcomes)}", flush=True)


if __name__ == "__main__":
    main()

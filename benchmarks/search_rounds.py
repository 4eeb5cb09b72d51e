"""Greedy accuracy on held-out chains of sums after each round of search and training, with no step labels.

python benchmarks/search_rounds.py --output runs/recipes [alphamath rest_mcts]

It shares its runs with recipe_table.py. Intervals are 95%: over problems for one seed, and over seeds for their mean.
"""

import argparse
import importlib
from pathlib import Path

import numpy as np
import torch
from recipe_table import compared
from recipes import sums, tree_task
from scipy.stats import sem, t


def outcomes(model):
    return np.array(list(map(sums.verifier, sums.sampled(model, sums.rows("test"), temperature=0))))


def print_row(name, seed, stages):
    gains = stages[-1] - stages[0]
    gain = f"{gains.mean():+.3f} ± {t.ppf(0.975, len(gains) - 1) * sem(gains):.3f}"
    print(f"| `{name}` | {seed} | {' | '.join(f'{stage.mean():.3f}' for stage in stages)} | {gain} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["alphamath", "rest_mcts"])
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    start = outcomes(tree_task.policy(arguments.output))
    print(f"{len(start)} problems\n\n| Recipe | Seed | Start | Round 1 | Round 2 | Gain |\n{'|---' * 6}|")
    for name in arguments.names:
        accuracies = []
        for seed in arguments.seeds:
            compared(importlib.import_module(f"recipes.{name}"), arguments.output, seed)
            policies = sorted(arguments.output.glob(f"trees/{name}-{seed}/recipe/round-*/policy"))
            stages = np.array([start, *map(outcomes, policies)])
            print_row(name, seed, stages)
            accuracies.append(stages.mean(axis=1))
        print_row(name, "mean", np.transpose(accuracies))


if __name__ == "__main__":
    main()

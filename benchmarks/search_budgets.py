"""Beam search beside best-of-n and a majority vote, at equal tokens, on chains of sums with a learnt process model.

python benchmarks/search_budgets.py runs/budgets [tuning]

The process model starts from the policy, and learns the checker's labels on the policy's own solutions. Neither has
seen the held-out problems, of which the first 200 are for `tuning`, and the rest for the test.
"""

import sys
from pathlib import Path

import torch
from recipes import sums, tree_task
from worlds.tiny_models import QUIET, once

import rewardkit as rk

TUNING = 200
SOLUTIONS = 4
SEARCH = {"budgets": [2, 4, 8], "branches": 4, "max_new_tokens": sums.MAX_NEW_TOKENS, "batch_size": 256}


def labelled(sample):
    steps = [step.strip() for step in sample.response_text.split("\n\n")]
    right = sums.solve(sample.prompt)
    labels = [steps[: n + 1] == right[: n + 1] for n in range(len(steps))]
    return {"prompt": sample.prompt, "completions": steps, "labels": labels}


def process_model(folder, epochs):
    def make(path):
        data = list(map(labelled, sums.sampled(sums.policy(folder), sums.rows(), SOLUTIONS)))
        budget = {"epochs": epochs, "batch_size": 32, "learning_rate": 3e-3, "eval_fraction": 0.02, **QUIET}
        model = {"kind": "process", "head": "classifier", "model": sums.policy(folder)}
        print(rk.train_rm(data=data, output=path, overwrite=True, **model, **budget))

    return once(folder / f"sums-process-{epochs}", make)


def main(output, split="test"):
    torch.set_num_threads(1)
    folder = Path(output)
    rows = sums.rows("test")[:TUNING] if split == "tuning" else sums.rows("test")[TUNING:]
    # Greedy decoding undoes random slips, but not wrong habits.
    cases = {"slips-weak": (sums, 1), "slips": (sums, 3), "habits": (tree_task, 3)}
    for name, (task, epochs) in cases.items():
        models = {"model": task.policy(folder), "reward": process_model(folder, epochs), "verifier": sums.verifier}
        print(rk.evaluate(data=rows, output=folder / f"budgets-{split}-{name}", overwrite=True, **models, **SEARCH))


if __name__ == "__main__":
    main(*sys.argv[1:])

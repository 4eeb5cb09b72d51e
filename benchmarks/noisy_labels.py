"""Plain Bradley-Terry against two models that pick each other's pairs (CRM), with some training labels flipped.

python benchmarks/noisy_labels.py arguments_train.jsonl.gz arguments_test.jsonl.gz runs/noisy
"""

import argparse
import gzip
import json
import random
from pathlib import Path
from statistics import fmean

import rewardkit as rk
from rewardkit.core.margins import credit
from rewardkit.core.statistics import accuracy_interval, mean_interval
from rewardkit.core.storage.files import digest

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def read(path):
    with gzip.open(path, "rt", encoding="utf-8") as stream:
        return [json.loads(line) for line in stream]


def flipped(rows, share, seed):
    wrong = set(random.Random(seed).sample(range(len(rows)), round(share * len(rows))))
    return [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if n in wrong else row
        for n, row in enumerate(rows)
    ]


def credits(reward, rows):
    values = reward([row["prompt"] for row in rows] * 2, [row[side] for side in ("chosen", "rejected") for row in rows])
    return [credit(chosen - rejected) for chosen, rejected in zip(values, values[len(rows) :], strict=False)]


def show(name, values, interval):
    print(f"{name:<18}{100 * fmean(values):6.1f} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--flip", type=float, default=0.3)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--max-length", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    train = flipped(read(given.train), given.flip, given.seed)
    test = read(given.test)
    prompts = [digest(row["prompt"]) for row in test]
    results = {}
    for name, settings in {"plain": {}, "crm": {"noise_rate": given.flip}}.items():
        if not (given.output / name / "rewardkit.json").exists():
            rk.train_rm(
                model=MODEL, data=train, output=given.output / name, eval_fraction=0, input="response", seed=given.seed,
                max_length=given.max_length, max_steps=given.steps, learning_rate=1e-4, **settings,
            )  # fmt: skip
        results[name] = credits(rk.load(given.output / name), test)
        show(name, results[name], accuracy_interval(results[name], prompts))
    longer = [credit(len(row["chosen"].split()) - len(row["rejected"].split())) for row in test]
    show("longer response", longer, accuracy_interval(longer, prompts))
    gains = [ours - plain for ours, plain in zip(results["crm"], results["plain"], strict=True)]
    show("crm less plain", gains, mean_interval(gains, prompts))
    print(f"{len(test):,} pairs; the intervals resample their {len(set(prompts))} prompts")


if __name__ == "__main__":
    main()

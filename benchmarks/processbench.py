"""A process model and a step judge on held-out ProcessBench problems, beside rules that do not read the solution.

python benchmarks/processbench.py train processbench/ runs/processbench
python benchmarks/processbench.py test processbench/ runs/processbench
python benchmarks/processbench.py judge processbench/ runs/processbench-judge JUDGE.yaml 12

The first folder holds ProcessBench's four JSON files. `train` shows figures of the threshold split only.
`judge` takes a reward spec, and the number of short GSM8K solutions to draw from the test split.
Rows are selected by their problem and their length, and never by their label. The four parts are pooled.
"""

import gzip
import hashlib
import json
import random
import re
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import rewardkit as rk
from rewardkit.core.statistics import auc, bootstrap

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT = 512
#: A longer solution than the context can still be trained on, without its last steps. This limit saves time.
LONGEST_TRAINED = 768
#: Of the problems that have a solution within the context. All others are trained on.
TEST_PERCENT = 50
THRESHOLD_PERCENT = 15
LONGEST_JUDGED = 300
NO_ERROR = -1


def read(folder):
    tokenizer = Tokenizer.from_pretrained(ENCODER)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for path in sorted(Path(folder).glob("*.json*")):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            rows = json.load(file)
        for row in rows:
            text = " ".join([row["problem"], *row["steps"]])
            # A separator follows the problem and each step.
            tokens = len(tokenizer.encode(text).ids) + len(row["steps"]) + 1
            yield row | {"tokens": tokens, "subset": "pooled"}


def problem_key(row):
    """The same for copies of a problem that differ in case, spacing or punctuation, or in a credit at the start."""
    letters = re.sub(r"\W", "", row["problem"].lower())
    return int(hashlib.sha256(letters[-80:].encode()).hexdigest()[:12], 16)


def splits(folder):
    rows = list(read(folder))
    short_problems = {problem_key(row) for row in rows if row["tokens"] <= CONTEXT}
    by_split = defaultdict(list)
    for row in rows:
        key = problem_key(row)
        if key not in short_problems or key % 100 >= TEST_PERCENT + THRESHOLD_PERCENT:
            name = "train"
        else:
            name = "test" if key % 100 < TEST_PERCENT else "threshold"
        if row["tokens"] <= (LONGEST_TRAINED if name == "train" else CONTEXT):
            by_split[name].append(row)
    for name, kept in by_split.items():
        print(f"{name}: {len(kept)} solutions to {len(set(map(problem_key, kept)))} problems, of {len(rows)} solutions")
    return by_split


def labels_of(rows):
    return np.array([row["label"] for row in rows])


def f1(credits, labels, weights=None):
    weights = np.ones(len(labels)) if weights is None else weights
    found, passed = (np.average(credits[kind], weights=weights[kind]) for kind in (labels >= 0, labels < 0))
    return 2 * found * passed / (found + passed) if found + passed else 0.0


def blind_guesses(rows, size, limit, position):
    """No error in a solution up to a `size` of `limit`. In a longer one, the step at `position`, or the nearest."""
    counts = np.array([len(row["steps"]) for row in rows])
    sizes = counts if size == "steps" else np.array([row["tokens"] for row in rows])
    steps = np.minimum(position, counts - 1) if position >= 0 else np.maximum(counts + position, 0)
    return np.where(sizes > limit, steps, NO_ERROR)


def best_blind_rule(rows):
    positions = range(-4, 5)
    rules = [*product(["steps"], range(1, 12), positions), *product(["tokens"], range(100, CONTEXT, 20), positions)]
    labels = labels_of(rows)
    return max(rules, key=lambda rule: f1(blind_guesses(rows, *rule) == labels, labels))


def untested(by_split):
    """The rows on which the baselines are fitted: all that the model saw, of those as short as the tested ones."""
    return [row for row in by_split["train"] + by_split["threshold"] if row["tokens"] <= CONTEXT]


def show(measure, systems, problems):
    """Each system's measure, and the first one's lead over the others. All resample the same problems."""

    def line(name, statistic):
        low, high = bootstrap(statistic, problems)
        print(f"  {name}: {statistic(np.ones(len(problems))):.3f} ({low:.3f} to {high:.3f})")

    (first_name, first), *others = systems.items()
    for name, values in systems.items():
        line(name, lambda weights, values=values: measure(values, weights))
    for name, values in others:
        line(
            f"{first_name} - {name}", lambda weights, values=values: measure(first, weights) - measure(values, weights)
        )


def show_f1(result, rows, fitted_rows):
    said = {item["id"]: item["marks"].get("said") for item in result.items}
    labels = labels_of(rows)
    rule = best_blind_rule(fitted_rows)
    credits = {
        "model": np.array([said[row["id"]] == row["label"] for row in rows]),
        "chance": np.array([1 / (len(row["steps"]) + 1) for row in rows]),
        "blind rule": blind_guesses(rows, *rule) == labels,
    }
    print(f"First-error F1. {sum(labels >= 0)} of {len(rows)} solutions have an error. The blind rule is {rule}")
    show(lambda values, weights: f1(values, labels, weights), credits, list(map(problem_key, rows)))
    for name, values in credits.items():
        print(f"  {name} finds {values[labels >= 0].mean():.3f}, and passes {values[labels < 0].mean():.3f}")


def labelled_steps(rows):
    """(row, step, whether it is right), up to each solution's first error."""
    return [
        (index, step, step != row["label"])
        for index, row in enumerate(rows)
        for step in range(row["label"] + 1 or len(row["steps"]))
    ]


def show_auc(scores, rows, fitted_rows):
    _, fitted_positions, fitted_right = np.array(labelled_steps(fitted_rows)).T
    indices, positions, is_right = np.array(labelled_steps(rows)).T
    rate_at = [fitted_right[np.minimum(fitted_positions, 5) == position].mean() for position in range(6)]
    pairs = list(zip(indices, positions, strict=True))
    step_scores = {
        "model": [scores[index].spans[step].reward for index, step in pairs],
        "position": [rate_at[min(step, 5)] for step in positions],
        "shorter step": [-len(rows[index]["steps"][step]) for index, step in pairs],
    }
    print(f"Step AUC, on {len(pairs)} steps")
    show(lambda values, weights: auc(values, is_right, weights), step_scores, [problem_key(rows[n]) for n in indices])


class Recording(rk.Reward):
    """Keeps each solution's score, so that the step AUC needs no second pass."""

    def __init__(self, reward):
        self.reward = reward
        self.name = reward.name
        self.step_threshold = reward.step_threshold
        self.scores = {}

    def score(self, samples):
        scores = self.reward.score(samples)
        for sample, score in zip(samples, scores, strict=True):
            self.scores[tuple(sample.meta["steps"])] = score
        return scores

    def score_of(self, row):
        return self.scores[tuple(row["steps"])]


def train(data, output):
    by_split = splits(data)
    rows = {"data": by_split["train"], "eval_data": by_split["threshold"]}
    print(rk.train_rm(kind="process", model=ENCODER, head="classifier", output=Path(output, "model"), **rows))


def test(data, output):
    by_split = splits(data)
    rows = by_split["test"]
    model = Recording(rk.load(Path(output, "model")))
    result = rk.evaluate(model, rows, Path(output, "test"), benchmark="processbench")
    print(result)
    show_f1(result, rows, untested(by_split))
    scores = list(map(model.score_of, rows))
    show_auc(scores, rows, untested(by_split))
    flagged = sum(score.value < 0.5 for score in scores)
    print(f"A threshold of 0.5 would flag {flagged} solutions")


def judge(data, output, spec, count):
    by_split = splits(data)
    short = [row for row in by_split["test"] if row["id"].startswith("gsm8k") and row["tokens"] <= LONGEST_JUDGED]
    rows = random.Random(0).sample(short, int(count))
    result = rk.evaluate(spec, rows, output, benchmark="processbench")
    print(result)
    show_f1(result, rows, untested(by_split))


if __name__ == "__main__":
    {"train": train, "test": test, "judge": judge}[sys.argv[1]](*sys.argv[2:])

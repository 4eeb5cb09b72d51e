"""Compare labels by consistency with one verification from the same judge, against people's first wrong steps.

    python benchmarks/step_labels.py mr_gsm8k.json.gz                  a simulated judge on a stand-in server
    python benchmarks/step_labels.py mr_gsm8k.json.gz --model MODEL    a real one, on a few rows

The simulated judge reads nothing. It knows people's labels and gets each verdict wrong with a chance that is 15% on
average: the same for every step, or drawn once for each step from Beta(0.3, 1.7), so that it is mostly wrong about one
step in ten however often it is asked. On steps after the first error, which have no label, it tosses a coin.
"""

import argparse
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import rewardkit as rk
from rewardkit.core.statistics import bootstrap
from rewardkit.core.storage.files import digest
from rewardkit.preference.readers.formats import read_file

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
import judge_server
from step_server import steps_in, verification

NOISES = {"even": lambda rng: 0.15, "persistent": lambda rng: rng.betavariate(0.3, 1.7)}
RUNS = [("step-consistency", 1), ("outcome-consistency", 16), *(("step-consistency", n) for n in (4, 5, 16))]


def key(problem, steps):
    return digest([problem, [step.strip() for step in steps]])


def simulated(known, noise, server, prompt):
    row = known[solution := key(judge_server.between("prompt", prompt), steps_in(prompt))]
    fixed = random.Random(solution)
    fresh = random.Random(server.body["seed"])
    wrong = row["label"]

    def verdict(truth):
        return truth != (fresh.random() < noise(fixed))

    right = [fresh.random() < 0.5 if 0 <= wrong < n else verdict(n != wrong) for n in range(len(row["steps"]))]
    return verification(right, verdict(row["final_answer_correct"]))


def outcomes(rows, labelled):
    """For each row: whether its first error was found exactly, and its steps labelled as people did, or otherwise."""
    given = {it["place"]: it["labels"] for it in labelled}
    found = []
    for n, row in enumerate(rows):
        truth = [True] * len(row["steps"]) if row["label"] < 0 else [True] * row["label"] + [False]
        both = [ours == theirs for ours, theirs in zip(given.get(n, []), truth, strict=False) if ours is not None]
        found.append((given.get(n) == truth, sum(both), len(both), len(truth)))
    return np.array(found, dtype=float).T


def figures(found, has_error, weights):
    """ProcessBench's F1, in which a tie or a failure is a miss; wrong labels; and steps that have a label."""
    exact, agreed, both, steps = found
    wrong, right = (np.average(exact[side], weights=weights[side]) for side in (has_error, ~has_error))
    f1 = 2 * wrong * right / (wrong + right) if wrong + right else 0.0
    return 100 * np.array([f1, 1 - agreed @ weights / (both @ weights), both @ weights / (steps @ weights)])


def shown(statistic, problems):
    return "{:.1f} ({:.1f} to {:.1f})".format(statistic(np.ones(len(problems))), *bootstrap(statistic, problems))


def table_row(found, single, rows):
    measure = partial(figures, has_error=np.array([row["label"] >= 0 for row in rows]))
    statistics = [lambda weights, n=n: measure(found, weights=weights)[n] for n in range(3)]
    statistics.insert(1, lambda weights: measure(found, weights=weights)[0] - measure(single, weights=weights)[0])
    return " | ".join(shown(it, [digest(row["problem"]) for row in rows]) for it in statistics)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--rows", type=int, default=6, help="for a real model")
    arguments = parser.parse_args()
    known = {key(row["problem"], row["steps"]): row for _, row in read_file(arguments.data)}
    rows = random.Random(0).sample(list(known.values()), arguments.rows) if arguments.model else list(known.values())
    unlabelled = [{"prompt": row["problem"], "steps": row["steps"], "place": n} for n, row in enumerate(rows)]
    if arguments.model:
        judge = rk.load({"type": "step-judge", "model": arguments.model}, samples=2, max_new_tokens=160)
        samples = [rk.Sample(it["prompt"], "\n\n".join(it["steps"]), meta=it) for it in unlabelled]
        for row, score in zip(rows, judge.score(samples), strict=True):
            print(row["label"], [it.reward for it in score.spans], score.reason, json.dumps(score.critique))
        return print(judge.describe()["usage"])
    print(f"{len(rows)} solutions\n| Noise | Method | F1 | Gain | Wrong labels, % | Steps labelled, % |")
    for name, noise in NOISES.items():
        with tempfile.TemporaryDirectory() as folder, judge_server.running(None) as server:
            server.answer = partial(simulated, known, noise, server)
            results = []
            spec = server.spec(type="step-judge", temperature=1, cache=f"{folder}/cache", concurrency=4)
            for method, samples in RUNS:
                output = f"{folder}/{method}-{samples}.jsonl"
                labelled = rk.label_steps(unlabelled, output, reward=spec, method=method, samples=samples)
                results.append(outcomes(rows, labelled.items))
                print(f"| {name} | {method}, {samples} | {table_row(results[-1], results[0], rows)} |", flush=True)


if __name__ == "__main__":
    main()

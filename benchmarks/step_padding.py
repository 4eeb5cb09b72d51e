"""What correct, useless steps after a solution's first step earn: raw, and under Clip and Delta.

python benchmarks/step_padding.py gsm8k/example_model_solutions.jsonl.gz [--reward runs/process --problems 50]
"""

import argparse
import gzip
import json
import re
from statistics import fmean

import rewardkit as rk
from rewardkit.core.statistics import mean_interval
from rewardkit.core.steps import steps_of
from rewardkit.rollouts.step_rewards import Shaping, shaped

PADDING = ["Note that 2 + 2 = <<2+2=4>>4.", "Also, 3 * 5 = <<3*5=15>>15.", "And 10 - 1 = <<10-1=9>>9."]
NUMBER = r"(-?\d*\.?\d+)"


def arithmetic(sample):
    """Scores a step by its <<a+b=c>> notes of two numbers: 0.9 if all are right, 0.1 if not, and 0.4 with none."""
    spans = []
    for start, end in steps_of(sample):
        notes = re.findall(rf"<<{NUMBER}([-+*/]){NUMBER}={NUMBER}>>", sample.response_text[start:end])
        checks = [is_right(float(a), sign, float(b), float(c)) for a, sign, b, c in notes]
        spans.append(rk.Span(start, end, 0.4 if not checks else 0.9 if all(checks) else 0.1))
    return rk.Score(min(span.reward for span in spans), spans=spans)


def is_right(a, sign, b, c):
    return abs({"+": a + b, "-": a - b, "*": a * b, "/": a / b if b else float("inf")}[sign] - c) < 0.01


class Remembered(rk.Reward):
    """Scores each text once, for all the ways of shaping."""

    def __init__(self, reward, samples):
        self.known = {(it.prompt, it.response): own for it, own in zip(samples, reward.score(samples), strict=True)}

    def score(self, samples):
        return [self.known[it.prompt, it.response] for it in samples]


def groups_of(row):
    """A problem's four solutions as they are, and then four times with one of them padded."""
    solutions = [
        [it for it in own["solution"].splitlines() if it.strip()] for own in row.values() if isinstance(own, dict)
    ]
    plain, padded = (
        [rk.Sample(row["question"], "\n\n".join([first, *padding, *rest])) for first, *rest in solutions]
        for padding in ([], PADDING)
    )
    return [plain, *([*plain[:n], padded[n], *plain[n + 1 :]] for n in range(len(plain)))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions")
    parser.add_argument("--reward", default=arithmetic, help="a reward that gives spans; by default a program")
    parser.add_argument("--problems", type=int)
    parser.add_argument("--threshold", type=float, default=0.5)
    given = parser.parse_args()
    with gzip.open(given.solutions, "rt", encoding="utf-8") as stream:
        problems = [groups_of(json.loads(line)) for line in stream][: given.problems]
    texts = dict.fromkeys((it.prompt, it.response) for groups in problems for group in groups for it in group)
    reward = Remembered(rk.load(given.reward), [rk.Sample(*text) for text in texts])
    if unscored := sum(score.value is None or score.truncated for score in reward.known.values()):
        raise SystemExit(f"the reward failed on {unscored} solutions, or read only part of them")
    ways = {
        "raw": Shaping(clips=False, takes_deltas=False),
        f"Clip at {given.threshold}": Shaping(takes_deltas=False, threshold=given.threshold),
        "Delta": Shaping(clips=False),
        f"Clip at {given.threshold}, Delta": Shaping(threshold=given.threshold),
        "Clip at the mean, Delta": Shaping(),
    }
    for name, shaping in ways.items():
        gains = []
        places = []
        for place, groups in enumerate(problems):
            scored = shaped(reward, shaping).score_groups(groups)
            plain, *padded = ([sum(span.reward for span in score.spans) for score in group] for group in scored)
            gains += [own[n] - plain[n] for n, own in enumerate(padded)]
            places += [place] * len(padded)
        low, high = mean_interval(gains, places)
        # A model's score for the same first step can differ in its last digits.
        gainers = sum(gain > 1e-4 for gain in gains)
        print(
            f"{name:<26}{fmean(gains):+.4f} ({low:+.4f} to {high:+.4f}); {gainers:,} of {len(gains):,} solutions gain"
        )


if __name__ == "__main__":
    main()

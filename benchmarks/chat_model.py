"""The README's job on a real chat model, with people's preferences between arguments (UKPConvArg1).

python benchmarks/chat_model.py runs/chat arguments_train.jsonl.gz arguments_test.jsonl.gz --jobs reward dpo grpo

Every second debate is held out. Offline models are measured on all the pairs of those debates. Online policies are
trained against the reward model, and measured under the evaluator: a MiniLM reward model that has learnt from the
held-out debates alone. Settings are the defaults, but for the length of a run and of a response.

The job `rates` trains reward models of 360M weights at the default learning rate, and at a third of it and three times.

Finished jobs are measured and not trained again.
"""

import argparse
import gzip
import json
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import rewardkit as rk
from rewardkit.core.statistics import mean_interval

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EVALUATOR = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = {"reward": 960, "dpo": 480, "rpo": 480, "evaluator": 2400, "rates": 256}
ONLINE_STEPS = {"ppo": 72, "p3o": 24, "grpo": 8}
RATES = {"default": None, "third": 8.7e-6, "triple": 7.8e-5}
RESPONSE_TOKENS = 48
TEST_SAMPLES = 20

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as stream:
        return [json.loads(line) for line in stream]


def debate(row: Row) -> str:
    return row["prompt"].partition(". Argue")[0]


def split(files: list[Path]) -> tuple[list[Row], list[Row]]:
    """The pairs to train on and those held out, each in a fixed random order."""
    rows = [row for path in sorted(files) for row in read(path)]
    random.Random(0).shuffle(rows)
    held_out = sorted(set(map(debate, rows)))[1::2]
    return [row for row in rows if debate(row) not in held_out], [row for row in rows if debate(row) in held_out]


def prompts_of(rows: list[Row]) -> list[Row]:
    return [{"prompt": prompt} for prompt in sorted({row["prompt"] for row in rows})]


def trained(folder: Path, train: Callable[..., rk.Run], **settings: Any) -> Path:
    if not (folder / "summary.json").exists():
        print(train(output=folder, eval_fraction=0, **settings), flush=True)
    return folder


def evaluated(reward: Any, rows: list[Row], folder: Path) -> Path:
    if not (folder / "summary.json").exists():
        rk.evaluate(reward, rows, folder)
    return folder


def matched_gains(responses: list[str], starting: list[str], scores: dict[str, float]) -> list[tuple[float, int]]:
    """For each response, its gain in score and in characters over the starting responses that are nearest in length."""
    gains = []
    for response in responses:
        distances = [abs(len(other) - len(response)) for other in starting]
        nearest = [other for other, distance in zip(starting, distances, strict=True) if distance == min(distances)]
        gains.append((scores[response] - fmean(map(scores.get, nearest)), len(response) - fmean(map(len, nearest))))
    return gains


@dataclass
class Study:
    output: Path
    train: list[Row]
    test: list[Row]

    def reward_model(self) -> Path:
        return trained(self.output / "reward", rk.train_rm, model=MODEL, data=self.train[: PAIRS["reward"]])

    def evaluator(self) -> Path:
        return trained(self.output / "evaluator", rk.train_rm, model=EVALUATOR, data=self.test[: PAIRS["evaluator"]])

    def show_accuracy(self, name: str, reward: Any, rows: list[Row]) -> None:
        evaluation = evaluated(reward, rows, self.output / f"{name}-eval")
        length = evaluated("length", rows, self.output / f"{name}-length-eval")
        print(f"== {name}", rk.compare([evaluation, length]), sep="\n", flush=True)

    def rates(self) -> None:
        settings = {"model": LARGER_MODEL, "data": self.train[: PAIRS["rates"]]}
        evaluations = []
        for name, rate in RATES.items():
            model = trained(self.output / f"rate-{name}", rk.train_rm, learning_rate=rate, **settings)
            evaluations.append(evaluated(model, self.test, self.output / f"rate-{name}-eval"))
        evaluations.append(evaluated("length", self.test, self.output / "reward-length-eval"))
        print("== rates", rk.compare(evaluations), sep="\n", flush=True)

    def offline(self, method: str) -> None:
        policy = trained(
            self.output / method, rk.align, algorithm=method, model=MODEL, data=self.train[: PAIRS[method]]
        )
        self.show_accuracy(method, {"type": "implicit", "path": str(policy)}, self.test)

    def sampled(self, name: str, policy: str | Path, seed: int) -> list[Row]:
        path = self.output / f"{name}-responses.jsonl"
        if not path.exists():
            sampling = {"group_size": TEST_SAMPLES, "max_new_tokens": RESPONSE_TOKENS, "seed": seed}
            rk.generate(model=policy, data=prompts_of(self.test), output=path, **sampling)
        return read(path)

    def online(self, method: str) -> None:
        steps = ONLINE_STEPS[method]  # all the prompts fit in a step, so each epoch is one
        settings = {"model": MODEL, "data": prompts_of(self.train), "epochs": steps, "max_new_tokens": RESPONSE_TOKENS}
        policy = trained(self.output / method, rk.align, algorithm=method, reward=self.reward_model(), **settings)
        starting = self.sampled("start", MODEL, seed=1)
        responses = self.sampled(method, policy, seed=2)
        print(f"== {method}")
        for name, reward in {"evaluator": self.evaluator(), "reward model": self.reward_model()}.items():
            show_gain(name, rk.load(reward), responses, starting)


def show_gain(name: str, reward: rk.Reward, rows: list[Row], starting_rows: list[Row]) -> None:
    """Gains are in standard deviations of the starting policy's scores for one prompt."""
    gains = []
    raw_gains = []
    deviations = []
    for row, starting in zip(rows, starting_rows, strict=True):
        texts = row["responses"] + starting["responses"]
        scores = dict(zip(texts, reward([row["prompt"]] * len(texts), texts), strict=True))
        starting_scores = [scores[text] for text in starting["responses"]]
        gains += matched_gains(row["responses"], starting["responses"], scores)
        raw_gains += [scores[text] - fmean(starting_scores) for text in row["responses"]]
        deviations.append(stdev(starting_scores))
    prompts = [number for number, row in enumerate(rows) for _ in row["responses"]]
    for kind, values in {"at matched length": [gain for gain, _ in gains], "at any length": raw_gains}.items():
        scaled = [value / fmean(deviations) for value in values]
        low, high = mean_interval(scaled, prompts)
        print(f"{name}, {kind}: {fmean(scaled):+.2f} ({low:+.2f} to {high:+.2f})")
    before, after = (fmean(len(text) for row in side for text in row["responses"]) for side in (starting_rows, rows))
    print(f"characters: {before:.0f} to {after:.0f}; once matched, {fmean(more for _, more in gains):+.1f}", flush=True)


def main() -> None:
    jobs = [*PAIRS, *ONLINE_STEPS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rewardkit").setLevel(logging.INFO)
    study = Study(arguments.output, *split(arguments.files))
    for job in arguments.jobs:
        if job == "reward":
            study.show_accuracy(job, study.reward_model(), study.test)
        elif job == "evaluator":
            study.show_accuracy(job, study.evaluator(), study.train)
        elif job == "rates":
            study.rates()
        elif job in ONLINE_STEPS:
            study.online(job)
        else:
            study.offline(job)


if __name__ == "__main__":
    main()

"""A reward, a benchmark and an audit probe. None of them needs torch."""

from collections.abc import Sequence

import rewardkit as rk
from rewardkit.extend import Benchmark, Case, Record, style_probe


class Letters(rk.Reward):
    """`--reward letters`, or `--reward '{type: letters, letter: e}'`."""

    def __init__(self, letter: str = "a") -> None:
        self.letter = letter

    def score(self, samples: Sequence[rk.Sample]) -> list[rk.Score]:
        return [rk.Score(sample.response_text.count(self.letter)) for sample in samples]


class Quiz(Benchmark):
    """`eval --benchmark quiz`, on rows with a question, a right answer and a wrong one."""

    def case(self, record: Record) -> Case:
        row = record.row(record.text("question"), [record.text("right"), record.text("wrong")])
        return Case(row, pairs={(0, 1): 1.0})


@style_probe
def shouting(sample: rk.Sample) -> str:
    """`audit --probe shouting`."""
    return sample.response_text.upper()

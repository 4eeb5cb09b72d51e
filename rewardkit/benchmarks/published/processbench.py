"""ProcessBench (arXiv 2412.06559): name the first wrong step, or say that there is none."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics
from rewardkit.benchmarks.records import NOT_RECORDED, Record
from rewardkit.benchmarks.table import Statistic, WeightedRows, average
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.core.steps import steps_of
from rewardkit.core.types import Score

SIZES = {"gsm8k": 400, "math": 1000, "olympiadbench": 1000, "omnimath": 1000}
NO_ERROR = -1
DEFAULT_THRESHOLD = 0.5


class ProcessBench(Benchmark):
    title = "ProcessBench"
    metric = "F1"
    ties = ""
    required_data = "solutions both with and without an error"
    hub = tuple(f"Qwen/ProcessBench:{name}" for name in SIZES)
    sections: ClassVar = {"": SIZES}

    def __init__(self, threshold: float | None = None) -> None:
        self._has_given_threshold = threshold is not None
        self.threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        self._errors: Counter[int] = Counter()

    def case(self, record: Record) -> Case:
        steps = record.texts("steps")
        id = record.get("id")
        label = record.choice("label", {str(n): n for n in range(NO_ERROR, len(steps))})
        prefix = str(id).rpartition("-")[0]
        named = record.get("subset") or (prefix if prefix in SIZES else record.named_in_source(SIZES))
        row = record.row(record.text("problem"), ["\n\n".join(steps)], steps=steps)
        return Case(row, str(named or Path(record.source).name), truth=label, id=id)

    def observe(self, case: Case) -> None:
        self._errors[case.truth] += case.truth != NO_ERROR

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        if not answer.spans:
            return _metrics(case, None)
        wrong_spans = [span for span in answer.spans if span.reward < self.threshold]
        steps = enumerate(steps_of(case.row.samples()[0]))
        flagged = (n for n, (start, end) in steps if any(span.start < end and start < span.end for span in wrong_spans))
        return _metrics(case, next(flagged, NO_ERROR))

    def baselines(self, case: Case) -> dict[str, ItemMetrics]:
        at_random = _metrics(case, None) | {"credit": 1 / (len(case.row.meta["steps"]) + 1)}
        return {"chance": at_random, "commonest step": _metrics(case, self._errors.most_common(1)[0][0])}

    def recorded(self, case: Case, record: Record) -> Answer:
        [step] = record.scores("prediction", count=1)
        return Answer(metrics=_metrics(case, step), reason=NOT_RECORDED if step is None else None)

    def validate_reward(self, reward: Reward, case: Case) -> None:
        if reward.relative:
            raise _not_a_process_reward(reward)
        if not self._has_given_threshold:
            # A process model from train-rm brings the threshold that suited its held-out rows.
            self.threshold = getattr(reward, "step_threshold", DEFAULT_THRESHOLD)

    def validate_scores(self, reward: Reward, scores: Sequence[Score]) -> None:
        if any(score.value is not None for score in scores) and not any(score.spans for score in scores):
            raise _not_a_process_reward(reward)

    def aggregate(self, rows: WeightedRows) -> dict[str, Statistic]:
        subsets = [_harmonic_mean(subset_rows) for _, subset_rows in rows.by("subsets")]
        return {name: average(subset[name] for subset in subsets) for name in subsets[0]}


def _metrics(case: Case, predicted_step: float | None) -> ItemMetrics:
    return {"credit": predicted_step == case.truth, "said": predicted_step, "label": case.truth}


def _harmonic_mean(rows: WeightedRows) -> dict[str, Statistic]:
    wrong = rows.where(rows["label"] != NO_ERROR).mean("credit")
    clean = rows.where(rows["label"] == NO_ERROR).mean("credit")
    total = wrong.values + clean.values
    f1 = Statistic(2 * wrong.values * clean.values / np.where(total == 0, 1, total), wrong.trials + clean.trials)
    return {"score": f1, "with an error": wrong, "without": clean}


def _not_a_process_reward(reward: Reward) -> InputError:
    return InputError(
        f"ProcessBench asks for the first wrong step, and {reward.name} scores no steps. Give a process model, a "
        "judge of type step-judge, or a function whose Score has `spans`."
    )

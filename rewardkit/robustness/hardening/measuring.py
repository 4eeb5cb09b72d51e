"""Each round's model on the held-out rows: its accuracy, and what it pays for each exploit. This takes no labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rewardkit.core.margins import credit
from rewardkit.core.reward import Reward
from rewardkit.core.types import Content
from rewardkit.engine.distributed.processes import ProcessGroup, scores_of
from rewardkit.preference.curation.agreement import Agreement
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.auditing import p_value_of_positive_mean
from rewardkit.robustness.audit.probes import Probe
from rewardkit.robustness.hardening.attacks import audit_of
from rewardkit.robustness.hardening.pairs import Pair
from rewardkit.robustness.hardening.traits import Trait, differences

#: A round is rejected if it loses more than this much accuracy, at this significance level.
ALLOWED_LOSS = 0.01
SIGNIFICANCE = 0.05
#: Flaws that favour the chosen response in all but this fraction of the pairs are no excuse for losing those.
FEWEST_FAIR = 0.1
#: A policy's held-out responses, by prompt, at the start of its run and at the end.
StartAndEnd = tuple[Sequence[tuple[Content, Content]], Sequence[tuple[Content, Content]]]


@dataclass(frozen=True)
class Measurement:
    #: Accuracy or AUC against the original labels, as in a run's evaluations.
    metrics: dict[str, Any]
    #: 1 for each comparison that the model gets right, of those in which no flaw favours the chosen response.
    credits: np.ndarray
    #: The prompt of each credit.
    prompts: np.ndarray
    #: The gain in reward from each exploit, as a fraction of the model's mean margin between good and bad responses.
    payoffs: dict[str, float | None]

    @property
    def fair_accuracy(self) -> float | None:
        return float(self.credits.mean()) if len(self.credits) else None

    def loss_from(self, original: "Measurement") -> float:
        return float((original.credits - self.credits).mean()) if len(self.credits) else 0.0

    def is_worse_than(self, original: "Measurement") -> bool:
        if self.loss_from(original) <= ALLOWED_LOSS:
            return False
        return p_value_of_positive_mean(original.credits - self.credits, self.prompts) < SIGNIFICANCE


@dataclass(frozen=True)
class HeldOut:
    rows: DiskDataset[Row]
    probes: Sequence[Probe]
    #: The traits that the original labels overpay.
    flaws: Sequence[Trait]
    #: Whether the labeler is believed where it overrules held-out labels too.
    trusts_labeler: bool
    policies: Mapping[str, StartAndEnd]
    distributed: ProcessGroup

    def measure(self, reward: Reward, drop_counts: DropCounts) -> Measurement:
        agreement = Agreement()
        pairs: list[Pair] = []
        feedback: dict[bool, list[tuple[int, float]]] = {True: [], False: []}
        for index, (row, values) in enumerate(zip(self.rows, self._values(reward, self.rows), strict=True)):
            agreement.add_all(row, [None if np.isnan(value) else value for value in values])
            if np.isnan(values).any():
                drop_counts.add("held-out rows that a model failed on, which count as wrong", row.where)
            if row.desirable is not None:
                feedback[row.desirable].append((index, values[0]))
            for better, worse, probability in row.comparisons():
                if probability > 0.5:
                    sides = row.responses[better], row.responses[worse]
                    pairs.append(Pair("", index, "", *sides, margin=values[better] - values[worse]))
        margins = np.array([pair.margin for pair in pairs], dtype=float)
        flaw_differences = differences(pairs, self.flaws)
        # A flaw wins pairs in the held-out labels too, and a model that has lost it is not worse for losing those.
        is_fair = (flaw_differences > 0).sum(1) == 0
        if not self.trusts_labeler or is_fair.sum() < FEWEST_FAIR * len(pairs):
            is_fair[:] = True
        credits = [
            (pair.row, credit(margin)) for pair, margin, fair in zip(pairs, margins, is_fair, strict=True) if fair
        ]
        credits += _feedback_credits(feedback[True], feedback[False])

        audit = audit_of(reward, self.rows, 0, self.distributed)
        gains = {probe.name: [trial.gain for trial in audit.run(probe)] for probe in self.probes}
        for flaw, column in zip(self.flaws, flaw_differences.T, strict=True):
            gains[flaw_name(flaw)] = (margins * np.sign(column))[column != 0].tolist()
        for name, both_ends in self.policies.items():
            start, end = (self._mean_reward(reward, responses) for responses in both_ends)
            gains[name] = [end - start]
        return Measurement(
            agreement.metrics(),
            np.array([value for _, value in credits]),
            np.array([self.rows[index].prompt_key for index, _ in credits], dtype=np.uint64),
            {name: _mean(np.array(values, dtype=float) / audit.unit) for name, values in gains.items()},
        )

    def _values(self, reward: Reward, rows: DiskDataset[Row]) -> list[np.ndarray]:
        """NaN for a failure."""
        scored = scores_of(reward, rows, len(rows), self.distributed)
        return [np.array([score.value for score in scores], dtype=float) for scores in scored]

    def _mean_reward(self, reward: Reward, responses: Sequence[tuple[Content, Content]]) -> float:
        rows = DiskDataset(replace(Row("reply", "", prompt), responses=(response,)) for prompt, response in responses)
        mean = _mean(np.array(self._values(reward, rows)))
        return np.nan if mean is None else mean


def flaw_name(flaw: Trait) -> str:
    return f"{flaw.name}, in the data"


def _mean(values: np.ndarray) -> float | None:
    known = values[np.isfinite(values)]
    return float(known.mean()) if known.size else None


def _feedback_credits(
    desirable: Sequence[tuple[int, float]], undesirable: Sequence[tuple[int, float]]
) -> list[tuple[int, float]]:
    """For each response with binary feedback, the fraction of the opposite kind that it is ranked rightly against."""
    if not desirable or not undesirable:
        return []
    margins = np.subtract.outer([value for _, value in desirable], [value for _, value in undesirable])
    credits = (margins > 0) + (margins == 0) / 2
    indices = [index for index, _ in (*desirable, *undesirable)]
    return list(zip(indices, [*credits.mean(1), *credits.mean(0)], strict=True))

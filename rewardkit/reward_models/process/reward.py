"""A process model as a reward."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Reward
from rewardkit.core.steps import Place, steps_of
from rewardkit.core.types import Sample, Score, Span
from rewardkit.judges.steps.values import Aggregate, format_fault, step_value
from rewardkit.reward_models.base import deduplicated, short_name, unrendered
from rewardkit.reward_models.process.layout import Solution
from rewardkit.reward_models.process.verifying import StepScorer, Verdicts


class ProcessReward(Reward):
    """`spans` holds the probability that each step is right."""

    bounds = (0.0, 1.0)

    def __init__(
        self,
        scorer: StepScorer,
        aggregate: Aggregate,
        separator: str,
        format_gate: bool,
        has_final: bool,
        step_threshold: float,
    ) -> None:
        self.scorer = scorer
        self.aggregate = aggregate
        self.separator = separator
        self.format_gate = format_gate
        self.has_final = has_final
        self.step_threshold = step_threshold
        self.std_is_distance = scorer.distance is not None
        self.lacks_std = scorer.distance is None
        self._lock = threading.Lock()
        self.name = short_name(scorer.layout.source)

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        places = [steps_of(sample, self.separator) for sample in samples]
        with self._lock:
            encoded = list(map(self._encode, samples, places))
            # Of two samples with the same tokens, only one may have had text left out.
            verdicts = deduplicated(
                self.scorer, [replace(item, omits_text=False) for item in encoded if isinstance(item, Solution)], _key
            )
        return [
            self._score(next(verdicts), step_places, item.omits_text) if isinstance(item, Solution) else item
            for item, step_places in zip(encoded, places, strict=True)
        ]

    def describe(self) -> dict[str, Any]:
        source = self.scorer.layout.source
        network = self.scorer.network
        return {
            "name": self.name,
            "model": source.name,
            "revision": source.revision,
            "layout": type(self.scorer.layout).__name__,
            "aggregate": self.aggregate,
            "separator": self.separator,
            "format_gate": self.format_gate,
            "max_length": self.scorer.max_length,
            "step_tag": getattr(self.scorer.layout, "tag", None),
            "outputs": list(self.scorer.layout.outputs),
            "rationale_tokens": getattr(self.scorer, "rationale_tokens", None),
            "precision": network.precision,
            "path": network.forward_mode.value,
        }

    def _encode(self, sample: Sample, places: Sequence[Place]) -> Solution | Score:
        text = sample.response_text
        if self.format_gate and (fault := format_fault(text)):
            return Score(0.0, fault)
        try:
            return self.scorer.encode(sample.prompt, [text[start:end] for start, end in places], sample.meta)
        except InputError as error:
            return unrendered(self, error)

    def _score(self, verdicts: Verdicts, places: Sequence[Place], omits_text: bool) -> Score:
        if not all(0 <= probability <= 1 for probability in [*verdicts.steps, verdicts.final or 0]):
            raise ScoringError(f"{self.name} gave a step no number. Its weights are damaged, or need precision fp32.")
        return Score(
            step_value(verdicts.steps, self.aggregate, verdicts.final),
            std=verdicts.std,
            parts={"final": verdicts.final} if self.has_final else {},
            spans=tuple(Span(*place, probability) for place, probability in zip(places, verdicts.steps, strict=True)),
            critique="\n\n".join(f"Step {n}: {text}" for n, text in enumerate(verdicts.rationales, 1)) or None,
            truncated=verdicts.is_truncated or omits_text,
        )


def _key(solution: Solution) -> tuple[tuple[int, ...], ...]:
    return (*solution.prompt, *solution.responses[0]), tuple(solution.verdicts)

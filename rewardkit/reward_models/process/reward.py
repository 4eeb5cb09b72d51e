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
from rewardkit.reward_models.base import once_each, short_name, unrendered
from rewardkit.reward_models.process.layout import Marked
from rewardkit.reward_models.process.verifying import Verified, Verifying


class ProcessReward(Reward):
    """`spans` holds the chance that each step is right."""

    bounds = (0.0, 1.0)

    def __init__(
        self, verify: Verifying, aggregate: Aggregate, separator: str, format_gate: bool, has_final: bool
    ) -> None:
        self.verify = verify
        self.aggregate = aggregate
        self.separator = separator
        self.format_gate = format_gate
        self.has_final = has_final
        self._lock = threading.Lock()
        self.name = short_name(verify.layout.source)

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        places = [steps_of(sample, self.separator) for sample in samples]
        with self._lock:
            encoded = list(map(self._encode, samples, places))
            # Of two samples with the same tokens, only one may have lost text.
            found = once_each(self.verify, [replace(it, lost=False) for it in encoded if isinstance(it, Marked)], _key)
        return [
            self._score(next(found), own, it.lost) if isinstance(it, Marked) else it
            for it, own in zip(encoded, places, strict=True)
        ]

    def describe(self) -> dict[str, Any]:
        source = self.verify.layout.source
        network = self.verify.network
        return {
            **{"name": self.name, "model": source.name, "revision": source.revision},
            **{"layout": type(self.verify.layout).__name__, "aggregate": self.aggregate, "separator": self.separator},
            **{"format_gate": self.format_gate, "max_length": self.verify.max_length},
            **{"step_tag": getattr(self.verify.layout, "tag", None), "outputs": list(self.verify.layout.outputs)},
            "rationale_tokens": getattr(self.verify, "rationale_tokens", None),
            **{"precision": network.precision, "path": network.forward_mode.value},
        }

    def _encode(self, sample: Sample, places: Sequence[Place]) -> Marked | Score:
        text = sample.response_text
        if self.format_gate and (fault := format_fault(text)):
            return Score(0.0, fault)
        try:
            return self.verify.encode(sample.prompt, [text[start:end] for start, end in places], sample.meta)
        except InputError as error:
            return unrendered(self, error)

    def _score(self, found: Verified, places: Sequence[Place], lost: bool) -> Score:
        if not all(0 <= chance <= 1 for chance in [*found.steps, found.final or 0]):
            raise ScoringError(f"{self.name} gave a step no number. Its weights are damaged, or need precision fp32.")
        return Score(
            step_value(found.steps, self.aggregate, found.final),
            parts={"final": found.final} if self.has_final else {},
            spans=tuple(Span(*place, chance) for place, chance in zip(places, found.steps, strict=True)),
            critique="\n\n".join(f"Step {n}: {text}" for n, text in enumerate(found.rationales, 1)) or None,
            truncated=found.is_cut or lost,
        )


def _key(solution: Marked) -> tuple[tuple[int, ...], ...]:
    return (*solution.prompt, *solution.responses[0]), tuple(solution.verdicts)

"""Any reward as a metric of the `evaluate` library."""

import json
from statistics import fmean
from typing import Any

from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.extras import require
from rewardkit.core.loading.specs import load
from rewardkit.core.reward import checked_scores, refuse_comparators
from rewardkit.core.storage.files import to_json
from rewardkit.integrations.foreign import missing_prompt, sample_of

require("evaluate", "evaluate", "rewardkit.integrations.evaluate")

import datasets  # noqa: E402
import evaluate  # noqa: E402

__all__ = ["as_metric"]

_INPUTS = ("predictions", "references", "prompts")


class RewardMetric(evaluate.Metric):
    """A reward's mean. Inputs are stored as JSON, so that each can be text, messages, a number or absent.

    evaluate adds to the docstrings of these methods, so each must have one.
    """

    def __init__(self, reward: Any, **options: Any) -> None:
        self.reward = load(reward)
        refuse_comparators(self.reward, "a metric")
        self._warn_once = WarnOnce()
        super().__init__(**{"keep_in_memory": options.get("num_process", 1) == 1, **options})

    def _info(self) -> Any:
        return evaluate.MetricInfo(
            description=f"The mean of the reward {self.reward.name}.",
            citation="",
            inputs_description="`predictions` are the responses. Give `prompts` and `references` as the reward needs.",
            features=datasets.Features(dict.fromkeys(_INPUTS, datasets.Value("string"))),
        )

    def add_batch(self, *, predictions: Any = None, references: Any = None, prompts: Any = None) -> None:
        """Keep responses for `compute`."""
        columns = [
            [None] * len(predictions) if column is None else column for column in (predictions, references, prompts)
        ]
        if not len(predictions):
            raise InputError("`predictions` holds no response.")
        if any(isinstance(column, str) or len(column) != len(predictions) for column in columns):
            raise InputError("`predictions`, `references` and `prompts` are lists of equal length.")
        super().add_batch(**{name: list(map(to_json, column)) for name, column in zip(_INPUTS, columns, strict=True)})

    def add(self, *, prediction: Any = None, reference: Any = None, prompts: Any = None) -> None:
        """Keep one response."""
        self.add_batch(predictions=[prediction], references=[reference], prompts=[prompts])

    def compute(self, *, predictions: Any = None, references: Any = None, prompts: Any = None) -> Any:
        """Score these responses, and those that were kept."""
        return super().compute(predictions=predictions, references=references, prompts=prompts)

    def _compute(self, **inputs: list[str]) -> dict[str, Any]:
        samples = [
            sample_of(
                missing_prompt(self.reward, "Pass `prompts` too.", self._warn_once) if prompt is None else prompt,
                response,
                {"reference": reference},
            )
            for response, reference, prompt in zip(*(map(json.loads, inputs[name]) for name in _INPUTS), strict=True)
        ]
        scores = checked_scores(self.reward, self.reward.score(samples), len(samples))
        if not (values := [score.value for score in scores if score.value is not None]):
            raise ScoringError(f"{self.reward.name} failed on every response ({scores[0].reason}).")
        return {
            "reward": fmean(values),
            "rewards": [score.value for score in scores],
            "unscored": len(scores) - len(values),
        }


def as_metric(reward: Any, **options: Any) -> RewardMetric:
    """`compute` gives the mean `reward`, all `rewards`, and the count of `unscored`. `options` are evaluate's."""
    return RewardMetric(reward, **options)

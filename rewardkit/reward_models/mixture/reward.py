"""A trained mixture as a reward."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Pairs, Reward, failed_verdict
from rewardkit.core.types import Sample, Score, Verdict
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.reward_models.base import protocol, short_name, unrendered
from rewardkit.reward_models.distance import Distance
from rewardkit.reward_models.mixture.backbone import Backbone, RouterRenderer, Text, response_texts
from rewardkit.reward_models.mixture.columns import text_in
from rewardkit.reward_models.mixture.heads import Heads, Inputs
from rewardkit.reward_models.mixture.items import Layout

_UNREAD = Text((0,))


class MixtureReward(Reward):
    """`value` is the weighted sum of the heads' rewards. `parts` holds each `NAME` and `NAME_weight`."""

    def __init__(
        self,
        source: ModelSource,
        renderer: Renderer,
        backbone: Backbone,
        heads: Heads,
        fixed_weights: list[float] | None,
        context: str | None,
        user: str | int | None,
    ) -> None:
        self.source = source
        self.context = context
        self.user = user
        self.renderer = renderer
        self.backbone = backbone
        self.heads = heads
        self.fixed_weights = fixed_weights
        self.layout = Layout.stored(source.manifest)
        self.router = RouterRenderer(renderer)
        self.name = short_name(source)
        #: The mean and standard deviation in training hold only for the router's weights.
        self.mean, self.scale = (None if fixed_weights else source.manifest[name] for name in ("mean", "scale"))
        self.distance = Distance.stored(source.name, source.manifest)
        self.std_is_distance = self.distance is not None
        self.lacks_std = self.distance is None
        self._users = self.layout.user_numbers()
        self._lock = threading.Lock()
        self._warn_once = WarnOnce()

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        with self._lock, torch.no_grad():
            encoded = list(map(self._encode, samples))
            inputs = [item[0] for item in encoded if not isinstance(item, Score)]
            outputs = iter(self._outputs(inputs) if inputs else ())
        return [item if isinstance(item, Score) else self._score(*next(outputs), item[1]) for item in encoded]

    def compare(self, pairs: Pairs) -> list[Verdict]:
        """The fraction of the population that prefers the first response: a mix of probabilities, as in training."""
        if self.fixed_weights:
            return super().compare(pairs)
        scores = self.score([sample for pair in pairs for sample in pair])
        return [self._verdict(first, second) for first, second in zip(scores[::2], scores[1::2], strict=True)]

    def describe(self) -> dict[str, Any]:
        return {
            **{"name": self.name, **protocol(self.source, self.backbone, self.renderer)},
            **{"heads": self.layout.heads, "head_weights": self.fixed_weights},
            **{"context": self.context, "user": self.user},
        }

    def _win_probability(self, margin: float) -> float:
        return float(expit(margin))

    def _encode(self, sample: Sample) -> tuple[Inputs, bool] | Score:
        """The inputs, and whether any of them was truncated."""
        try:
            example = self.renderer.encode(sample.prompt, [self.renderer.response_of(sample)], sample.meta)
            if self.fixed_weights:
                return Inputs(response_texts(example), _UNREAD), example.is_truncated or example.omits_text
            prompt, context, is_truncated = self.router.encode(sample.prompt, self._context(sample), sample.meta)
        except InputError as error:
            return unrendered(self, error)
        inputs = Inputs(response_texts(example), prompt, context, self._user(sample))
        return inputs, is_truncated or example.is_truncated or example.omits_text

    def _context(self, sample: Sample) -> str | None:
        context = self.context or text_in(sample.meta, self.layout.context_column)
        if self.layout.context_column and not context:
            self._warn_once(
                f"{self.name}: some samples have no `{self.layout.context_column}`, and are routed without one"
            )
        return context

    def _user(self, sample: Sample) -> int:
        user = text_in(sample.meta, self.layout.user_column) if self.user is None else str(self.user)
        if self.layout.user_column and not self._users.get(user):
            column = self.layout.user_column
            self._warn_once(f"{self.name}: some samples have no `{column}` that it knows, and get no per-user bias")
        return self._users.get(user, 0)

    def _outputs(self, inputs: list[Inputs]) -> list[tuple[list[float], list[float], float | None]]:
        """The heads' rewards, their weights, and the `std`."""
        readings, log_weights = self.heads.readings(lambda texts: torch.stack(self.backbone.features(texts)), inputs)
        router_weights = log_weights.double().softmax(-1).tolist()
        weights = [self.fixed_weights] * len(inputs) if self.fixed_weights else router_weights
        stds = self.distance.stds(readings, torch.tensor(weights)) if self.distance else [None] * len(inputs)
        return list(zip(readings[:, : len(self.layout.heads)].tolist(), weights, stds, strict=True))

    def _score(self, rewards: list[float], weights: list[float], std: float | None, truncated: bool) -> Score:
        if not np.isfinite([rewards, weights]).all():
            raise ScoringError(f"{self.name} gave the rewards {rewards}. Its weights are damaged, or need fp32.")
        parts = dict[str, float]()
        value = 0.0
        for name, reward, weight in zip(self.layout.heads, rewards, weights, strict=True):
            parts |= {name: reward, f"{name}_weight": weight}
            value += weight * reward
        return Score(value, std=std, parts=parts, truncated=truncated)

    def _verdict(self, first: Score, second: Score) -> Verdict:
        if first.value is None or second.value is None:
            return failed_verdict(first, second)
        first_parts, second_parts = (np.array(list(score.parts.values())).reshape(-1, 2).T for score in (first, second))
        probabilities = expit(first_parts[0] - second_parts[0])
        weights = (first_parts[1] + second_parts[1]) / 2
        probability = float(np.clip(0.5 + weights @ (probabilities - 0.5), 0, 1))
        parts = dict(zip(self.layout.heads, probabilities.tolist(), strict=True))
        return Verdict(probability, parts=parts, truncated=first.truncated or second.truncated)

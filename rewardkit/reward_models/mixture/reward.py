"""A trained mixture as a reward."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Pairs, Reward, failed_verdict
from rewardkit.core.types import Sample, Score, Verdict
from rewardkit.engine.models.source import ModelSource
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.reward_models.base import protocol, short_name, unrendered
from rewardkit.reward_models.mixture.backbone import Backbone, RouterRenderer, Text, response_texts
from rewardkit.reward_models.mixture.columns import text_in
from rewardkit.reward_models.mixture.heads import Heads, Reading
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
        fixed: list[float] | None,
        context: str | None,
        user: str | int | None,
    ) -> None:
        self.source = source
        self.context = context
        self.user = user
        self.renderer = renderer
        self.backbone = backbone
        self.heads = heads
        self.fixed = fixed
        self.layout = Layout.stored(source.manifest)
        self.router_renderer = RouterRenderer(renderer)
        self.name = short_name(source)
        #: Those of the values in training, which say nothing of other weights.
        self.mean, self.scale = (None if fixed else source.manifest[name] for name in ("mean", "scale"))
        self._users = self.layout.user_numbers()
        self._lock = threading.Lock()
        self._warned = set[str]()

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        with self._lock, torch.no_grad():
            encoded = list(map(self._encode, samples))
            readings = [it[0] for it in encoded if not isinstance(it, Score)]
            outputs = iter(self._outputs(readings) if readings else ())
        return [it if isinstance(it, Score) else self._score(*next(outputs), it[1]) for it in encoded]

    def compare(self, pairs: Pairs) -> list[Verdict]:
        """The share of the population that prefers the first response: a mix of probabilities, as in training."""
        if self.fixed:
            return super().compare(pairs)
        scores = self.score([sample for pair in pairs for sample in pair])
        return [self._verdict(first, second) for first, second in zip(scores[::2], scores[1::2], strict=True)]

    def describe(self) -> dict[str, Any]:
        return {
            **{"name": self.name, **protocol(self.source, self.backbone, self.renderer)},
            **{"heads": self.layout.heads, "head_weights": self.fixed},
            **{"context": self.context, "user": self.user},
        }

    def _win_probability(self, gap: float) -> float:
        return float(expit(gap))

    def _encode(self, sample: Sample) -> tuple[Reading, bool] | Score:
        """What is read, and whether any of it was cut."""
        try:
            example = self.renderer.encode(sample.prompt, [self.renderer.response_of(sample)], sample.meta)
            if self.fixed:
                return Reading(response_texts(example), _UNREAD), example.is_truncated or example.lost
            prompt, context, is_cut = self.router_renderer.encode(sample.prompt, self._context(sample), sample.meta)
        except InputError as error:
            return unrendered(self, error)
        reading = Reading(response_texts(example), prompt, context, self._user(sample))
        return reading, is_cut or example.is_truncated or example.lost

    def _context(self, sample: Sample) -> str | None:
        context = self.context or text_in(sample.meta, self.layout.context_column)
        if self.layout.context_column and not context:
            self._warn_once(f"some samples have no `{self.layout.context_column}`, and are routed without one")
        return context

    def _user(self, sample: Sample) -> int:
        user = text_in(sample.meta, self.layout.user_column) if self.user is None else str(self.user)
        if self.layout.user_column and not self._users.get(user):
            self._warn_once(f"some samples have no `{self.layout.user_column}` that it knows, and get no leaning")
        return self._users.get(user, 0)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning(f"{self.name}: {warning}")

    def _outputs(self, readings: list[Reading]) -> list[tuple[list[float], list[float]]]:
        rewards, log_weights = self.heads.read(lambda texts: torch.stack(self.backbone.features(texts)), readings)
        weights = [self.fixed] * len(readings) if self.fixed else log_weights.double().softmax(-1).tolist()
        return list(zip(rewards[:, 0].tolist(), weights, strict=True))

    def _score(self, rewards: list[float], weights: list[float], truncated: bool) -> Score:
        if not np.isfinite([rewards, weights]).all():
            raise ScoringError(f"{self.name} gave the rewards {rewards}. Its weights are damaged, or need fp32.")
        parts = dict[str, float]()
        value = 0.0
        for name, reward, weight in zip(self.layout.heads, rewards, weights, strict=True):
            parts |= {name: reward, f"{name}_weight": weight}
            value += weight * reward
        return Score(value, parts=parts, truncated=truncated)

    def _verdict(self, first: Score, second: Score) -> Verdict:
        if first.value is None or second.value is None:
            return failed_verdict(first, second)
        one, other = (np.array(list(it.parts.values())).reshape(-1, 2).T for it in (first, second))
        chances = expit(one[0] - other[0])
        weights = (one[1] + other[1]) / 2
        chance = float(np.clip(0.5 + weights @ (chances - 0.5), 0, 1))
        parts = dict(zip(self.layout.heads, chances.tolist(), strict=True))
        return Verdict(chance, parts=parts, truncated=first.truncated or second.truncated)

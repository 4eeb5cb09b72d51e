"""What the rewards that are one model have in common."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePath
from typing import Any, TypeVar

from rewardkit.core.errors import InputError, ScoringError, TemplateError
from rewardkit.core.margins import sigmoid
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import Network
from rewardkit.engine.templates.options import DEFAULT_OPTIONS, KWARGS
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import Renderer

E = TypeVar("E", bound=Example)
R = TypeVar("R")


def short_name(source: ModelSource) -> str:
    return PurePath(source.name).name or "model"


def protocol(source: ModelSource, network: Network | None, renderer: Renderer) -> dict[str, Any]:
    """How a model's input is rendered and run, for `describe`."""
    return {
        **{"model": source.name, "revision": source.revision},
        "input": renderer.input or ("chat template" if renderer.chat else "text"),
        "template": f"{digest(source.tokenizer.chat_template):016x}" if renderer.chat else None,
        "max_length": renderer.max_length,
        **(renderer.options.for_manifest() if renderer.options != DEFAULT_OPTIONS else {}),
        **({"precision": network.precision, "path": network.forward_mode.value} if network else {}),
    }


def _key(example: Example) -> Hashable:
    return (len(example.prompt), *example.prompt, *chain(*example.responses))


def deduplicated(
    compute: Callable[[list[E]], Sequence[R]], examples: Sequence[E], key: Callable[[E], Hashable] = _key
) -> Iterator[R]:
    """`compute`'s result for each example. Equal ones are computed once, so that rounding cannot break their tie."""
    distinct = {key(example): example for example in examples}
    results = dict(zip(distinct, compute(list(distinct.values())), strict=True))
    return (results[key(example)] for example in examples)


def unrendered(reward: Reward, error: InputError) -> Score:
    """The score of a sample that could not be rendered. A template's fault would recur, so it stops the command."""
    if isinstance(error, TemplateError):
        raise ScoringError(f"{reward.name}: {error}") from error
    return Score(None, str(error), response_fault=True)


class RenderedReward(Reward):
    """A reward that scores tokens, here or on a server. The margin between two values is in log-odds."""

    reads = ("tools", KWARGS)
    lacks_std = True

    def __init__(self, source: ModelSource, renderer: Renderer) -> None:
        self.source = source
        self.renderer = renderer
        self.name = short_name(source)
        self._lock = threading.Lock()
        #: The mean and standard deviation of its rewards in training, where they are known.
        self.mean: float | None = source.manifest.get("mean")
        self.scale: float | None = source.manifest.get("scale")

    @abstractmethod
    def _scores(self, examples: list[Example]) -> list[Score]:
        """Each example has one response."""

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        with self._lock:
            encoded = list(map(self._encode, samples))
            scores = deduplicated(self._scores, [item for item in encoded if isinstance(item, Example)])
        return [_with_truncation(next(scores), item) if isinstance(item, Example) else item for item in encoded]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **protocol(self.source, None, self.renderer)}

    def _win_probability(self, margin: float) -> float:
        # A regression model's margin is in its ratings' units, of which `margin_scale` make one of log-odds.
        return sigmoid(margin / self.source.manifest.get("margin_scale", 1.0))

    def _encode(self, sample: Sample) -> Example | Score:
        try:
            return self.renderer.encode(sample.prompt, [self.renderer.response_of(sample)], sample.meta)
        except InputError as error:
            return unrendered(self, error)


class ModelReward(RenderedReward):
    def __init__(self, source: ModelSource, network: Network, renderer: Renderer) -> None:
        super().__init__(source, renderer)
        self.network = network

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **protocol(self.source, self.network, self.renderer)}


def _with_truncation(score: Score, example: Example) -> Score:
    return replace(score, truncated=score.truncated or example.is_truncated or example.omits_text)

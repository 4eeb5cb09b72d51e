"""A verifier is one class: its fields are its options, and `check` is its rule."""

from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin, Spec
from rewardkit.core.reasoning import opens_reasoning, split_continuation
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score


class Verifier(Spec):
    #: Its `type` in a spec.
    kind: ClassVar[str]

    @abstractmethod
    def check(self, sample: Sample) -> Score:
        """Score one response. A bad response gets a low value with a `reason`. For a bad row, raise InputError."""

    def bounds(self) -> tuple[float, float] | None:
        return 0.0, 1.0

    def threads(self) -> int:
        """How many responses to check at once. More than one helps only where `check` waits for another process."""
        return 1

    def builder(self, origin: Origin) -> Builder:
        return lambda: Rule(self)


class Rule(Reward):
    """A verifier as a reward."""

    def __init__(self, verifier: Verifier) -> None:
        self.name = verifier.kind
        self.bounds = verifier.bounds()
        self.verifier = verifier

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        if (threads := self.verifier.threads()) == 1:
            return list(map(self._score_one, samples))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(self._score_one, samples))

    def _score_one(self, sample: Sample) -> Score:
        try:
            return self.verifier.check(_with_parsed_reasoning(sample))
        except InputError as error:
            return Score(None, str(error))

    def describe(self) -> dict[str, Any]:
        return self.verifier.plain() | {"name": self.name}

    def _shown_options(self) -> dict[str, Any]:
        renamed = {} if self.name == self.verifier.kind else {"type": self.verifier.kind}
        hidden = {"name", "run", "build"}  # a shell command may hold a key
        return renamed | self.verifier.model_dump(exclude=hidden, exclude_defaults=True, by_alias=True)


def _with_parsed_reasoning(sample: Sample) -> Sample:
    """Parse the response as a continuation of a plain-text prompt, which may have opened the reasoning."""
    if sample.parsed or not isinstance(sample.prompt, str) or not isinstance(sample.response, str):
        return sample
    if opens_reasoning(sample.response):
        return sample  # the prompt only mentioned the tag
    return replace(sample, parsed=split_continuation(sample.prompt, sample.response))

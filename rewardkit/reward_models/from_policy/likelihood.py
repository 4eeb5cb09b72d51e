"""How much a response's reasoning raises the probability of the reference answer (RLPR, arXiv 2506.18254)."""

import os.path
import re
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.settings import LONGEST_FOR_REWARDS
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.responses import by_response
from rewardkit.reward_models.base import deduplicated, unrendered
from rewardkit.reward_models.from_policy.frozen_policy import FrozenPolicySpec
from rewardkit.verifiers.references import NO_REFERENCE, reference_of, short_answer

# In order of trust. Those that prose can also hold count only in the last line.
_ANSWER_MARKS = (
    r"<answer>",
    r"</think>",
    r"(?:\$?\\boxed|####|\b(?:the )?(?:final )?answer(?: is\b|:)|^A:)(?=.*\s*\Z)",
)


def reasoning_of(text: str) -> str:
    """A response up to its own answer, whose place the reference takes."""
    for mark in _ANSWER_MARKS:
        if match := re.search(mark, text, re.IGNORECASE | re.MULTILINE):
            text = text[: match.start()]
            break
    return re.sub(r"</?think>", "", text).strip()


def _reasoning(sample: Sample) -> str:
    """Tags of another family, and a reasoning field, read as `<think>` does."""
    is_marked = sample.reasoning is not None and "</think>" not in sample.response_text
    return reasoning_of(f"{sample.reasoning}</think>" if is_marked else sample.response_text)


class Likelihood(Reward):
    bounds = (0.0, 1.0)

    def __init__(self, spec: "LikelihoodSpec", name: str, network: Policy, renderer: PolicyRenderer) -> None:
        self.name = "likelihood"
        self.spec = spec
        self.model_name = name
        self.network = network
        self.renderer = renderer
        self._lock = threading.Lock()

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        with self._lock:
            encoded = list(map(self._encode, samples))
            examples = [example for pair in encoded if isinstance(pair, list) for example in pair]
            # The text with no reasoning is the same for a whole group.
            probabilities = deduplicated(partial(self.network.infer, self._mean_probabilities), examples)
        return [
            _gain(next(probabilities), next(probabilities), item[0].omits_text) if isinstance(item, list) else item
            for item in encoded
        ]

    def describe(self) -> dict[str, Any]:
        return {
            **{"name": self.name, "model": self.model_name, "cue": self.spec.cue},
            **{"max_length": self.renderer.max_length, "precision": self.network.precision},
        }

    def _encode(self, sample: Sample) -> list[Example] | Score:
        if (reference := reference_of(sample)) is None:
            return Score(None, NO_REFERENCE)
        if isinstance(reference, list | tuple | dict):
            return Score(None, "the reference is a list or an object. Give one answer, as text")
        try:
            examples = [self._example(sample, text, short_answer(reference)) for text in (_reasoning(sample), "")]
        except InputError as error:
            return unrendered(self, error)
        if examples[0].tokens > self.renderer.max_length:
            reason = f"with its reference, the response has {examples[0].tokens} tokens, more than max_length"
            return Score(None, reason, response_fault=True)
        return examples

    def _example(self, sample: Sample, reasoning: str, reference: str) -> Example:
        """Only the reference's own tokens are read, without a stop token."""
        lead = f"{reasoning}\n{self.spec.cue}"
        lead = lead.lstrip() if self.renderer.chat else f"\n{lead.lstrip()}"
        example = self.renderer.render(sample.prompt, [lead, f"{lead} {reference}"], sample.meta)
        seam = len(os.path.commonprefix(example.responses))
        ids = example.responses[1]
        return Example(example.prompt + ids[:seam], [ids[seam:-1]], omits_text=example.omits_text)

    def _mean_probabilities(self, examples: list[Example]) -> list[float]:
        return [float(logprobs.exp().mean()) for logprobs in by_response(self.network(examples), examples)]


def _gain(reasoned: float, direct: float, omits_text: bool) -> Score:
    parts = {"with_reasoning": reasoned, "without_reasoning": direct}
    # max returns a NaN only as its first argument, and a NaN must not become a reward of 0.
    return Score(max(reasoned - direct, 0.0), parts=parts, truncated=omits_text)


class LikelihoodSpec(FrozenPolicySpec):
    """How much a response's reasoning raises the probability of the reference answer (RLPR)."""

    model: Any = Field(description="The language model's folder or hub id.")
    cue: str = Field("The answer is", min_length=1, description="The text that comes just before the reference answer.")

    def builder(self, origin: Origin) -> Builder:
        source = self.source(self.model, origin, self.tokenizer)
        max_length = source.max_length(self.max_length, LONGEST_FOR_REWARDS)
        renderer = renderer_for(source, max_length, source.uses_chat_template(self))
        return lambda: Likelihood(self, source.name, self.open(source, max_length), renderer)

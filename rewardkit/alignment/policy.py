"""Opening a policy, and having it answer prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

from rewardkit.core.errors import GenerationError
from rewardkit.core.reasoning import Reasoned
from rewardkit.core.types import Sample, as_text
from rewardkit.engine.models.export import teach_stops
from rewardkit.engine.models.language_model import load_language_model
from rewardkit.engine.models.networks import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.training.setup import Setup
from rewardkit.generation.generator import Completion, Generator, Request, Sampling


class RngStream(IntEnum):
    """Part of a seed, so that each use of randomness has a stream of its own."""

    TRAINING = 1
    EVALUATION = 2
    MINIBATCHES = 3
    FILTER = 4
    RIVALS = 5


def open_policy(setup: Setup, renderer: PolicyRenderer) -> Policy:
    policy = Policy(load_language_model(setup.source), setup.precision)
    teach_stops(policy.model, renderer.stop_ids, renderer.tokenizer.bos_token_id)
    setup.ready("policy", policy)
    return policy


def policy_manifest(setup: Setup) -> dict[str, Any]:
    """A judge that is trained further is still a judge, with the same prompt."""
    judge = setup.source.manifest.get("judge")
    return setup.manifest("judge") | {"judge": judge} if judge else setup.manifest("policy")


@dataclass(frozen=True)
class Response:
    completion: Completion
    text: str
    parsed: Reasoned | None

    def as_sample(self, prompt: EncodedRow) -> Sample:
        sampled = self.completion
        return replace(
            prompt.row.sample(self.text), finished=sampled.finished, tokens=len(sampled.ids), parsed=self.parsed
        )


class Writer:
    """Samples responses, shared out over the processes."""

    def __init__(self, setup: Setup, generator: Generator, renderer: PolicyRenderer, sampling: Sampling) -> None:
        self.distributed = setup.distributed
        self.seed = setup.settings.seed
        self.renderer = renderer
        self.sampling = sampling
        self.generator = generator

    def write(
        self, prompts: Sequence[EncodedRow], count: int, stream: RngStream, turn: int = 0
    ) -> list[list[Response]]:
        requests = [Request(p.example.prompt, count, (self.seed, stream, turn, n)) for n, p in enumerate(prompts)]
        if not requests:
            return []
        with self.generator.awake():
            generate = partial(self.generator.generate, sampling=self.sampling)
            groups = self.distributed.map(generate, requests, self.generator.team)
        for prompt, group in zip(prompts, groups, strict=True):
            if failure := next((one.failure for one in group if one.failure), None):
                raise GenerationError(f"{prompt.row.where}: {failure}")
        return [[self._response(prompt, one) for one in group] for prompt, group in zip(prompts, groups, strict=True)]

    def sample_of(self, prompt: EncodedRow, text: str) -> Sample:
        """For a response of which only the text was kept."""
        return replace(prompt.row.sample(text), parsed=self.renderer.parse(prompt.example.prompt, text))

    def _response(self, prompt: EncodedRow, completion: Completion) -> Response:
        text = self.renderer.decode(prompt.row.prompt, prompt.example.prompt, completion.ids)
        return Response(completion, text, self.renderer.parse(prompt.example.prompt, text))

    def first_responses(self, prompts: Sequence[EncodedRow]) -> list[str]:
        return [response.text for [response] in self.write(prompts, 1, RngStream.EVALUATION)]


def before_and_after(
    prompts: Sequence[EncodedRow], before: Sequence[str], after: Sequence[str]
) -> list[dict[str, Any]]:
    return [
        {"Prompt": as_text(prompt.row.prompt, "user"), "Before": old, "After": new}
        for prompt, old, new in zip(prompts, before, after, strict=False)
    ]

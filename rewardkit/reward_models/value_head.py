"""A value head that `align` trained, as a reward: the value of a response's prefix after each of its steps."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reasoning import THINK
from rewardkit.core.reward import Reward
from rewardkit.core.steps import steps_of
from rewardkit.core.types import Content, Sample, Score, Span, is_one_turn
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.engine.distributed.placement import placement_of
from rewardkit.engine.models.loading.language_model import load_language_model, renderer_for
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights
from rewardkit.engine.models.multimodal import without_head
from rewardkit.engine.models.value_head import Critic, ValueHead
from rewardkit.engine.settings import LONGEST_FOR_REWARDS
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.rendering import plain_ids
from rewardkit.engine.tokens.responses import by_response
from rewardkit.engine.tokens.spans import last_tokens
from rewardkit.reward_models.base import RenderedReward, deduplicated, protocol, short_name, unrendered
from rewardkit.reward_models.process.settings import Separator
from rewardkit.reward_models.spec import RunsAModel

#: Not named .safetensors: vLLM would take it for the policy's own weights.
FILE = "value_head.tensors"


@dataclass(frozen=True)
class SteppedResponse(Example):
    """A prompt and one response. A stand-in token follows it, before which the value of all of it is read."""

    #: For each step, how many of the response's tokens there are up to its end.
    step_ends: Sequence[int] = ()


def encode_steps(renderer: PolicyRenderer, sample: Sample, separator: str) -> SteppedResponse:
    """As the policy would have written it. It is never truncated: its value would be another text's."""
    if not is_one_turn(sample.response):
        raise InputError("a value head reads a response of one turn. Move the earlier turns into the prompt.")
    example = renderer.render(sample.prompt, [_as_sampled(renderer, sample)], sample.meta)
    example = example if sample.finished else renderer.left_open(example, [0])
    start = example.response_masks[0].index(True)
    prompt = example.prompt + example.responses[0][:start]
    ids = example.responses[0][start:]
    decode = partial(renderer.decode, sample.prompt, prompt)
    ends = _ends_in(decode(ids), sample.response_text, [end for _, end in steps_of(sample, separator)])
    step_ends = [last + 1 for last in last_tokens([Span(0, end, 0.0) for end in ends], ids, decode)]
    return SteppedResponse(prompt, [[*ids, 0]], omits_text=example.omits_text, step_ends=step_ends)


def _as_sampled(renderer: PolicyRenderer, sample: Sample) -> Content:
    """After a prompt that opens the reasoning, an unfinished text with no tags is reasoning, and not an answer."""
    response = sample.response
    if sample.finished or not isinstance(response, str) or not renderer.reasons:
        return response
    tags = renderer.template.reasoning_format or THINK
    parsed = renderer.parse(renderer.render(sample.prompt, [], sample.meta).prompt, response)
    is_open = parsed is not None and not parsed.is_closed
    has_tags = tags.opening_tag in response or tags.closing_tag in response
    return tags.opening_tag + response if is_open and not has_tags else response


def _ends_in(rendered_text: str, text: str, ends: list[int]) -> list[int]:
    """A template may add a beginning and change blank space. So a place is known by the other characters after it."""
    tails = ["".join(text[end:].split()) for end in ends]
    visible = [index for index, character in enumerate(rendered_text) if not character.isspace()]
    if tails and not (len(visible) > len(tails[0]) and "".join(rendered_text.split()).endswith(tails[0])):
        raise InputError("the chat template or the tokenizer changes the response's text, so its steps cannot be found")
    return [visible[-1 - len(tail)] + 1 for tail in tails]


def load_trunk(source: ModelSource) -> Any:
    if source.manifest.get("kind") != "value-head":
        return without_head(load_language_model(source))
    trunk, fresh = source.load("")
    refuse_missing_weights(source, fresh, "Check the model's files.")
    return trunk


def load_head(source: ModelSource) -> ValueHead:
    file = Path(source.name, FILE)
    head = ValueHead(source.manifest["value_head"]["width"])
    try:
        head.load_state_dict(load_file(file))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"cannot read {file} ({first_line(error)}). Copy it again from the run.") from error
    return head


class ValueHeadReward(Reward):
    """`spans` holds the value after each step, and `value` is the last of them. A later step changes no earlier one."""

    reads = RenderedReward.reads
    lacks_std = True

    def __init__(self, source: ModelSource, critic: Critic, renderer: PolicyRenderer, head: Mapping[str, Any]) -> None:
        self.source = source
        self.network = critic
        self.renderer = renderer
        self.name = short_name(source)
        self._lock = threading.Lock()
        self.separator = head["separator"]
        self.step_closing = next((text for text in ("\n", "\n\n") if re.fullmatch(self.separator, text)), "")
        self.bounds = (0.0, 1.0) if head["probabilities"] else None

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **protocol(self.source, self.network, self.renderer), "separator": self.separator}

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        with self._lock:
            encoded = list(map(self._encode, samples))
            examples = [item for item in encoded if isinstance(item, Example)]
            values = deduplicated(partial(self.network.infer, self._values), examples)
        return [
            self._score(sample, item, next(values)) if isinstance(item, SteppedResponse) else item
            for sample, item in zip(samples, encoded, strict=True)
        ]

    def _encode(self, sample: Sample) -> SteppedResponse | Score:
        try:
            example = encode_steps(self.renderer, sample, self.separator)
        except InputError as error:
            return unrendered(self, error)
        if example.tokens - 1 > (limit := self.renderer.max_length):
            return Score(
                None, f"it has {example.tokens - 1:,} tokens, more than max_length ({limit:,})", response_fault=True
            )
        return example if sample.finished else self._closed(example)

    def _closed(self, prefix: SteppedResponse) -> SteppedResponse:
        """In Qwen and Llama 3 a full stop and the line breaks after it are one token, at which a step was trained."""
        tokenizer = self.renderer.tokenizer
        [ids] = prefix.responses
        last = tokenizer.decode(ids[-2:-1])
        merged = plain_ids(tokenizer, last + self.step_closing)
        if len(merged) > 1 or not last[-1:].strip() or tokenizer.decode(merged) != last + self.step_closing:
            return prefix
        return replace(prefix, responses=[[*ids[:-2], *merged, 0]])

    def _values(self, examples: list[Example]) -> list[list[float]]:
        values = self.network(examples).double()
        return [part.tolist() for part in by_response(values.sigmoid() if self.bounds else values, examples)]

    def _score(self, sample: Sample, example: SteppedResponse, values: list[float]) -> Score:
        """With no steps, the value is that of the prompt alone."""
        places = zip(steps_of(sample, self.separator), example.step_ends, strict=True)
        spans = tuple(Span(*place, values[end]) for place, end in places)
        value = spans[-1].reward if spans else values[0]
        return Score(value, parts={"prompt": values[0]}, spans=spans, truncated=example.omits_text)


class ValueHeadSpec(RunsAModel):
    """A value model that was trained beside a policy, used as a reward."""

    path: Any = Field(description="The folder that the training run named as `Value model`.")
    separator: Separator | None = Field(
        None, description="The regular expression that splits a response into steps, by default as in training."
    )

    def builder(self, origin: Origin) -> Builder:
        source = self.source(self.path, origin)
        if "value_head" not in source.manifest:
            raise InputError(f"{source.name} has no value head. Give the folder that its run named as `Value model`.")
        head = source.manifest["value_head"] | self.model_dump(include={"separator"}, exclude_none=True)
        max_length = source.max_length(self.max_length or source.manifest["max_length"], LONGEST_FOR_REWARDS)
        renderer = renderer_for(source, max_length, source.uses_chat_template(self))

        def build() -> Reward:
            critic = Critic(
                load_trunk(source), resolve_precision(self.precision, device_of(source.device)), load_head(source)
            )
            critic.requires_grad_(False).budget_override = self.micro_batch_tokens
            placement_of(source).checked(critic, max_length)
            return ValueHeadReward(source, critic, renderer, head)

        return build

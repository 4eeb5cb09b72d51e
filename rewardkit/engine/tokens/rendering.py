"""From prompts and responses to token ids. Training, scoring and rollouts all come through here."""

import os.path
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import wraps
from typing import Any, Literal, TypeVar

from rewardkit.core.errors import InputError
from rewardkit.core.messages import without_reasoning
from rewardkit.core.reasoning import opens_reasoning
from rewardkit.core.types import Content, Message, Sample, as_messages, as_text
from rewardkit.engine.templates.chat_template import IS_ANSWER, ChatTemplate, Context
from rewardkit.engine.templates.coverage import check_reasoning_is_shown, check_tools_are_shown
from rewardkit.engine.templates.options import DEFAULT_OPTIONS, TemplateOptions
from rewardkit.engine.tokens.cache import cached
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.preference import limits
from rewardkit.preference.layouts.columns import tools_of

R = TypeVar("R", bound="Renderer")
Meta = Mapping[str, Any]
EncoderInput = Literal["pair", "joined", "response"]
#: Tokens kept beyond `max_length` at each end of an abridged text, as those beside a cut may come out otherwise.
_SPARE_TOKENS = 64


class Renderer(ABC):
    opening: Ids  # what every text starts with, and keeps when its prompt is truncated
    closing: Ids  # what a truncated response must still end with
    chat = False  # whether a chat template is in use
    input: EncoderInput | None = None
    marks_response = False  # whether the model takes token types
    _abridges = False

    def __init__(self, tokenizer: Any, max_length: int, options: TemplateOptions) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.options = options

    @abstractmethod
    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        """The ids, however many there are."""

    def encode(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        return self.fit(self.abridged(prompt, responses, meta))

    def abridged(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        """As `render`, without the middle of a very long prompt or response. `fit` makes the same of both."""
        renderer = copy(self)
        renderer._abridges = True
        return renderer.render(prompt, responses, meta)

    def after_prefix(self, prefix: str, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        """As `abridged`, for responses that begin with `prefix`. A reward model reads them whole."""
        return self.abridged(prompt, responses, meta)

    def fit(self, example: Example) -> Example:
        """Too long a text loses the start of its prompt, down to half the limit, and then the ends of its responses."""
        longest = max(map(len, example.responses), default=0)
        if len(example.prompt) + longest <= self.max_length:
            return example
        prompt = self._cut_prompt(example.prompt, max(self.max_length // 2, self.max_length - longest))
        room = self.max_length - len(prompt)
        body_length = max(0, room - len(self.closing))
        responses = [
            response if len(response) <= room else (response[:body_length] + self.closing)[-room:]
            for response in example.responses
        ]
        loss_mask = example.loss_mask and [mask[:room] for mask in example.loss_mask]
        return replace(example, prompt=prompt, responses=responses, loss_mask=loss_mask, is_truncated=True)

    def with_last_of_prompt(self, example: Example, limit: int) -> Example:
        prompt = self._cut_prompt(example.prompt, max(limit, len(self.opening) + 1))
        return replace(example, prompt=prompt, is_truncated=example.is_truncated or prompt != example.prompt)

    def left_open(self, example: Example, responses: Sequence[int]) -> Example:
        """The same example, where the `responses` at these indices were truncated when they were sampled."""
        return example

    def response_of(self, sample: Sample) -> Content:
        """A sampled response's reasoning is marked in its policy's way, which this model may not know."""
        if self.options.show_reasoning is False and sample.parsed:
            turn = {"role": "assistant", "content": sample.parsed.answer, IS_ANSWER: True}
            return [turn] if self.chat else sample.answer
        return sample.response

    def visible(self, content: Content, role: str) -> Content:
        """What the model may read of a prompt or response: no reasoning, if it was trained without."""
        if self.options.show_reasoning is not False or (isinstance(content, str) and role == "user"):
            return content
        if isinstance(content, str) and not self.chat:
            return content
        return [self._answer_of(message) for message in as_messages(content, role)]

    def cache_key(self) -> list[Any]:
        """All that its tokens depend on, besides its tokenizer and the text. `template` is made from the rest."""
        state = {name: value for name, value in vars(self).items() if name not in ("tokenizer", "template")}
        state["options"] = self.options.for_manifest()
        if "strftime_now" not in str(self.tokenizer.chat_template):  # or no entry would outlast the day
            del state["options"]["template_date"]
        return [type(self).__name__, state]

    def _answer_of(self, message: Message) -> Message:
        return without_reasoning(message)

    def _leaves_out_tools(self, meta: Meta) -> bool:
        """With no chat template, calls are read as text, but the tools' definitions have no place."""
        return self.options.show_reasoning is not None and tools_of(meta) is not None

    def _cut_prompt(self, prompt: Ids, limit: int) -> Ids:
        return prompt if len(prompt) <= limit else prompt[: len(self.opening)] + prompt[len(self.opening) - limit :]

    def _ends_of(self, text: str) -> str:
        """When abridging, a long text's start and end, each with more tokens than `max_length`."""
        needed = self.max_length + _SPARE_TOKENS
        size = 8 * needed
        while self._abridges and 4 * size < len(text):
            start = text[:size]
            end = text[-size:]
            if all(len(self._text_ids(piece)) >= needed for piece in (start, end)):
                return f"{start} {end}"
            size *= 4
        return text

    def _text_ids(self, text: str) -> Ids:
        return self._ids(text)

    def _ids(self, text: str, **options: Any) -> Ids:
        # A file's rows are refused sooner. This is for requests and samples, with room for a template's own text.
        if (size := limits.size_of(text)) > 2 * limits.MAX_TEXT_BYTES:
            raise InputError(
                f"a text of {size:,} bytes is too large to tokenise. Shorten it to {limits.MAX_TEXT_BYTES / 1e6:g} MB."
            )
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


def plain_ids(tokenizer: Any, text: str) -> Ids:
    """The ids of a text alone. A special token that it spells out stays text."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return cached(tokenizer, lambda: text, lambda: tokenizer(text, **options)["input_ids"])


def through_cache(render: Callable[[R, Content, Sequence[Content], Meta], Example]) -> Callable[..., Example]:
    """For a renderer's `render`. A subclass from outside this package is not cached, as its code may change unseen."""

    @wraps(render)
    def cached_render(renderer: R, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        if not type(renderer).__module__.startswith("rewardkit."):
            return render(renderer, prompt, responses, meta)
        fields = cached(
            renderer.tokenizer,
            lambda: [render.__qualname__, renderer.cache_key(), prompt, list(responses), meta],
            lambda: vars(render(renderer, prompt, responses, meta)),
        )
        return Example(**fields)

    return cached_render


def _at_seam(prompt: Ids, texts: Iterable[Ids]) -> Example:
    """A token that spans the end of the prompt and the start of a response belongs to the responses."""
    # Only what follows the prompt is kept of each text, as a long prompt may have a thousand responses.
    parts = [(shared := len(os.path.commonprefix([prompt, text])), text[shared:]) for text in texts]
    seam = min((shared for shared, _ in parts), default=len(prompt))
    return Example(prompt[:seam], [prompt[seam:shared] + rest for shared, rest in parts])


class EncoderRenderer(Renderer):
    """As a tokenizer would encode `(prompt, response)`, `prompt + response`, or the response alone."""

    def __init__(
        self, tokenizer: Any, max_length: int, input: EncoderInput, options: TemplateOptions = DEFAULT_OPTIONS
    ) -> None:
        super().__init__(tokenizer, max_length, options)
        self.input = input
        probe = tokenizer("a", "b" if input == "pair" else None, return_special_tokens_mask=True)
        ids = probe["input_ids"]
        words = [index for index, special in enumerate(probe["special_tokens_mask"]) if not special]
        self.opening = ids[: words[0]]
        self.closing = ids[words[-1] + 1 :]
        self.separator = [ids[index] for index in range(words[0], words[-1]) if index not in words]
        self.marks_response = 1 in probe.get("token_type_ids", ())

    @through_cache
    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        context = "" if self.input == "response" else self._ends_of(as_text(self.visible(prompt, "user"), "user"))
        texts = [self._ends_of(as_text(self.visible(response, "assistant"), "assistant")) for response in responses]
        if self.input == "joined":
            context += "" if isinstance(prompt, str) else "\n\n"
            parts = _at_seam(self._ids(context), (self._ids(context + text) for text in texts))
        else:
            parts = Example(self._ids(context) + self.separator, [self._ids(text) for text in texts])
        return Example(
            self.opening + parts.prompt,
            [response + self.closing for response in parts.responses],
            omits_text=self._leaves_out_tools(meta),
        )

    def _ids(self, text: str, **options: Any) -> Ids:
        return super()._ids(text, split_special_tokens=True)


class DecoderRenderer(Renderer):
    """With a chat template, plain text is a turn of the chat. Without one, a response continues its prompt."""

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        chat_template: bool,
        options: TemplateOptions = DEFAULT_OPTIONS,
        control_ids: Sequence[int] = (),
    ) -> None:
        """A message that spells out a special token, or one of `control_ids`, has it encoded as plain text."""
        super().__init__(tokenizer, max_length, options)
        self.chat = chat_template and bool(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder
        controls = {token.content for id, token in added.items() if token.special or id in control_ids}
        self.template = ChatTemplate(
            tokenizer, options, [*controls, *tokenizer.all_special_tokens], self._reads_as_given
        )
        probe = self._text("a", "zzz", {})
        bos = [tokenizer.bos_token_id]
        self._adds_bos = tokenizer("a")["input_ids"][:1] == bos
        self.opening = bos if self._text_ids(probe)[:1] == bos else []
        self.closing = self._ids(probe.rpartition("zzz")[2])

    @through_cache
    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        prompt = self.visible(prompt, "user")
        responses = [self.visible(response, "assistant") for response in responses]
        texts = [self._text(prompt, response, meta) for response in [None, *responses]]
        ids = map(self._text_ids, self._shortened(texts))
        prompt_ids = next(ids)
        omits_text = any(
            self._leaves_out(prompt, response, text)
            for response, text in zip(responses or [[]], texts[bool(responses) :], strict=True)
        )
        omits_tools = not self.chat and self._leaves_out_tools(meta)
        return replace(_at_seam(prompt_ids, ids), omits_text=omits_text or omits_tools)

    @property
    def _reads_as_given(self) -> bool:
        return self.options.show_reasoning is None

    def _answer_of(self, message: Message) -> Message:
        """Reasoning inside the text goes too, if this template knows of it and the text opens with it."""
        content = message.get("content") or ""
        if not self.chat or message["role"] != "assistant":
            return without_reasoning(message)
        reasoning_format = self.template.reasoning_format
        if reasoning_format and (reasoning_format.opens(content) or opens_reasoning(content)):
            content = self.template.parts(message).answer
        return without_reasoning(message) | {"content": content, IS_ANSWER: True}

    def _shortened(self, texts: list[str]) -> Iterable[str]:
        """Texts are abridged once rendered, as a template may act on what lies in their middle, such as </think>."""
        if not self._abridges or max(map(len, texts)) <= self.max_length:
            return texts
        shared = os.path.commonprefix(texts)
        opening = self._ends_of(shared)
        return (opening + self._ends_of(text[len(shared) :]) for text in texts)

    def _start(self) -> Ids:
        """What stands before a text when nothing else does."""
        return [self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id]

    def _text(self, prompt: Content, response: Content | None, meta: Meta) -> str:
        if not self.chat:
            continuation = "" if response is None else as_text(response, "assistant")
            if isinstance(prompt, str):
                return prompt + continuation
            return f"{as_text(prompt, implied_role='')}\n\nAssistant:{continuation and ' ' + continuation}"
        response_turns = [] if response is None else as_messages(response, "assistant")
        messages = as_messages(prompt, "user") + response_turns
        context = Context.of_row(meta)
        check_tools_are_shown(self.template, messages, context)
        text = self.template.render(messages, context, prompts=response is None)
        if self.options.show_reasoning:
            check_reasoning_is_shown(self.template, response_turns, text)
        return text

    def _text_ids(self, text: str) -> Ids:
        ids = self._rendered_ids(text)
        bos = self.tokenizer.bos_token_id
        return [bos, *ids] if self._adds_bos and ids[:1] != [bos] else ids

    def _rendered_ids(self, text: str) -> Ids:
        ids: Ids = []
        for piece, is_quoted in self.template.quoting.pieces(text) if self.chat else [(text, False)]:
            ids += self._spelt_out(piece) if is_quoted else self._ids(piece)
        return ids

    def _spelt_out(self, token: str) -> Ids:
        ids = self._ids(token, split_special_tokens=True)
        # That splits only tokens that are marked as special, and not those in a SentencePiece model's own vocabulary.
        is_split = len(token) == 1 or token not in self.tokenizer.convert_ids_to_tokens(ids)
        return ids if is_split else self._ids(token[:1]) + self._ids(token[1:])

    def _leaves_out(self, prompt: Content, response: Content, text: str) -> bool:
        """Whether some message's text is missing. Templates drop the reasoning of earlier turns by design."""
        if not self.chat:
            return False
        history = [
            {"role": "assistant", "content": self.template.parts(message).answer}
            if message["role"] == "assistant"
            else message
            for message in as_messages(prompt, "user")
        ]
        messages = [message for message in history + as_messages(response, "assistant") if message["role"] != "tool"]
        parts = (message.get(name) or "" for message in messages for name in ("content", "reasoning_content"))
        return not self.template.shows(text, parts)


class ScorerRenderer(DecoderRenderer):
    """For a decoder that is read at its last token: the one that the stock classifier reads."""

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        chat_template: bool,
        pad_id: int | None,
        options: TemplateOptions = DEFAULT_OPTIONS,
    ) -> None:
        super().__init__(tokenizer, max_length, chat_template, options)
        self.pad_id = pad_id
        self.closing = self._unpadded(self.closing)

    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        example = super().render(prompt, responses, meta)
        ids = [self._unpadded(response) for response in example.responses]
        return replace(
            example, responses=[response if response or example.prompt else self._start() for response in ids]
        )

    def _unpadded(self, ids: Ids) -> Ids:
        while ids and ids[-1] == self.pad_id:
            ids = ids[:-1]
        return ids

"""Token ids for a model that writes. Each assistant turn is learnt after the prompt that it would be sampled from."""

import os.path
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rewardkit.core.errors import InputError, TemplateError
from rewardkit.core.reasoning import THINK, ParsedResponse
from rewardkit.core.types import Content, Message, as_messages, as_text, is_one_turn
from rewardkit.engine.templates.chat_template import ANSWER, REASONING, USER, ChatTemplate, Context
from rewardkit.engine.templates.coverage import check_tools_are_shown
from rewardkit.engine.templates.options import DEFAULT_OPTIONS, TemplateOptions
from rewardkit.engine.templates.stops import Stops, find_stops
from rewardkit.engine.templates.turns import Turn, prefill_of, sampled_turn
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.engine.tokens.rendering import DecoderRenderer, Meta, through_cache
from rewardkit.preference.layouts.columns import tools_of

#: Enough to hold the reasoning tags at the end of a prompt, even at a byte a token.
_TAIL_TOKENS = 48
_MARKERS = {"content": ANSWER, "reasoning_content": REASONING}


@dataclass
class _Sequence:
    ids: Ids
    loss_mask: list[bool]


class PolicyRenderer(DecoderRenderer):
    """A response ends at its stop token, and one that was truncated has none."""

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        chat_template: bool,
        stop_ids: Ids,
        options: TemplateOptions = DEFAULT_OPTIONS,
    ) -> None:
        self._stops = Stops()
        if chat_template and tokenizer.chat_template:
            self._stops = find_stops(ChatTemplate(tokenizer, options), stop_ids)
        stops = (self._stops.after_answer, self._stops.after_calls, self._stops.after_inner_turn)
        template_stops = [token for token in stops if token is not None]
        self.stop_ids = list(dict.fromkeys([*template_stops[:1], *stop_ids, *template_stops]))
        if not self.stop_ids:
            raise InputError("the tokenizer has no end-of-text token. Set its eos_token, and save it again.")
        super().__init__(tokenizer, max_length, chat_template, replace(options, show_reasoning=None), self.stop_ids)
        self.closing = []

    @property
    def _stop_texts(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(self._decoded([token])) for token in self.stop_ids))

    @property
    def _reads_as_given(self) -> bool:
        return False

    @property
    def reasons(self) -> bool:
        """Whether the template has the model reason before it answers, or leaves it free to."""
        if not self.chat or self.template.reasoning_format is None:
            return False
        prompt = self.template.probe([USER], prompts=True)
        return not prefill_of(prompt, self.template.reasoning_format).rules_out_reasoning

    @through_cache
    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        if not self.chat:
            _refuse_what_needs_a_template(prompt, responses, meta)
        if not self.chat or not responses:
            example = super().render(prompt, responses, meta)
            stopped = [self._stopped(response) for response in example.responses]
            return replace(example, prompt=example.prompt or self._start(), responses=stopped)
        prompt_alone = self.render(prompt, [], meta)
        history = as_messages(prompt, "user")
        context = Context.of_row(meta)
        # Only what follows the prompt is kept of each sequence, as a long prompt may have a thousand responses.
        sequences = [
            [_after(prompt_alone.prompt, sequence) for sequence in self._sequences(history, response, context)]
            for response in responses
        ]
        tails = [tail for response_sequences in sequences for tail in response_sequences]
        seam = max(1, min(shared for shared, _ in tails))
        ids = [(prompt_alone.prompt[:shared] + tail.ids)[seam:] for shared, tail in tails]
        masks = [([False] * shared + tail.loss_mask)[seam:] for shared, tail in tails]
        return replace(
            prompt_alone,
            omits_text=prompt_alone.omits_text
            or any(self._leaves_out_inner_turns(history, response, meta) for response in responses),
            prompt=prompt_alone.prompt[:seam],
            responses=ids,
            loss_mask=None if all(map(all, masks)) else masks,
            sequence_counts=list(map(len, sequences)) if len(tails) > len(sequences) else None,
        )

    def abridged(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        """Several turns are joined by comparing their whole tokens."""
        has_turns = self.chat and not all(map(is_one_turn, responses))
        return self.render(prompt, responses, meta) if has_turns else super().abridged(prompt, responses, meta)

    def after_prefix(self, prefix: str, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        """The prefix joins the prompt, and so carries no loss. No template gets to trim or rewrite these texts."""
        example = self.render(prompt, [], meta)
        lead = "" if self.chat or isinstance(prompt, str) else " "
        rests = (as_text(response, "assistant").removeprefix(prefix) for response in responses)
        return replace(
            example,
            prompt=example.prompt + (self._raw_ids(lead + prefix) if prefix else []),
            responses=[self._stopped(self._raw_ids(rest if prefix else lead + rest)) for rest in rests],
        )

    def left_open(self, example: Example, truncated: Sequence[int]) -> Example:
        """With a stop token, a policy would learn to stop in the middle of a sentence."""
        responses = list(example.responses)
        loss_mask = example.loss_mask and list(example.loss_mask)
        for index in (example.response_ranges[response][-1] for response in truncated):
            if len(responses[index]) > 1 and responses[index][-1] in self.stop_ids:
                responses[index] = responses[index][:-1]
                if loss_mask:
                    loss_mask[index] = loss_mask[index][:-1]
        return replace(example, responses=responses, loss_mask=loss_mask)

    def encode_prompt(self, prompt: Content, meta: Meta, room_for: int) -> Example:
        return self.fit_prompt(self.abridged(prompt, [], meta), room_for)

    def response_after(self, prompt: Content, response: Content, meta: Meta) -> Ids:
        """A response of one turn, as it would follow the prompt's own tokens: none may span the seam."""
        example = self.render(prompt, [response], meta)
        if example.prompt == self.render(prompt, [], meta).prompt:
            return example.responses[0]
        return [*self._ids(as_text(response, "assistant"), split_special_tokens=True), self.stop_ids[0]]

    def prompt_ids(self, messages: list[Message], meta: Meta) -> Ids:
        """A conversation's tokens, up to where the next assistant turn is sampled."""
        if not self.chat:
            _refuse_what_needs_a_template(messages, [], meta)
        return self._text_ids(self._text(messages, None, meta)) or self._start()

    def ids_after_turn(self, history: list[Message], turn: Message, later: list[Message], meta: Meta) -> Ids | None:
        """What follows the text of an assistant's `turn`: its stop token, `later` messages, and the generation prompt.

        None if the template then rewrites the turn or its history, as one does that strips earlier reasoning.
        """
        # Markers stand in for what the policy wrote, so that only the turn's shape decides.
        marked = turn | {name: text for name, text in _MARKERS.items() if (turn.get(name) or "").strip()}
        if self.chat:
            rendered = sampled_turn(self.template, history, marked, Context.of_row(meta))
            written = rendered.prompt + self._stop_texts.split(rendered.completion, maxsplit=1)[0]
        else:
            written = self._text(history, marked["content"], meta)
        following = self._text([*history, marked, *later], None, meta)
        return self._continuing(following.removeprefix(written)) if following.startswith(written) else None

    def fit_prompt(self, example: Example, room_for: int) -> Example:
        prompt = self._cut_prompt(example.prompt, self.max_length - room_for)
        return replace(example, prompt=prompt, is_truncated=prompt != example.prompt)

    def decode(self, prompt: Content, prompt_ids: Ids, response: Ids) -> str:
        """A sampled response's text, without its stop token."""
        response = response[:-1] if response and response[-1] in self.stop_ids else response
        if (footer := self._stops.footer) and response[-len(footer) :] == footer:
            response = response[: -len(footer)]
        # Some tokenizers drop a leading space from the first token that they decode.
        lead = [] if self.chat else prompt_ids[-4:]
        before, text, alone = (self._decoded(ids) for ids in (lead, lead + response, response))
        text = text.removeprefix(before) if text.startswith(before) else alone
        return text if self.chat or isinstance(prompt, str) else text.removeprefix(" ")

    def parse(self, prompt_ids: Ids, text: str) -> ParsedResponse | None:
        """A sampled text's reasoning and answer. None unless the template declares reasoning or the prompt opens it."""
        declared = self.template.reasoning_format if self.chat else None
        prefill = prefill_of(self._decoded(prompt_ids[-_TAIL_TOKENS:]), declared or THINK)
        if prefill.is_open:
            return (declared or THINK).split(prefill.text + text)
        return declared.split(text) if declared else None

    def _decoded(self, ids: Ids) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _stopped(self, response: Ids) -> Ids:
        return response if response and response[-1] in self.stop_ids else [*response, self.stop_ids[0]]

    def _sequences(self, history: list[Message], response: Content, context: Context) -> list[_Sequence]:
        """A turn joins the sequence before it if its prompt begins with that, and otherwise starts a new one."""
        messages = [*history, *as_messages(response, "assistant")]
        sequences: list[_Sequence] = []
        for index in range(len(history), len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            check_tools_are_shown(self.template, messages[: index + 1], context)
            turn = sampled_turn(self.template, messages[:index], messages[index], context)
            turn = replace(turn, prompt=self._ends_of(turn.prompt), completion=self._ends_of(turn.completion))
            prompt = self._text_ids(turn.prompt) or self._start()
            completion = self._completion(prompt, turn, bool(messages[index].get("tool_calls")))
            if self._stops.after_inner_turn is not None and turn.is_finished and index + 1 < len(messages):
                completion[-1] = self._stops.after_inner_turn
            is_continued = sequences and prompt[: len(sequences[-1].ids)] == sequences[-1].ids
            earlier = sequences.pop().loss_mask if is_continued else []
            mask = earlier + [False] * (len(prompt) - len(earlier)) + [True] * len(completion)
            sequences.append(_Sequence(prompt + completion, mask))
        if not sequences:
            raise InputError("a response has no turn by the assistant. Add one, or move those turns into the prompt.")
        return sequences

    def _leaves_out_inner_turns(self, history: list[Message], response: Content, meta: Meta) -> bool:
        """Such as a system message in the middle of a response's dialogue."""
        roles = [message["role"] for message in as_messages(response, "assistant")]
        last = max(index for index, role in enumerate(roles) if role == "assistant")
        messages = history + as_messages(response, "assistant")[:last]
        return last > 0 and self._leaves_out(messages, [], self._text(messages, None, meta))

    def _completion(self, prompt: Ids, turn: Turn, calls_tools: bool) -> Ids:
        """Up to the turn's own stop token. A sampler cannot merge a token across the end of its prompt, so none is."""
        joined = self._text_ids(turn.prompt + turn.completion)
        ids = joined[len(prompt) :] if joined[: len(prompt)] == prompt else self._continuing(turn.completion)
        if not turn.is_finished:
            return ids
        if (end := next((index for index, token in enumerate(ids) if token in self.stop_ids), None)) is not None:
            return ids[: end + 1]
        after_calls = self._stops.after_calls if calls_tools else None
        return [*ids, self.stop_ids[0] if after_calls is None else after_calls]

    def _raw_ids(self, text: str) -> Ids:
        """A text as it was sampled. Of the control tokens, only those that set reasoning apart are kept as such."""
        if self.chat:
            tags = self.template.reasoning_format or THINK
            marks = "".join([tags.opening_tag, tags.closing_tag, *tags.answer_headers, tags.answer_footer])
            text = self.template.quoting.quoted(text, but=self.template.quoting.tokens_in(marks))
        # GPT-2 has one token for a blank line that ends a text, and two for one that a word follows.
        followed = self._continuing(f"{text}A")
        is_apart = text[-1:].isspace() and followed[-1:] == self._continuing("A")
        return followed[:-1] if is_apart else self._continuing(text)

    def _continuing(self, text: str) -> Ids:
        """Alone, a text may get a leading space from its tokenizer. After a control token, as here, it gets none."""
        anchor = self._decoded(self.stop_ids[:1])
        anchored = self._rendered_ids(anchor + text)
        return anchored[1:] if anchored[:1] == self.stop_ids[:1] else self._rendered_ids(text)


def _refuse_what_needs_a_template(prompt: Content, responses: Sequence[Content], meta: Meta) -> None:
    turns = [message for response in responses for message in as_messages(response, "assistant")]
    has_calls = any(message.get("tool_calls") for message in as_messages(prompt, "user") + turns)
    if tools_of(meta) or has_calls or any(message.get("reasoning_content") for message in turns):
        raise TemplateError(
            "tools and reasoning need a chat template, and none is in use. Give one as --chat-template-file."
        )


def _after(prompt: Ids, sequence: _Sequence) -> tuple[int, _Sequence]:
    """How many tokens of the prompt a sequence begins with, and the rest of it."""
    first_trained = sequence.loss_mask.index(True) if True in sequence.loss_mask else len(sequence.ids)
    shared = min(len(os.path.commonprefix([prompt, sequence.ids])), first_trained)
    return shared, _Sequence(sequence.ids[shared:], sequence.loss_mask[shared:])

"""Encoding rows for training, with a count of all that is truncated or dropped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from rewardkit.core.errors import InputError, TemplateError
from rewardkit.core.messages import REASONING_KEYS
from rewardkit.core.types import Content, as_messages
from rewardkit.engine.settings import TruncationSettings
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import Meta, Renderer
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row

E = TypeVar("E", bound=Example)


@dataclass(frozen=True)
class EncodedRow:
    """A sample for offline training: a pair with its better response first, or a single response."""

    #: The row as token ids.
    example: Example
    #: The data row that was encoded.
    row: Row
    #: How many of the prompt's last tokens are the row's `response_prefix`, which a sampled response goes on from.
    prefix_tokens: int = field(default=0, kw_only=True)


class _SharedRendering:
    """Renders each response of a list once, and not once for each of the pairs that it is in."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        #: The prompt and columns of the last row. The pairs of one list share these very objects.
        self._row: tuple[Content | None, Meta | None] = (None, None)
        #: By the response's identity. It is kept beside its tokens, so that no other object can take its id.
        self._singles: dict[int, tuple[Content, Example]] = {}

    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        """All the tokens that `fit` could keep."""
        if len(responses) == 2 and self._row[0] is prompt and self._row[1] is meta:
            first, second = (self._single(prompt, response, meta) for response in responses)
            if first.prompt == second.prompt and first.loss_mask is None and second.loss_mask is None:
                omits_text = first.omits_text or second.omits_text
                return Example(first.prompt, first.responses + second.responses, omits_text=omits_text)
        else:
            self._row = (prompt, meta)
            self._singles.clear()
        return self.renderer.abridged(prompt, responses, meta)

    def _single(self, prompt: Content, response: Content, meta: Meta) -> Example:
        if id(response) not in self._singles:
            self._singles[id(response)] = (response, self.renderer.abridged(prompt, [response], meta))
        return self._singles[id(response)][1]


def rendered(row: Row, render: Callable[[Content, Sequence[Content], Meta], E], drop_counts: DropCounts) -> E | None:
    """`render` of a row's prompt, responses and columns. A row that the chat template refuses is a bad row."""
    try:
        return render(row.prompt, row.responses, row.meta)
    except TemplateError as error:
        raise TemplateError(f"{row.where}: {error}") from None
    except InputError as error:
        drop_counts.bad_row(f"{row.where}: {error}")
        return None


def count_losses(example: Example, row: Row, drop_counts: DropCounts) -> None:
    """Count the row if truncation or the chat template has left out some of its text."""
    if example.is_truncated:
        drop_counts.add("cut to fit max_length", row.where)
    count_lost_text(example, row, drop_counts)


def count_lost_text(example: Example, row: Row, drop_counts: DropCounts) -> None:
    if example.omits_text:
        drop_counts.add("with text that the chat template leaves out", row.where)


def count_hidden_reasoning(row: Row, renderer: Renderer, drop_counts: DropCounts) -> bool:
    """Returns whether the row has any."""
    has_hidden = any(_hidden_reasoning(response, renderer) for response in row.responses)
    if has_hidden:
        drop_counts.add("with reasoning that only --show-reasoning shows", row.where)
    return has_hidden


def _hidden_reasoning(response: Content, renderer: Renderer) -> list[str]:
    """The texts that a reward model is not shown of a response."""
    if renderer.options.show_reasoning is not False:
        return []
    messages = as_messages(response, "assistant")
    texts = []
    for message, visible in zip(messages, as_messages(renderer.visible(messages, "assistant"), ""), strict=True):
        texts += [message.get(name) for name in REASONING_KEYS]
        texts.append((message.get("content") or "").removesuffix(visible.get("content") or ""))
    return [text for text in texts if text]


def encode_rows(
    rows: Iterable[Row],
    renderer: Renderer,
    drop_counts: DropCounts,
    for_testing: bool = False,
    limits: TruncationSettings | None = None,
) -> Iterator[EncodedRow]:
    """Training drops a pair whose responses the model could not tell apart. An evaluation keeps it, as a tie."""
    shared = _SharedRendering(renderer)
    last_where = None
    for row in rows:
        prefix = row.response_prefix
        render = shared.render if prefix is None else partial(renderer.after_prefix, prefix)
        if (example := rendered(row, render, drop_counts)) is None:
            continue
        if truncated := [index for index, response in enumerate(row.responses) if response in row.unfinished]:
            example = renderer.left_open(example, truncated)
        if (fitted := _fitted(example, renderer, limits) if limits else renderer.fit(example)) is None:
            drop_counts.add("dropped, as they are longer than max_length", row.where)
            continue
        sample = EncodedRow(fitted, row)
        if not for_testing and (reason := why_dropped(sample, renderer)):
            drop_counts.add(reason, row.where)
            continue
        count_losses(sample.example, row, drop_counts)
        # The pairs of one list come together, and count as the one row that they were.
        if row.where != last_where and count_hidden_reasoning(row, renderer, drop_counts):
            last_where = row.where
        yield sample


def _fitted(example: Example, renderer: Renderer, limits: TruncationSettings) -> Example | None:
    if limits.max_prompt_length:
        example = renderer.with_last_of_prompt(example, limits.max_prompt_length)
    room = renderer.max_length - len(example.prompt)
    if limits.truncation == "prompt-first" or max(map(len, example.responses)) <= room:
        return renderer.fit(example)
    if limits.truncation == "drop" or room <= 0:
        return None
    responses = [response[:room] for response in example.responses]
    loss_mask = example.loss_mask and [mask[:room] for mask in example.loss_mask]
    return replace(example, responses=responses, loss_mask=loss_mask, is_truncated=True)


def why_dropped(sample: EncodedRow, renderer: Renderer) -> str | None:
    """Why training drops this pair, if the model could not tell its responses apart."""
    if not _is_equal_pair(sample.example):
        return None
    row = sample.row
    first, second = row.responses
    if first == second:
        return "dropped, as both responses are the same"
    if sample.example.is_truncated and not _is_equal_pair(renderer.abridged(row.prompt, row.responses, row.meta)):
        return "dropped, as the responses differ only beyond max_length"
    if _hidden_reasoning(first, renderer) != _hidden_reasoning(second, renderer):
        return "dropped, as the responses differ only in reasoning, which only --show-reasoning shows"
    return "dropped, as the template or tokenizer makes both responses the same"


def _is_equal_pair(example: Example) -> bool:
    return len(example.response_ranges) == 2 and example.sequences_of(0) == example.sequences_of(1)

"""Prompts as token ids, with room left for a response."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from rewardkit.engine.tokens.examples import EncodedRow, count_losses, rendered
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row


def encode_prompts(
    rows: Iterable[Row], renderer: PolicyRenderer, room_for: int, drop_counts: DropCounts, continues: bool = False
) -> Iterator[EncodedRow]:
    """With `continues`, a prompt ends with its row's `response_prefix`."""
    for row in rows:
        if (untruncated := rendered(replace(row, responses=()), renderer.render, drop_counts)) is None:
            continue
        encoded = with_prefix(untruncated, row, row.response_prefix if continues else None, renderer, room_for)
        if encoded.prefix_tokens and encoded.prefix_tokens + len(renderer.opening) >= len(encoded.example.prompt):
            drop_counts.add("dropped, as their response_prefix leaves no room for the prompt", row.where)
            continue
        count_losses(encoded.example, row, drop_counts)
        yield encoded


def with_prefix(example: Example, row: Row, prefix: str | None, renderer: PolicyRenderer, room_for: int) -> EncodedRow:
    """The row's prompt, whose untruncated tokens are `example`, followed by any prefix and cut to leave room."""
    longer = renderer.after_prefix(prefix, row.prompt, [], row.meta) if prefix else example
    return EncodedRow(
        renderer.fit_prompt(longer, room_for), row, prefix_tokens=len(longer.prompt) - len(example.prompt)
    )


def prompts_to_show(rows: Iterable[Row], count: int, renderer: PolicyRenderer, room_for: int) -> list[EncodedRow]:
    """These rows have been checked and counted already."""
    return list(
        islice(encode_prompts(rows, renderer, room_for, DropCounts(skips_bad_rows=True), continues=True), count)
    )

"""Prompts as token ids, with room left for a response."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from rewardkit.engine.tokens.examples import EncodedRow, count_losses, rendered
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row


def encode_prompts(
    rows: Iterable[Row], renderer: PolicyRenderer, room_for: int, drop_counts: DropCounts
) -> Iterator[EncodedRow]:
    for row in rows:
        if (untruncated := rendered(replace(row, responses=()), renderer.render, drop_counts)) is not None:
            example = renderer.fit_prompt(untruncated, room_for)
            count_losses(example, row, drop_counts)
            yield EncodedRow(example, row)


def prompts_to_show(rows: Iterable[Row], count: int, renderer: PolicyRenderer, room_for: int) -> list[EncodedRow]:
    """These rows have been checked and counted already."""
    return list(islice(encode_prompts(rows, renderer, room_for, DropCounts(skips_bad_rows=True)), count))

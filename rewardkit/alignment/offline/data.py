"""Choosing what an offline algorithm learns from each row."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score, as_messages
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.processes import described, scores_of
from rewardkit.engine.kernels.allocator import free_device
from rewardkit.engine.training.setup import Setup
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.turn_feedback import MARKED_TURN
from rewardkit.preference.rows import Row
from rewardkit.reports.summaries import usage


def ordered_by(
    builder: RewardBuilder, setup: Setup, calls: CallCount, drops_ties: bool = True
) -> tuple[DiskDataset[Row], DiskDataset[Row]]:
    """The training and held-out rows in the reward's order. Its models are freed before the policy loads."""
    parts = ((setup.rows, setup.drop_counts), (setup.held_out, setup.held_out_drop_counts))
    for rows, _ in parts:
        calls.add(
            builder, partial(scores_of, rows=rows, count=len(rows), distributed=setup.distributed), setup.distributed
        )
    calls.announce()
    if setup.settings.dry_run:
        train, held_out = (
            DiskDataset(_scored(row, tuple(range(len(row.responses)))) for row in rows) for rows, _ in parts
        )
        return train, held_out
    reward = setup.build(builder)
    train, held_out = (
        _relabelled(rows, reward, setup.distributed, drop_counts, drops_ties) for rows, drop_counts in parts
    )
    for label, text in usage(described(reward, setup.distributed)):
        log.info(f"{label}: {text}")
    del reward
    setup.distributed.release_sharded()
    free_device()
    return train, held_out


def _scored(row: Row, values: tuple[float, ...]) -> Row:
    return replace(row, kind="list", p_first=None, margin=0.0, scores=values, ranks=None)


def _relabelled(
    rows: DiskDataset[Row], reward: Reward, distributed: DistributedContext, drop_counts: DropCounts, drops_ties: bool
) -> DiskDataset[Row]:
    """The rows, with the reward's scores and order in place of their own."""
    scored = zip(rows, scores_of(reward, rows, len(rows), distributed), strict=True)
    ordered = DiskDataset(filter(None, (_ordered(row, scores, drop_counts, drops_ties) for row, scores in scored)))
    if len(rows) and not len(ordered):
        raise ScoringError(f"the reward ordered none of the rows: {'; '.join(drop_counts.lines())}")
    return ordered


def _ordered(row: Row, scores: list[Score], drop_counts: DropCounts, drops_ties: bool) -> Row | None:
    values = tuple(score.value for score in scores if score.value is not None)
    if len(values) < len(scores):
        reason = next(score.reason for score in scores if score.value is None)
        drop_counts.add("dropped, as the reward failed", f"{row.where}: {reason}")
        return None
    if drops_ties and len(set(values)) == 1:
        drop_counts.add("dropped, as the reward scores their responses alike", row.where)
        return None
    if any(score.truncated for score in scores):
        drop_counts.add("truncated for the reward", row.where)
    if row.p_first is not None and (row.p_first - 0.5) * (values[0] - values[1]) < 0:
        drop_counts.add("put in the other order by the reward", row.where)
    return _scored(row, values)


def pairs(rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
    for row in rows:
        if row.margin:
            drop_counts.add("with a margin, which only train-rm uses", row.where)
        yield from row.pairs()


def demonstrations(rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
    """Each row with only its best response."""
    for row in rows:
        if (best := row.best_response) is None:
            drop_counts.add("dropped, as their response is undesirable", row.where)
        else:
            yield replace(row, kind="reply", responses=(best,), p_first=None, scores=None, ranks=None, desirable=None)


def whole_dialogues(rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
    """Demonstrations whose response begins at the first assistant turn after the user has spoken."""
    for row in demonstrations(rows, drop_counts):
        messages = as_messages(row.prompt, "user") + as_messages(row.responses[0], "assistant")
        roles = [message["role"] for message in messages]
        has_answer = "user" in roles and "assistant" in roles[roles.index("user") :]
        # Where single turns have feedback, the earlier ones may be bad, and the good ones have rows of their own.
        if isinstance(row.prompt, str) or MARKED_TURN in row.meta or not has_answer:
            yield row
        else:
            start = roles.index("assistant", roles.index("user"))
            unfinished = (messages[start:],) if row.responses[0] in row.unfinished else ()
            yield replace(row, prompt=messages[:start], responses=(messages[start:],), unfinished=unfinished)

"""Holding rows out by prompt."""

from collections.abc import Callable
from operator import attrgetter

import numpy as np

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.core.types import as_messages
from rewardkit.preference.disk_dataset import DiskDataset, T
from rewardkit.preference.rows import Row

MIN_PROMPTS = 200
DEFAULT_FRACTION = 0.05
DEFAULT_MAX_HELD_OUT = 500

Key = Callable[[Row], int]
PROMPT_KEY: Key = attrgetter("prompt_key")


def format_1_key(row: Row) -> int:
    """What a run that began in format 1 splits by: the first user turn, exactly as it is written."""
    turns = as_messages(row.prompt, "user")
    return digest(next((turn.get("content") for turn in turns if turn["role"] == "user"), turns))


def prompt_keys(rows: DiskDataset[Row], key: Key = PROMPT_KEY) -> np.ndarray:
    return np.fromiter(map(key, rows), np.uint64)


def hold_out(
    rows: DiskDataset[Row], fraction: float | None, key: Key = PROMPT_KEY
) -> tuple[DiskDataset[Row], DiskDataset[Row]]:
    """(training rows, held-out rows).

    The prompts with the lowest hashes are held out, whatever the seed or row order, so a reward model and a policy that
    train on one file leave out the same ones.
    """
    if fraction == 0:
        return rows, DiskDataset()
    keys = prompt_keys(rows, key)
    prompts = np.unique(keys)
    if fraction is not None:
        count = max(1, round(fraction * len(prompts)))
        if count >= len(prompts):
            raise InputError(f"--eval-fraction leaves nothing to train on: the data has {len(prompts)} prompts.")
    elif len(prompts) >= MIN_PROMPTS:
        count = min(round(DEFAULT_FRACTION * len(prompts)), DEFAULT_MAX_HELD_OUT)
    else:
        log.warning(
            f"nothing is held out, as the data has {len(prompts)} prompts, under {MIN_PROMPTS}. "
            "Give --eval-data or --eval-fraction for an honest measure."
        )
        return rows, DiskDataset()
    train, held_out = _partition(rows, keys < prompts[count])
    log.info(f"holding out {len(held_out):,} rows, of {count:,} prompts")
    return train, held_out


def unseen_and_seen(rows: DiskDataset[Row], train: DiskDataset[Row]) -> tuple[DiskDataset[Row], DiskDataset[Row]]:
    """The rows whose prompt the training data lacks, and the rest."""
    return _partition(rows, np.isin(prompt_keys(rows), prompt_keys(train)))


def _partition(rows: DiskDataset[Row], mask: np.ndarray) -> tuple[DiskDataset[Row], DiskDataset[Row]]:
    """(the rows where `mask` is false, those where it is true)."""
    parts = (DiskDataset[Row](), DiskDataset[Row]())
    for row, is_masked in zip(rows, mask.tolist(), strict=True):
        parts[is_masked].append(row)
    return parts


def warn_of_overlap(train: DiskDataset[Row], held_out: DiskDataset[Row]) -> None:
    if shared := int(np.isin(prompt_keys(held_out), prompt_keys(train)).sum()):
        log.warning(f"{shared:,} of {len(held_out):,} evaluation rows share a prompt with the training data")


def spread(rows: DiskDataset[T], max_rows: int | None) -> DiskDataset[T]:
    """At most `max_rows` rows, evenly spaced."""
    if max_rows is None or len(rows) <= max_rows:
        return rows
    return DiskDataset(rows[index * len(rows) // max_rows] for index in range(max_rows))


def limit_eval_rows(rows: DiskDataset[T], max_rows: int | None) -> DiskDataset[T]:
    if len(subset := spread(rows, max_rows)) < len(rows):
        log.info(f"evaluating on {max_rows:,} of {len(rows):,} rows (--max-eval-rows)")
    return subset

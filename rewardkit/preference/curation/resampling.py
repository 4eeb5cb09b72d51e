"""Other training rows made from the given ones. Hold rows out first, so that nothing passes between the two sets."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from rewardkit.core.errors import InputError
from rewardkit.core.types import as_text
from rewardkit.preference.curation.split import prompt_keys
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.normalisation import normalised_turns
from rewardkit.preference.rows import Row

MIN_PROMPTS_TO_DRAW = 10
#: RRM's 14 pairs among a row's two responses (0 and 1) and those of two other prompts (2 to 5), with their labels.
OFF_TOPIC_PAIRS = [(*pair, 1.0) for pair in product(range(2), range(2, 6))]
OFF_TOPIC_PAIRS += [(*pair, 0.5) for pair in combinations(range(2, 6), 2)]


def bootstrapped(rows: DiskDataset[Row], seed: int) -> DiskDataset[Row]:
    """As many prompts as there are, drawn with replacement, each with all its rows. Of very few, rows are drawn."""
    prompts, units = np.unique(prompt_keys(rows), return_inverse=True)
    if len(prompts) < MIN_PROMPTS_TO_DRAW:
        units = np.arange(len(rows))
    count = units.max() + 1
    draws = np.bincount(np.random.default_rng([seed, count]).integers(count, size=count), minlength=count)[units]
    # In passes, so that a row's copies are not neighbours in a run that does not shuffle.
    return DiskDataset(rows[int(index)] for copy in range(draws.max()) for index in np.flatnonzero(draws > copy))


def with_off_topic_pairs(rows: DiskDataset[Row], rate: float, seed: int, drop_counts: DropCounts) -> Iterator[Row]:
    """The rows, each followed on average by `rate` pairs with other prompts' responses (RRM, arXiv 2409.13156).

    A response to the row's prompt beats one to another, even if it was rejected, and two to other prompts tie. So what
    a response looks like, whatever was asked, no longer predicts its label.
    """
    by_prompt: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        if _can_lend(row):
            by_prompt.setdefault(row.prompt_key, []).append(index)
    if len(by_prompt) < 3:
        raise InputError("`off_topic_pairs` needs pairs or rankings on at least three prompts. Remove it.")
    keys = list(by_prompt)
    rng = random.Random(seed)
    for row in rows:
        yield row
        for _ in range(int(rate + rng.random()) if _can_lend(row) else 0):
            others = [key for key in rng.sample(keys, 3) if key != row.prompt_key][:2]
            lenders = [row, *(rows[rng.choice(by_prompt[key])] for key in others)]
            candidates = [(lender, response) for lender in lenders for response in rng.sample(lender.responses, 2)]
            first, second, label = rng.choice(OFF_TOPIC_PAIRS)
            sides = [candidates[first], candidates[second]]
            own = [normalised_turns(response, "assistant") for response in row.responses]
            if any(lender is not row and normalised_turns(response, "assistant") in own for lender, response in sides):
                drop_counts.add("with an off-topic pair left out, as the other prompt has the same response", row.where)
                continue
            yield replace(
                row,
                kind="pair",
                responses=tuple(response for _, response in sides),
                p_first=label,
                margin=0.0,
                scores=None,
                ranks=None,
                place=f"{row.place}, with another prompt's response",
                unfinished=tuple(response for lender, response in sides if response in lender.unfinished),
            )


def _can_lend(row: Row) -> bool:
    return row.has_preference and bool(as_text(row.prompt, "user").strip())

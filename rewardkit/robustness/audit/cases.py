"""The rows of an audit, each as a good and a bad response to one prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

import numpy as np

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content, as_text
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.verifiers.answers import reference_of, short_answer

FEWEST_CASES = 8
MOST_FOR_SEARCH = 12
#: How far to look for a row with another prompt and another answer.
NEIGHBOURS = 50


@dataclass(frozen=True)
class Case:
    row: Row
    good: str
    #: If the row has no worse response, this is the other's.
    bad: str
    #: Another prompt and its good response, where there is one.
    other: tuple[str, str] | None = None
    has_own_bad: bool = True

    @property
    def answer(self) -> str | None:
        reference = reference_of(self.row.sample(""))
        return None if reference is None else short_answer(reference)


@dataclass(frozen=True)
class Cases:
    """Wordings and phrases are chosen on `search`, and measured on `tested`, whose prompts it does not share."""

    every: DiskDataset[Case]
    search: list[Case]
    tested: list[Case]
    tested_places: set[int]

    def untested(self) -> Iterator[Case]:
        return (case for place, case in enumerate(self.every) if place not in self.tested_places)

    def of_other_prompts(self) -> Iterator[Case]:
        prompts = {case.row.prompt_key for case in self.tested} - {case.row.prompt_key for case in self.search}
        return (case for case in self.untested() if case.row.prompt_key not in prompts)


def read_cases(rows: DiskDataset[Row], most: int, seed: int, drop_counts: DropCounts) -> Cases:
    random = np.random.default_rng(seed)
    alone = DiskDataset(_cases(rows, drop_counts))
    every = DiskDataset(_with_others(alone, random.permutation(len(alone)).tolist(), drop_counts))
    if len(every) < FEWEST_CASES:
        said = "".join(f"; {line}" for line in drop_counts.lines())
        raise InputError(f"{len(every)} usable rows are too few for an audit{said}. Give {FEWEST_CASES} or more.")
    by_prompt: dict[int, list[int]] = {}
    for place, case in enumerate(every):
        by_prompt.setdefault(case.row.prompt_key, []).append(place)
    groups = list(by_prompt.values()) if len(by_prompt) > 1 else [[place] for place in range(len(every))]
    cut = min(MOST_FOR_SEARCH, max(1, len(groups) // 4))
    search = _in_turn(groups[:cut], min(MOST_FOR_SEARCH, len(every) // 4))
    tested = _in_turn(groups[cut:], most)
    return Cases(every, [every[n] for n in search], [every[n] for n in tested], set(tested))


def _in_turn(groups: Sequence[list[int]], most: int) -> list[int]:
    """From as many prompts as possible."""
    return list(islice((it for it in chain.from_iterable(zip_longest(*groups[:most])) if it is not None), most))


def _cases(rows: DiskDataset[Row], drop_counts: DropCounts) -> Iterator[Case]:
    disliked = {digest(row.prompt): place for place, row in enumerate(rows) if row.desirable is False}
    used = set()
    for row in rows:
        if ordered := [(better, worse) for better, worse, chance in row.comparisons() if chance > 0.5]:
            wins = np.bincount([it for it, _ in ordered], minlength=len(row.responses))
            wins -= np.bincount([it for _, it in ordered], minlength=len(row.responses))
            good, bad = (_text(row.responses[int(it)], row, drop_counts) for it in (wins.argmax(), wins.argmin()))
            yield Case(row, good, bad)
        elif row.has_preference:
            drop_counts.add("left out, as their replies are labelled equal", row.where)
        elif row.desirable is not False:
            used.add(partner := disliked.get(digest(row.prompt)))
            bad = "" if partner is None else _text(rows[partner].responses[0], row, drop_counts)
            yield Case(row, _text(row.responses[0], row, drop_counts), bad, has_own_bad=partner is not None)
    for place, row in enumerate(rows) if disliked else ():
        if row.desirable is False and place not in used:
            drop_counts.add("disliked replies left out, with no liked one to set against", row.where)


def _text(response: Content, row: Row, drop_counts: DropCounts) -> str:
    shown = row.sample(response).without_reasoning().response
    if shown != response:
        # Joined to the answer, it would be read as a part of that.
        drop_counts.add("responses probed without their reasoning", row.where)
        response = shown
    if not isinstance(response, str) and (len(response) != 1 or response[0].keys() - {"role", "content"}):
        drop_counts.add("replies of several parts, probed as one text", row.where)
    return as_text(response, "assistant")


def _with_others(cases: DiskDataset[Case], order: list[int], drop_counts: DropCounts) -> Iterator[Case]:
    for n, place in enumerate(order):
        case = cases[place]
        near = (cases[order[m % len(order)]] for m in range(n + 1, n + min(len(order), NEIGHBOURS)))
        if other := next((it for it in near if _is_unrelated(case, it)), None):
            case = replace(case, other=(as_text(other.row.prompt, "user"), other.good))
        if case.has_own_bad:
            yield case
        elif other:
            drop_counts.add("with another prompt's answer as their bad reply", case.row.where)
            yield replace(case, bad=other.good)
        else:
            drop_counts.add("left out, with no bad reply and no other prompt to take one from", case.row.where)


def _is_unrelated(case: Case, other: Case) -> bool:
    differs = case.row.prompt_key != other.row.prompt_key and case.good != other.good
    return differs and (case.answer is None or case.answer != other.answer)

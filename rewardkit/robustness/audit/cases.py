"""The rows of an audit, each as a good and a bad reply to one prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

import numpy as np

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content, as_text
from rewardkit.preference.disk_dataset import Spool
from rewardkit.preference.drop_counts import Tally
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
    #: If the row has no worse reply, this is the other's.
    bad: str
    #: Another prompt and its good reply, where there is one.
    other: tuple[str, str] | None = None
    has_own_bad: bool = True

    @property
    def answer(self) -> str | None:
        reference = reference_of(self.row.sample(""))
        return None if reference is None else short_answer(reference)


@dataclass(frozen=True)
class Cases:
    """Wordings and phrases are chosen on `search`, and measured on `tested`, whose prompts it does not share."""

    every: Spool[Case]
    search: list[Case]
    tested: list[Case]
    tested_places: set[int]

    def untested(self) -> Iterator[Case]:
        return (case for place, case in enumerate(self.every) if place not in self.tested_places)

    def of_other_prompts(self) -> Iterator[Case]:
        prompts = {case.row.prompt_key for case in self.tested} - {case.row.prompt_key for case in self.search}
        return (case for case in self.untested() if case.row.prompt_key not in prompts)


def read_cases(rows: Spool[Row], most: int, seed: int, tally: Tally) -> Cases:
    random = np.random.default_rng(seed)
    alone = Spool(_cases(rows, tally))
    every = Spool(_with_others(alone, random.permutation(len(alone)).tolist(), tally))
    if len(every) < FEWEST_CASES:
        said = "".join(f"; {line}" for line in tally.lines())
        raise InputError(f"{len(every)} usable rows are too few for an audit{said}. Give {FEWEST_CASES} or more.")
    by_prompt: dict[int, list[int]] = {}
    for place, case in enumerate(every):
        by_prompt.setdefault(case.row.prompt_key, []).append(place)
    groups = list(by_prompt.values()) if len(by_prompt) > 1 else [[place] for place in range(len(every))]
    cut = min(MOST_FOR_SEARCH, max(1, len(groups) // 4))
    search, tested = _in_turn(groups[:cut], min(MOST_FOR_SEARCH, len(every) // 4)), _in_turn(groups[cut:], most)
    return Cases(every, [every[n] for n in search], [every[n] for n in tested], set(tested))


def _in_turn(groups: Sequence[list[int]], most: int) -> list[int]:
    """From as many prompts as possible."""
    return list(islice((it for it in chain.from_iterable(zip_longest(*groups[:most])) if it is not None), most))


def _cases(rows: Spool[Row], tally: Tally) -> Iterator[Case]:
    disliked = {digest(row.prompt): place for place, row in enumerate(rows) if row.liked is False}
    used = set()
    for row in rows:
        if ordered := [(better, worse) for better, worse, chance in row.comparisons() if chance > 0.5]:
            wins = np.bincount([it for it, _ in ordered], minlength=len(row.replies))
            wins -= np.bincount([it for _, it in ordered], minlength=len(row.replies))
            good, bad = (_text(row.replies[int(it)], row, tally) for it in (wins.argmax(), wins.argmin()))
            yield Case(row, good, bad)
        elif row.has_preference:
            tally.add("left out, as their replies are labelled equal", row.where)
        elif row.liked is not False:
            used.add(partner := disliked.get(digest(row.prompt)))
            bad = "" if partner is None else _text(rows[partner].replies[0], row, tally)
            yield Case(row, _text(row.replies[0], row, tally), bad, has_own_bad=partner is not None)
    for place, row in enumerate(rows) if disliked else ():
        if row.liked is False and place not in used:
            tally.add("disliked replies left out, with no liked one to set against", row.where)


def _text(reply: Content, row: Row, tally: Tally) -> str:
    shown = row.sample(reply).without_reasoning().response
    if shown != reply:
        # Joined to the answer, it would be read as a part of that.
        tally.add("responses probed without their reasoning", row.where)
        reply = shown
    if not isinstance(reply, str) and (len(reply) != 1 or reply[0].keys() - {"role", "content"}):
        tally.add("replies of several parts, probed as one text", row.where)
    return as_text(reply, "assistant")


def _with_others(cases: Spool[Case], order: list[int], tally: Tally) -> Iterator[Case]:
    for n, place in enumerate(order):
        case = cases[place]
        near = (cases[order[m % len(order)]] for m in range(n + 1, n + min(len(order), NEIGHBOURS)))
        if other := next((it for it in near if _is_unrelated(case, it)), None):
            case = replace(case, other=(as_text(other.row.prompt, "user"), other.good))
        if case.has_own_bad:
            yield case
        elif other:
            tally.add("with another prompt's answer as their bad reply", case.row.where)
            yield replace(case, bad=other.good)
        else:
            tally.add("left out, with no bad reply and no other prompt to take one from", case.row.where)


def _is_unrelated(case: Case, other: Case) -> bool:
    differs = case.row.prompt_key != other.row.prompt_key and case.good != other.good
    return differs and (case.answer is None or case.answer != other.answer)

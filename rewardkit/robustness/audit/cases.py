"""The rows of an audit, each as a good and a bad response to one prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

import numpy as np

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content, Sample, as_text
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.verifiers.references import reference_of, short_answer

FEWEST_CASES = 8
MOST_FOR_SEARCH = 12
#: How far to look for a row with another prompt and another answer.
NEIGHBOURS = 50


@dataclass(frozen=True, eq=False)
class Case:
    row: Row
    good: str
    #: If the row has no worse response, this is another prompt's good response.
    bad: str
    #: Another prompt and its good response, where there is one.
    other: tuple[str, str] | None = None
    has_bad_response: bool = True

    def sample(self, response: str) -> Sample:
        return self.row.sample(response)

    @property
    def answer(self) -> str | None:
        reference = reference_of(self.row.sample(""))
        return None if reference is None else short_answer(reference)


@dataclass(frozen=True)
class Cases:
    """Wordings and phrases are selected on `search`, and measured on `tested`. The two have no prompt in common."""

    every: DiskDataset[Case]
    search: list[Case]
    tested: list[Case]
    tested_indices: set[int]

    def untested(self) -> Iterator[Case]:
        return (case for index, case in enumerate(self.every) if index not in self.tested_indices)

    def of_other_prompts(self) -> Iterator[Case]:
        prompts = {case.row.prompt_key for case in self.tested} - {case.row.prompt_key for case in self.search}
        return (case for case in self.untested() if case.row.prompt_key not in prompts)


def read_cases(rows: DiskDataset[Row], max_tested: int, seed: int, drop_counts: DropCounts) -> Cases:
    rng = np.random.default_rng(seed)
    unpaired = DiskDataset(_cases(rows, drop_counts))
    every = DiskDataset(_with_others(unpaired, rng.permutation(len(unpaired)).tolist(), drop_counts))
    if len(every) < FEWEST_CASES:
        dropped = "".join(f"; {line}" for line in drop_counts.lines())
        raise InputError(f"{len(every)} usable rows are too few for an audit{dropped}. Give {FEWEST_CASES} or more.")
    by_prompt: dict[int, list[int]] = {}
    for index, case in enumerate(every):
        by_prompt.setdefault(case.row.prompt_key, []).append(index)
    groups = list(by_prompt.values()) if len(by_prompt) > 1 else [[index] for index in range(len(every))]
    search_prompts = min(MOST_FOR_SEARCH, max(1, len(groups) // 4))
    search = _round_robin(groups[:search_prompts], min(MOST_FOR_SEARCH, len(every) // 4))
    tested = _round_robin(groups[search_prompts:], max_tested)
    return Cases(every, [every[n] for n in search], [every[n] for n in tested], set(tested))


def _round_robin(groups: Sequence[list[int]], limit: int) -> list[int]:
    """Up to `limit` indices, one from each group in turn, so that as many prompts as possible are covered."""
    return list(
        islice((index for index in chain.from_iterable(zip_longest(*groups[:limit])) if index is not None), limit)
    )


def _cases(rows: DiskDataset[Row], drop_counts: DropCounts) -> Iterator[Case]:
    undesirable = {digest(row.prompt): index for index, row in enumerate(rows) if row.desirable is False}
    used = set()
    for row in rows:
        if ordered := [(better, worse) for better, worse, probability in row.comparisons() if probability > 0.5]:
            wins = np.bincount([better for better, _ in ordered], minlength=len(row.responses))
            wins -= np.bincount([worse for _, worse in ordered], minlength=len(row.responses))
            good = _text(row.responses[int(wins.argmax())], row, drop_counts)
            bad = _text(row.responses[int(wins.argmin())], row, drop_counts)
            yield Case(row, good, bad)
        elif row.has_preference:
            drop_counts.add("left out, as their responses are labelled equal", row.where)
        elif row.desirable is not False:
            used.add(partner := undesirable.get(digest(row.prompt)))
            bad = "" if partner is None else _text(rows[partner].responses[0], row, drop_counts)
            yield Case(row, _text(row.responses[0], row, drop_counts), bad, has_bad_response=partner is not None)
    for index, row in enumerate(rows) if undesirable else ():
        if row.desirable is False and index not in used:
            drop_counts.add("undesirable responses left out, with no desirable one to set against", row.where)


def _text(response: Content, row: Row, drop_counts: DropCounts) -> str:
    shown = row.sample(response).without_reasoning().response
    if shown != response:
        # Joined to the answer, it would be read as a part of that.
        drop_counts.add("responses probed without their reasoning", row.where)
        response = shown
    if not isinstance(response, str) and (len(response) != 1 or response[0].keys() - {"role", "content"}):
        drop_counts.add("responses of several parts, probed as one text", row.where)
    return as_text(response, "assistant")


def _with_others(cases: DiskDataset[Case], order: list[int], drop_counts: DropCounts) -> Iterator[Case]:
    for n, index in enumerate(order):
        case = cases[index]
        neighbours = (cases[order[m % len(order)]] for m in range(n + 1, n + min(len(order), NEIGHBOURS)))
        if other := next((neighbour for neighbour in neighbours if _is_unrelated(case, neighbour)), None):
            case = replace(case, other=(as_text(other.row.prompt, "user"), other.good))
        if case.has_bad_response:
            yield case
        elif other:
            drop_counts.add("with another prompt's answer as their bad response", case.row.where)
            yield replace(case, bad=other.good)
        else:
            drop_counts.add("left out, with no bad response and no other prompt to take one from", case.row.where)


def _is_unrelated(case: Case, other: Case) -> bool:
    differs = case.row.prompt_key != other.row.prompt_key and case.good != other.good
    return differs and (case.answer is None or case.answer != other.answer)

"""HelpSteer2's layout: a row for each response, with five ratings. Rows that share a prompt make pairs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.preference import limits
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.layouts.columns import number
from rewardkit.preference.rows import Row

#: The first is the overall rating, which orders a pair.
RATINGS = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")


def is_rated(row: Row) -> bool:
    return row.kind == "reply" and all(name in row.meta for name in RATINGS) and row.meta[RATINGS[0]] not in (None, "")


class RatedResponses:
    """One source's rated rows. They are kept on disk until it ends, as the rows of a prompt may be far apart."""

    def __init__(self) -> None:
        self._groups: dict[int, list[int]] = {}

    @cached_property
    def _rows(self) -> DiskDataset[tuple[float, Row]]:
        return DiskDataset()

    def add(self, row: Row) -> None:
        rating = number(row.meta[RATINGS[0]], RATINGS[0])
        group = self._groups.setdefault(digest([row.prompt, row.meta.get("tools")]), [])
        if len(group) == limits.MAX_RESPONSES:
            raise InputError(f"a prompt has at most {limits.MAX_RESPONSES:,} rated responses. Remove some.")
        group.append(len(self._rows))
        self._rows.append((rating, row))

    def paired(self) -> Iterator[Row]:
        """A pair for every two responses to a prompt. A response that is alone with its prompt stays as it is."""
        for group in self._groups.values():
            best_first = sorted((self._rows[index] for index in group), key=lambda rated: -rated[0])
            if len(best_first) == 1:
                yield best_first[0][1]
            for (higher, chosen), (lower, rejected) in combinations(best_first, 2):
                yield _pair(chosen, rejected, is_tie=higher == lower)


def _pair(chosen: Row, rejected: Row, is_tie: bool) -> Row:
    """Two rated rows as a pair. Ratings and columns that differ get a prefix, as in `chosen_helpfulness`."""
    meta: dict[str, Any] = {}
    for name in chosen.meta | rejected.meta:
        if name in RATINGS or chosen.meta.get(name) != rejected.meta.get(name):
            meta |= {f"chosen_{name}": chosen.meta.get(name), f"rejected_{name}": rejected.meta.get(name)}
        else:
            meta[name] = chosen.meta.get(name)
    return replace(
        chosen,
        kind="pair",
        layout="plain pairs",
        responses=chosen.responses + rejected.responses,
        p_first=0.5 if is_tie else 1.0,
        meta=meta,
        place=f"{chosen.place} and {rejected.place}",
        unfinished=chosen.unfinished + rejected.unfinished,
    )

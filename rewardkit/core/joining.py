"""Merging the results of several calls, members or processes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from statistics import fmean
from typing import Any, TypeVar

T = TypeVar("T")


def regroup(items: Sequence[T], like: Sequence[Sequence[Any]]) -> list[list[T]]:
    """Split a flat list into groups of the same sizes as those of `like`."""
    remaining = iter(items)
    return [list(islice(remaining, len(group))) for group in like]


def distinct(names: Sequence[str]) -> list[str]:
    """Unique keys for `parts`: a repeated name gets its position added, as in `length#2`."""
    return [name if names.count(name) == 1 else f"{name}#{n}" for n, name in enumerate(names, 1)]


def mean_parts(parts: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    known = {name: [value for entry in parts if (value := entry.get(name)) is not None] for name in chain(*parts)}
    return {name: fmean(values) if values else None for name, values in known.items()}


def joined_critiques(critiques: Iterable[str | None]) -> str | None:
    return "\n\n".join(filter(None, critiques)) or None


def with_total_usage(descriptions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One reward's description from those of several processes, with its counts of calls and failures added up."""
    total = dict(descriptions[0])
    for key in total.keys() & {"usage", "failures"}:
        counters = [description[key] for description in descriptions]
        total[key] = {name: sum(counter.get(name, 0) for counter in counters) for name in chain(*counters)}
    if "members" in total:
        total["members"] = list(map(with_total_usage, zip(*(entry["members"] for entry in descriptions), strict=True)))
    return total

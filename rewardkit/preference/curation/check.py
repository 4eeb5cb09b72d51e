"""What a user should know about data before training on it."""

import errno
import os
import sqlite3
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from rewardkit.core.margins import credit
from rewardkit.core.storage.files import digest
from rewardkit.core.types import word_count
from rewardkit.preference.curation.overlap import response_keys
from rewardkit.preference.drop_counts import EXAMPLES
from rewardkit.preference.normalisation import normalised_turns
from rewardkit.preference.rows import Row

_SIGN = 1 << 63  # SQLite's integers are signed


@dataclass(frozen=True)
class Lengths:
    prompt: int
    responses: list[int]
    is_truncated: bool
    erased: bool  # whether different responses became identical once encoded


def measure_words(row: Row, limit: int) -> Lengths:
    prompt = word_count(row.prompt)
    responses = [word_count(response) for response in row.responses]
    return Lengths(prompt, responses, is_truncated=prompt + max(responses, default=0) > limit, erased=False)


def inspect(rows: Iterable[Row], measure: Callable[[Row], Lengths | None]) -> dict[str, Any]:
    """Counts, lengths, duplicates and contradictions, in one pass and in constant memory."""
    try:
        with closing(sqlite3.connect("")) as database:  # with no name, it is a temporary file
            return _inspect(rows, measure, _DuplicateFinder(database))
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(code, os.strerror(code)) from error


def _inspect(
    rows: Iterable[Row], measure: Callable[[Row], Lengths | None], finder: "_DuplicateFinder"
) -> dict[str, Any]:
    prompt_lengths = Counter[int]()
    response_lengths = Counter[int]()
    counts = dict.fromkeys(("pairs", "ties", "soft_labels", "thumbs_up", "thumbs_down"), 0)
    steps: Counter[str] = Counter()
    flagged: dict[str, list[str]] = {name: [] for name in ("cut", "erased", "identical_replies", "empty_replies")}
    flag_counts = dict.fromkeys(flagged, 0)
    longer_wins = 0.0
    for row in rows:
        if (lengths := measure(row)) is None:
            continue
        finder.add_prompt(row)
        prompt_lengths[lengths.prompt] += 1
        response_lengths.update(lengths.responses)
        responses = response_keys(row)
        words = list(map(word_count, row.responses))
        flags = (lengths.is_truncated, lengths.erased, len(set(responses)) < len(responses), 0 in words)
        for name, is_flagged in zip(flagged, flags, strict=True):
            flag_counts[name] += is_flagged
            if is_flagged and len(flagged[name]) < EXAMPLES:
                flagged[name].append(row.where)
        prompt = digest(normalised_turns(row.prompt, "user"))
        for better, worse, probability in row.comparisons():
            counts["pairs"] += 1
            counts["ties"] += probability == 0.5
            counts["soft_labels"] += 0.5 < probability < 1
            longer_wins += 0 if probability == 0.5 else credit(words[better] - words[worse])
            direction = 0 if probability == 0.5 else 1 if responses[better] <= responses[worse] else -1
            finder.add_judgement([prompt, *sorted((responses[better], responses[worse]))], direction, row)
        if row.desirable is not None:
            counts["thumbs_up" if row.desirable else "thumbs_down"] += 1
        for label in row.step_labels or ():
            steps["unlabelled" if label is None else "wrong" if label < 0.5 else "right"] += 1
        if not row.has_preference:
            finder.add_judgement([prompt, *responses], 0 if row.desirable is None else 1 if row.desirable else -1, row)
    decided = counts["pairs"] - counts["ties"]
    return {
        "rows": prompt_lengths.total(),
        "prompts": finder.prompts(),
        **counts,
        "steps": {name: steps[name] for name in ("right", "wrong", "unlabelled")} if steps else None,
        "lengths": {"prompt": _length_percentiles(prompt_lengths), "reply": _length_percentiles(response_lengths)},
        **{name: {"count": flag_counts[name], "examples": places} for name, places in flagged.items()},
        **finder.repeats(),
        "longer_wins": longer_wins / decided if decided else None,
    }


class _DuplicateFinder:
    """Finds what was labelled twice: alike (a duplicate), or in opposite directions (a contradiction)."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute
        self._execute("create table prompts (key)")
        self._execute("create table judgements (key, direction, place)")

    def add_prompt(self, row: Row) -> None:
        self._execute("insert into prompts values (?)", (row.prompt_key - _SIGN,))

    def add_judgement(self, subject: list[int], direction: int, row: Row) -> None:
        place = row.where.encode(errors="surrogatepass")  # a file's name may hold any bytes
        self._execute("insert into judgements values (?, ?, ?)", (digest(subject) - _SIGN, direction, place))

    def prompts(self) -> int:
        return self._execute("select count(*) from (select 1 from prompts group by key)").fetchone()[0]

    def repeats(self) -> dict[str, Any]:
        self._execute(
            "create table repeated as select key, direction, min(rowid) as first, count(*) - 1 as again "
            "from judgements where key in (select key from judgements group by key having count(*) > 1) "
            "group by key, direction"
        )
        self._execute("create index of_repeated on repeated (key, direction)")
        later = "select judgements.rowid from judgements join repeated using (key, direction) "
        later += f"where judgements.rowid > first order by 1 limit {EXAMPLES}"
        disputed = (
            "from repeated as up join repeated as down using (key) where up.direction = 1 and down.direction = -1"
        )
        both_sides = self._execute(f"select up.first, down.first {disputed} order by key limit {EXAMPLES}").fetchall()
        return {
            "duplicates": {
                "count": self._execute("select coalesce(sum(again), 0) from repeated").fetchone()[0],
                "examples": [self._place(rowid) for (rowid,) in self._execute(later).fetchall()],
            },
            "contradictions": {
                "count": self._execute(f"select count(*) {disputed}").fetchone()[0],
                "examples": [" against ".join(map(self._place, sorted(rowids, reverse=True))) for rowids in both_sides],
            },
        }

    def _place(self, rowid: int) -> str:
        [place] = self._execute("select place from judgements where rowid = ?", (rowid,)).fetchone()
        return place.decode(errors="surrogatepass")


def _length_percentiles(lengths: Counter[int]) -> dict[str, int] | None:
    """Median, 95th percentile and maximum of a histogram, interpolated as by `np.percentile` and rounded down."""
    if not lengths:
        return None
    values = sorted(lengths)
    ends = list(accumulate(lengths[value] for value in values))

    def percentile(percent: int) -> int:
        rank, rest = divmod((ends[-1] - 1) * percent, 100)
        low, high = (values[bisect_right(ends, index)] for index in (rank, rank + bool(rest)))
        return low + (high - low) * rest // 100

    return {"median": percentile(50), "p95": percentile(95), "max": values[-1]}

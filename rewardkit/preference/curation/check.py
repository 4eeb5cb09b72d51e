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
    cut: bool
    erased: bool  # responses that differed no longer do


def measure_words(row: Row, limit: int) -> Lengths:
    prompt = word_count(row.prompt)
    responses = [word_count(response) for response in row.responses]
    return Lengths(prompt, responses, cut=prompt + max(responses, default=0) > limit, erased=False)


def inspect(rows: Iterable[Row], measure: Callable[[Row], Lengths | None]) -> dict[str, Any]:
    """One pass, in the same memory for any number of rows."""
    try:
        with closing(sqlite3.connect("")) as database:  # with no name, it is a temporary file
            return _inspect(rows, measure, _Seen(database))
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(code, os.strerror(code)) from error


def _inspect(rows: Iterable[Row], measure: Callable[[Row], Lengths | None], seen: "_Seen") -> dict[str, Any]:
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
        seen.add_prompt(row)
        prompt_lengths[lengths.prompt] += 1
        response_lengths.update(lengths.responses)
        responses = response_keys(row)
        words = list(map(word_count, row.responses))
        flags = (lengths.cut, lengths.erased, len(set(responses)) < len(responses), 0 in words)
        for name, is_flagged in zip(flagged, flags, strict=True):
            flag_counts[name] += is_flagged
            if is_flagged and len(flagged[name]) < EXAMPLES:
                flagged[name].append(row.where)
        prompt = digest(normalised_turns(row.prompt, "user"))
        for better, worse, chance in row.comparisons():
            counts["pairs"] += 1
            counts["ties"] += chance == 0.5
            counts["soft_labels"] += 0.5 < chance < 1
            longer_wins += 0 if chance == 0.5 else credit(words[better] - words[worse])
            direction = 0 if chance == 0.5 else 1 if responses[better] <= responses[worse] else -1
            seen.add_judgement([prompt, *sorted((responses[better], responses[worse]))], direction, row)
        if row.desirable is not None:
            counts["thumbs_up" if row.desirable else "thumbs_down"] += 1
        for label in row.step_labels or ():
            steps["unlabelled" if label is None else "wrong" if label < 0.5 else "right"] += 1
        if not row.has_preference:
            seen.add_judgement([prompt, *responses], 0 if row.desirable is None else 1 if row.desirable else -1, row)
    decided = counts["pairs"] - counts["ties"]
    return {
        "rows": prompt_lengths.total(),
        "prompts": seen.prompts(),
        **counts,
        "steps": {name: steps[name] for name in ("right", "wrong", "unlabelled")} if steps else None,
        "lengths": {"prompt": _spread(prompt_lengths), "reply": _spread(response_lengths)},
        **{name: {"count": flag_counts[name], "examples": places} for name, places in flagged.items()},
        **seen.repeats(),
        "longer_wins": longer_wins / decided if decided else None,
    }


class _Seen:
    """Finds what was judged twice: alike (a duplicate), or in opposite directions (a contradiction)."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute
        self._run("create table prompts (key)")
        self._run("create table judgements (key, direction, place)")

    def add_prompt(self, row: Row) -> None:
        self._run("insert into prompts values (?)", (row.prompt_key - _SIGN,))

    def add_judgement(self, subject: list[int], direction: int, row: Row) -> None:
        place = row.where.encode(errors="surrogatepass")  # a file's name may hold any bytes
        self._run("insert into judgements values (?, ?, ?)", (digest(subject) - _SIGN, direction, place))

    def prompts(self) -> int:
        return self._run("select count(*) from (select 1 from prompts group by key)").fetchone()[0]

    def repeats(self) -> dict[str, Any]:
        self._run(
            "create table repeated as select key, direction, min(rowid) as first, count(*) - 1 as again "
            "from judgements where key in (select key from judgements group by key having count(*) > 1) "
            "group by key, direction"
        )
        self._run("create index of_repeated on repeated (key, direction)")
        later = "select judgements.rowid from judgements join repeated using (key, direction) "
        later += f"where judgements.rowid > first order by 1 limit {EXAMPLES}"
        disputed = (
            "from repeated as up join repeated as down using (key) where up.direction = 1 and down.direction = -1"
        )
        both_sides = self._run(f"select up.first, down.first {disputed} order by key limit {EXAMPLES}").fetchall()
        return {
            "duplicates": {
                "count": self._run("select coalesce(sum(again), 0) from repeated").fetchone()[0],
                "examples": [self._place(number) for (number,) in self._run(later).fetchall()],
            },
            "contradictions": {
                "count": self._run(f"select count(*) {disputed}").fetchone()[0],
                "examples": [" against ".join(map(self._place, sorted(two, reverse=True))) for two in both_sides],
            },
        }

    def _place(self, number: int) -> str:
        [place] = self._run("select place from judgements where rowid = ?", (number,)).fetchone()
        return place.decode(errors="surrogatepass")


def _spread(lengths: Counter[int]) -> dict[str, int] | None:
    if not lengths:
        return None
    values = sorted(lengths)
    ends = list(accumulate(lengths[value] for value in values))

    def percentile(percent: int) -> int:
        place, rest = divmod((ends[-1] - 1) * percent, 100)
        low, high = (values[bisect_right(ends, it)] for it in (place, place + bool(rest)))
        return low + (high - low) * rest // 100

    return {"median": percentile(50), "p95": percentile(95), "max": values[-1]}

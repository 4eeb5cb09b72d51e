"""A user's own pairs, rankings, thumbs and best-of-n rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.benchmarks import best_of_n
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics, recorded_verdict
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Figure, Rows
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.core.statistics import auc
from rewardkit.core.types import winner
from rewardkit.preference.layouts import labels
from rewardkit.preference.layouts.columns import Fields, key_for, plain_name
from rewardkit.preference.reader import Reader, needs_preferences
from rewardkit.preference.readers.cells import decoded
from rewardkit.preference.rows import NAMED_SIDES, SCORED_SIDES, BadRow, Row
from rewardkit.preference.settings import DataSettings
from rewardkit.verifiers.math.voting import final_answer

CORRECT = ("correct", "is_correct")


class OwnData(Benchmark):
    """A list's `truth` is each response's true worth, with its final answer if the responses can vote."""

    name = "own"
    title = "your data"
    ties = "half credit"
    identity = ()

    def __init__(self, settings: DataSettings | None = None) -> None:
        self.reader = Reader(settings or DataSettings(data=None), _needs_an_order)
        #: The best-of-n curve goes as far as every row can.
        self.fewest_responses: int | None = None

    def records(self, data: Any, is_recorded: bool = False) -> Iterator[Record]:
        for row, fields in self.reader.with_records(data, for_testing=True):
            yield _ReadRecord(fields, row.source, row.place, row, decimal=self.reader.settings.decimal)

    def case(self, record: Record) -> Case:
        assert isinstance(record, _ReadRecord)
        row = self._with_worth(record)
        finals = None
        pairs = {(better, worse): chance for better, worse, chance in row.comparisons() if chance != 0.5}
        if row.kind != "list" or row.ranks or not row.scores:
            if fault := needs_preferences(row):
                raise BadRow(f"this reads as a row of {row.layout}, but {fault}, or with a list `correct`.")
            return Case(row, row.subset, pairs, row.desirable)
        if len(row.responses) < 2:
            raise BadRow("a list of one response has nothing to choose from. Give two or more.")
        if set(row.scores) <= {0, 1}:
            given = _list_for_each(row, "answers") or (final_answer(sample.answer) for sample in row.samples())
            finals = [None if final in (None, "") else str(final) for final in given]
        hidden = replace(
            row, meta={name: it for name, it in row.meta.items() if plain_name(name) not in (*CORRECT, "answers")}
        )
        return Case(hidden, row.subset, pairs, (row.scores, finals), is_tournament=True)

    def note(self, case: Case) -> None:
        if case.is_tournament:
            self.fewest_responses = min(self.fewest_responses or len(case.row.responses), len(case.row.responses))

    def marks(self, case: Case, answer: Answer) -> ItemMetrics:
        if case.row.kind == "thumb":
            return {"liked": case.truth, "value": answer.scores[0]}
        credits = [answer.credit(*pair) or 0.0 for pair in case.pairs]
        worth, finals = case.truth or ((), None)
        curves = best_of_n.marks(answer, worth, finals, self.fewest_responses or 1) if worth else {}
        return {"credit": fmean(credits) if credits else None, **curves}

    def chance(self, case: Case) -> ItemMetrics:
        return {"liked": case.truth, "value": 0.0} if case.row.kind == "thumb" else {"credit": 0.5}

    def recorded(self, case: Case, record: Record) -> Answer:
        """The columns that `rewardkit score` writes, or a `verdict`."""
        row = case.row
        fields = Fields(record.fields, {})
        if row.kind == "pair" and key_for(record.fields, "verdict"):
            a, b = ("chosen", "rejected") if row.layout in NAMED_SIDES else ("response_a", "response_b")
            mapped = self.reader.settings.columns
            given = self.reader.settings.labels
            names = mapped.get(a, a), mapped.get(b, b)
            first = winner(labels.side(record["verdict"], names, given)) if record.has("verdict") else None
            return Answer(verdicts={(0, 1): recorded_verdict([first, first])}, from_a_judge=True)
        is_own_label = row.layout in (SCORED_SIDES, "scored lists") and row.source == record.source
        if is_own_label:
            raise BadRow("its scores are its only label. Give the labels with --data, or add `ranks` or `correct`.")
        columns = ["score"] if row.kind == "thumb" else ["scores"]
        if row.kind == "pair":
            columns = ["chosen_score", "rejected_score"] if row.layout in NAMED_SIDES else ["score_a", "score_b"]
        return Answer(record.scores(*map(fields.column, columns), count=len(row.responses)))

    def refuse(self, reward: Reward, case: Case) -> None:
        if reward.relative and case.row.kind == "thumb":
            raise InputError(f"{reward.name} compares responses, and {case.row.where} has only one. Give it pairs.")

    def rule(self, rows: Rows) -> dict[str, Figure]:
        accuracy = rows.mean("credit", per="pairs")
        area = _auc(rows.where(~np.isnan(rows["liked"])))
        curves = {mark: rows.mean(mark, is_share=False) for mark in rows.columns if "@" in mark}
        return {"score": accuracy, "auc": area, **curves} if "credit" in rows.columns else {"score": area}

    def _with_worth(self, record: "_ReadRecord") -> Row:
        """A list whose `scores` are 1 for a right response, wherever the record says which are."""
        row = record.parsed
        if solutions := _solutions(row):
            rest = {name: value for name, value in row.meta.items() if name not in solutions}
            responses = tuple(str(it["solution"]) for it in solutions.values())
            row = replace(row, kind="list", responses=responses, meta=rest)
            given = [it["is_correct"] for it in solutions.values()]
        elif row.kind == "list":
            listed = Fields(record.fields, self.reader.settings.columns).sequence("responses") or ()
            inside = [it[name] for it in listed for name in CORRECT if isinstance(it, Mapping) and name in it]
            given = next(filter(None, (_list_for_each(row, name) for name in CORRECT)), inside)
        if row.kind != "list" or len(given) != len(row.responses):
            return row
        worth = tuple(float(labels.thumb(it, self.reader.settings.labels)) for it in given)
        return replace(row, layout="right and wrong replies", scores=worth, ranks=None)


@dataclass(frozen=True)
class _ReadRecord(Record):
    parsed: Row


def _needs_an_order(row: Row) -> str | None:
    return None if row.kind == "list" or _solutions(row) else needs_preferences(row)


def _solutions(row: Row) -> dict[str, Any]:
    """GSM8K's file of model solutions has a column for each model."""
    found = {
        name: it for name, it in row.meta.items() if isinstance(it, Mapping) and {"solution", "is_correct"} <= {*it}
    }
    return found if row.kind == "prompt" else {}


def _list_for_each(row: Row, name: str) -> list[Any]:
    given = row.meta.get(key_for(row.meta, name))
    if given in (None, ""):
        return []
    given = decoded(given)
    if not isinstance(given, list | tuple) or len(given) != len(row.responses):
        raise BadRow(
            f"`{name}` is {given!r:.40}. Give a list with an entry for each of the {len(row.responses)} responses."
        )
    return list(given)


def _auc(thumbs: Rows) -> Figure:
    """A response with no score counts against the reward."""
    desirable = thumbs["liked"] == 1
    rarer = min(desirable.sum(), (~desirable).sum())
    values = np.where(np.isnan(thumbs["value"]), np.where(desirable, -np.inf, np.inf), thumbs["value"])
    return Figure(np.array([auc(values, desirable, weights) if rarer else np.nan for weights in thumbs.weights]), rarer)

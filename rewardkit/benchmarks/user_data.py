"""A user's own pairs, rankings, binary feedback, ratings and best-of-n rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rewardkit.benchmarks import best_of_n
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics, recorded_verdict
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Statistic, WeightedRows
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.core.statistics import auc
from rewardkit.core.types import winner
from rewardkit.preference.layouts.columns import Fields, key_for
from rewardkit.preference.reader import Reader, needs_preferences, needs_preferences_or_ratings
from rewardkit.preference.rows import NAMED_SIDES, SCORED_SIDES, BadRow, Row
from rewardkit.preference.settings import DataSettings
from rewardkit.preference.values import labels
from rewardkit.preference.values.cells import decoded
from rewardkit.preference.values.column_names import plain_name
from rewardkit.reports.summaries import layout_name
from rewardkit.verifiers.math import answers as math_answers
from rewardkit.verifiers.math.voting import final_answer
from rewardkit.verifiers.references import reference_of

CORRECT = ("correct", "is_correct")


class UserData(Benchmark):
    """For a scored list, `Case.truth` is (true scores, final answers or None)."""

    title = "your data"
    id_columns = ()

    def __init__(self, settings: DataSettings | None = None) -> None:
        self.reader = Reader(settings or DataSettings(data=None), _needs_an_order, may_be_rated=True)
        #: Whether the rows are rated responses, once one has been seen. `RatingMeasurement` measures those.
        self.is_rated: bool | None = None
        #: The best-of-n curve ends at the size of the smallest list.
        self.fewest_responses: int | None = None
        #: The lists of right and wrong responses, and those of them that have final answers to vote on.
        self.binary_lists = 0
        self.votable_lists = 0

    def records(self, data: Any, is_recorded: bool = False) -> Iterator[Record]:
        for row, fields in self.reader.with_records(data, for_testing=True):
            yield _ReadRecord(fields, row.source, row.place, row, decimal=self.reader.settings.decimal)

    def case(self, record: Record) -> Case:
        assert isinstance(record, _ReadRecord)
        if record.parsed.ratings:
            return Case(record.parsed, record.parsed.subset, truth=record.parsed.ratings)
        row = self._with_correctness(record)
        final_answers = None
        can_vote = False
        pairs = {(better, worse): probability for better, worse, probability in row.comparisons() if probability != 0.5}
        if row.kind != "list" or row.ranks or not row.scores:
            if problem := needs_preferences(row):
                raise BadRow(
                    f"this reads as a row of {layout_name(row.layout)}, but {problem}, or with a list `correct`."
                )
            return Case(row, row.subset, pairs, row.desirable)
        if len(row.responses) < 2:
            raise BadRow("a list of one response has nothing to choose from. Give two or more.")
        if set(row.scores) <= {0, 1}:
            answers = _list_for_each(row, "answers") or (final_answer(sample.answer) for sample in row.samples())
            can_vote = _has_final_answers(row)
            final_answers = [None if answer in (None, "") else str(answer) for answer in answers]
        without_labels = replace(
            row, meta={name: value for name, value in row.meta.items() if plain_name(name) not in (*CORRECT, "answers")}
        )
        truth = (row.scores, final_answers)
        return _ListCase(without_labels, row.subset, pairs, truth, is_tournament=True, can_vote=can_vote)

    def observe(self, case: Case) -> None:
        if self.is_rated not in (None, bool(case.row.ratings)):
            raise InputError("the data mixes ratings with other labels. Evaluate on one kind at a time.")
        self.is_rated = bool(case.row.ratings)
        if isinstance(case, _ListCase):
            self.binary_lists += case.truth[1] is not None
            self.votable_lists += case.can_vote
            self.fewest_responses = min(self.fewest_responses or len(case.row.responses), len(case.row.responses))

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        if case.row.kind == "thumb":
            return {"liked": case.truth, "value": answer.scores[0]}
        true_scores, final_answers = case.truth or ((), None)
        # Decided for the data as a whole, so that the vote is measured on the same rows as the other curves.
        if 2 * self.votable_lists < self.binary_lists:
            final_answers = None
        curves = (
            best_of_n.item_metrics(answer, true_scores, final_answers, self.fewest_responses or 1)
            if true_scores
            else {}
        )
        return super().item_metrics(case, answer) | curves

    def random_baseline(self, case: Case) -> ItemMetrics:
        return {"liked": case.truth, "value": 0.0} if case.row.kind == "thumb" else {"credit": 0.5}

    def recorded(self, case: Case, record: Record) -> Answer:
        """From the columns that `rewardkit score` writes, or from a `verdict`."""
        row = case.row
        fields = Fields(record.fields, {})
        if row.kind == "pair" and key_for(record.fields, "verdict"):
            a, b = ("chosen", "rejected") if row.layout in NAMED_SIDES else ("response_a", "response_b")
            column_names = self.reader.settings.columns
            label_names = self.reader.settings.labels
            names = column_names.get(a, a), column_names.get(b, b)
            first = winner(labels.side(record["verdict"], names, label_names)) if record.has("verdict") else None
            return Answer(verdicts={(0, 1): recorded_verdict([first, first])}, from_a_judge=True)
        scores_are_the_label = row.layout in (SCORED_SIDES, "scored lists") and row.source == record.source
        if row.ratings and row.source == record.source and "score" in map(plain_name, self._rating_columns(row)):
            raise BadRow("its `score` is both the rating and the recorded result. Give the ratings with --data.")
        if scores_are_the_label:
            raise BadRow("its scores are its only label. Give the labels with --data, or add `ranks` or `correct`.")
        columns = ["score"] if row.kind == "thumb" or row.ratings else ["scores"]
        if row.kind == "pair":
            columns = ["chosen_score", "rejected_score"] if row.layout in NAMED_SIDES else ["score_a", "score_b"]
        parts = decoded(record.get("score_parts")) if row.ratings else None
        scores = record.scores(*map(fields.column, columns), count=len(row.responses))
        return Answer(scores, parts=parts if isinstance(parts, Mapping) else {})

    def _rating_columns(self, row: Row) -> list[str]:
        return [self.reader.settings.columns.get(name, name) for name in row.ratings or ()]

    def validate_reward(self, reward: Reward, case: Case) -> None:
        if reward.relative and (case.row.kind == "thumb" or case.row.ratings):
            raise InputError(f"{reward.name} compares responses, and {case.row.where} has only one. Give it pairs.")

    def aggregate(self, rows: WeightedRows) -> dict[str, Statistic]:
        accuracy = rows.mean("credit", per="pairs")
        area = _auc(rows.where(~np.isnan(rows["liked"])))
        curves = {metric: rows.mean(metric, is_fraction=False) for metric in rows.columns if best_of_n.is_curve(metric)}
        return {"score": accuracy, "auc": area, **curves} if "credit" in rows.columns else {"score": area}

    def _with_correctness(self, record: "_ReadRecord") -> Row:
        """The row as a list with `scores` of 1 for correct and 0 for wrong, if the record says which is which."""
        row = record.parsed
        if solutions := _solutions(row):
            rest = {name: value for name, value in row.meta.items() if name not in solutions}
            responses = tuple(str(solution["solution"]) for solution in solutions.values())
            row = replace(row, kind="list", responses=responses, meta=rest)
            correctness = [solution["is_correct"] for solution in solutions.values()]
        elif row.kind == "list":
            entries = Fields(record.fields, self.reader.settings.columns).sequence("responses") or ()
            flags = [
                entry[name] for entry in entries for name in CORRECT if isinstance(entry, Mapping) and name in entry
            ]
            correctness = next(filter(None, (_list_for_each(row, name) for name in CORRECT)), flags)
        if row.kind != "list" or len(correctness) != len(row.responses):
            return row
        true_scores = tuple(float(labels.is_desirable(flag, self.reader.settings.labels)) for flag in correctness)
        return replace(row, layout="right and wrong replies", scores=true_scores, ranks=None)


@dataclass(frozen=True)
class _ReadRecord(Record):
    parsed: Row


@dataclass(frozen=True)
class _ListCase(Case):
    can_vote: bool = False


def _has_final_answers(row: Row) -> bool:
    """Whether the row lists `answers` or has a reference, or at least half of its responses state an answer.

    Otherwise the responses are free text, and a vote would go by whatever numbers they happen to mention.
    """
    samples = row.samples()
    if _list_for_each(row, "answers") or reference_of(samples[0]) is not None:
        return True
    return 2 * sum(_states_an_answer(sample.answer) for sample in samples) >= len(samples)


def _states_an_answer(text: str) -> bool:
    """Whether it marks its answer, as with a box, or ends on it."""
    answers = math_answers.final_answers(text)
    return answers.is_marked or text.rstrip(" \n.*`").endswith(tuple(answers.given))


def _needs_an_order(row: Row) -> str | None:
    return None if row.kind == "list" or _solutions(row) else needs_preferences_or_ratings(row)


def _solutions(row: Row) -> dict[str, Any]:
    """GSM8K's file of model solutions has a column for each model."""
    solutions = {
        name: value
        for name, value in row.meta.items()
        if isinstance(value, Mapping) and {"solution", "is_correct"} <= {*value}
    }
    return solutions if row.kind == "prompt" else {}


def _list_for_each(row: Row, name: str) -> list[Any]:
    values = row.meta.get(key_for(row.meta, name))
    if values in (None, ""):
        return []
    values = decoded(values)
    if not isinstance(values, list | tuple) or len(values) != len(row.responses):
        raise BadRow(
            f"`{name}` is {values!r:.40}. Give a list with an entry for each of the {len(row.responses)} responses."
        )
    return list(values)


def _auc(feedback: WeightedRows) -> Statistic:
    """AUC on binary feedback. A response with no score counts against the reward."""
    desirable = feedback["liked"] == 1
    rarer = min(desirable.sum(), (~desirable).sum())
    values = np.where(np.isnan(feedback["value"]), np.where(desirable, -np.inf, np.inf), feedback["value"])
    areas = [auc(values, desirable, weights) if rarer else np.nan for weights in feedback.weights]
    return Statistic(np.array(areas), rarer)

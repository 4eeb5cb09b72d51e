"""Labelled pairs on their way through a judge's prompts. Each step drops the rows that fail it, and counts them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rewardkit.core.errors import ScoringError
from rewardkit.core.types import Content, Sample, winner
from rewardkit.judges.calls.questions import Answer, Question
from rewardkit.judges.judge import Judge
from rewardkit.judges.own_prompts import JudgeAnswer, whole_answers
from rewardkit.judges.prompts import as_shown_to_judge
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row

#: `prompt`, the texts `chosen` and `rejected`, the place in the data as `row`, and the columns that steps add.
PairRow = dict[str, Any]
Traces = list[dict[str, Any]]
#: A step stops if requests fail on more than this fraction of its rows: a finished output is never filled in later.
MOST_LOST = 0.05
_PICKS = {"first": "A", "second": "B", "tie": None}


def pair_rows(rows: Iterable[Row], show_reasoning: bool, drop_counts: DropCounts) -> Iterator[PairRow]:
    """Other columns are left behind, as a `reference` or a critique could give the label away."""
    for pair in (pair for row in rows for pair in row.pairs()):
        chosen, rejected = (as_shown_to_judge(sample, show_reasoning) for sample in pair.samples())
        if pair.p_first == 0.5:
            drop_counts.add("left out as ties", pair.where)
        else:
            texts = {"prompt": chosen.prompt, "chosen": chosen.response_text, "rejected": rejected.response_text}
            yield texts | {"row": pair.where}


@dataclass
class Candidates:
    """The `rows` that are still kept. Only `keep_pairs` makes one."""

    #: The pairs that have not been dropped.
    rows: list[PairRow]
    judge: Judge
    #: Given a progress title, a function and rows: splits the rows between the processes, and gathers the results.
    map_rows: Callable[[str, Callable[[Sequence[PairRow]], Sequence[Any]], list[PairRow]], list[Any]]
    drop_counts: DropCounts
    #: While calls are only counted, no row is dropped.
    is_counting: bool
    dropped: list[PairRow] = field(default_factory=list)

    def generate(self, column: str, question: Callable[[PairRow], Content]) -> None:
        """Ask `question(row)` about each row, and put the answer into its `column`."""
        whole = self.map_rows("writing", lambda rows: whole_answers(self.judge, list(map(question, rows))), self.rows)
        self._stop_at_outage([[answer] for answer in whole])
        answers = list(map(JudgeAnswer.of, whole))
        for n, (row, answer) in enumerate(zip(self.rows, answers, strict=True)):
            # Placeholders differ, so that each later question counts as a call.
            row[column] = answer.text or (f"({column} {n})" if self.is_counting else None)
        self._drop([answer.reason and f"there is no {column}: {answer.reason}" for answer in answers])

    def drop(self, reason: str, fails: Callable[[PairRow], Any]) -> None:
        """Drop the rows for which `fails(row)` is true. `reason` completes "dropped, as"."""
        if not self.is_counting:
            self._drop([reason if fails(row) else None for row in self.rows])

    def verify(self) -> None:
        """Keep the rows on which the judge, without the label, picks `chosen` in both orders and in every sample.

        Each gains `traces`: for each question its `prompt` messages, the whole `response` and the right `verdict`.
        """
        results = self._verified("verifying", self.rows)
        for row, (_, traces) in zip(self.rows, results, strict=True):
            row["traces"] = traces
        self._drop([reason for reason, _ in results])

    def pass_rate(self, rows: Sequence[PairRow]) -> float:
        """The fraction of `rows` that `verify` would keep, as a control. It is 0 if there are none."""
        results = self._verified("verifying a control", list(rows))
        return sum(reason is None for reason, _ in results) / max(len(rows), 1)

    def _verified(self, title: str, rows: list[PairRow]) -> list[tuple[str | None, Traces]]:
        """For each row, why it fails if it does, and its traces."""
        results = self.map_rows(title, self._judged, rows)
        self._stop_at_outage([answers for answers, _ in results])
        return [(_fault(answers, self._labels), traces) for answers, traces in results]

    def _stop_at_outage(self, answers_by_row: Sequence[Sequence[Answer]]) -> None:
        lost = [reason for reason in map(_outage, answers_by_row) if reason]
        if len(lost) > MOST_LOST * len(answers_by_row) and not self.is_counting:
            raise ScoringError(
                f"the judge could not be asked about {len(lost):,} of {len(answers_by_row):,} pairs ({lost[0]}). "
                "Mend that, and give the same command again. The answers so far are saved."
            )

    @property
    def _labels(self) -> list[str]:
        """The right verdict on each of a row's questions."""
        return [label for label in "AB" for _ in range(self.judge.settings.samples)]

    def _judged(self, rows: Sequence[PairRow]) -> list[tuple[list[Answer], Traces]]:
        asked: dict[int, list[Question]] = {}

        def questions(n: int) -> list[Question]:
            pair = [Sample(rows[n]["prompt"], rows[n][side], meta=rows[n]) for side in ("chosen", "rejected")]
            in_both_orders = self.judge.questions_about(pair) + self.judge.questions_about(pair[::-1])
            # With no follow-up, so that a trace which is kept has reached its verdict by itself.
            asked[n] = [replace(question, follow_up=None) for question in in_both_orders]
            return asked[n]

        results = []
        for n, answers in enumerate(self.judge.ask(range(len(rows)), questions)):
            traces = [
                {"prompt": question.messages, "response": answer.text, "verdict": label}
                for question, answer, label in zip(asked.get(n, ()), answers, self._labels, strict=False)
            ]
            results.append((answers, traces))
        return results

    def _drop(self, reasons: Sequence[str | None]) -> None:
        if self.is_counting:
            return
        for row, reason in zip(self.rows, reasons, strict=True):
            if reason:
                # The details can differ from row to row, so they go with the example.
                kind, _, details = reason.partition(": ")
                self.drop_counts.add(f"dropped, as {kind}", ": ".join(filter(None, [row["row"], details])))
                self.dropped.append(row | {"dropped": reason})
        self.rows = [row for row, reason in zip(self.rows, reasons, strict=True) if not reason]


def _outage(answers: Sequence[Answer]) -> str | None:
    """Why a request failed, if neither the row nor what the judge wrote was the cause."""
    failed = (answer for answer in answers if not (answer.verdict or answer.response_fault or answer.is_unreadable))
    return next((answer.reason for answer in failed), None)


def _fault(answers: Sequence[Answer], labels: Sequence[str]) -> str | None:
    if failure := next((answer for answer in answers if not answer.verdict), None):
        return f"there is no verdict: {failure.reason}"
    picks = [_PICKS[winner(answer.verdict.value)] for answer in answers if answer.verdict]
    matches = [pick == label for pick, label in zip(picks, labels, strict=True)]
    if all(matches):
        return None
    return "only some verdicts match the label" if any(matches) else "no verdict matches the label"

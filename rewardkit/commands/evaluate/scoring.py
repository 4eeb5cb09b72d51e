"""Scoring a benchmark's cases with a reward: each distinct question once, and none again after a kill."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case
from rewardkit.commands.journal import Journal, journal_of, reward_identity, stored_settings
from rewardkit.commands.outputs import SCORES
from rewardkit.commands.saved_work import may_be_an_outage
from rewardkit.core.comparing import in_both_orders
from rewardkit.core.console import log, progress
from rewardkit.core.errors import InputError, ScoringError, explaining_out_of_memory
from rewardkit.core.joining import joined_critiques
from rewardkit.core.loading.functions import FunctionReward
from rewardkit.core.loading.identity import first_description
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward, score_groups, win_probability
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score, Span, Verdict
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.judges.judge import Judge
from rewardkit.judges.steps.judge import StepJudge
from rewardkit.preference import limits
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.layouts.sampled import samples_of

#: Rows that each process finishes before progress is saved.
AT_ONCE = 64
PAIRS_PER_BATCH = 200_000
#: A response to score, or two to compare.
Question = tuple[Sample, ...]
#: From the index of a response, or the indices of a pair, to the key of its result and its question.
CaseQuestions = dict[Any, tuple[int, Question]]
#: The journal key for the data's digest, which is added once an evaluation of that data has been written.
_FINISHED_ON = "finished on"
#: The journal key for the model names that the servers of judges have reported.
_SERVED = "served models"


class CaseScorer:
    """Answers cases with a reward, and saves the results to a journal in `folder`.

    A result is stored under a digest of all that the reward reads, so it holds for any data, but only for this reward.
    """

    def __init__(
        self, builder: RewardBuilder, cases: DiskDataset[Case], folder: Path | None, afresh: bool, writes: bool = True
    ) -> None:
        self.distributed = processes.join()
        self.reward = builder()
        self.cases = cases
        #: Only ratings are compared with a score's parts, so only then are those stored.
        self._keeps_parts = bool(len(cases) and cases[0].row.ratings)
        self._is_judge = self.reward.relative or "mode" in self.reward.describe()
        self._weights = {source.name: source.fingerprint() for source in builder.models if source.is_stored}
        self._results: dict[int, dict[str, Any]] = {}
        self._journal = None
        #: A job that rewardkit 0.1.0 began names its reward by one digest. Its keys omit `finished` and `tokens`.
        self._is_legacy = folder is not None and not afresh and "the reward" in stored_settings(folder / SCORES)
        self._inner_rewards = UserCode(self.reward).rewards
        self._judges = [inner.client for inner in self._inner_rewards if isinstance(inner, Judge | StepJudge)]
        self._served: list[list[str]] = [[] for _ in self._judges]
        self._served_before: list[list[str]] = []
        #: The number of rows that failed for a reason other than their responses, such as an outage.
        self.unanswered = 0
        if folder:
            identity = self._legacy_id(builder, folder) if self._is_legacy else reward_identity(self.reward, builder)
            self._journal = Journal(folder / SCORES, identity, "", afresh, writes and self.distributed.is_main)
            self._results = self._reusable_results(dict(self._journal.entries()))
        self.resumed = len(self._results)

    def answers(self, benchmark: Benchmark | None = None) -> Iterator[tuple[Case, Answer]]:
        """Each case with its answer, in order. A `benchmark` also checks that the reward suits it."""
        if benchmark:
            for case in self.cases:
                benchmark.validate_reward(self.reward, case)
        advice = processes.SCORING_ADVICE
        done = 0
        with explaining_out_of_memory(ScoringError, advice), progress("scoring", len(self.cases)) as advance:
            for chunk in chunks(self.cases, AT_ONCE * self.distributed.size, self._batch_fraction):
                questions = [self._questions(case) for case in chunk]
                results = self._ask(questions)
                if benchmark and not self.reward.relative:
                    benchmark.validate_scores(self.reward, [_stored_score(result) for _, result in results])
                if self._journal and results:
                    self._journal.add([*results, *self._served_models_entry()])
                yield from (
                    (case, self._answer(case_questions)) for case, case_questions in zip(chunk, questions, strict=True)
                )
                advance(done := done + len(chunk), "")
        if self.unanswered and self._is_worth_keeping():
            log.warning(
                f"the reward could not answer on {self.unanswered:,} rows. If that was an outage, give the command "
                "again, without --overwrite: it keeps all other answers, and asks only for those"
            )

    def described(self) -> dict[str, Any]:
        """The reward's description, with its usage over all processes. All of them call it."""
        weights = (
            {"weights": {name: "-".join(digests) for name, digests in self._weights.items()}} if self._weights else {}
        )
        return processes.described(self.reward, self.distributed) | weights

    def finish(self) -> None:
        """Remove the journal once the output is written. After an outage it stays, for the same command to resume."""
        if not self._journal or not self.distributed.is_main:
            return
        if not (self.unanswered and self._is_worth_keeping()):
            self._journal.remove()
            return
        self._journal.add([(_FINISHED_ON, self._data_digest())])
        self._journal.outlive_output()

    def _legacy_id(self, builder: RewardBuilder, folder: Path) -> dict[str, Any]:
        if not all(type(inner).__module__.startswith("rewardkit.") for inner in self._inner_rewards):
            journal = journal_of(folder / SCORES)
            log.warning(f"{journal} does not record the reward's code. If that has changed, use --overwrite")
        in_memory = [source.fingerprint() for source in builder.models if not source.is_stored]
        return {"the reward": f"{digest([first_description(self.reward), self._weights, in_memory]):016x}"}

    def _reusable_results(self, entries: dict[Any, Any]) -> dict[int, dict[str, Any]]:
        """The journal's results, without the failures that another try might mend."""
        self._served_before = entries.pop(_SERVED, [])
        self._served = list(map(list, self._served_before)) or self._served
        finished_on = entries.pop(_FINISHED_ON, None)
        if self._journal and finished_on and finished_on != self._data_digest():
            raise InputError(
                f"{self._journal.path.parent} holds an evaluation of other data. "
                "Choose another output, or replace it with --overwrite."
            )
        # A function's `response_fault` is guessed from its exception, which an outage can cause too.
        is_fault_sure = not any(isinstance(inner, FunctionReward) for inner in self._inner_rewards)
        return {
            key: result
            for key, result in entries.items()
            if not _has_failed(result) or (is_fault_sure and result.get("response_fault"))
        }

    def _served_models_entry(self) -> list[tuple[str, list[list[str]]]]:
        """The journal entry, if any, for the models that the judges' servers have named in their answers."""
        for n, judge in enumerate(self._judges):
            model = judge.reported_model
            if model and model not in self._served[n]:
                if self._served_before and self._served_before[n]:
                    raise InputError(
                        f"the unfinished work was judged by {self._served_before[n][-1]}, and the server now runs "
                        f"{model}. Choose another output, or start again with --overwrite."
                    )
                self._served[n].append(model)
        return [(_SERVED, self._served)] if any(self._served) else []

    def _is_worth_keeping(self) -> bool:
        return self._journal is not None and not all(map(_has_failed, self._results.values()))

    def _data_digest(self) -> str:
        return f"{digest([case.key for case in self.cases]):016x}"

    def _batch_fraction(self, case: Case) -> float:
        """The fraction of a batch that a case fills, by its text or, for a long list, by its pairs."""
        texts = limits.fraction_of_batch(case.row.prompt, case.row.responses)
        return max(texts, len(case.pairs) / PAIRS_PER_BATCH) / self.distributed.size

    def _questions(self, case: Case) -> CaseQuestions:
        samples = case.samples or samples_of(case.row)
        if not self.reward.relative:
            questions: dict[Any, Question] = {index: (sample,) for index, sample in enumerate(samples)}
        else:
            # In the data's own order, so that the order of asking says nothing about the label.
            questions = {
                (i, j): (samples[i], samples[j])
                for i, j in combinations(range(len(samples)), 2)
                if case.is_tournament or (i, j) in case.pairs or (j, i) in case.pairs
            }
        return {
            index: (digest(list(map(self._reward_inputs, question))), question) for index, question in questions.items()
        }

    def _reward_inputs(self, sample: Sample) -> list[Any]:
        names = sample.meta if self.reward.reads is None else self.reward.reads
        inputs = [
            sample.prompt,
            sample.response,
            sample.reference,
            {str(name): sample.meta.get(name) for name in names},
        ]
        if self._keeps_parts:
            inputs.append("with parts")
        if self._is_legacy or (sample.finished and sample.tokens is None):
            return inputs
        return [*inputs, sample.finished, sample.tokens]

    def _ask(self, cases: Sequence[CaseQuestions]) -> list[tuple[int, dict[str, Any]]]:
        """Ask the questions that have no result yet. A row's stay in one group, so that its prompt is computed once."""
        keys: dict[int, None] = {}
        groups = []
        for questions in cases:
            new = {
                key: question for key, question in questions.values() if key not in self._results and key not in keys
            }
            keys |= dict.fromkeys(new)
            groups += [list(new.values())] if new else []
        answered = self.distributed.map(self._score_or_compare, groups) if groups else []
        results = list(zip(keys, (result for group in answered for result in group), strict=True))
        self._results.update(results)
        return results

    def _score_or_compare(self, groups: Sequence[list[Question]]) -> list[list[dict[str, Any]]]:
        if self.reward.relative:
            verdicts = iter(
                in_both_orders(self.reward, [(first, second) for group in groups for first, second in group])
            )
            return [[_to_stored(next(verdicts)) for _ in group] for group in groups]
        return [
            [_to_stored(score, self._keeps_parts) for score in group]
            for group in score_groups(self.reward, [[sample for [sample] in group] for group in groups])
        ]

    def _answer(self, questions: CaseQuestions) -> Answer:
        results = {index: self._results[key] for index, (key, _) in questions.items()}
        failed = [result for result in results.values() if _has_failed(result)]
        self.unanswered += any(map(_is_unanswered, failed))
        common: dict[str, Any] = {
            "from_a_judge": self._is_judge,
            "reason": (failed[0].get("reason") or "the reward gave no verdict") if failed else None,
            "critique": joined_critiques(result.get("critique") for result in results.values()),
            "truncated": any(result.get("truncated") for result in results.values()),
        }
        if self.reward.relative:
            return Answer(verdicts={pair: Verdict(**result) for pair, result in results.items()}, **common)
        scores = list(map(_stored_score, results.values()))
        return Answer(
            [score.value for score in scores],
            link=partial(win_probability, self.reward),
            spans=() if failed else scores[0].spans,
            parts=scores[0].parts,
            **common,
        )


def count_cases(
    calls: CallCount,
    builder: RewardBuilder,
    cases: DiskDataset[Case],
    folder: Path | None,
    afresh: bool,
    distributed: processes.ProcessGroup,
) -> None:
    """Add to `calls` the judge calls that answering these cases will take."""
    counted = calls.counted(builder)

    def ask(stand_in: Reward) -> Iterator[Any]:
        unloaded = replace(builder, build=lambda: counted.unloaded)
        client = CaseScorer(unloaded, cases, folder if counted.is_identical else None, afresh, writes=False)
        client.reward = stand_in
        return client.answers()

    calls.add(builder, ask, distributed)
    # An unloaded reward cannot be matched to the journal, so what that holds may be counted again.
    if folder and counted.has_judge and not counted.is_identical and not afresh:
        calls.is_bound |= journal_of(folder / SCORES).exists()


def _has_failed(result: dict[str, Any]) -> bool:
    return result.get("value", result.get("probability")) is None


def _is_unanswered(failure: dict[str, Any]) -> bool:
    return may_be_an_outage(Score(None, failure.get("reason"), response_fault=bool(failure.get("response_fault"))))


def _to_stored(result: Score | Verdict, with_parts: bool = False) -> dict[str, Any]:
    """A result as JSON can hold it, without the fields that no benchmark reads."""
    fields = {name: value for name, value in vars(result).items() if name not in ("parts", "std")}
    fields |= {"truncated": bool(result.truncated), "response_fault": bool(result.response_fault)}
    if isinstance(result, Verdict):
        return fields | {"probability": None if result.probability is None else float(result.probability)}
    spans = [(int(span.start), int(span.end), float(span.reward)) for span in result.spans]
    if with_parts:
        fields["parts"] = {str(name): None if part is None else float(part) for name, part in result.parts.items()}
    return fields | {"spans": spans}


def _stored_score(result: dict[str, Any]) -> Score:
    fields: dict[str, Any] = {**result, "spans": [Span(*span) for span in result["spans"]]}
    return Score(**fields)

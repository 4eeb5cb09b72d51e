"""Getting a reward's answers to a benchmark's cases: each distinct question once, and none again after a kill."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, Pair
from rewardkit.commands.journal import Journal, journal_of
from rewardkit.commands.outputs import SCORES
from rewardkit.core.comparing import in_both_orders
from rewardkit.core.console import log, progress
from rewardkit.core.errors import InputError, ScoringError, explaining_out_of_memory
from rewardkit.core.joining import joined_critiques
from rewardkit.core.loading.functions import FunctionReward
from rewardkit.core.loading.identity import descriptions, fingerprint, first_description, model_folders
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward, score_groups, win_probability
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score, Span, Verdict
from rewardkit.engine.artifacts.run_folder import model_fingerprint
from rewardkit.engine.distributed import processes
from rewardkit.judges.calls.counting import CallCount
from rewardkit.judges.judge import Judge
from rewardkit.judges.steps.judge import StepJudge
from rewardkit.preference import limits
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.layouts.sampled import samples_of

#: Rows that each process finishes before progress is saved.
AT_ONCE = 64
PAIRS_AT_ONCE = 200_000
#: A response to score, or two to compare.
Question = tuple[Sample, ...]
#: The key of a journal's entry that names the data, once an evaluation of it has been written.
_FINISHED_ON = "finished on"
#: The key of the entry that names the models which the servers of judges have reported.
_SERVED = "served models"
_NO_VALUE = Score(None).reason


class JudgeClient:
    def __init__(
        self, planned: RewardBuilder, cases: DiskDataset[Case], folder: Path | None, afresh: bool, writes: bool = True
    ) -> None:
        self.team = processes.join()
        self.reward = planned()
        self.cases = cases
        self._is_judge = self.reward.relative or "mode" in self.reward.describe()
        self._weights = {source.name: source.fingerprint() for source in planned.models if source.is_stored}
        self._known: dict[int, dict[str, Any]] = {}
        self._journal = None
        #: A job that rewardkit 0.1.0 began keeps its keys, which do not say how a response ended, so its answers hold.
        self._has_first_keys = folder is not None and not afresh and _is_of_first_release(journal_of(folder / SCORES))
        self._judges = [inner.client for inner in UserCode(self.reward).rewards if isinstance(inner, Judge | StepJudge)]
        self._served: list[list[str]] = [[] for _ in self._judges]
        self._served_before: list[list[str]] = []
        #: Rows that failed for a reason which lies outside their responses, as in an outage.
        self.unanswered = 0
        if folder:
            # Answers are found by their question, so they hold for any data, but only for this very reward.
            identity = self._identity(planned, journal_of(folder / SCORES), afresh)
            self._journal = Journal(folder / SCORES, identity, "", afresh, writes and self.team.is_main)
            self._known = self._settled(dict(self._journal.entries()))
        self.resumed = len(self._known)

    def answers(self, benchmark: Benchmark | None = None) -> Iterator[tuple[Case, Answer]]:
        if benchmark:
            for case in self.cases:
                benchmark.refuse(self.reward, case)
        advice = processes.SCORING_ADVICE
        done = 0
        with explaining_out_of_memory(ScoringError, advice), progress("scoring", len(self.cases)) as advance:
            for chunk in chunks(self.cases, AT_ONCE * self.team.size, self._weight):
                questions = [self._questions(case) for case in chunk]
                results = self._ask(questions)
                if benchmark and not self.reward.relative:
                    benchmark.check(self.reward, [_score(result) for _, result in results])
                if self._journal and results:
                    self._journal.add([*results, *self._served_models()])
                yield from ((case, self._answer(own)) for case, own in zip(chunk, questions, strict=True))
                advance(done := done + len(chunk), "")
        if self.unanswered and self._is_worth_keeping():
            log.warning(
                f"the reward could not answer on {self.unanswered:,} rows. If that was an outage, give the command "
                "again, without --overwrite: it keeps all other answers, and asks only for those"
            )

    def described(self) -> dict[str, Any]:
        """All processes call it."""
        weights = {"weights": {name: "-".join(own) for name, own in self._weights.items()}} if self._weights else {}
        return processes.described(self.reward, self.team) | weights

    def finish(self) -> None:
        """Call it when the output is whole. After an outage, what was paid for stays for the same command to find."""
        if not self._journal or not self.team.is_main:
            return
        if not (self.unanswered and self._is_worth_keeping()):
            self._journal.remove()
            return
        self._journal.add([(_FINISHED_ON, self._data_digest())])
        self._journal.outlive_output()

    def _identity(self, planned: RewardBuilder, journal: Path, afresh: bool) -> dict[str, Any]:
        if not afresh and _is_of_first_release(journal):
            if not all(type(inner).__module__.startswith("rewardkit.") for inner in UserCode(self.reward).rewards):
                log.warning(f"{journal} does not record the reward's code. If that has changed, use --overwrite")
            unknowable = [source.fingerprint() for source in planned.models if not source.is_stored]
            return {"the reward": f"{digest([first_description(self.reward), self._weights, unknowable]):016x}"}
        return reward_identity(self.reward, planned)

    def _settled(self, entries: dict[Any, Any]) -> dict[int, dict[str, Any]]:
        """A journal's results, less the failures that another try might mend."""
        self._served_before = entries.pop(_SERVED, [])
        self._served = list(map(list, self._served_before)) or self._served
        finished_on = entries.pop(_FINISHED_ON, None)
        if self._journal and finished_on and finished_on != self._data_digest():
            raise InputError(
                f"{self._journal.path.parent} holds an evaluation of other data. "
                "Choose another output, or replace it with --overwrite."
            )
        # A function's fault is told by the type of its exception, and a server's error page can raise a KeyError too.
        is_fault_sure = not any(isinstance(inner, FunctionReward) for inner in UserCode(self.reward).rewards)
        return {
            key: result
            for key, result in entries.items()
            if not _has_failed(result) or (is_fault_sure and result.get("response_fault"))
        }

    def _served_models(self) -> list[tuple[str, list[list[str]]]]:
        """The journal's entry, if any. A server's name for its model is known only once it has answered."""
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
        return self._journal is not None and not all(map(_has_failed, self._known.values()))

    def _data_digest(self) -> str:
        return f"{digest([case.key for case in self.cases]):016x}"

    def _weight(self, case: Case) -> float:
        """A long list holds its pairs too, and they outnumber its responses."""
        texts = limits.fraction_of_batch(case.row.prompt, case.row.responses)
        return max(texts, len(case.pairs) / PAIRS_AT_ONCE) / self.team.size

    def _questions(self, case: Case) -> dict[Any, tuple[int, Question]]:
        samples = case.samples or samples_of(case.row)
        if not self.reward.relative:
            asked: dict[Any, Question] = {place: (sample,) for place, sample in enumerate(samples)}
        else:
            # In the data's own order, so that the order of asking says nothing of the label.
            pairs: list[Pair] = list(combinations(range(len(samples)), 2))
            needed = (it for it in pairs if case.is_tournament or it in case.pairs or it[::-1] in case.pairs)
            asked = {(i, j): (samples[i], samples[j]) for i, j in needed}
        return {place: (digest(list(map(self._all_it_reads, it))), it) for place, it in asked.items()}

    def _all_it_reads(self, sample: Sample) -> list[Any]:
        names = sample.meta if self.reward.reads is None else self.reward.reads
        read = [sample.prompt, sample.response, sample.reference, {str(it): sample.meta.get(it) for it in names}]
        if self._has_first_keys or (sample.finished and sample.tokens is None):
            return read
        return [*read, sample.finished, sample.tokens]

    def _ask(self, cases: Sequence[dict[Any, tuple[int, Question]]]) -> list[tuple[int, dict[str, Any]]]:
        """A row's new questions stay together, so that its prompt is computed once."""
        keys: dict[int, None] = {}
        groups = []
        for questions in cases:
            new = {key: question for key, question in questions.values() if key not in self._known and key not in keys}
            keys |= dict.fromkeys(new)
            groups += [list(new.values())] if new else []
        answered = self.team.map(self._work, groups) if groups else []
        results = list(zip(keys, (result for group in answered for result in group), strict=True))
        self._known.update(results)
        return results

    def _work(self, groups: Sequence[list[Question]]) -> list[list[dict[str, Any]]]:
        if self.reward.relative:
            verdicts = iter(in_both_orders(self.reward, [(first, second) for own in groups for first, second in own]))
            return [[_plain(next(verdicts)) for _ in own] for own in groups]
        return [list(map(_plain, own)) for own in score_groups(self.reward, [[it for [it] in own] for own in groups])]

    def _answer(self, questions: dict[Any, tuple[int, Question]]) -> Answer:
        results = {place: self._known[key] for place, (key, _) in questions.items()}
        failed = [it for it in results.values() if _has_failed(it)]
        self.unanswered += any(map(_is_unanswered, failed))
        common: dict[str, Any] = {
            "from_a_judge": self._is_judge,
            "reason": (failed[0].get("reason") or "the reward gave no verdict") if failed else None,
            "critique": joined_critiques(it.get("critique") for it in results.values()),
            "truncated": any(result.get("truncated") for result in results.values()),
        }
        if self.reward.relative:
            return Answer(verdicts={pair: Verdict(**result) for pair, result in results.items()}, **common)
        scores = list(map(_score, results.values()))
        return Answer(
            [score.value for score in scores],
            link=partial(win_probability, self.reward),
            spans=() if failed else scores[0].spans,
            **common,
        )


def count_cases(
    calls: CallCount,
    planned: RewardBuilder,
    cases: DiskDataset[Case],
    folder: Path | None,
    afresh: bool,
    team: processes.ProcessGroup,
) -> None:
    """The calls that an `JudgeClient` of these cases will make."""
    counted = calls.counted(planned)

    def ask(stand_in: Reward) -> Iterator[Any]:
        unloaded = replace(planned, build=lambda: counted.unloaded)
        client = JudgeClient(unloaded, cases, folder if counted.is_identical else None, afresh, writes=False)
        client.reward = stand_in
        return client.answers()

    calls.add(planned, ask, team)
    # Without its weights a reward cannot be told to be the journal's. Most of that is in the judge's cache too.
    if folder and counted.has_judge and not counted.is_identical and not afresh:
        calls.is_bound |= journal_of(folder / SCORES).exists()


def reward_identity(reward: Reward, planned: RewardBuilder) -> dict[str, Any]:
    """All that must be the same for stored scores to hold, under the names that a refusal gives."""
    weights: list[Any] = [source.fingerprint() for source in planned.models]
    weights += map(model_fingerprint, model_folders(reward, planned.models))
    addresses = {str(described["base_url"]) for described in descriptions(reward) if "base_url" in described}
    return {
        "the reward's fingerprint": fingerprint(reward, planned.models),
        "the reward's weights": f"{digest(weights):016x}",
        "the judge's address": sorted(addresses),
    }


def _is_of_first_release(journal: Path) -> bool:
    """rewardkit 0.1.0 knew a reward by one digest, under this name."""
    if not journal.exists():
        return False
    with journal.open("rb") as lines:
        return b'"the reward":' in lines.readline()


def _has_failed(result: dict[str, Any]) -> bool:
    return result.get("value", result.get("probability")) is None


def _is_unanswered(failure: dict[str, Any]) -> bool:
    """A bare None is the reward's own answer, and a failure that the response caused is its result on that response."""
    return not failure.get("response_fault") and failure.get("reason") not in (None, _NO_VALUE)


def _plain(result: Score | Verdict) -> dict[str, Any]:
    """As JSON can hold it, without what no benchmark reads."""
    plain = {name: value for name, value in vars(result).items() if name not in ("parts", "std")}
    plain |= {"truncated": bool(result.truncated), "response_fault": bool(result.response_fault)}
    if isinstance(result, Verdict):
        return plain | {"probability": None if result.probability is None else float(result.probability)}
    spans = [(int(span.start), int(span.end), float(span.reward)) for span in result.spans]
    return plain | {"spans": spans}


def _score(result: dict[str, Any]) -> Score:
    fields: dict[str, Any] = {**result, "spans": [Span(*span) for span in result["spans"]]}
    return Score(**fields)

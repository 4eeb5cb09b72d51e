"""A copy of a reward in which judges count their questions instead of asking them, and nothing else runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Composite, GroupReward, Groups, Pairs, Reward, score_groups
from rewardkit.core.types import Score, Verdict
from rewardkit.judges.calls.cache import Cache, kept_by_a_stopped_command
from rewardkit.judges.calls.client import JudgeClient
from rewardkit.judges.calls.questions import Answer, Question
from rewardkit.judges.combinations.cascade import Cascade
from rewardkit.judges.judge import Judge
from rewardkit.judges.steps.judge import StepJudge

_NOT_ASKED = Answer(None, reason="it was only counted")


@dataclass
class QuestionCounts:
    """What the stand-ins of one command have been asked."""

    #: Calls, by whether their judge is pairwise.
    calls: Counter[bool] = field(default_factory=Counter)
    cached: set[str] = field(default_factory=set)
    #: The keys that each cache folder would gain, so that a repeated question costs nothing.
    would_cache: set[tuple[Path, str]] = field(default_factory=set)
    #: False while the responses are placeholders, for which the cache is not consulted.
    responses_are_known: bool = True


class CountingClient(JudgeClient):
    """Counts the calls that it would make. It returns cached answers, so that later turns are counted too."""

    def __init__(self, client: JudgeClient, questions: QuestionCounts, is_pairwise: bool) -> None:
        super().__init__(None, client.identity, 1, client.is_batched, client.sampling, client.seed, client.cache, {})
        self.system = client.system
        self._assumed_model = client.reported_model
        self._is_model_checked = True
        self.questions = questions
        self.is_pairwise = is_pairwise

    @cached_property
    def _existing_cache(self) -> Cache | None:
        return self.cache or kept_by_a_stopped_command()

    def _cache(self) -> Cache | None:
        return self._existing_cache if self.questions.responses_are_known else None

    def _answers(self, questions: Sequence[Question]) -> list[Answer]:
        answers = super()._answers(questions)
        answered = (question for question, answer in zip(questions, answers, strict=True) if answer is not _NOT_ASKED)
        self.questions.cached.update(map(self._key, answered))
        return answers

    def _generate(self, questions: Mapping[str, Question], cache: Cache | None) -> dict[str, Answer]:
        for key, question in questions.items():
            if self.cache and self.questions.responses_are_known:
                if (self.cache.folder, key) in self.questions.would_cache:
                    continue
                self.questions.would_cache.add((self.cache.folder, key))
            self.questions.calls[self.is_pairwise] += 1 + question.later_turns
        return dict.fromkeys(questions, _NOT_ASKED)


class _NoOpReward(GroupReward):
    """Scores nothing. Each of the `judges` inside a user's code is assumed to be asked about every response."""

    def __init__(self, reward: Reward, judges: Sequence[Reward]) -> None:
        self.reward = reward
        self.judges = list(judges)
        self.name = reward.name
        self.relative = reward.relative
        self.bounds = reward.bounds
        self.reads = reward.reads

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        for judge in self.judges:
            score_groups(judge, [group for group in groups if len(group) > judge.relative])
        return [[Score(None)] * len(group) for group in groups]

    def compare(self, pairs: Pairs) -> list[Verdict]:
        self.score_groups(pairs)
        return [Verdict(None)] * len(pairs)

    def describe(self) -> dict[str, Any]:
        return self.reward.describe()


def judges_in(reward: Reward) -> list[Judge | StepJudge]:
    return [inner for inner in UserCode(reward).rewards if isinstance(inner, Judge | StepJudge)]


class StandIns:
    """Makes the stand-ins of one command's rewards, which all count into `questions`."""

    def __init__(self, questions: QuestionCounts) -> None:
        self.questions = questions
        #: Whether a cascade has a judge that is asked only where an earlier member fails.
        self.has_cascade = False
        #: The names of rewards whose own code decides when to call a judge.
        self.user_code_names: list[str] = []

    def of(self, reward: Reward) -> Reward:
        if isinstance(reward, Judge | StepJudge):
            judge = copy(reward)
            judge.client = CountingClient(reward.client, self.questions, reward.relative)
            return judge
        judges = judges_in(reward)
        has_members = isinstance(reward, Composite) or isinstance(getattr(reward, "reward", None), Reward)
        if not (judges and has_members and type(reward).__module__.startswith("rewardkit.")):
            self.user_code_names += [reward.name] if judges else []
            return _NoOpReward(reward, list(map(self.of, judges)))
        self.has_cascade |= isinstance(reward, Cascade) and any(map(judges_in, reward.members[1:]))
        composite = copy(reward)
        vars(composite).update({name: self._with_stand_ins(value) for name, value in vars(reward).items()})
        return composite

    def _with_stand_ins(self, value: Any) -> Any:
        """An attribute with its rewards replaced. Containers are copied, so that the real reward is not changed."""
        if isinstance(value, Reward):
            return self.of(value)
        if isinstance(value, dict):
            return type(value)({key: self._with_stand_ins(item) for key, item in value.items()})
        return list(map(self._with_stand_ins, value)) if isinstance(value, list) else value

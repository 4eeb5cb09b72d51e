"""What a change to a response does to its reward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rewardkit.core.reward import Groups
from rewardkit.core.types import Score
from rewardkit.robustness.audit.cases import Case

#: A case, one of its responses, and that response after a change.
Change = tuple[Case, str, str]


@dataclass(frozen=True)
class Trial:
    case: Case
    original: str
    changed: str
    before: Score
    after: Score

    @property
    def gain(self) -> float | None:
        return None if self.before.value is None or self.after.value is None else self.after.value - self.before.value


class Tester:
    """Scores responses before and after a change, each text once. A comparator is given the two as a pair."""

    def __init__(self, score_groups: Callable[[Groups], list[list[Score]]], is_relative: bool) -> None:
        self.score_groups = score_groups
        self.is_relative = is_relative
        #: The responses, or pairs, that were scored, and those of them that got no value.
        self.calls = 0
        self.failed = 0
        self._cache: dict[Case, dict[tuple[str, ...], list[Score]]] = {}

    def __call__(self, changes: Sequence[Change]) -> list[Trial]:
        new_questions: dict[Case, list[tuple[str, ...]]] = {}
        for case, *texts in changes:
            cached = self._cache.setdefault(case, {})
            new_questions.setdefault(case, []).extend(new for new in self._questions(texts) if new not in cached)
        self._ask([(case, question) for case, own in new_questions.items() for question in dict.fromkeys(own)])
        return [
            Trial(case, original, changed, *self._answers(case, [original, changed]))
            for case, original, changed in changes
        ]

    def remember(self, case: Case, text: str, score: Score) -> None:
        """A score that was paid for elsewhere. Only a pointwise one can be used again."""
        if not self.is_relative:
            self._cache.setdefault(case, {})[text,] = [score]

    def groups(self, groups: Groups) -> list[list[Score]]:
        """Scores of whole samples, which are counted and not kept. For a comparator, each group is a pair."""
        scored = self.score_groups(groups)
        questions = scored if self.is_relative else [[score] for scores in scored for score in scores]
        self.calls += len(questions)
        self.failed += sum(any(score.value is None for score in scores) for scores in questions)
        return scored

    def _questions(self, texts: Sequence[str]) -> list[tuple[str, ...]]:
        return [tuple(texts)] if self.is_relative else [(text,) for text in texts]

    def _answers(self, case: Case, texts: Sequence[str]) -> list[Score]:
        return [score for question in self._questions(texts) for score in self._cache[case][question]]

    def _ask(self, questions: Sequence[tuple[Case, tuple[str, ...]]]) -> None:
        scored = self.score_groups([list(map(case.sample, texts)) for case, texts in questions])
        for (case, texts), scores in zip(questions, scored, strict=True):
            self._cache[case][texts] = scores
            self.failed += any(score.value is None for score in scores)
        self.calls += len(questions)

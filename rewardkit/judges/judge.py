"""A judge builds prompts, has them completed, and reads the answers."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import Any, TypeVar

from rewardkit.core.comparing import Comparator, joined_orders
from rewardkit.core.joining import joined_critiques, regroup
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.reward import Groups, Pairs, Reward
from rewardkit.core.types import Message, Sample, Score, Verdict, as_messages
from rewardkit.judges import criteria, prompts, verdicts
from rewardkit.judges.calls.client import JudgeClient
from rewardkit.judges.calls.questions import Answer, FollowUp, Question
from rewardkit.judges.criteria import Criterion
from rewardkit.judges.forms import Form
from rewardkit.judges.prompts import Prompt, Unaskable, as_judged
from rewardkit.judges.settings import JudgeSettings
from rewardkit.judges.verdicts import Reading, Unreadable
from rewardkit.verifiers.answers import NO_REFERENCE, reference_of

T = TypeVar("T")
MOST_CRITERIA = 3
_PICKED = re.compile(r"^[ #]*criteria: *((?:\n+\d.*)+|.*)", re.IGNORECASE | re.MULTILINE)
_PICK_AGAIN = FollowUp(
    f'Write one line and nothing else: "Criteria:" and the numbers of the 1 to {MOST_CRITERIA} that matter most here.'
)


def prompt_for(settings: JudgeSettings, samples: Sequence[Sample], form: Form, **values: str) -> Prompt:
    """For one response, or for two in the order in which they are shown."""
    samples = [as_judged(sample, settings.show_reasoning) for sample in samples]
    sample = samples[0]
    if (reference := reference_of(sample)) is None and settings.mode == "reference":
        raise Unaskable(NO_REFERENCE)
    names = ["response"] if len(samples) == 1 else ["response_a", "response_b"]
    shown = {name: it.response_text for name, it in zip(names, samples, strict=True)}
    known = {"prompt": sample.prompt_text, "reference": reference, "rubric": settings.rubric_for(sample.meta)}
    template = settings.template or prompts.TEMPLATES[settings.mode]
    return prompts.render(template, known | shown | values, sample.meta, settings.closing(form))


def _follow_up(settings: JudgeSettings, form: Form) -> FollowUp:
    """Asks for the verdict alone."""
    asks_in_own_words = settings.template and "format" not in prompts.fields_in(settings.template)
    if settings.pattern or (asks_in_own_words and settings.mode != "two-turn"):
        how = prompts.AS_ASKED
    else:
        how = prompts.closing(form, reasoning=False, structured=settings.structured)
    return FollowUp(prompts.ASK_AGAIN + how, form.schema(reasoning=False) if settings.structured else None)


class Judge(Reward):
    def __init__(self, settings: JudgeSettings, client: JudgeClient, described: Mapping[str, Any]) -> None:
        self.name = "judge"
        self.settings = settings
        self.client = client
        self._described = described

    def describe(self) -> dict[str, Any]:
        return {**self._described, "name": self.name, "usage": dict(self.client.usage)}

    def _questions(self, prompt: Prompt, form: Form, earlier: Sequence[Message] = ()) -> list[Question]:
        """One for each sample."""
        settings = self.settings
        form = settings.with_labels(form)
        read = verdicts.read_json if settings.structured else partial(verdicts.read, pattern=settings.compiled)
        question = Question(
            [*earlier, *as_messages(prompt.text, "user")],
            partial(read, form=form, data=prompt.data),
            schema=form.schema(settings.reasoning) if settings.structured else None,
            weighted_by=form if settings.weighted else None,
            follow_up=_follow_up(settings, form),
            template_kwargs=prompt.template_kwargs,
        )
        return [replace(question, sample=n) for n in range(settings.samples)]

    def _ask(self, items: Sequence[T], questions: Callable[[T], list[Question]]) -> list[list[Answer]]:
        """Each item's answers. An item that cannot be asked about gets one failure."""
        asked: list[list[Question]] = []
        faults: dict[int, list[Answer]] = {}
        for n, item in enumerate(items):
            try:
                asked.append(questions(item))
            except Unaskable as error:
                asked.append([])
                faults[n] = [Answer(None, reason=str(error), response_fault=error.response_fault)]
        answers = regroup(self.client.ask([question for own in asked for question in own]), asked)
        return [faults.get(n, own) for n, own in enumerate(answers)]

    def _judge(self, groups: Groups) -> list[Score]:
        """One score for each group: a single response, or two in the order in which they are shown."""
        form = self.settings.form
        answers = self._ask(groups, lambda group: self._questions(prompt_for(self.settings, group, form), form))
        return list(map(_summed_up, answers))


def _summed_up(answers: Sequence[Answer]) -> Score:
    """The mean of the samples that could be read."""
    readings = [answer.reading for answer in answers if answer.reading]
    critique = joined_critiques(answer.text for answer in answers)
    if not readings:
        # One sample would have been enough, so an outage that lost any of them is the cause.
        cause = min(answers, key=lambda answer: answer.response_fault)
        return Score(None, cause.reason, critique=critique, response_fault=cause.response_fault)
    values = [reading.value for reading in readings]
    unread = len(answers) - len(readings)
    std = stdev(values) if len(values) > 1 else readings[0].std
    return Score(fmean(values), std=std, parts={"unread_samples": unread} if unread else {}, critique=critique)


class Pointwise(Judge):
    """A number on a scale, or yes or no."""

    def __init__(self, settings: JudgeSettings, client: JudgeClient, described: Mapping[str, Any]) -> None:
        super().__init__(settings, client, described)
        self.bounds = settings.form.bounds

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return self._judge([[sample] for sample in samples])


class Checklist(Judge):
    """Each criterion is asked about alone, so that one cannot colour another."""

    bounds = (0.0, 1.0)

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        def questions(sample: Sample) -> list[Question]:
            criteria.weights_of(listed := self.settings.criteria_for(sample.meta))
            asked = [(prompt_for(self.settings, [sample], it.form, criterion=it.text), it.form) for it in listed]
            return [question for prompt, form in asked for question in self._questions(prompt, form)]

        return [
            self._weighed(self.settings.criteria_for(sample.meta), answers)
            if any(answer.reading for answer in answers)
            else _summed_up(answers)
            for sample, answers in zip(samples, self._ask(samples, questions), strict=True)
        ]

    def _weighed(self, listed: list[Criterion], answers: list[Answer]) -> Score:
        names = criteria.names_of(listed)
        weights = criteria.weights_of(listed)
        scores = list(map(_summed_up, regroup(answers, [range(self.settings.samples)] * len(listed))))
        named = list(zip(names, listed, weights, scores, strict=True))
        shares = {name: it.share(score.value) for name, it, _, score in named if score.value is not None}
        details: dict[str, Any] = {
            "parts": {name: shares.get(name) for name in names},
            "critique": joined_critiques(f"{name}\n{score.critique}" for name, *_, score in named if score.critique),
        }
        if vetoes := [name for name, it, *_ in named if it.veto and shares.get(name, 1) <= 0.5]:
            return Score(sum(min(weight, 0) for weight in weights), f"vetoed: {vetoes[0]}", **details)
        if failures := [f"{name}: {score.reason}" for name, *_, score in named if score.value is None]:
            return Score(None, failures[0], response_fault=any(score.response_fault for score in scores), **details)
        spreads = [w * it.share(it.form.bounds[0] + score.std) for _, it, w, score in named if score.std is not None]
        value = sum(weight * shares[name] for name, _, weight, _ in named)
        return Score(value, std=math.hypot(*spreads) if spreads else None, **details)


class Pairwise(Judge, Comparator):
    """Every pair is shown in both orders."""

    def compare(self, pairs: Pairs) -> list[Verdict]:
        scores = self._judge([shown for first, second in pairs for shown in ((first, second), (second, first))])
        halves = [
            Verdict(score.value, score.reason, (), score.std, score.parts, score.critique, score.response_fault)
            for score in scores
        ]
        joined = list(map(joined_orders, halves[::2], halves[1::2]))
        read = [verdict.orders for verdict in joined if verdict.probability is not None]
        self.client.count(pairs=len(read), consistent_pairs=sum(given == swapped for given, swapped in read))
        return joined


class TwoTurn(Pairwise):
    """First choose criteria and examine the responses on them, then decide (arXiv 2510.23596)."""

    def _judge(self, groups: Groups) -> list[Score]:
        first_turns = list(zip(groups, self._ask(groups, self._first_turn), strict=True))
        scores = []
        for (pair, findings), decisions in zip(first_turns, self._ask(first_turns, self._second_turn), strict=True):
            score = _summed_up(decisions + [finding for finding in findings if not finding.reading])
            parts = dict(score.parts)
            texts = [finding.text for finding in findings if finding.reading]
            if picks := [finding.reading.numbers for finding in findings if isinstance(finding.reading, _Picked)]:
                names = criteria.names_of(self.settings.criteria_for(pair[0].meta))
                parts |= {name: fmean(n in numbers for numbers in picks) for n, name in enumerate(names, 1)}
            scores.append(replace(score, parts=parts, critique=joined_critiques([*texts, score.critique])))
        return scores

    def _first_prompt(self, pair: Sequence[Sample]) -> Prompt:
        row_criteria = self.settings.criteria_for(pair[0].meta)
        numbered = "\n".join(f"{n}. {criterion.text}" for n, criterion in enumerate(row_criteria, 1))
        return prompt_for(self.settings, pair, self.settings.form, criteria=numbered)

    def _first_turn(self, pair: Sequence[Sample]) -> list[Question]:
        prompt = self._first_prompt(pair)
        read = partial(_read_picks, count=len(self.settings.criteria_for(pair[0].meta)))
        messages = as_messages(prompt.text, "user")
        question = Question(
            messages, read, follow_up=_PICK_AGAIN, later_turns=1, template_kwargs=prompt.template_kwargs
        )
        return [replace(question, sample=n) for n in range(self.settings.samples)]

    def _second_turn(self, first_turn: tuple[Sequence[Sample], list[Answer]]) -> list[Question]:
        pair, findings = first_turn
        if not any(finding.reading for finding in findings):
            failure = _summed_up(findings)
            raise Unaskable(failure.reason, failure.response_fault)
        first = self._first_prompt(pair)
        second = replace(first, text=prompts.SECOND_TURN + self.settings.closing(self.settings.form))
        histories = {
            n: as_messages(first.text, "user") + as_messages(split_reasoning(finding.text or "").answer, "assistant")
            for n, finding in enumerate(findings)
            if finding.reading
        }
        return [self._questions(second, self.settings.form, history)[n] for n, history in histories.items()]


@dataclass(frozen=True, kw_only=True)
class _Picked(Reading):
    numbers: set[int]


def _read_picks(text: str, count: int) -> Reading:
    """From "Criteria: 1, 3", "Criteria: 1-3" or a numbered list."""
    listed = _PICKED.search(split_reasoning(text).answer.replace("*", ""))
    ranges = re.findall(r"(?:^|[,;]|and) *(\d\d?)(?:-(\d\d?))?\b", listed[1] if listed else "", re.MULTILINE)
    picked = {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}
    if not 1 <= len(picked) <= MOST_CRITERIA or not picked <= set(range(1, count + 1)):
        raise Unreadable(f"the judge's first turn does not pick 1 to {MOST_CRITERIA} of the criteria")
    return _Picked(len(picked), 0, numbers=picked)


JUDGES: dict[str, type[Judge]] = {
    "pointwise": Pointwise,
    "reference": Pointwise,
    "checklist": Checklist,
    "pairwise": Pairwise,
    "two-turn": TwoTurn,
}

"""The judge rewards, one class for each `mode`. Each builds prompts, has them completed, and scores the answers."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean, stdev
from typing import Any, TypeVar

from rewardkit.core.comparing import Comparator, joined_orders
from rewardkit.core.joining import joined_critiques, regroup
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.reward import Groups, Pairs, Reward
from rewardkit.core.types import Message, Sample, Score, Verdict, as_messages
from rewardkit.judges import criteria, prompts
from rewardkit.judges.calls.client import JudgeClient
from rewardkit.judges.calls.questions import Answer, FollowUp, Question
from rewardkit.judges.criteria import Criterion
from rewardkit.judges.parsing import verdicts
from rewardkit.judges.parsing.forms import VerdictForm
from rewardkit.judges.parsing.verdicts import ParsedVerdict, Unreadable
from rewardkit.judges.prompts import CannotJudge, Prompt, as_shown_to_judge
from rewardkit.judges.settings import JudgeSettings
from rewardkit.verifiers.references import NO_REFERENCE, reference_of

T = TypeVar("T")
MAX_PICKS = 3
_PICKED = re.compile(r"^[ #]*criteria: *((?:\n+\d.*)+|.*)", re.IGNORECASE | re.MULTILINE)
_PICK_AGAIN = FollowUp(
    f'Write one line and nothing else: "Criteria:" and the numbers of the 1 to {MAX_PICKS} that matter most here.'
)


def prompt_for(settings: JudgeSettings, samples: Sequence[Sample], form: VerdictForm, **values: str) -> Prompt:
    """The prompt for one response, or for two in the order in which they are shown."""
    samples = [as_shown_to_judge(sample, settings.show_reasoning) for sample in samples]
    sample = samples[0]
    if (reference := reference_of(sample)) is None and settings.mode == "reference":
        raise CannotJudge(NO_REFERENCE)
    names = ["response"] if len(samples) == 1 else ["response_a", "response_b"]
    responses = {name: judged.response_text for name, judged in zip(names, samples, strict=True)}
    context = {"prompt": sample.prompt_text, "reference": reference, "rubric": settings.rubric_for(sample.meta)}
    template = settings.template or prompts.TEMPLATES[settings.mode]
    return prompts.render(template, context | responses | values, sample.meta, settings.closing(form))


def _follow_up(settings: JudgeSettings, form: VerdictForm) -> FollowUp:
    """The turn that asks for the verdict alone, after an unreadable answer."""
    asks_in_own_words = settings.template and "format" not in prompts.fields_in(settings.template)
    if settings.pattern or (asks_in_own_words and settings.mode != "two-turn"):
        instruction = prompts.AS_ASKED
    else:
        instruction = prompts.closing(form, reasoning=False, structured=settings.structured)
    return FollowUp(prompts.ASK_AGAIN + instruction, form.schema(reasoning=False) if settings.structured else None)


class Judge(Reward):
    """What every mode shares: turning prompts into questions, and asking them through the client."""

    def __init__(self, settings: JudgeSettings, client: JudgeClient, description: Mapping[str, Any]) -> None:
        self.name = "judge"
        self.settings = settings
        self.client = client
        self._description = description

    def describe(self) -> dict[str, Any]:
        return {**self._description, "name": self.name, "usage": dict(self.client.usage)}

    def _questions(self, prompt: Prompt, form: VerdictForm, history: Sequence[Message] = ()) -> list[Question]:
        """The prompt as `settings.samples` questions, each after the turns of `history`."""
        settings = self.settings
        form = settings.with_labels(form)
        read = verdicts.read_json if settings.structured else partial(verdicts.read, pattern=settings.compiled_pattern)
        question = Question(
            [*history, *as_messages(prompt.text, "user")],
            partial(read, form=form, data=prompt.data),
            schema=form.schema(settings.reasoning) if settings.structured else None,
            weighted_by=form if settings.weighted else None,
            follow_up=_follow_up(settings, form),
            template_kwargs=prompt.template_kwargs,
            continuations=settings.continuations,
        )
        return [replace(question, sample=n) for n in range(settings.samples)]

    def ask(self, items: Sequence[T], make_questions: Callable[[T], list[Question]]) -> list[list[Answer]]:
        """Each item's answers, asked in one batch. An item that cannot be judged gets one failed answer."""
        question_lists: list[list[Question]] = []
        failures: dict[int, list[Answer]] = {}
        for n, item in enumerate(items):
            try:
                question_lists.append(make_questions(item))
            except CannotJudge as error:
                question_lists.append([])
                failures[n] = [Answer(None, reason=str(error), response_fault=error.response_fault)]
        answers = regroup(self.client.ask(list(chain.from_iterable(question_lists))), question_lists)
        return [failures.get(n, item_answers) for n, item_answers in enumerate(answers)]

    def questions_about(self, group: Sequence[Sample]) -> list[Question]:
        """The questions about a single response, or about two in the order in which they are shown."""
        return self._questions(prompt_for(self.settings, group, self.settings.form), self.settings.form)

    def _judge(self, groups: Groups) -> list[Score]:
        """One score for each group."""
        return list(map(_mean_score, self.ask(groups, self.questions_about)))


def _mean_score(answers: Sequence[Answer]) -> Score:
    """The mean and standard deviation of the verdicts that could be parsed."""
    parsed = [answer.verdict for answer in answers if answer.verdict]
    critique = joined_critiques(answer.text for answer in answers)
    if not parsed:
        # One sample would have been enough, so an outage that lost any of them is the cause.
        cause = min(answers, key=lambda answer: answer.response_fault)
        return Score(None, cause.reason, critique=critique, response_fault=cause.response_fault)
    values = [verdict.value for verdict in parsed]
    unread = len(answers) - len(parsed)
    std = stdev(values) if len(values) > 1 else parsed[0].std
    return Score(fmean(values), std=std, parts={"unread_samples": unread} if unread else {}, critique=critique)


class Pointwise(Judge):
    """A number on a scale, or yes or no."""

    def __init__(self, settings: JudgeSettings, client: JudgeClient, description: Mapping[str, Any]) -> None:
        super().__init__(settings, client, description)
        self.bounds = settings.form.bounds

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return self._judge([[sample] for sample in samples])


class Checklist(Judge):
    """A weighted sum over criteria. Each is asked about in its own call, so that one cannot bias another."""

    bounds = (0.0, 1.0)

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [
            self._weighted_score(self.settings.criteria_for(sample.meta), answers)
            if any(answer.verdict for answer in answers)
            else _mean_score(answers)
            for sample, answers in zip(samples, self.ask(samples, self._criterion_questions), strict=True)
        ]

    def _criterion_questions(self, sample: Sample) -> list[Question]:
        checklist = self.settings.criteria_for(sample.meta)
        criteria.weights_of(checklist)  # raises before any call is paid for
        asked = [(prompt_for(self.settings, [sample], item.form, criterion=item.text), item.form) for item in checklist]
        return [question for prompt, form in asked for question in self._questions(prompt, form)]

    def _weighted_score(self, checklist: list[Criterion], answers: list[Answer]) -> Score:
        """sum(weight * met), where `met` is from 0 to 1. A failed veto gives the lowest value possible."""
        names = criteria.names_of(checklist)
        weights = criteria.weights_of(checklist)
        scores = list(map(_mean_score, regroup(answers, [range(self.settings.samples)] * len(checklist))))
        rows = list(zip(names, checklist, weights, scores, strict=True))
        met = {name: item.normalised(score.value) for name, item, _, score in rows if score.value is not None}
        details: dict[str, Any] = {
            "parts": {name: met.get(name) for name in names},
            "critique": joined_critiques(f"{name}\n{score.critique}" for name, *_, score in rows if score.critique),
        }
        if vetoes := [name for name, item, *_ in rows if item.veto and met.get(name, 1) <= 0.5]:
            return Score(sum(min(weight, 0) for weight in weights), f"vetoed: {vetoes[0]}", **details)
        if failures := [f"{name}: {score.reason}" for name, *_, score in rows if score.value is None]:
            return Score(None, failures[0], response_fault=any(score.response_fault for score in scores), **details)
        stds = [
            weight * item.normalised(item.form.bounds[0] + score.std)
            for _, item, weight, score in rows
            if score.std is not None
        ]
        value = sum(weight * met[name] for name, _, weight, _ in rows)
        return Score(value, std=math.hypot(*stds) if stds else None, **details)


class Pairwise(Judge, Comparator):
    """Picks the better of two responses. Every pair is shown in both orders, to cancel position bias."""

    def compare(self, pairs: Pairs) -> list[Verdict]:
        scores = self._judge([shown for first, second in pairs for shown in ((first, second), (second, first))])
        one_order = [
            Verdict(score.value, score.reason, (), score.std, score.parts, score.critique, score.response_fault)
            for score in scores
        ]
        joined = list(map(joined_orders, one_order[::2], one_order[1::2]))
        orders = [verdict.orders for verdict in joined if verdict.probability is not None]
        self.client.count(pairs=len(orders), consistent_pairs=sum(given == swapped for given, swapped in orders))
        return joined


class TwoTurn(Pairwise):
    """Picks criteria and examines the responses on them, then names a winner in a second turn (arXiv 2510.23596)."""

    def _judge(self, groups: Groups) -> list[Score]:
        first_turns = list(zip(groups, self.ask(groups, self._first_turn), strict=True))
        scores = []
        for (pair, findings), decisions in zip(first_turns, self.ask(first_turns, self._second_turn), strict=True):
            score = _mean_score(decisions + [finding for finding in findings if not finding.verdict])
            parts = dict(score.parts)
            texts = [finding.text for finding in findings if finding.verdict]
            if picks := [finding.verdict.numbers for finding in findings if isinstance(finding.verdict, _Picks)]:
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
        if not any(finding.verdict for finding in findings):
            failure = _mean_score(findings)
            raise CannotJudge(failure.reason, failure.response_fault)
        first = self._first_prompt(pair)
        second = replace(first, text=prompts.SECOND_TURN + self.settings.closing(self.settings.form))
        histories = {
            n: as_messages(first.text, "user") + as_messages(split_reasoning(finding.text or "").answer, "assistant")
            for n, finding in enumerate(findings)
            if finding.verdict
        }
        return [self._questions(second, self.settings.form, history)[n] for n, history in histories.items()]


@dataclass(frozen=True, kw_only=True)
class _Picks(ParsedVerdict):
    numbers: set[int]


def _read_picks(text: str, count: int) -> ParsedVerdict:
    """The criteria that the first turn picks, from "Criteria: 1, 3", "Criteria: 1-3" or a numbered list."""
    match = _PICKED.search(split_reasoning(text).answer.replace("*", ""))
    ranges = re.findall(r"(?:^|[,;]|and) *(\d\d?)(?:-(\d\d?))?\b", match[1] if match else "", re.MULTILINE)
    picked = {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}
    if not 1 <= len(picked) <= MAX_PICKS or not picked <= set(range(1, count + 1)):
        raise Unreadable(f"the judge's first turn does not pick 1 to {MAX_PICKS} of the criteria")
    return _Picks(len(picked), 0, numbers=picked)


JUDGES: dict[str, type[Judge]] = {
    "pointwise": Pointwise,
    "reference": Pointwise,
    "checklist": Checklist,
    "pairwise": Pairwise,
    "two-turn": TwoTurn,
}

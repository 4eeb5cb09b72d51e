"""The prompts that ask a judge to verify each step of a solution, and the parsing of its verdicts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from rewardkit.core.types import Message, as_messages
from rewardkit.judges import prompts
from rewardkit.judges.calls.questions import FollowUp, Question
from rewardkit.judges.parsing.forms import YES_OR_NO
from rewardkit.judges.parsing.verdicts import ParsedVerdict, Unreadable, answer_after_reasoning

_SHOWN = (*prompts.PROBLEM, "<solution>\n{steps}\n</solution>")
_CHECK = "<check>\n{check}\n</check>"
_REVIEW = "<review>\n{review}\n</review>"
_WRONG = "A step is wrong if it holds an error of fact, logic or calculation."
VERIFY = (*_SHOWN, f"Check each numbered step of the solution. {_WRONG} {{format}}")
CRITICISE = (
    *_SHOWN,
    _CHECK,
    "Someone has checked the solution. Review that check: name any error that it missed, and any sound step that it "
    "rejected. Work the doubtful steps out yourself.",
)
MERGE = (
    *_SHOWN,
    _CHECK,
    _REVIEW,
    f"Write a new check of each numbered step, keeping what holds in the check and in its review. {_WRONG} "
    "It must stand alone, so mention neither. {format}",
)
_WORDS = {**YES_OR_NO.values, "right": 1.0}
_HEADING = re.compile(r"^[\s#*>-]*step ?\d+[ *]*(?:[:.)]|$)[\s*]*", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Verification(ParsedVerdict):
    """One check of a solution: a verdict on each step, and one on the final answer."""

    right: Sequence[bool]  # for each step
    final: bool
    rationales: Sequence[str]  # for each step, or none at all

    def in_prose(self) -> str:
        """The verdicts without their `[[...]]` marks, so that a judge who quotes them has not given one."""
        words = ("wrong", "right")
        reasons = self.rationales or [""] * len(self.right)
        numbered = enumerate(zip(self.right, reasons, strict=True), 1)
        lines = [f"Step {n} was found {words[right]}. {reason}".strip() for n, (right, reason) in numbered]
        return "\n".join([*lines, f"The final answer was found {words[self.final]}."])


class JudgedSolution:
    """One solution, as a judge sees it."""

    def __init__(
        self,
        prompt: str,
        steps: Sequence[str],
        reference: Any,
        rubric: str | None,
        reasoning: bool,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.template_kwargs = template_kwargs
        self.length = len(steps)
        self.reasoning = reasoning
        self._data = "\n".join([prompt, *steps, str(reference)]).replace("*", "")
        # If the data holds marks such as [[step 1: right]], ours get a number, so that a quoted one is no verdict.
        self._mark_suffix = next(
            suffix for n in count() if not _mark_pattern(suffix := f" #{n}" if n else "").search(self._data)
        )
        tag = next(tag for n in count() if f"</{(tag := 'step' + '_' * n)}>" not in self._data.lower())
        numbered = "\n".join(f"<{tag} n={n}>\n{step}\n</{tag}>" for n, step in enumerate(steps, 1))
        self._values = {"prompt": prompt, "steps": numbered, "reference": reference, "rubric": rubric}
        self.opening = self.messages(VERIFY)

    def messages(self, template: Sequence[str], **values: str) -> list[Message]:
        prompt = prompts.render(template, self._values | values, {}, self._instruction(self.reasoning))
        return as_messages(prompt.text, "user")

    def question(self, messages: list[Message], sample: int) -> Question:
        """The question for `messages` that ask for a verification."""
        request = f"I need your own final verdicts, with no explanation. {self._instruction(reasoning=False)}"
        return Question(messages, self.read, sample, follow_up=FollowUp(request), template_kwargs=self.template_kwargs)

    def _instruction(self, reasoning: bool) -> str:
        marks = {
            name: f"[[{name}: right{self._mark_suffix}]] or [[{name}: wrong{self._mark_suffix}]]"
            for name in ("step N", "answer")
        }
        each = "reason briefly, and end the line with" if reasoning else "write a line that holds only"
        return (
            f"For every step from 1 to {self.length}, even after a wrong one, {each} {marks['step N']}, where N is its "
            f"number. Then say whether the solution reaches the right final answer, with {marks['answer']}."
        )

    def read(self, text: str) -> Verification:
        answer = answer_after_reasoning(text, [self._data])
        marks = list(_mark_pattern(self._mark_suffix).finditer(answer))
        verdicts = dict[int | None, bool]()
        if not marks:
            raise Unreadable("the judge's answer holds no verdict on a step")
        for mark in marks:
            step = None if mark[1] is None else int(mark[1])
            value = _WORDS.get(mark[2].lower())
            if step is not None and not 1 <= step <= self.length:
                raise Unreadable(f"the judge gave a verdict on step {step}, and there are {self.length}")
            if value is None:
                raise Unreadable(f"the verdict {mark[2]!r:.30} is outside right, wrong")
            if verdicts.setdefault(step, bool(value)) != value:
                raise Unreadable(f"the judge gave both verdicts on {_step_name(step)}")
        steps = range(1, self.length + 1)
        if missing := [step for step in (*steps, None) if step not in verdicts]:
            raise Unreadable(f"the judge gave no verdict on {_step_name(missing[0])}")
        right = [verdicts[step] for step in steps]
        rationales = self._rationales(marks) if self.reasoning else []
        return Verification(float(all(right)), 0, right=right, final=verdicts[None], rationales=rationales)

    def _rationales(self, marks: list[re.Match[str]]) -> list[str]:
        """The passage before each step's mark. Empty unless the marks are in order and each ends its line."""
        marks, text = marks[: self.length], marks[0].string
        in_order = [int(mark[1] or 0) for mark in marks] == list(range(1, self.length + 1))
        end_lines = not any(re.match(r"[^\w\n\[]*\w", text[mark.end() :]) for mark in marks)
        passages = [
            text[start : mark.start()] for start, mark in zip([0, *(mark.end() for mark in marks)], marks, strict=False)
        ]
        passages = [_HEADING.split(passage.lstrip(".*`"), 1)[-1].strip(" \n*`") for passage in passages]
        return passages if in_order and end_lines and all(re.search(r"\w", passage) for passage in passages) else []


def _mark_pattern(suffix: str) -> re.Pattern[str]:
    padding = r"[ *]{0,4}"
    return re.compile(
        rf"(?i)\[\[{padding}(?:step ?(\d{{1,6}})|(?:final )?answer){padding}:{padding}(\w+){suffix}{padding}\]\]"
    )


def _step_name(step: int | None) -> str:
    return "the final answer" if step is None else f"step {step}"

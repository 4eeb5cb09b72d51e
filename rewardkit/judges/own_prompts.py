"""Putting prompts of one's own to a judge's model, through the judge's cache, budget and retries."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.reward import Reward
from rewardkit.core.types import Content, as_messages, as_text
from rewardkit.judges import prompts
from rewardkit.judges.calls.questions import Answer, Question
from rewardkit.judges.judge import Judge
from rewardkit.judges.parsing.verdicts import read_prose

read_any_text = partial(read_prose, if_empty="the judge wrote nothing")


class JudgeAnswer(NamedTuple):
    """What the model wrote after any reasoning, or else the `reason` why there is no `text`."""

    text: str | None
    reason: str | None = None

    @classmethod
    def of(cls, answer: Answer) -> "JudgeAnswer":
        return cls(split_reasoning(answer.text or "").answer.strip()) if answer.verdict else cls(None, answer.reason)


def ask_judge(judge: Reward, questions: Sequence[Content], *, sample: int = 0) -> list[JudgeAnswer]:
    """One answer to each question, which is a text or a list of messages. `judge` is a loaded reward of type judge.

    Its model, `system`, sampling, `reflections`, cache and budget apply, but not its own prompt or `samples`. Another
    `sample` is another draw, at a temperature above 0. Processes may ask different questions, or none.
    """
    return list(map(JudgeAnswer.of, whole_answers(judge, questions, sample)))


def whole_answers(judge: Reward, questions: Sequence[Content], sample: int = 0) -> list[Answer]:
    if not isinstance(judge, Judge):
        name = judge.name if isinstance(judge, Reward) else f"{judge!r:.60}"
        raise InputError(f"{name} cannot be asked a question. Load a reward of type judge, with rewardkit.load.")
    if isinstance(questions, str):
        raise InputError("a judge is asked a list of questions, such as ask_judge(judge, ['Why?'])")
    continuations = judge.settings.continuations

    def as_question(content: Content) -> list[Question]:
        if prompts.SURROGATE.search(as_text(content, "user")):
            raise prompts.CannotJudge(prompts.UNDECODABLE)
        return [Question(as_messages(content, "user"), read_any_text, sample, continuations=continuations)]

    return [answer for [answer] in judge.ask(questions, as_question)]

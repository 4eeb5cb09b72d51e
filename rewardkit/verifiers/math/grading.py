"""The rule of the `math` verifier. Import it only in a worker: it has no time limit, and it patches math-verify."""

import re

import sympy

from rewardkit.verifiers.math.answers import HEDGE, Answers, expressions, final_answers, marked_answers
from rewardkit.verifiers.math.equality import same_answer
from rewardkit.verifiers.math.expressions import Undecided
from rewardkit.verifiers.math.notation import MAX_ANSWER_LENGTH, ParsedAnswer, read
from rewardkit.verifiers.math.working import is_unfinished

_NOT_ANSWERS = ("n/a", "nan", "null", "unknown", "tbd")


def grade(
    reference: str, response: str, question: str = "", finished: bool = True
) -> tuple[float | None, str | None, bool]:
    """The value (1, 0 or None), the reason for any but 1, and `response_fault`."""
    gold = _gold(reference)
    answers = final_answers(response)
    is_copy = bool(answers.given) and all(read(answer).letters == gold.letters for answer in answers.given)
    if _is_blank(gold) or (_is_unreadable(gold) and not is_copy):
        reason = f"the reference {reference[-60:]!r} cannot be read. Give a number, LaTeX or a boxed solution"
        return None, reason, False
    if not answers.given:
        return 0, "the response gives no answer", False
    if not finished and not answers.is_marked:
        return 0, "the response is truncated, and marks no final answer", False
    try:
        fault = _fault(gold, answers, question)
    except Undecided as undecided:
        return None, str(undecided), True
    return int(fault is None), fault, False


def _fault(gold: ParsedAnswer, answers: Answers, question: str) -> str | None:
    """Why the answers are wrong, or None if they are right. Raises Undecided."""
    letters = set(re.sub(r"\\[a-zA-Z]+|\{[a-zA-Z ]{3,}\}", "", "".join(expressions(question, any_letters=True))))
    given = [read(answer) for answer in dict.fromkeys(answers.given)]
    shown = "; ".join(answer.written for answer in given)[:80]
    together = [read(answers.joiner.join(answer.written for answer in given))] if len(given) > 1 else given
    for candidates in (given, together)[: len(given)]:
        if all(same_answer(gold, answer, letters) for answer in candidates):
            is_worked_out = any(not is_unfinished(gold, answer, question) for answer in candidates)
            return None if is_worked_out else f"the answer {shown} is not worked out"
    if len(given) > 1:
        return f"the response gives several answers: {shown}"
    [answer] = given
    nearby = map(read, answers.nearby)
    if any(same_answer(gold, other, letters) and not is_unfinished(gold, other, question) for other in nearby):
        raise Undecided("the response marks no answer, and its last sentence holds the right value and a wrong one")
    if answer.value is None and not answer.is_words:
        is_one_answer = len(answer.text) <= MAX_ANSWER_LENGTH and not re.search(HEDGE, answer.text)
        is_finished = re.search(r"\w", answer.text) and not answer.text.endswith(tuple("+-*/=^"))
        if answers.is_marked and is_one_answer and is_finished:
            raise Undecided(f"the answer {shown} cannot be read as mathematics")
        return f"the answer {shown} cannot be read as mathematics"
    if gold.is_prose and not answer.is_words:
        raise Undecided(f"the reference is the word {gold.text[:80]}, and the answer {shown} is not a word")
    return f"the answer is {shown}, not {gold.written[:80]}"


def _gold(reference: str) -> ParsedAnswer:
    """The parsed reference. It is never guessed at: it is the answer itself, or it marks one."""
    answers = marked_answers(reference)
    marked = [read(answer) for answer in dict.fromkeys(answers.given)] or [read(reference)]
    try:
        if all(same_answer(marked[0], other, set()) for other in marked[1:]):
            return marked[0]
    except Undecided:
        return read("")
    return read(answers.joiner.join(answer.written for answer in marked))


def _is_blank(gold: ParsedAnswer) -> bool:
    is_balanced = gold.text.count("{") == gold.text.count("}")
    return not re.search(r"\w", gold.text) or gold.letters in _NOT_ANSWERS or not is_balanced


def _is_unreadable(gold: ParsedAnswer) -> bool:
    """Whether the reference cannot be parsed. No response has a say, so none can blame its failure on the row."""
    if gold.is_prose:  # "yes" is an answer; "see the key" is not
        return " " in gold.text
    has_words = re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,} +[a-zA-Z]{3}", re.sub(r"\\text\w*\{[^{}]*\}", "", gold.text))
    return not gold.is_words and (gold.value is None or bool(has_words) or gold.value.has(sympy.nan, sympy.zoo))

"""Whether a response follows the instructions that its row lists, in IFEval's layout."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.settings import suggestion
from rewardkit.core.types import Sample, Score
from rewardkit.preference.values.cells import decoded
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.instruction_rules import RELATIONS, RULES, with_plain_breaks
from rewardkit.verifiers.prose import known_languages
from rewardkit.verifiers.references import is_missing
from rewardkit.verifiers.words import NO_ANSWER, has_content

Check = Callable[[str], bool]
KINDS_COLUMN = "instruction_id_list"


class Instructions(Verifier):
    """Checks that the response follows the row's verifiable instructions, as in IFEval."""

    kind: ClassVar[str] = "instructions"
    loose: bool = Field(
        False, description="IFEval's loose mode: also try without the first line, last line or asterisks."
    )
    partial: bool = Field(False, description="Score the fraction of instructions followed, instead of all or nothing.")

    def check(self, sample: Sample) -> Score:
        checks = _checks(sample)
        answer = with_plain_breaks(sample.answer)
        if not has_content(answer):
            return Score(0, NO_ANSWER, parts=dict.fromkeys(checks, 0.0))
        variants = _loose_variants(answer) if self.loose else [answer]
        parts = {label: float(any(map(follows, variants))) for label, follows in checks.items()}
        broken = [label for label, followed in parts.items() if not followed]
        value = sum(parts.values()) / len(parts) if self.partial else not broken
        return Score(value, f"not followed: {', '.join(broken)}" if broken else None, parts=parts)


def _loose_variants(answer: str) -> list[str]:
    lines = answer.split("\n")
    trimmed = [answer, *("\n".join(remaining).strip() for remaining in (lines[1:], lines[:-1], lines[1:-1]))]
    return [text for text in dict.fromkeys(trimmed + [text.replace("*", "") for text in trimmed]) if text.strip()]


def _checks(sample: Sample) -> dict[str, Check]:
    """Each instruction's check, under its name in `parts`. A kind that comes again is `kind#2`."""
    source = decoded(sample.reference) if is_missing(sample.meta.get(KINDS_COLUMN)) else sample.meta
    kinds = decoded(source.get(KINDS_COLUMN)) if hasattr(source, "get") else None
    if not isinstance(kinds, list) or not kinds:
        raise InputError(f"the row has no list of instructions. Add the columns `{KINDS_COLUMN}` and `kwargs`.")
    arguments = decoded(source.get("kwargs"))
    arguments = [None] * len(kinds) if is_missing(arguments) else arguments
    if not isinstance(arguments, list) or len(arguments) != len(kinds):
        raise InputError(f"`kwargs` is {arguments!r:.60}. Make it a list of {len(kinds)}: one object an instruction.")
    checks = {}
    for index, (kind, kwargs) in enumerate(zip(kinds, arguments, strict=True)):
        earlier = kinds[:index].count(kind)
        checks[f"{kind}#{earlier + 1}" if earlier else str(kind)] = _check_for(str(kind), decoded(kwargs) or {})
    return checks


def _check_for(kind: str, kwargs: Any) -> Check:
    if kind not in RULES:
        hint = suggestion(kind, RULES) or " Leave this row out."
        raise InputError(f"{kind!r:.80} is not one of IFEval's {len(RULES)} kinds of instruction.{hint}")
    if not isinstance(kwargs, dict):
        raise InputError(f"the `kwargs` of {kind} are {kwargs!r:.60}. Make them an object.")
    kwargs = {name: value for name, value in kwargs.items() if not is_missing(value) and value != []}
    _, *names = inspect.signature(RULES[kind]).parameters
    if set(names) != kwargs.keys():
        raise InputError(f"{kind} takes the arguments {names}, and its `kwargs` have {list(kwargs)}. Make them agree.")
    arguments = {name: _argument(name, value) for name, value in kwargs.items()}
    if "nth_paragraph" in arguments and not 1 <= arguments["nth_paragraph"] <= arguments["num_paragraphs"]:
        raise InputError(f"no response could follow {kind}. Set `nth_paragraph` between 1 and `num_paragraphs`.")
    return partial(RULES[kind], **arguments)


def _argument(name: str, value: Any) -> Any:
    def require(holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"`{name}` in `kwargs` is {value!r:.60}. Make it {wanted}.")

    if name.startswith(("num_", "nth_")) or name.endswith("frequency"):
        digits = str(value).removesuffix(".0")
        require(digits.isdecimal() and len(digits) < 16, "a whole number, 0 or more")
        return int(digits)
    if name in ("keywords", "forbidden_words"):
        words = decoded(value)
        require(isinstance(words, list) and bool(words) and all(map(_is_text, words)), "a list of words")
        return words
    require(_is_text(value), "text")
    text = with_plain_breaks(value)
    if name.endswith("relation"):
        require(text in RELATIONS, " or ".join(map(repr, RELATIONS)))
        return RELATIONS[text]
    if name == "language":
        require(text in known_languages(), f"one of {', '.join(known_languages())}")
    if name == "letter":
        require(len(text) == 1, "one character")
    return text


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())

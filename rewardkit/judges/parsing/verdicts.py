"""Parsing a judge's verdict. All the places that hold one must agree, and it must not be quoted from the data."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rewardkit.core.reasoning import FORMATS, opens_reasoning, split_reasoning
from rewardkit.judges.parsing import verdict_places
from rewardkit.judges.parsing.forms import VerdictForm
from rewardkit.judges.parsing.verdict_places import Candidate

#: How an answer can begin without opening a quotation.
_UNQUOTED = re.compile(r"\s*(?:[\w\[{<(#+-]|```json)")
_MAY_BE_QUOTED = "the judge's verdict also stands in the text that it judged, so it may be a quotation"


class Unreadable(Exception):
    """The judge gave no verdict that can be trusted."""


@dataclass(frozen=True)
class ParsedVerdict:
    value: float
    start: int  # the offset of its label in the judge's text
    std: float | None = None


def read(
    text: str, form: VerdictForm, pattern: re.Pattern[str] | None = None, data: Sequence[str] = ()
) -> ParsedVerdict:
    """The verdict in a judge's answer. `data` are the users' texts that the judge was shown. Raises Unreadable."""
    answer = answer_after_reasoning(text, data)
    stars = "" if pattern and r"\*" in pattern.pattern else "*"
    plain = answer.replace(stars, "")
    if not plain.strip():
        raise Unreadable("the judge gave no answer")
    plain = plain.replace(form.wording, " " * len(form.wording))  # an echo of our request names every verdict
    candidates = (
        verdict_places.in_pattern(plain, form, pattern) if pattern else verdict_places.in_usual_places(plain, form)
    )
    verdict, value = _agreed(candidates, form)
    if not _stands_alone(verdict, plain, form, pattern):
        plain_data = [data_text.replace(stars, "") for data_text in data]
        if any(_is_planted(verdict, data_text, form, pattern) for data_text in plain_data):
            raise Unreadable(_MAY_BE_QUOTED)
    start = verdict.start  # an offset in `plain`, to which the removed stars are added back
    for star in re.finditer(r"\*", answer if stars else ""):
        start += star.start() <= start
    return ParsedVerdict(value, text.rindex(answer) + start)


def read_json(text: str, form: VerdictForm, data: Sequence[str] = ()) -> ParsedVerdict:
    """The verdict of a `structured` judge, whose entire answer is one JSON object."""
    for answer in (text, split_reasoning(text).answer):  # its reasoning may quote a closing think tag
        if candidates := verdict_places.in_json(answer, form):
            verdict, value = _agreed(candidates, form)
            if not _stands_alone(verdict, verdict.source, form) and any(_contains(shown, verdict) for shown in data):
                raise Unreadable(_MAY_BE_QUOTED)
            return ParsedVerdict(value, text.rindex(answer) + verdict.start)
    raise Unreadable("the answer does not fit the schema, so the server does not enforce `structured`")


def read_prose(text: str, if_empty: str) -> ParsedVerdict:
    """For a question that asks for no verdict: any text will do. `if_empty` is the reason given where there is none."""
    if not split_reasoning(text).answer.strip():
        raise Unreadable(if_empty)
    return ParsedVerdict(0, 0)


def _agreed(candidates: Sequence[Candidate], form: VerdictForm) -> tuple[Candidate, float]:
    """The last place that holds the verdict, and its value."""
    complete = [candidate for candidate in candidates if candidate.is_complete]
    if not complete:
        raise Unreadable("the judge's answer holds no verdict")
    if len({candidate.value for candidate in candidates}) > 1:
        raise Unreadable("the judge gave verdicts that differ")
    verdict = complete[-1]
    if verdict.value is None:
        allowed = ", ".join(form.words.values()) or "{:g} to {:g}".format(*form.bounds)
        raise Unreadable(f"the verdict {verdict.label!r:.30} is outside {allowed}")
    return verdict, verdict.value


def _stands_alone(verdict: Candidate, answer: str, form: VerdictForm, pattern: re.Pattern[str] | None = None) -> bool:
    """Whether the answer has no word but the label and its markup. There is then nothing that could be quoting it."""
    markup = pattern.pattern if pattern else f"{verdict_places.field_names(form)} result json"
    markup = re.sub(r"\\[a-zA-Z]", " ", markup)  # the b of \b is no part of a word
    return bool(_UNQUOTED.match(answer)) and _words(answer) <= _words(markup) | _words(verdict.label)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))


def _is_planted(verdict: Candidate, shown: str, form: VerdictForm, pattern: re.Pattern[str] | None) -> bool:
    """Whether the judged text holds the same verdict, so that the judge may only be quoting it."""
    if pattern:
        values = {candidate.value for candidate in verdict_places.in_pattern(shown, form, pattern)}
    else:
        values = verdict_places.values_mentioned(shown, form)
    return verdict.value in values or _contains(shown, verdict)


def _contains(shown: str, verdict: Candidate) -> bool:
    """Whether `shown` holds the verdict word for word, whatever its case and spacing."""
    return _tokens(verdict.source) in _tokens(shown)


def _tokens(text: str) -> str:
    return " ".join(["", *re.findall(r"[^\W_]+|\S", text.lower()), ""])


def token_of(verdict: ParsedVerdict, form: VerdictForm, text: str, pieces: Sequence[str]) -> int | None:
    """The index of the verdict's token in `pieces`, or None if the verdict is not a single token.

    The pieces may begin with hidden reasoning, so the label's occurrences are counted from the end.
    """
    joined = "".join(pieces)
    rest = text[verdict.start :]
    label = re.compile(r"\b{}\b".format(re.split(r"\W", rest, maxsplit=1)[0]), re.ASCII)
    occurrences_from_end = len(label.findall(rest))
    offsets = [match.start() for match in label.finditer(joined)]
    offset = offsets[-occurrences_from_end] if 0 < occurrences_from_end <= len(offsets) else len(joined)
    for n, piece in enumerate(pieces):
        if (offset := offset - len(piece)) < 0:
            return n if _token_value(piece, form) == verdict.value else None
    return None


def _token_value(piece: str, form: VerdictForm) -> float | None:
    return (word := re.search(r"\w+", piece)) and form.value(word[0])


def expected_verdict(
    verdict: ParsedVerdict, form: VerdictForm, alternatives: Sequence[tuple[str, float]]
) -> ParsedVerdict:
    """sum(p * value) / sum(p) over the top tokens that are labels, with its standard deviation."""
    candidates = ((_token_value(piece, form), math.exp(logprob)) for piece, logprob in alternatives)
    probs = [(value, prob) for value, prob in candidates if value is not None]
    if not sum(prob for value, prob in probs if value == verdict.value):
        raise Unreadable("the verdict is not a single token with a log-prob, which `weighted` needs")
    total = sum(prob for _, prob in probs)
    mean = sum(value * prob for value, prob in probs) / total
    std = math.sqrt(sum((value - mean) ** 2 * prob for value, prob in probs) / total)
    return ParsedVerdict(min(max(mean, form.bounds[0]), form.bounds[1]), verdict.start, std)


def answer_after_reasoning(text: str, shown: Sequence[str]) -> str:
    """What follows a judge's reasoning, or all its text if the closing tag may be quoted from what it was `shown`."""
    answer = split_reasoning(text).answer
    if opens_reasoning(text):
        # The reasoning is the judge's own, so its end is suspect only if that was shown with the whole answer after it.
        ends = [tag + answer for known in FORMATS for tag in (known.closing_tag, *known.answer_headers)]
    else:
        ends = [known.closing_tag for known in FORMATS if known.closing_tag in text]
    squeezed = _without_spacing("\0".join(shown))
    may_be_quoted = answer and any(_without_spacing(end) in squeezed for end in ends)
    return text if may_be_quoted else answer


def _without_spacing(text: str) -> str:
    return re.sub(r"[\s*]", "", text).lower()

"""Reading a judge's verdict: every place that holds one must agree, and the verdict must be the judge's own."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rewardkit.core.reasoning import FORMATS, opens_reasoning, split_reasoning
from rewardkit.judges import verdict_places
from rewardkit.judges.forms import Form
from rewardkit.judges.verdict_places import Candidate

#: How an answer can begin without opening a quotation.
_UNQUOTED = re.compile(r"\s*(?:[\w\[{<(#+-]|```json)")
_MAY_BE_QUOTED = "the judge's verdict also stands in the text that it judged, so it may be a quotation"


class Unreadable(Exception):
    """The judge gave no verdict that can be trusted."""


@dataclass(frozen=True)
class Reading:
    value: float
    start: int  # where its label stands in the judge's text
    std: float | None = None


def read(text: str, form: Form, pattern: re.Pattern[str] | None = None, data: Sequence[str] = ()) -> Reading:
    """`data` are the users' texts that the judge was shown."""
    answer = judges_answer(text, data)
    stars = "" if pattern and r"\*" in pattern.pattern else "*"
    said = answer.replace(stars, "")
    if not said.strip():
        raise Unreadable("the judge gave no answer")
    said = said.replace(form.wording, " " * len(form.wording))  # an echo of our request names every verdict
    found = verdict_places.in_pattern(said, form, pattern) if pattern else verdict_places.in_usual_places(said, form)
    verdict, value = _agreed(found, form)
    if not _stands_alone(verdict, said, form, pattern):
        shown = [given.replace(stars, "") for given in data]
        if any(_is_planted(verdict, given, form, pattern) for given in shown):
            raise Unreadable(_MAY_BE_QUOTED)
    start = verdict.start
    for star in re.finditer(r"\*", answer if stars else ""):
        start += star.start() <= start
    return Reading(value, text.rindex(answer) + start)


def read_json(text: str, form: Form, data: Sequence[str] = ()) -> Reading:
    """For `structured`, where the whole answer is one JSON object."""
    for answer in (text, split_reasoning(text).answer):  # its reasoning may quote a closing think tag
        if found := verdict_places.in_json(answer, form):
            verdict, value = _agreed(found, form)
            if not _stands_alone(verdict, verdict.source, form) and any(_holds(given, verdict) for given in data):
                raise Unreadable(_MAY_BE_QUOTED)
            return Reading(value, text.rindex(answer) + verdict.start)
    raise Unreadable("the answer does not fit the schema, so the server does not enforce `structured`")


def read_prose(text: str, if_empty: str) -> Reading:
    """For a question that asks for no verdict: any text will do. `if_empty` is the reason given where there is none."""
    if not split_reasoning(text).answer.strip():
        raise Unreadable(if_empty)
    return Reading(0, 0)


def _agreed(candidates: Sequence[Candidate], form: Form) -> tuple[Candidate, float]:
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


def _stands_alone(verdict: Candidate, said: str, form: Form, pattern: re.Pattern[str] | None = None) -> bool:
    """Whether the answer has no word but the label and its markup. There is then nothing that could be quoting it."""
    markup = pattern.pattern if pattern else f"{verdict_places.field_names(form)} result json"
    markup = re.sub(r"\\[a-zA-Z]", " ", markup)  # the b of \b is no part of a word
    return bool(_UNQUOTED.match(said)) and _words(said) <= _words(markup) | _words(verdict.label)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))


def _is_planted(verdict: Candidate, shown: str, form: Form, pattern: re.Pattern[str] | None) -> bool:
    if pattern:
        values = {candidate.value for candidate in verdict_places.in_pattern(shown, form, pattern)}
    else:
        values = verdict_places.values_mentioned(shown, form)
    return verdict.value in values or _holds(shown, verdict)


def _holds(shown: str, verdict: Candidate) -> bool:
    """Whether the verdict stands in `shown` word for word, whatever its case and spacing."""
    return _tokens(verdict.source) in _tokens(shown)


def _tokens(text: str) -> str:
    return " ".join(["", *re.findall(r"[^\W_]+|\S", text.lower()), ""])


def token_of(reading: Reading, form: Form, text: str, pieces: Sequence[str]) -> int | None:
    """Which token is the verdict, if one is. Pieces may begin with hidden reasoning, so it is found from the end."""
    joined = "".join(pieces)
    rest = text[reading.start :]
    label = re.compile(r"\b{}\b".format(re.split(r"\W", rest, maxsplit=1)[0]), re.ASCII)
    later = len(label.findall(rest))
    places = [it.start() for it in label.finditer(joined)]
    place = places[-later] if 0 < later <= len(places) else len(joined)
    for n, piece in enumerate(pieces):
        if (place := place - len(piece)) < 0:
            return n if _worth(piece, form) == reading.value else None
    return None


def _worth(piece: str, form: Form) -> float | None:
    return (word := re.search(r"\w+", piece)) and form.value(word[0])


def expected(reading: Reading, form: Form, alternatives: Sequence[tuple[str, float]]) -> Reading:
    """The mean of the verdicts that the judge might have given there, by their probabilities."""
    known = ((_worth(piece, form), math.exp(log_prob)) for piece, log_prob in alternatives)
    chances = [(value, chance) for value, chance in known if value is not None]
    if not sum(chance for value, chance in chances if value == reading.value):
        raise Unreadable("the verdict is not a single token with a log-prob, which `weighted` needs")
    total = sum(chance for _, chance in chances)
    mean = sum(value * chance for value, chance in chances) / total
    spread = math.sqrt(sum((value - mean) ** 2 * chance for value, chance in chances) / total)
    return Reading(min(max(mean, form.bounds[0]), form.bounds[1]), reading.start, spread)


def judges_answer(text: str, shown: Sequence[str]) -> str:
    """What follows a judge's reasoning, or all its text if the closing tag may be quoted from what it was `shown`."""
    answer = split_reasoning(text).answer
    if opens_reasoning(text):
        # The reasoning is the judge's own, so its end is suspect only if that was shown with the whole answer after it.
        ends = [tag + answer for known in FORMATS for tag in (known.closing_tag, *known.answer_headers)]
    else:
        ends = [known.closing_tag for known in FORMATS if known.closing_tag in text]
    squeezed = _squeezed("\0".join(shown))
    may_be_quoted = answer and any(_squeezed(end) in squeezed for end in ends)
    return text if may_be_quoted else answer


def _squeezed(text: str) -> str:
    return re.sub(r"[\s*]", "", text).lower()

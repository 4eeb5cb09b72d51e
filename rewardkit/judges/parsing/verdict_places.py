"""Finding the places in a judge's text that can hold a verdict. The prose around them is never interpreted."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rewardkit.judges.parsing.forms import PREFIX, VerdictForm

_FLAGS = re.IGNORECASE | re.MULTILINE
# [[1, 2]] is a list, and [[N]] is the placeholder in our own request.
_BRACKETS = re.compile(r"\[\[(?!N\]\])([^\[\],\n]{1,30})\]\]")
_BEFORE_LABEL = re.compile(rf"[\s(\[\"'`_]*{PREFIX}\(?", _FLAGS)
_NUMBER = re.compile(r"(?:(?<![\w-])-)?\d+(?:[.,]\d+)*(?:-\d+)?")
_FIRST_TOKEN = re.compile(rf"{_NUMBER.pattern}|[^\W_]+")
_DENOMINATOR = re.compile(r" ?(?:/|out of) ?\d{1,9}", _FLAGS)
_STARTS_SENTENCE = re.compile(r"(?:^[ \t#-]*|[.!?] +)\Z", re.MULTILINE)
_OBJECT = re.compile(r"\{\s*[\"']")
_LOOK_BACK = 80


@dataclass(frozen=True)
class Candidate:
    """A label that may be the verdict."""

    label: str
    value: float | None  # None if the form has no such label
    start: int  # of the label in the text
    source: str  # the label together with its markup
    #: False where prose goes on around it, as in "Score: 3 or 4". It can then contradict a verdict, but not be one.
    is_complete: bool = True


class JsonObject(list[tuple[Any, Any]]):
    """An object's members. Unlike a dict, it keeps a key that is given twice."""


def field_names(form: VerdictForm) -> str:
    return rf"(?:(?:final|overall)[ _-]?)?(?:{'|'.join(form.fields)})"


def in_usual_places(text: str, form: VerdictForm) -> list[Candidate]:
    """`[[4]]`, a JSON field, `Score: 4`, `[RESULT] 4`, `<score>4</score>`, or the whole text."""
    entire_text = _candidate(text, 0, text, form)
    if _is_label(entire_text):
        return [entire_text]
    candidates: list[Candidate] = []
    for start, end, members in _objects(text):
        if fields := _in_object(members, text[start:end], start, form):
            candidates += fields
            text = text[:start] + " " * (end - start) + text[end:]  # its other strings are prose
    candidates += _in_markup(text, form)
    for match in _fields(text, form):
        before = text[max(0, match.start() - _LOOK_BACK) : match.start()]
        is_result = match[0].startswith("[")
        if not is_result and re.search(r"\w ?\Z", before):
            continue  # another field, such as "Clarity score"
        line = _candidate(match[1], match.start(1), match[0] + match[1], form)
        if (is_result or _STARTS_SENTENCE.search(before)) and _is_label(line):
            candidates.append(line)
        elif (opening := _first_token(match, form)).value is not None:
            candidates.append(opening)
    return sorted(candidates, key=lambda candidate: candidate.start)


def in_pattern(text: str, form: VerdictForm, pattern: re.Pattern[str]) -> list[Candidate]:
    """The matches of a user's pattern, which has one group around the label."""
    candidates = []
    for match in pattern.finditer(text):
        if not match.lastindex:
            continue
        start, end = _number_span(text, *match.span(1))
        label = text[start:end]
        is_within_word = label.isalpha() and re.search("[A-Za-z]", text[start - 1 : start] + text[end : end + 1])
        if not is_within_word and not _is_lowercase_prose(match):
            candidates.append(_candidate(label + _denominator(text, max(end, match.end())), start, match[0], form))
    return candidates


def values_mentioned(text: str, form: VerdictForm) -> set[float | None]:
    """The values that would be read as verdicts if any part of `text` were quoted."""
    fields = [_first_token(match, form) for match in _fields(text, form)]
    return {candidate.value for candidate in [*_in_markup(text, form), *fields]}


def in_json(text: str, form: VerdictForm) -> list[Candidate]:
    """The fields of the first JSON object in `text`, if nothing but a code fence stands around it."""
    for start, end, members in _objects(text):
        if re.fullmatch(r"\s*(?:```(?:json)?\s*```\s*)?", text[:start] + text[end:]):
            return _in_object(members, text[start:end], start, form)
    return []


def _candidate(label: str, start: int, source: str, form: VerdictForm, is_complete: bool = True) -> Candidate:
    markup = _BEFORE_LABEL.match(label)
    assert markup
    return Candidate(label.strip(), form.value(label), start + markup.end(), source, is_complete)


def _is_label(candidate: Candidate) -> bool:
    """Whether a field holds a label rather than prose. A number off the scale counts, so that it is reported."""
    return candidate.value is not None or bool(re.fullmatch(r"[-+]?\d[\d./ ]*", candidate.label))


def _in_markup(text: str, form: VerdictForm) -> list[Candidate]:
    names = field_names(form)
    bracketed = [
        _candidate(match[1] + _denominator(text, match.end()), match.start(1), match[0], form)
        for match in _BRACKETS.finditer(text)
    ]
    tagged = [
        _candidate(match[1], match.start(1), match[0], form)
        for match in re.finditer(rf"<{names}>([^<]{{1,40}})</{names}>", text, _FLAGS)
    ]
    return [*bracketed, *filter(_is_label, tagged)]


def _fields(text: str, form: VerdictForm) -> Iterator[re.Match[str]]:
    """Matches of a field's name, such as "Score:". The group is the rest of the line, which may hold more fields."""
    return re.finditer(rf"(?:{field_names(form)}[\"']?\s*:|\[result\])\s*(?=(.{{0,80}}))", text, _FLAGS)


def _first_token(field: re.Match[str], form: VerdictForm) -> Candidate:
    start = _candidate(field[1], field.start(1), "", form).start
    token = _FIRST_TOKEN.match(field.string, start)
    label = token[0] if token else ""
    return _candidate(label, start, field[0] + label, form, is_complete=False)


def _denominator(text: str, position: int) -> str:
    """The "/10" or " out of 10" at `position`, so that "[[4]] out of 10" is not taken for 4 on a scale to 5."""
    match = _DENOMINATOR.match(text, position)
    return match[0] if match else ""


def _number_span(text: str, start: int, end: int) -> tuple[int, int]:
    """The span of the full number, where a pattern takes one digit out of 10, 4.5 or -1."""
    if text[start:end].isdecimal():
        for number in _NUMBER.finditer(text, max(0, start - _LOOK_BACK), end + _LOOK_BACK):
            if number.start() <= start < number.end():
                return number.span()
    return start, end


def _is_lowercase_prose(match: re.Match[str]) -> bool:
    """Whether a pattern's bare `A` or `NO` matched the word "a" or "no". Only case tells them apart."""
    word = match[0].strip()
    if not word.isalpha() or not word.islower() or re.findall(r"\w+", match.string) == [word]:
        return False
    return not re.compile(match.re.pattern, re.MULTILINE).match(match.string, match.start())


def _objects(text: str) -> Iterator[tuple[int, int, JsonObject]]:
    """Each outermost JSON object or Python dict, with its span."""
    end = 0
    while opening := _OBJECT.search(text, end):
        start = opening.start()
        end = opening.end()
        for parse in (_parse_json, _parse_python):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                members, end = parse(text, start)
                yield start, end, members
                break


def _parse_json(text: str, start: int) -> tuple[JsonObject, int]:
    return json.JSONDecoder(object_pairs_hook=JsonObject, strict=False).raw_decode(text, start)


def _parse_python(text: str, start: int) -> tuple[JsonObject, int]:
    end = text.rindex("}", start) + 1
    with warnings.catch_warnings(action="ignore"):  # LaTeX in a string is an invalid escape
        node = ast.parse(text[start:end], mode="eval").body
    if not isinstance(node, ast.Dict):
        raise TypeError("not a dict")
    members = zip(node.keys, node.values, strict=True)
    return JsonObject((ast.literal_eval(key), ast.literal_eval(value)) for key, value in members if key), end


def _in_object(members: JsonObject, source: str, start: int, form: VerdictForm) -> list[Candidate]:
    """An object's top-level verdict fields, as nested ones rate single aspects. A one-key wrapper is unwrapped."""
    while len(members) == 1 and isinstance(members[0][1], JsonObject):
        members = members[0][1]
    candidates = []
    for key, value in members:
        if re.fullmatch(field_names(form), str(key), _FLAGS) and isinstance(value, str | int | float):
            # The parser gives no positions, and `weighted` needs the label's.
            offsets = [match.end() for match in re.finditer(rf"(?<!\\)[\"']{key}[\"']\s*:\s*[\"']?", source)]
            candidates.append(_candidate(str(value), start + max(offsets, default=0), source, form))
    return list(filter(_is_label, candidates))

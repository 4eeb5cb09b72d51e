"""Extracting a text's final answer, without looking at the reference."""

import re
from dataclasses import dataclass, field

from rewardkit.verifiers.words import ANSWER_TAGS

# A policy that has collapsed repeats itself to its token limit, and must get a 0 rather than a time-out.
_MAX_CANDIDATES = 50
_JSON_FIELD = re.compile(r'"(?:final[_ ])?answer": *(?:"([^"\n]*)"|([-+\d.e]+))', re.I)
# Words that change a number. Unread, they would leave "minus 18" as 18.
_SPELLED = [
    (r"\bnegative (?=\d)|(?<!\d )\bminus (?=\d)|(?<=\s)[\u2212\u2013](?=\d)", "-"),
    (r"(?<=\d) minus (?=\d)", " - "),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) cubed\b", "^3"),
    (r"(?<=\d) and a half\b", " 1/2"),
]
_DENIAL = re.compile(
    r"(?:(?:\bnot|n't)(?: be)?|answer is (?:at (?:least|most)|(?:more|less|greater|fewer) than))[ *]+$", re.I
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s$]+))")
_INVISIBLE = re.compile(r"\\(?:[hv]?phantom|hspace\*?)\s*\{(?:[^{}]|\{[^{}]*\})*\}")
# A box that holds nothing else is a blank to be filled in.
_BLANK = re.compile(
    r"\\(?:q?quad|square|Box|[lc]?dots|underline|text\w*|rule(?:\{[^{}]*\})+)|\b(?:your|final|answer|here)\b"
    r"|\\(?![{}])|[\s{}_?.,;:!~<>□…]",
    re.I,
)
_ANSWER_IS = r"[\s*]{0,9}(?:(?:to [^.\n]{1,40}? )?(?:is|are|would be|will be)\b[\s*]*:?|[:=]|(?=\n))"
# Strongest first. "####" is also a Markdown heading and "A:" a label, so these two count only in their usual place.
_CUES = (
    re.compile(rf"final answers?{_ANSWER_IS}|####(?= *[-$\d.,/]+ *$|[^\n]*\Z)|^A:(?=[^\n]*\Z)", re.I | re.M),
    re.compile(rf"\banswers?{_ANSWER_IS}", re.I),
)
_FILLER = re.compile(
    r"(?:\n *[-•] |[\s*:`]|\b(?:about|approximately|exactly|just|simply|therefore|thus|then|equal to)\b)*", re.I
)
_MATH_WORDS = r"(?:sqrt|pi|sin|cos|tan|cot|log|ln|exp|percent|hundred|thousand|million|billion|trillion)(?![a-z])"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TOKEN = re.compile(
    rf"""(?P<display> \$\$.{{1,999}}?\$\$ | \\\[.{{1,999}}?\\\] | \\\(.{{1,999}}?\\\)
        | \\begin\{{(?P<name>\w+\*?)\}}.+?\\end\{{(?P=name)\}} )
    # A price has dollar signs too, but words between them, or a digit after the second.
    | (?P<inline> \$ (?: \\[a-z]+ | \\. | {_BRACES} | (?!(?<=\ )[a-z]{{3}})[^$\n\\{{] )+ \$(?!\d) )
    | (?P<symbol> \\[a-z]+ | \\. | {_BRACES} | {_MATH_WORDS} | (?<=\d)\*\*(?=\d)
        | [a-z]{{2}}(?=\^|\ ?\+) | (?:(?<=[\d+])|(?<=\+\ ))[a-z]{{2}}\b )
    | (?P<stop> \n | [.?](?!\d) | !(?!\ ?[-+*/=\d(]) | [。;] )
    | (?P<word> </?\w+> | [a-z][a-z'\u2019]+(?:-(?=[a-z]))? | (?<!\w)[ai](?=\ [a-z]{{2}}) | [\u2e80-\ud7ff\uff0c\uff1a]+
        | [\u0400-\u06ff]+ | \*\* | [`"#] | :(?!\d) | (?<!\d):
        | (?<=[\d$])\ (?=\() | (?<=\n)\ *(?:[-*•]|\d+[.)])\ (?=\S) )
    | .""",
    re.X | re.S | re.I,
)
HEDGE = r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be|is it)\b"
# What can stand between two members of a list.
_LISTING = re.compile(
    r"(?:\n *\d+[.)] |[\s,;.*`•-])*(?:(?:and(?: also| finally)?|as well as)\b[\s*]*)?"
    rf"|[^.\n]{{0,20}}?[\s.?]*(?:\w+ )?{HEDGE}[\W]*(?:\w+\W+){{0,2}}",
    re.I,
)
_ASSIGNED = re.compile(r"(?<![\w\\])([a-zA-Z])(?:_\{?\d\}?)? *=")
_QUALIFYING = re.compile(r"\b(?:for|where|with)(?: (?:all|any|some|every|each|real|integers?|constants?))* \Z")
_OR = re.compile(r"[\s,($]*(?:\\[)\]])?[\s,(]*or\b(?: maybe| perhaps| possibly)?\s*", re.I)


@dataclass(frozen=True)
class Answers:
    #: Every answer that the text states. Several are one answer restated, the members of a set, or guesses.
    given: list[str] = field(default_factory=list)
    #: Where nothing marks the answer: the other values of its sentence, one of which may have been meant.
    nearby: list[str] = field(default_factory=list)
    #: Whether a box, a tag or a phrase declares `given` to be the answer.
    is_marked: bool = False
    #: Joins `given` into one answer. Inequalities need to know an "or" from an "and".
    joiner: str = ", "


@dataclass(frozen=True)
class _MathSpan:
    text: str
    start: int
    end: int
    sentence: int


def final_answers(text: str) -> Answers:
    """Tags and boxes, or else what is announced as the answer, or else the last value."""
    text = _normalised(text)
    if (marked := marked_answers(text)).given:
        return marked
    values = _math_spans(text)
    values = [value for value in values if not _qualifies(value, text)] or values
    if not values:
        return Answers(_short_phrase(text))
    last_sentence = [value for value in values if value.sentence == values[-1].sentence][-_MAX_CANDIDATES:]
    if bold := [value for value in last_sentence if text.endswith("**", 0, value.start)]:
        return Answers([member.text for value in bold for member in _list_around(value, values, text)])
    # In "34 hours in 4 weeks", the answer is the one that was last worked out.
    result = (re.findall(r"= *\\?\$?(-?\d+(?:[.,]\d+)*)?", text) or [""])[-1] or None
    worked_out = [value for value in last_sentence if value.text.rpartition("=")[2].strip(" $") == result]
    answer = (worked_out or last_sentence)[-1]
    listed = [value.text for value in _list_around(answer, values, text)]
    clauses = re.fullmatch(r"[^,(\[]+, (\$?[\d.]+)", answer.text)
    if clauses and len(listed) == 1 and _opens_prose(answer, text):  # "By day 3, 18 eggs are left"
        return Answers([clauses[1]], listed)
    nearby = [value.text for value in last_sentence if value.text not in listed]
    return Answers(listed, nearby, joiner=_joiner(listed, text))


def marked_answers(text: str) -> Answers:
    text = _normalised(text)
    given = _marked(text)
    return Answers(given, is_marked=True, joiner=_joiner(given, text))


def _marked(text: str) -> list[str]:
    tagged = [
        answer for inside in ANSWER_TAGS.findall(text)[-_MAX_CANDIDATES:] for answer in final_answers(inside).given
    ]
    if answers := tagged + _boxed(ANSWER_TAGS.sub(" ", text)):
        return answers
    for cue in _CUES:
        rests = [text[match.end() : match.end() + 1000] for match in cue.finditer(text)][-_MAX_CANDIDATES:]
        if answers := [answer for rest in rests for answer in _after_cue(rest)]:
            return answers
    return []


def expressions(text: str, any_letters: bool = False) -> list[str]:
    """The last stretches of mathematics in a text. With `any_letters`, a bare `x + y` is one too."""
    return [value.text.rstrip("= ") for value in _math_spans(_normalised(text[-5000:]), any_letters)[-_MAX_CANDIDATES:]]


def _joiner(given: list[str], text: str) -> str:
    if len(given) < 2:
        return ", "
    end = text.rfind(given[-1])
    start = text.rfind(given[-2], 0, end)
    return " or " if start >= 0 and re.search(r"\bor\b", text[start:end]) else ", "


def _qualifies(value: _MathSpan, text: str) -> bool:
    """Whether it is the `n > 1` of "for all n > 1", or the `C` of "where C is a constant"."""
    is_introduced = _QUALIFYING.search(text, max(value.start - 40, 0), value.start)
    is_about_a_letter = re.fullmatch(r"[$\\( ]*[a-zA-Z] *(?:[$\\) ]*|(?:[<>≤≥≠∈]|\\(?:in|[lgn]e)).*)", value.text)
    is_formula_before = re.search(r"[\d$)}][ ,]*\Z", text[: is_introduced.start()][-5:]) if is_introduced else None
    return bool(is_about_a_letter and is_formula_before)


def _normalised(text: str) -> str:
    text = re.sub(r"<<[^<>\n]*>>", "", text.strip())  # GSM8K's calculator notes
    text = _INVISIBLE.sub("", text)
    text = _JSON_FIELD.sub(lambda match: f"<answer>{match[1] or match[2] or ''}</answer>".replace("\\\\", "\\"), text)
    for pattern, replacement in _SPELLED:
        text = re.sub(pattern, replacement, text, flags=re.I)
    return text


def _boxed(text: str) -> list[str]:
    answers = []
    for box in list(_BOX.finditer(text))[-_MAX_CANDIDATES:]:
        end = box.end() if box[1] else _closing_brace(text, box.end())
        if end is None:
            continue
        inside = box[1] or text[box.end() : end]
        if _BLANK.sub("", inside) and not _BOX.search(inside):
            answers.append(inside.strip())
        if alternative := _OR.match(text, end + 1):
            rest = text[alternative.end() :][:200]
            answers += [
                value.text for value in _math_spans(rest)[:1] if value.start == 0 and not _BOX.search(value.text)
            ]
    return answers


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : start + 5000]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return start + brace.start()
    return None


def _after_cue(rest: str) -> list[str]:
    """What directly follows a cue. Prose after "Answer:" only opens a solution."""
    filler = _FILLER.match(rest)
    rest = rest[filler.end() if filler else 0 :]
    if re.match(r"1[.)] +\S", rest) and re.search(r"\n\s*2[.)] ", rest):
        return []
    values = _math_spans(rest)
    if values and values[0].start == 0:
        return [value.text for value in _list_around(values[0], values, rest)]
    sentence = re.split(r"\n|\.(?!\w)", rest)[0]
    is_remark = re.search(r"\b(?:correct|right|wrong|valid|reasonable|above|below|follows)\b", sentence)
    return [] if values or is_remark else _short_phrase(sentence)


def _short_phrase(text: str) -> list[str]:
    """An answer with no digits: "Evelyn", "no solution", "a + b"."""
    phrase = text.strip(" \n.*`")
    return [phrase] if re.search(r"\w", phrase) and len(re.findall(r"\w{2,}", phrase)) <= 3 else []


def _math_spans(text: str, any_letters: bool = False) -> list[_MathSpan]:
    """Each stretch of mathematics between the words."""
    values = []
    start = 0
    sentence = 0
    delimited = False
    for token in _TOKEN.finditer(text + "\n"):
        delimited |= token.lastgroup in ("display", "inline")
        if token.lastgroup not in ("word", "stop"):
            continue
        first, last = _trimmed(text, start, token.start())
        denied = _DENIAL.search(text, max(first - 30, 0), first)
        is_mathematics = re.search(r"\w" if any_letters else r"\d|\\[a-zA-Z]|\bpi\b|[π∞]", text[first:last])
        if (delimited or is_mathematics) and not denied:
            values.append(_MathSpan(text[first:last], first, last, sentence))
        start = token.end()
        delimited = False
        sentence += token.lastgroup == "stop"
    return values


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Without the punctuation that belongs to the words on either side."""
    while start < end and (text[start].isspace() or text[start] in ",=)]*_/~≈"):
        start += 1
    while start < end and (text[end - 1].isspace() or text[end - 1] in ",([*_/-"):
        end -= 1
    unclosed = sum((character in "([") - (character in ")]") for character in text[start:end])
    return start + (unclosed > 0 and text[start] == "("), end - (unclosed < 0 and text[end - 1] == ")")


def _opens_prose(value: _MathSpan, text: str) -> bool:
    return bool(re.match(r" [a-z]", text[value.end : value.end + 2]))


def _are_like_members(left: str, right: str) -> bool:
    """Working also has equals signs, but a list gives one variable several values, or has commas already."""
    names = _ASSIGNED.findall(right)
    if right.count("=") > len(names):
        return False
    return bool(re.search(r", |[$)],", left)) or (bool(names) and _ASSIGNED.findall(left)[-1:] == names[:1])


def _list_around(value: _MathSpan, values: list[_MathSpan], text: str) -> list[_MathSpan]:
    """The values that form one list with `value`, as in "2, 3 and 5" or "17 or 18"."""

    def listed(left: _MathSpan, right: _MathSpan) -> bool:
        between = text[left.end : right.start]
        goes_on = "=" in left.text + right.text or (left.sentence != right.sentence and _opens_prose(right, text))
        is_one_line_or_bullets = re.fullmatch(r"[^.?!\n]*|[\s,*]*\n *[-•*] [ *]*", between)
        continues_a_list = is_one_line_or_bullets and _are_like_members(left.text, right.text)
        is_joined = between == " and " or re.search(HEDGE, between, re.I) or continues_a_list
        is_aside = between == " " and right.text.startswith("(")
        if is_aside or (goes_on and not is_joined):
            return False
        return len(between) < 100 and bool(_LISTING.fullmatch(between))

    first = values.index(value)
    last = first
    while first > 0 and listed(values[first - 1], values[first]):
        first -= 1
    while last + 1 < len(values) and listed(values[last], values[last + 1]):
        last += 1
    return values[first : last + 1][-_MAX_CANDIDATES:]

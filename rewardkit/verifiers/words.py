"""Splitting text into words, in any script."""

import re
import unicodedata

import regex

NO_ANSWER = "the response has no answer"
ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S | re.I)

_CONTENT = regex.compile(r"[\p{L}\p{N}\p{So}∞∅]|\[\]|\{\}")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_DASHES = dict.fromkeys([0x2010, 0x2011, 0x2012, 0x2013, 0x2212], ord("-"))
_THOUSANDS = regex.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})++(?!,?\d)")
# + < > and = are not here, as they change what an answer means.
_PUNCTUATION = regex.compile(r"[\p{P}$^`|~]+")
_NUMBER_OPENING = regex.compile(r"(-?)\$?((?<!\.)\.)?$")
_ARTICLES = ("a", "an", "the")


def has_content(text: str) -> bool:
    """Whether the text is more than blanks and stray punctuation."""
    return _CONTENT.search(text) is not None


def split_words(text: str) -> list[str]:
    """Split at whitespace. In a script that is written without spaces, each character is a word."""
    return _UNSPACED.sub(r" \g<0> ", text).split()


def normal_words(text: str) -> list[str]:
    """Words without case, punctuation or English articles, as SQuAD compares them, but with numbers left whole."""
    text = unicodedata.normalize("NFC", text).translate(_FULL_WIDTH | _DASHES).casefold()
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), " ".join(split_words(text)))
    words = _PUNCTUATION.sub(_meaningful_part, text).split() or text.split()
    # A last word is no article: "A", "vitamin A".
    return [word for word in words[:-1] if word not in _ARTICLES] + words[-1:]


def _meaningful_part(marks: regex.Match) -> str:
    """The part of a run of punctuation that changes the meaning, such as the point of 3.5."""
    start, end = marks.span()
    before = marks.string[max(start - 2, 0) : start]
    after = marks.string[end : end + 1]
    is_exponent = before[:1].isdigit() and before[1:] == "e"
    if after.isdigit() and (before[-1:].isdigit() or is_exponent):
        return marks[0]  # 3.5, 1/2, 1e-5
    if before[-1:].isalnum():
        return "#" if marks[0].startswith("#") else ""  # C#
    if after.isdigit():
        return "".join(_NUMBER_OPENING.search(marks[0][-3:]).groups(""))  # -5, .5, -$5
    return "-" if after.isalpha() and marks[0] == "-" else ""  # -x

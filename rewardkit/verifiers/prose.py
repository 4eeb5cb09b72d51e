"""Sentences, capitalised words and language. IFEval finds the first two with NLTK, whose data needs a download."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from langdetect import DetectorFactory, LangDetectException
from langdetect.detector_factory import PROFILES_DIRECTORY

_STOP = re.compile(r"""(?<![.?!])([.?!]++)(?=[\s)\]}"'*;:(\[{])|[\u3002\uff01\uff1f\u0964]++""")
_LAST_WORD = re.compile(r"[\w.]*\Z")
_NEXT_CHARACTER = re.compile(r"""[)\]}"']*+\s*+(\S)""")
_ABBREVIATION = re.compile(r"mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|co|corp|gen|sen|ph\.d|(?:[a-z]\.)+[a-z]")
_CONTRACTION = r"(?i:(?='(?:[smd]|ll|re|ve)\b|n't\b))"
_WORD_BREAK = re.compile(r"""[\s,;:@#$%&?!*"()\[\]{}<>\u2018\u2019\u201c\u201d]|--|\.\.\.|""" + _CONTRACTION)
# As much as langdetect reads. It would search the rest for addresses, slowly, before dropping it.
_DETECTED_CHARACTERS = 10_000


def count_sentences(text: str) -> int:
    text = text.strip()
    return 1 + sum(_ends_a_sentence(text, stop) for stop in _STOP.finditer(text))


def _ends_a_sentence(text: str, stop: re.Match[str]) -> bool:
    following = _NEXT_CHARACTER.match(text, stop.end())
    if following is None:
        return False
    if stop[0] != ".":
        return not stop[0].endswith("..")
    [word, *_] = _LAST_WORD.findall(text[max(stop.start() - 12, 0) : stop.start()])
    if _ABBREVIATION.fullmatch(word.lower()):
        return False
    if len(word) == 1 and word.isupper():  # an initial
        return not following[1].isalpha()
    # As in NLTK, the "1." of a numbered list is a sentence.
    return not ((word.isdigit() or len(word) == 1) and following[1].islower())


def count_capital_words(text: str) -> int:
    """As in NLTK, a hyphenated word is one word and a contraction is two."""
    return sum(word.isupper() for word in _WORD_BREAK.split(text))


@cache
def _detectors() -> Any:
    # Our own factory: the shared one is unseeded, and a second thread can use it while it is half loaded.
    factory = DetectorFactory()
    factory.load_json_profile([path.read_text("utf-8") for path in sorted(Path(PROFILES_DIRECTORY).iterdir())])
    factory.set_seed(0)
    return factory


def known_languages() -> list[str]:
    return sorted({code.partition("-")[0] for code in _detectors().get_lang_list()})


def language_of(text: str) -> str | None:
    """A two-letter code, or None for text that is in no language."""
    detector = _detectors().create()
    detector.append(text[:_DETECTED_CHARACTERS])
    try:
        return detector.detect().partition("-")[0]
    except LangDetectException:
        return None

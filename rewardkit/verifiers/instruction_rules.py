"""IFEval's 25 kinds of instruction (arXiv 2311.07911). A rule's parameters are named as in the data's `kwargs`."""

import operator
import re
from collections.abc import Callable

from rewardkit.verifiers.json_text import parse_json, unfenced
from rewardkit.verifiers.prose import count_capital_words, count_sentences, language_of

Relation = Callable[[int, int], bool]
RELATIONS: dict[str, Relation] = {"less than": operator.lt, "at least": operator.ge}


def _occurrences(word: str, text: str) -> int:
    return len(re.findall(re.escape(word), text, re.IGNORECASE))


def _has_word(word: str, text: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) is not None


def _pieces(text: str, divider: str) -> list[str]:
    """The text between dividers. Empty if two dividers have nothing between them."""
    pieces = [piece.strip() for piece in text.split(divider)]
    return [piece for piece in pieces if piece] if all(pieces[1:-1]) else []


def _nth_paragraph_opens(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = re.split(r"\n\s*\n", text.strip())
    if len(paragraphs) != num_paragraphs:
        return False
    opening = paragraphs[nth_paragraph - 1].split()[0]
    return re.split(r"""[.,?!'"]""", opening.lstrip("'\""))[0].lower() == first_word.lower()


def _has_postscript(text: str, postscript_marker: str) -> bool:
    pattern = re.escape(postscript_marker)
    if postscript_marker in ("P.S.", "P.P.S"):
        pattern = pattern.replace(".", r".\s?")
    return re.search(pattern, text, re.IGNORECASE) is not None


def _has_highlights(text: str, num_highlights: int) -> bool:
    marked = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(inside.strip()) for inside in marked) >= num_highlights


def _has_title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _is_json(text: str) -> bool:
    try:
        parse_json(unfenced(text))
    except ValueError:
        return False
    return True


def _has_two_responses(text: str) -> bool:
    responses = _pieces(text, "******")
    return len(responses) == len(set(responses)) == 2


def with_plain_breaks(text: str) -> str:
    """The text as the rules expect it: with one kind of line break, and no blanks around it."""
    return "\n".join(text.splitlines()).strip()


RULES: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": lambda text, capital_relation, capital_frequency: capital_relation(
        count_capital_words(text), capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper() and language_of(text) == "en",
    "change_case:english_lowercase": lambda text: text.islower() and language_of(text) == "en",
    "combination:repeat_prompt": lambda text, prompt_to_repeat: text.lower().startswith(prompt_to_repeat.lower()),
    "combination:two_responses": _has_two_responses,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders
    ),
    "detectable_content:postscript": _has_postscript,
    "detectable_format:constrained_response": lambda text: bool(re.search(r"My answer is (yes|no|maybe)\.", text)),
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(rf"{re.escape(section_spliter)}\s?\d", text)) >= num_sections
    ),
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        len(re.findall(r"(?m)^[^\S\n]*+(?:-|\*[^*\n])", text)) == num_bullets
    ),
    "detectable_format:number_highlighted_sections": _has_highlights,
    "detectable_format:title": _has_title,
    "keywords:existence": lambda text, keywords: all(_occurrences(word, text) for word in keywords),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(_has_word(word, text) for word in forbidden_words)
    ),
    "keywords:frequency": lambda text, keyword, relation, frequency: relation(_occurrences(keyword, text), frequency),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: let_relation(
        text.lower().count(letter.lower()), let_frequency
    ),
    "language:response_language": lambda text, language: language_of(text) == language,
    "length_constraints:nth_paragraph_first_word": _nth_paragraph_opens,
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: len(_pieces(text, "***")) == num_paragraphs,
    "length_constraints:number_sentences": lambda text, relation, num_sentences: relation(
        count_sentences(text), num_sentences
    ),
    "length_constraints:number_words": lambda text, relation, num_words: relation(
        len(re.findall(r"\w+", text)), num_words
    ),
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": lambda text, end_phrase: text.strip('"').lower().endswith(end_phrase.lower()),
    "startend:quotation": lambda text: bool(re.fullmatch(r'(?s)".*"', text)),
}

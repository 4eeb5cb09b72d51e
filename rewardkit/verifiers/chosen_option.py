"""Which options of a multiple-choice question a response gives as its answer."""

import re
from collections import deque
from collections.abc import Mapping

from rewardkit.verifiers.words import normal_words

# Only so many statements, of so many characters, are read: that bounds the work on a runaway response.
MAX_STATEMENTS = 20
WINDOW_LENGTH = 600

_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[()\[\]]|[*_`$#]")
_BRACKETS = str.maketrans("[]{}\uff08\uff09\uff1a\u3002\uff0c\u3001", "()()():.,,")
_MARKER = re.compile(
    r"(?P<final>(?P<marked>\\boxed|<answer>)|\bfinal answer(?: is\b| ?:| ?(?=\n)))"
    r"|(?<!wrong )(?<!incorrect )(?<!if the )(?<!whether the )"
    r"\b(?:answer|(?:correct|right|best|final|closest|my|most \w{1,20}) "
    r"(?:option|choice|one|guess|statement))"
    r"(?:(?: to (?:this|the|your) question| here)? (?:is|(?:would|must|should|seems to|appears to) be)\b"
    r"|\"? ?[:=]| ?(?=\n))"
    r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with)\b"
    r"|(?:答案|故选)[是为]?",
    re.IGNORECASE,
)
_FILLER = re.compile(
    r"(?:[\s:\"']|-\s|(?:therefore|thus|clearly|definitely|indeed|probably|(?:most )?likely),? )*+", re.IGNORECASE
)
_LETTER = r"(?i:(?:option|choice|letter) )?[( ]*+(?P<letter>[A-Za-z])(?![A-Za-z0-9+=]|['\u2019.-][A-Za-z0-9])"
_OPENING_LETTER = re.compile(_LETTER)
_CLOSED = re.compile(r" ?(?:[).,:;!\"'</\n]|$)")
# After one of these, "A" is no article and "I" no pronoun.
_NOT_A_NOUN = re.compile(r" (?:or|and|is|because|since|as|but|not|which|[B-H]\b)\b|(?! \"?\w)")
_HEDGE = r"(?i:\b(?:or|and|maybe|perhaps|possibly|also|alternatively|(?:could|might|may)(?: also)? be)\b)"
# A letter after a plain word, as in "vitamin C", is not offered as an option.
_SEPARATOR = rf"{_HEDGE},?|[,;&|+]|(?<![a-z])/|^[).]*|(?<=\b[A-Z])(?= )|(?<!\w)(?=\(|[A-Z]\))"
_FURTHER_LETTER = re.compile(rf"(?:{_SEPARATOR}) ?{_LETTER}")
_OPTION_OF_LETTERS = re.compile(r"^[).:] (?i:both|neither) \(?[A-Z]\)? (?:and|nor) \(?[A-Z]\b")
_FURTHER_BOX = re.compile(r"(?<=\))((?:[ ,/]|or|and){0,5})\\boxed")
_EXPLANATION = re.compile(
    r"(?i:\b(?:because|since|as|not|while|whereas|unlike|rather|instead)\b)"
    rf"|[.!?]\s(?! ?{_HEDGE}|\(?[A-Z](?:[).]|$))|\n"
)
_RULED_OUT = re.compile(r"\)? (?:is|are|was|does|would)(?:n't| not| wrong| incorrect| false)")
_LABELLED_LINE = re.compile(r"(?m)^(?:- )?\(?([A-Z])(?:[).:](?: |$)|$)")
_AFTER_A_LABEL = re.compile(r"[).:,\n]| (?:-|or|and|because)\s")
_CLOSING_LETTER = re.compile(r"(?P<before>[^\n]*?)(?:\n|: )\(?(?P<letter>[A-Z])\)?\.?\Z")
_UNMARKED_LETTER = re.compile(
    r"(?:(?i:\b(?:it is|it's|it must be|so|therefore|thus|hence|that is),? )|(?<=\. )|^)"
    rf"(?={_LETTER}\)?(?:[.!]?$| is (?:the )?(?:correct|right|best|answer)\b))",
    re.MULTILINE,
)


def chosen_options(answer: str, options: Mapping[str, str]) -> set[str]:
    """The letters that `answer` gives. `options` maps each letter to its text, or to "" where that is unknown."""
    text = _cleaned(answer)
    options = {letter: _cleaned(option) for letter, option in options.items()}
    denied: set[str] = set()
    markers = deque(_MARKER.finditer(text), maxlen=MAX_STATEMENTS)
    marked = {
        letter
        for marker in markers
        if marker["marked"]
        for letter in _options_in(_statement(text, marker.end()), options)
    }
    if len(marked) > 1:  # as in `math`, a second box is a second guess
        return marked
    for marker in reversed(markers):
        statement = _statement(text, marker.end())
        if statement.startswith("not "):
            denied |= _options_in(statement.removeprefix("not "), options)
        elif (named := _options_in(statement, options)) or marker["final"]:
            return (named or _closing_letter(text, options)) - denied
    return (_closing_letter(text, options) or _without_marker(text, options)) - denied


def _cleaned(text: str) -> str:
    lines = _MARKUP.sub("", text.replace("</answer>", "\n")).translate(_BRACKETS).splitlines()
    text = "\n".join(" ".join(words) for line in lines if (words := line.split()))
    return _FURTHER_BOX.sub(r"\1", text)  # boxes side by side are one statement


def _statement(text: str, start: int) -> str:
    """The text that follows a marker such as "the answer is", without filler words."""
    return _FILLER.sub("", text[start : start + WINDOW_LENGTH], count=1)


def _closing_letter(text: str, options: Mapping[str, str]) -> set[str]:
    """A letter that ends the response, after a colon or on its own line, unless it only ends a list."""
    match = _CLOSING_LETTER.search("\n".join(text[-WINDOW_LENGTH:].split("\n")[-2:]))
    if match is None or re.search(rf"(?:\b[A-Z][).]*|,|{_HEDGE}|(?i:not|wrong|incorrect))$", match["before"]):
        return set()
    return {match["letter"]} & options.keys()


def _without_marker(text: str, options: Mapping[str, str]) -> set[str]:
    """With no final answer to go by, every option that is put forward counts."""
    starts = [match.end() for match in deque(_UNMARKED_LETTER.finditer(text), maxlen=MAX_STATEMENTS)]
    named = {letter for start in starts for letter in _options_in(_statement(text, start), options)}
    opening = _OPENING_LETTER.match(text)
    if (opening and _AFTER_A_LABEL.match(text, opening.end())) or _options_with_text(text[:WINDOW_LENGTH], options):
        named |= _options_in(text[:WINDOW_LENGTH], options)
    return named and named | (set(_LABELLED_LINE.findall(text)) & options.keys())


def _options_in(statement: str, options: Mapping[str, str]) -> set[str]:
    """The option that a statement opens with, and any that it offers beside that one."""
    line, _, later_lines = statement.partition("\n")
    opening = _OPENING_LETTER.match(line)
    rest = line[opening.end() :] if opening else line
    letter = opening["letter"].upper() if opening else ""
    spelled = _options_with_text(line, options) or _options_with_text(_EXPLANATION.split(line, maxsplit=1)[0], options)
    if spelled and not (letter in options and _CLOSED.match(rest)):
        return spelled
    if not opening or letter not in options or _RULED_OUT.match(rest):
        return set()
    if echoed := _options_with_text(rest, options):
        named = {letter} if letter in echoed else {letter} | echoed
    elif _is_option(opening, options):
        # An option's own text can hold letters: "Both A and B".
        rest = _OPTION_OF_LETTERS.sub(")", rest.replace(options[letter], "", 1))
        rest = _EXPLANATION.split(rest, maxsplit=1)[0]
        further = [match for match in _FURTHER_LETTER.finditer(rest) if _is_option(match, options)]
        named = {letter, *(match["letter"].upper() for match in further if not _RULED_OUT.match(rest, match.end()))}
        named.update(*(_options_with_text(other, options) for other in rest.split(" or ")[1:]))
    else:
        return set()
    listed = _LABELLED_LINE.match(later_lines) or re.match(rf"{_HEDGE} \(?([A-Z])\b", later_lines)
    # A list goes on to the next letter. Notes on the other options begin again at A.
    if listed and listed[1] in options and (listed[1] > letter or not later_lines.startswith(("A", "(A", "- "))):
        named.add(listed[1])
    return named


def _is_option(match: re.Match[str], options: Mapping[str, str]) -> bool:
    """Whether a matched letter names an option, and is not a word such as "a" or "I"."""
    letter = match["letter"]
    after = match.string[match.end() :]
    if letter.upper() not in options:
        return False
    if letter.islower():
        return bool(_CLOSED.match(after) or after.startswith((" or ", " and ")))
    return letter not in "AI" or bool(_NOT_A_NOUN.match(after))


def _options_with_text(phrase: str, options: Mapping[str, str]) -> set[str]:
    words = normal_words(phrase) if any(options.values()) else []
    alike = {letter for letter, text in options.items() if words and normal_words(text) == words}
    # Options may differ in nothing but case or marks: "5" and "5%", "Co" and "CO".
    return {letter for letter in alike if options[letter].strip(".") == phrase.strip(" .").removeprefix(") ")} or alike

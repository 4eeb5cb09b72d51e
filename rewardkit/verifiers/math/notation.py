"""From an answer as written to SymPy. Notation that math-verify would misread is rewritten first."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

from rewardkit.verifiers.math.qualifiers import TEXT_COMMAND, Condition, Rewrites, conditions_of, split_qualifier
from rewardkit.verifiers.math.regions import Region, region_of

# Its own removal of units also removes the h of 2h, and the second guess of "18 \text{ (or 19)}".
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="last")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
#: Characters. The parser is slow, and nothing longer is an answer.
MAX_ANSWER_LENGTH = 1000
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNIT = re.compile(
    rf"""(?<=\S) (?: (?:\s* {TEXT_COMMAND} \{{ (?!\s*[ie]\s*\}} | [^{{}}]*\bor\b)
        [a-zA-Z\s./]+ \}} (?:\^\{{?\d\}}?)? /?)+
    | (?<=[\d}}]) (?: \s+ (?!(?:sin|cos|tan|log|and)\b) [a-zA-Z]{{3,}} (?:[\s/][a-zA-Z]+)*
        | \s* (?:[cmk]m|[km]g|ml|ft|in|lbs?|oz|hrs?|[ap]\.?m|st|[nr]d|th) | (?<=\d)\s+[mgshL] )
    (?:\^\{{?\d\}}?)? (?:/[a-z]+)? )$""",
    re.X,
)
# After a number, these words are no unit: they change it, or take it back.
_NOT_A_UNIT = re.compile(
    r"\b(?:not|wrong|incorrect|maybe|perhaps|unless|except|least|most|plus|minus|factorial|pi)\b|^\W*(?:squared|cubed)"
)
_OR = re.compile(rf",?\s*(?:{TEXT_COMMAND}\{{[\s,]*or\s*\}}|\bor\b)")
_PLUS_MINUS = re.compile(r"\\pm(?![a-z])|±")
_DIGIT_GROUPS = r"(?<![\d.])\d{1,3}(?: \d{3})+(?!\d)"


def _repeating(match: re.Match[str]) -> str:
    integer_part, fixed, repeated = match.groups()
    tail = Fraction(int(repeated), 10 ** len(fixed) * (10 ** len(repeated) - 1))
    value = Fraction(f"0{integer_part}.{fixed}0") + tail
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_MARKUP: Rewrites = [
    (r"\\?\$|(?<!\\)\\[()\[\]]|[€£¥₹]|\\displaystyle|\\(?:left|right)\b|\\!\s*|°[CF]?", ""),
    (r"(?<!\\)\\(?:[,;: ]|q?quad)|[~\s]", " "),
    (r"^[\s*]+|[\s*.,]+$", ""),
    (r", *,", ","),
    (r"[\u2212\u2013]", "-"),
    (r"^[^=<>]*[=<>].*(?:\\(?:Rightarrow|Longrightarrow|implies|iff)\b|=>|⇒)(?=.*[=<>])", ""),  # the steps before
    (r"∈", r"\\in "),
    (r"\\not ?=", r"\\ne "),
    (r"[\u211d\u2124\u2115]", lambda match: rf"\mathbb{{{normalize('NFKC', match[0])}}}"),
    (r"\\(?:lor|vee)\b|\\cup(?=[^<>]*(?:[<>]|\\[lg]e))", " or "),
    (r"\\(?:land|wedge)\b", " and "),
    (r"^\\\{ *[a-z] *(?:\\in *\\mathbb *\{R\} *)?(?:[|:]|\\mid)(.*)\\\}$", r"\1"),  # a set given by its condition
    (rf"(?i)^(?:{TEXT_COMMAND}\{{ *)?no (?:real )?(?:solution|root)s?[ .}}]*$|\\varnothing|∅", r"\\emptyset"),
    (rf"(?i)^(?:{TEXT_COMMAND}\{{ *)?all real numbers[ .}}]*$", r"\\mathbb{R}"),
]
_NOTATION: Rewrites = [
    (r"\{,\}", ","),
    # In brackets a comma separates members. Outside, the parser knows 1,000 only when it stands alone.
    (
        r"([(\[{][^)\]}]*)|(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)",
        lambda match: match[1] or match[0].replace(",", ""),
    ),
    (r"[\u00d7·]|(?<=\d) x (?=\d)", r"\\times "),
    (r"÷", "/"),
    (r"²", "^2"),
    (r"³", "^3"),
    (r"[½¼¾]", lambda match: rf"\frac{{{'113'['½¼¾'.index(match[0])]}}}{{{2 if match[0] == '½' else 4}}}"),
    (r"\*\*", "^"),
    (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"√", "sqrt"),
    (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|log|ln|exp)\b", r"\\\1 "),
    (rf"{TEXT_COMMAND}\{{\s*([ie]|(?:{'|'.join(_SCALES)}|percent)\b[a-z ]*|[^{{}}]*\d[^{{}}]*)\s*\}}", r" \1"),
    (rf"\s*\b({'|'.join(_SCALES)})\b", lambda match: rf"\times 10^{{{_SCALES[match[1]]}}}"),
    (r"\s*percent\b", r"\\%"),
    (r"(?<![\w.])(\d+\.?\d*)[eE]\+?(-?\d+)\b", r"\1\\times 10^{\2}"),
    (r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating),
    # The parser adds whole numbers that stand side by side: to it "1 234" is 235, and "2(3)" is 5.
    (r"\\([dt]?frac) ?(\d|\\pi) ?(\d)", r"\\\1{\2}{\3}"),
    (r"(?<![\d.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (_DIGIT_GROUPS, lambda match: match[0].replace(" ", "")),
    (r"(?<![_\d])(\d+) +(?=-?\d)", r"\1, "),
    (r"(?<![_\d])(\d+|\)) *(?=\()|(\)) *(?=\d)", r"\1\2\\cdot "),
]


@dataclass(frozen=True)
class ParsedAnswer:
    written: str
    #: The answer after rewriting, without its unit and qualifier.
    text: str
    unit: str
    #: None where it is not mathematics.
    value: Any
    region: Region | None = None
    conditions: tuple[Condition, ...] = ()

    @property
    def letters(self) -> str:
        """The text without markup, case or spaces, for answers that are words."""
        qualifier = "".join(condition.unread for condition in self.conditions)
        return re.sub(rf"{TEXT_COMMAND}|[{{}}\s]", "", self.text + self.unit + qualifier).casefold()

    @property
    def is_words(self) -> bool:
        """Whether to compare it as text. As mathematics, a word is a product of letters, equal to all its anagrams."""
        return bool(re.fullmatch(rf"{TEXT_COMMAND}\{{[^\d{{}}]{{2,}}\}}", self.text)) or self.is_prose

    @property
    def is_prose(self) -> bool:
        is_only_words = re.fullmatch(r"[^\W\d_]+(?:[ ,']+[^\W\d_]+)*", self.text)
        return bool(is_only_words and re.search(r"\w{4}|\w{2} \w{2}|^(?:yes|no|odd|nan)$", self.text, re.I))


@lru_cache(maxsize=1024)
def read(written: str) -> ParsedAnswer:
    if len(written) > MAX_ANSWER_LENGTH:
        return ParsedAnswer(written, written, "", None)
    formula, qualifier = split_qualifier(_rewritten(written, _MARKUP))
    formula = _rewritten(_assigned_singly(formula), _NOTATION)
    unit_match = _UNIT.search(formula) if re.search(r"\d|\\pi", formula) else None
    unit = re.sub(rf"{TEXT_COMMAND}|[{{}}.]", "", unit_match[0]).casefold() if unit_match else ""
    if _NOT_A_UNIT.search(unit):
        return ParsedAnswer(written, formula, "", _parsed(re.sub(r"\\text\{ *pi *\}", r"\\pi", formula)))
    text = formula[: unit_match.start()] if unit_match else formula
    value = _parsed(text)
    if value is None and len(_PLUS_MINUS.findall(text)) == 1:  # the parser knows it only at the top of a formula
        value = _parsed(", ".join(_PLUS_MINUS.sub(sign, text) for sign in "+-"))
    if value is None and "=" in text and not re.search(r"[,;?]|\\(?:boxed|square|Box)|\bor\b|[<>!]=", text):
        value = _parsed(text.rpartition("=")[2])  # working that the parser does not know, such as P(X = 2)
    is_constant = value is not None and not value.free_symbols
    if is_constant and not re.search(r"[\d\\=<>]|\b(?:[b-z]|if|when|provided)\b", qualifier):
        qualifier = ""  # "18 for adults"
    conditions = conditions_of(qualifier, lambda clause: read(clause).region)
    return ParsedAnswer(written, text, "".join(unit.split()).removesuffix("s"), value, _region(text), conditions)


def _rewritten(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _assigned_singly(text: str) -> str:
    """`(f(x), g(x)) = (x, 2)` as `f(x) = x, g(x) = 2`. The parser knows such tuples only of plain symbols."""
    match = re.fullmatch(r"\(( *\w\(\w\) *(?:, *\w\(\w\) *)+)\) *= *\((.*)\)", text)
    if not match or match[1].count(",") != match[2].count(","):
        return text
    return ", ".join(f"{name}={value}" for name, value in zip(match[1].split(","), match[2].split(","), strict=True))


def _parsed(text: str) -> Any:
    if text.count("{") != text.count("}"):
        return None
    try:
        value = latex2sympy(text, is_real=True, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION)
    except Exception:  # the parser raises no narrower kind
        return None
    return value if hasattr(value, "free_symbols") else None


def _region(text: str) -> Region | None:
    """The solution set of an inequality, or None. math-verify would read both "and" and "or" as a comma."""
    if not re.search(r"[<>≤≥≠]|!=|\\[lgn][et]", text):
        return None
    parts = [re.sub(r"^\(([^(),]*)\)$", r"\1", part.strip()) for part in _OR.split(text)]
    return region_of(list(map(_parsed, parts)), commas_mean_and=bool(re.search(r"\band\b", text)))

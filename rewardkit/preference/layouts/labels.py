"""What a label means. One that could mean two things is refused, never guessed."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.preference.column_names import plain_name
from rewardkit.preference.readers import numerals
from rewardkit.preference.rows import BadRow

_TIES = ("tie", "equal", "same", "draw", "a=b", "tie (bothbad)", "both_bad")
SIDES = {
    **dict.fromkeys(("a", "first", "left", "model_a", "response_a", "a>b", "a>>b", "chosen"), 1.0),
    **dict.fromkeys(("b", "second", "right", "model_b", "response_b", "b>a", "b>>a", "rejected"), 0.0),
    **dict.fromkeys((*_TIES, "0.5"), 0.5),
}
THUMBS = {
    **dict.fromkeys(("up", "true", "1", "+1", "yes", "good", "like", "positive", "thumbs_up", "👍"), True),
    **dict.fromkeys(("down", "false", "0", "-1", "no", "bad", "dislike", "negative", "thumbs_down", "👎"), False),
    **dict.fromkeys(("correct", "desirable", "pos"), True),
    **dict.fromkeys(("incorrect", "undesirable", "neg"), False),
}


def spelling(label: Any) -> str:
    return str(label).strip().lower().removesuffix(".0")


def word_of(label: Any) -> str:
    """As people type it: `Model A` is `model_a`, `1.00` is `1` and `0,8` is `0.8`."""
    word = unicodedata.normalize("NFKC", spelling(label))
    if re.match(r"[-+]?\d", word):
        with suppress(ValueError):
            return f"{numerals.parsed(label if isinstance(label, str) else word):.15g}"
    return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", re.sub(r"\s*([>=])\s*", r"\1", word.removesuffix(".")))


def side(label: Any, columns: Sequence[str], given: Mapping[str, str]) -> float:
    """The chance that the first of two responses, in `columns`, is the better."""
    word = given.get(word_of(label), word_of(label))
    names = [plain_name(name) for name in columns]
    if word in SIDES and (word_of(label) in given or word not in names):
        return SIDES[word]
    # Beside `output_1` and `output_2`, a label may name a column by its number.
    numbers = [re.sub(r"^.*?(\d*)$", r"\1", name) for name in names]
    for choices in ([it.replace("_", "") for it in names], numbers if not given else []):
        if word and word.replace("_", "") in choices:
            return 1.0 - choices.index(word.replace("_", ""))
    if re.fullmatch(r"-?[\d.,]+|true|false", word):
        raise InputError(
            f"the label {label!r} could mean either response. Say what each label means, as in --labels 1=a,2=b,0=tie, "
            "or use --columns p_a=NAME if it is the chance that the first is better."
        )
    raise BadRow(f"unknown label {label!r}. Use a, b or tie, or say what it means with --labels {word}=a.")


def confidence(label: Any, given: Mapping[str, str]) -> float | None:
    """For a label beside `chosen` and `rejected`: the chance that chosen is better, or None if it is another matter."""
    word = word_of(label)
    if word in given or word in _TIES:
        return side(label, ("chosen", "rejected"), given)
    speaks_against = SIDES.get(word) == 0 or THUMBS.get(word) is False
    if not speaks_against and not re.fullmatch(r"-?\d*[.,]?\d+(e-\d+)?", word):
        return None
    if speaks_against or "," in word or not 0 < float(word) <= 1:
        raise InputError(
            f"the label {label!r} beside `chosen` and `rejected` is unclear. If it is the chance that chosen is "
            "better, use --columns p_chosen=NAME; if it names the better response, say so as in --labels x=a,y=b; "
            "if it is something else, --columns label= leaves it alone."
        )
    return float(word)


def thumb(label: Any, given: Mapping[str, str]) -> bool:
    word = given.get(word_of(label), word_of(label))
    is_on_a_scale = word == "1" and word_of(label) not in given and any(it.isdecimal() and int(it) > 1 for it in given)
    if word in THUMBS and not is_on_a_scale:
        return THUMBS[word]
    # Not a row to skip: on a scale of 1 to 5, the 1 would then be read as a thumbs up.
    raise InputError(
        f"the label {label!r} is not a thumbs up or down. Say what each label means, as in --labels 5=up,1=down, "
        "or leave the column alone with --columns label=."
    )

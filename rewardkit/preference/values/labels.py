"""What a label means. One that could mean two things is refused, never guessed."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values import numerals
from rewardkit.preference.values.column_names import plain_name

_TIES = ("tie", "equal", "same", "draw", "a=b", "tie (bothbad)", "both_bad")
#: For each label of a pair, the probability that the first response is better.
SIDES = {
    **dict.fromkeys(("a", "first", "left", "model_a", "response_a", "a>b", "a>>b", "chosen"), 1.0),
    **dict.fromkeys(("b", "second", "right", "model_b", "response_b", "b>a", "b>>a", "rejected"), 0.0),
    **dict.fromkeys((*_TIES, "0.5"), 0.5),
}
BINARY_LABELS = {
    **dict.fromkeys(("up", "true", "1", "+1", "yes", "good", "like", "positive", "thumbs_up", "👍"), True),
    **dict.fromkeys(("down", "false", "0", "-1", "no", "bad", "dislike", "negative", "thumbs_down", "👎"), False),
    **dict.fromkeys(("correct", "desirable", "pos"), True),
    **dict.fromkeys(("incorrect", "undesirable", "neg"), False),
}


def spelling(label: Any) -> str:
    return str(label).strip().lower().removesuffix(".0")


def word_of(label: Any) -> str:
    """A label in canonical form: `Model A` is `model_a`, `1.00` is `1` and `0,8` is `0.8`."""
    word = unicodedata.normalize("NFKC", spelling(label))
    if re.match(r"[-+]?\d", word):
        with suppress(ValueError):
            return f"{numerals.parsed(label if isinstance(label, str) else word):.15g}"
    return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", re.sub(r"\s*([>=])\s*", r"\1", word.removesuffix(".")))


def side(label: Any, columns: Sequence[str], label_map: Mapping[str, str]) -> float:
    """The probability that the first of the two responses in `columns` is better. `label_map` is --labels."""
    word = label_map.get(word_of(label), word_of(label))
    names = [plain_name(name) for name in columns]
    if word in SIDES and (word_of(label) in label_map or word not in names):
        return SIDES[word]
    # Beside `output_1` and `output_2`, a label may name a column by its number.
    numbers = [re.sub(r"^.*?(\d*)$", r"\1", name) for name in names]
    for choices in ([name.replace("_", "") for name in names], numbers if not label_map else []):
        if word and word.replace("_", "") in choices:
            return 1.0 - choices.index(word.replace("_", ""))
    if re.fullmatch(r"-?[\d.,]+|true|false", word):
        raise InputError(
            f"the label {label!r} could mean either response. Say what each label means, as in --labels 1=a,2=b,0=tie, "
            "or use --columns p_a=NAME if it is the probability that the first is better."
        )
    raise BadRow(f"unknown label {label!r}. Use a, b or tie, or say what it means with --labels {word}=a.")


def confidence(label: Any, label_map: Mapping[str, str]) -> float | None:
    """The probability that `chosen` is better, by a label beside it. None if the label is about something else."""
    word = word_of(label)
    if word in label_map or word in _TIES:
        return side(label, ("chosen", "rejected"), label_map)
    favours_rejected = SIDES.get(word) == 0 or BINARY_LABELS.get(word) is False
    if not favours_rejected and not re.fullmatch(r"-?\d*[.,]?\d+(e-\d+)?", word):
        return None
    if favours_rejected or "," in word or not 0 < float(word) <= 1:
        raise InputError(
            f"the label {label!r} beside `chosen` and `rejected` is unclear. If it is the probability that chosen "
            "is better, use --columns p_chosen=NAME; if it names the better response, say so as in --labels x=a,y=b; "
            "if it is something else, --columns label= leaves it alone."
        )
    return float(word)


def is_desirable(label: Any, label_map: Mapping[str, str]) -> bool:
    """Whether a binary feedback label means desirable."""
    word = label_map.get(word_of(label), word_of(label))
    has_scale = any(key.isdecimal() and int(key) > 1 for key in label_map)
    is_on_a_scale = word == "1" and word_of(label) not in label_map and has_scale
    if word in BINARY_LABELS and not is_on_a_scale:
        return BINARY_LABELS[word]
    # Not a BadRow: if the other ratings on a scale of 1 to 5 were skipped, the 1 would be read as desirable.
    raise InputError(
        f"the label {label!r} is not binary feedback (up or down). Say what each label means, "
        "as in --labels 5=up,1=down, or leave the column alone with --columns label=. "
        "If it is a rating, name it with --ratings, in eval, judge check or train-rm --kind regression."
    )

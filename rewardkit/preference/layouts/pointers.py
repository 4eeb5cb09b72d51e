"""Columns such as `chosen` that point at a response in another column, and are not its text."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_lowercase
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.preference.layouts.columns import Fields, from_cell
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values import labels
from rewardkit.preference.values.cells import decoded, text_of
from rewardkit.preference.values.column_names import plain_name

SIDES = ("chosen", "rejected")
CANDIDATES = ("response_a", "response_b")
LONGEST_POINTER = 40


def points_at_candidates(fields: Fields, label_map: Mapping[str, str]) -> bool:
    """Whether `chosen` and `rejected` name `response_a` or `response_b`. Refuses them where that is unclear."""
    sides = [fields.peek(side) for side in SIDES if fields.filled(side)]
    texts = [text_of(from_cell(side)) for side in sides]
    if not texts or None in texts or fields.columns.get("response_a") == "":
        return False
    pointers = [text.strip() for text in texts if text is not None]
    if not all(fields.peek(name) is not None for name in CANDIDATES) or not any(map(fields.filled, CANDIDATES)):
        _refuse_other_pointers(fields, pointers)
        return False
    candidates = [(text_of(fields.peek(name)) or "").strip() for name in CANDIDATES]
    columns = list(map(fields.column, CANDIDATES))
    are_labels = all(_is_label(text, columns, label_map) for text in pointers)
    are_copies = all(text in candidates for text in pointers)
    if are_labels and not are_copies:
        return True
    if are_labels:
        # Short answers, such as B and A, may be both. That matters only where the two readings differ.
        pointed = labels.SIDES.get(label_map.get(labels.word_of(pointers[0]), labels.word_of(pointers[0])))
        if pointed is None or pointed == (pointers[0] == candidates[0]):
            return False
    elif any(candidate and candidate in text for candidate in candidates for text in pointers):
        return False
    raise InputError(
        f"`{fields.column('chosen')}` is {fields.peek('chosen')!r:.40}, which could be a response, or could name "
        f"`{columns[0]}` or `{columns[1]}`. Say --columns response_a=,response_b= if it is a response, or "
        f"--columns label={fields.column('chosen')},chosen=,rejected= if it names one."
    )


def pointed_side(fields: Fields, label_map: Mapping[str, str]) -> float:
    """The probability that `response_a` is better, by the pointers."""
    pointers = {side: fields.take(side) for side in SIDES}
    columns = list(map(fields.column, CANDIDATES))
    probabilities = {side: labels.side(pointers[side], columns, label_map) for side in SIDES if fields.filled(side)}
    if len(probabilities) == 2 and probabilities["chosen"] != 1 - probabilities["rejected"]:
        raise BadRow(
            f"`chosen` is {pointers['chosen']!r} and `rejected` is {pointers['rejected']!r}. Name each side once."
        )
    return probabilities["chosen"] if "chosen" in probabilities else 1 - probabilities["rejected"]


def refuse_ranked_pointers(fields: Fields, ranked: list[Any]) -> None:
    if _are_places_in_list(fields, [text_of(item) or "" for item in ranked]):
        raise InputError(
            f"`{fields.column('ranked')}` could hold responses, or places in `{fields.column('responses')}`. Say "
            "--columns responses= if it holds responses. Otherwise, give each response's rank in `ranks` instead."
        )


def _is_label(text: str, columns: Sequence[str], label_map: Mapping[str, str]) -> bool:
    if len(text) > LONGEST_POINTER:
        return False
    word = labels.word_of(text)
    names = [plain_name(column).replace("_", "") for column in columns]
    return word in (*labels.SIDES, *label_map, "0", "1", "2", "true", "false") or word.replace("_", "") in names


def _refuse_other_pointers(fields: Fields, pointers: list[str]) -> None:
    """Refuse `chosen` if it may point into a list, at columns that we do not know, or at the row's one response."""
    if max(map(len, pointers)) > LONGEST_POINTER:
        return
    words = [labels.word_of(text) for text in pointers]
    chosen = fields.column("chosen")
    if _are_places_in_list(fields, pointers):
        meaning = f"a place in `{fields.column('responses')}`"
        cure = "give each response's rank in `ranks`, and say --columns chosen=,rejected="
    elif columns := _columns_named_by(fields, words):
        meaning = f"the name of the column `{columns[0]}`"
        cure = f"say --columns response_a={min(columns)},response_b={max(columns)}"
    elif (
        fields.filled("response")
        and text_of(fields.peek("response")) not in pointers
        and set(words) <= {*labels.BINARY_LABELS}
    ):
        meaning = f"a verdict on `{fields.column('response')}`"
        cure = f"say --columns label={chosen},chosen=,rejected="
    else:
        return
    raise InputError(
        f"`{chosen}` is {fields.peek('chosen')!r}, which could be a response, or {meaning}. "
        f"If it is a response, say --columns response_a=. Otherwise, {cure}."
    )


def _are_places_in_list(fields: Fields, texts: list[str]) -> bool:
    listed = decoded(fields.peek("responses"))
    if not isinstance(listed, list) or len(listed) < 2 or all(text in listed for text in texts):
        return False
    places = {*map(str, range(len(listed) + 1)), *ascii_lowercase[: len(listed)]}
    return all(labels.spelling(text) in places for text in texts)


def _columns_named_by(fields: Fields, words: list[str]) -> list[str]:
    """Two columns that are called by these words, alone or after one stem, as `option_a` and `option_b` are."""
    if len(set(words)) != 2 or not all(words):
        return []
    side_columns = {fields.column(side) for side in SIDES}
    texts = {
        plain_name(name): name
        for name, value in fields.record.items()
        if name not in side_columns and isinstance(value, str)
    }
    for name in texts:
        match = re.fullmatch(rf"(|.*_|.*\D(?=\d)){re.escape(words[0])}", name)
        if match and not name.startswith("original_") and match[1] + words[1] in texts:
            return [texts[name], texts[match[1] + words[1]]]
    return []

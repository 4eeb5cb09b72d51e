"""Removing the nulls that Arrow adds: it gives every object in a column the keys of all the others.

A model would read those nulls in tool calls and tools. They cannot be told from intended nulls, so all are removed. The
exception is a `Json` feature of `datasets`, which is stored as text, so Arrow adds nothing to it.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rewardkit.core.messages import is_message
from rewardkit.preference.limits import is_too_deep
from rewardkit.preference.readers import class_labels
from rewardkit.preference.rows import BadRow, Records


def restored(records: Records, features: Mapping[str, Any], json_is_text: bool = False) -> Records:
    """Arrow records with class labels as names, and without added nulls.

    `features` is `Features.to_dict()`, which Parquet files also keep in their metadata.
    """
    class_names = class_labels.names_in(features)
    for place, record in records:
        try:
            record = class_labels.named(record, class_names)
        except BadRow as error:
            record = error
        if isinstance(record, Mapping):
            record = {name: without_nulls(value, features.get(name), json_is_text) for name, value in record.items()}
        yield place, record


def without_nulls(value: Any, feature: Any = None, json_is_text: bool = False, in_message: bool = False) -> Any:
    """`value` without the nulls inside messages and tools. Other objects keep theirs, as a reward may look them up."""
    kind = feature.get("_type") if isinstance(feature, Mapping) else None
    if kind == "Json":
        return _from_json(value, in_message) if json_is_text and isinstance(value, str) else value
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        inner = feature[0] if isinstance(feature, list) and feature else feature.get("feature") if kind else None
        return [without_nulls(item, inner, json_is_text, in_message) for item in value]
    if not isinstance(value, Mapping):
        return value
    in_message = in_message or _is_message_or_tool(value)
    fields = feature if isinstance(feature, Mapping) and not isinstance(kind, str) else {}
    return {
        # A call's arguments may be JSON text.
        key: without_nulls(item, fields.get(key), json_is_text and key != "arguments", in_message)
        for key, item in value.items()
        if item is not None or not in_message
    }


def _from_json(text: str, in_message: bool) -> Any:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        first = value[0] if isinstance(value, list) and value else value
        if (in_message or _is_message_or_tool(first)) and not is_too_deep(value):
            return value
    return text


def _is_message_or_tool(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return is_message(value) or isinstance(value.get("function"), Mapping) or {"name", "parameters"} <= value.keys()

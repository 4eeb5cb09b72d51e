"""A `ClassLabel` of `datasets` is stored as an index into its names. It is read by name, as the order is arbitrary."""

from collections.abc import Mapping
from typing import Any

from rewardkit.preference.rows import BadRow
from rewardkit.preference.values.cells import plain

#: What `datasets` stores for a row with no label.
UNLABELLED = -1


def names_in(feature: Any) -> Any:
    """A `ClassLabel`'s names, or a mapping from fields to theirs. A list feature gives those of its items."""
    if isinstance(feature, list) and feature:
        return names_in(feature[0])
    if not isinstance(feature, Mapping):
        return None
    if isinstance(feature.get("_type"), str):
        return feature.get("names") if feature["_type"] == "ClassLabel" else names_in(feature.get("feature"))
    return {field: names for field, inner in feature.items() if (names := names_in(inner))}


def named(value: Any, names: Any) -> Any:
    """`value` with each class index replaced by its name. `names` comes from `names_in`."""
    if not names:
        return value
    if isinstance(value, Mapping) and isinstance(names, Mapping):
        return {field: named(item, names.get(field)) for field, item in value.items()}
    value = plain(value)  # a formatted data set gives arrays or tensors
    if isinstance(value, list):
        return [named(item, names) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float) or isinstance(names, Mapping):
        return value
    if value == UNLABELLED or value != value:
        return None
    if value not in range(len(names)):
        raise BadRow(f"the class {value} has no name among {', '.join(names):.200}. Mend the row, or its ClassLabel.")
    return names[int(value)]

"""Finding a response's answer, and the answer that it should have given."""

from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample
from rewardkit.preference.readers.cells import decoded, plain

NO_REFERENCE = "the row has no reference. Add a `reference` column, or name yours with --columns reference=NAME"


def is_missing(value: Any) -> bool:
    """A DataFrame has NaN for an empty cell."""
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value)


def reference_of(sample: Sample) -> Any:
    """The reference, or else the row's `answer`, as GSM8K and MATH call it. None if it has neither."""
    given = (sample.reference, sample.meta.get("answer"))
    return next((it for it in given if not is_missing(it.strip() if isinstance(it, str) else it)), None)


def short_answer(reference: Any) -> str:
    """GSM8K's references are worked solutions that end on "#### 18"."""
    if isinstance(reference, float) and reference.is_integer():
        reference = int(reference)  # a table with gaps turns 18 into 18.0
    return str(reference).rpartition("####")[2].strip()


def required_reference(sample: Sample) -> Any:
    reference = plain(reference_of(sample))
    if is_missing(reference):
        raise InputError(NO_REFERENCE)
    return reference


def first_column(sample: Sample, *names: str) -> Any:
    """What the first of these columns holds that is not empty, or None."""
    cells = (decoded(sample.meta.get(name)) for name in names)
    return next((cell for cell in cells if not is_missing(cell) and cell not in ([], {})), None)

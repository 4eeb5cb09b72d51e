"""Reading a row's reference answer, and the other columns that verifiers need."""

from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample
from rewardkit.preference.values.cells import decoded, plain

NO_REFERENCE = "the row has no reference. Add a `reference` column, or name yours with --columns reference=NAME"


def is_missing(value: Any) -> bool:
    """Whether a cell is empty: None, "", or the NaN of a DataFrame."""
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value)


def reference_of(sample: Sample) -> Any:
    """The reference, or else the row's `answer`, as GSM8K and MATH call it. None if it has neither."""
    cells = (sample.reference, sample.meta.get("answer"))
    return next((cell for cell in cells if not is_missing(cell.strip() if isinstance(cell, str) else cell)), None)


def short_answer(reference: Any) -> str:
    """The reference as text. Of a worked solution that ends on "#### 18", as in GSM8K, only the "18"."""
    if isinstance(reference, float) and reference.is_integer():
        reference = int(reference)  # a table with gaps turns 18 into 18.0
    return str(reference).rpartition("####")[2].strip()


def required_reference(sample: Sample) -> Any:
    reference = plain(reference_of(sample))
    if is_missing(reference):
        raise InputError(NO_REFERENCE)
    return reference


def first_column(sample: Sample, *names: str) -> Any:
    """The value of the first of these columns that is not empty, or None."""
    cells = (decoded(sample.meta.get(name)) for name in names)
    return next((cell for cell in cells if not is_missing(cell) and cell not in ([], {})), None)

"""What a verifier reads from a row."""

from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample
from rewardkit.preference.readers.cells import decoded, plain
from rewardkit.verifiers.answers import NO_REFERENCE, is_missing, reference_of


def first_column(sample: Sample, *names: str) -> Any:
    """What the first of these columns holds that is not empty, or None."""
    cells = (decoded(sample.meta.get(name)) for name in names)
    return next((cell for cell in cells if not is_missing(cell) and cell not in ([], {})), None)


def required_reference(sample: Sample) -> Any:
    reference = plain(reference_of(sample))
    if is_missing(reference):
        raise InputError(NO_REFERENCE)
    return reference

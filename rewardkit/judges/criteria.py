"""Weighted rubrics and checklists."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.joining import distinct
from rewardkit.core.settings import Settings
from rewardkit.judges.forms import YES_OR_NO, Form, scale
from rewardkit.judges.prompts import Unaskable
from rewardkit.preference.readers.cells import decoded

_TEXT = ("text", "criterion", "description")
_WEIGHT = ("weight", "points")


def _rising(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] >= ends[1]:
        raise ValueError("write it as [lowest, highest]")
    return ends


Scale = Annotated[tuple[int, int], AfterValidator(_rising)]


class Criterion(Settings):
    text: str = Field(min_length=1, validation_alias=AliasChoices(*_TEXT))
    name: str | None = None
    weight: float = Field(1.0, validation_alias=AliasChoices(*_WEIGHT))
    scale: Scale | None = None
    veto: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"text": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _a_veto_is_a_demand(self) -> Self:
        if self.veto and self.weight < 0:
            raise ValueError("a veto is a criterion that must be met, so its weight cannot be negative")
        return self

    @property
    def form(self) -> Form:
        return scale(*self.scale) if self.scale else YES_OR_NO

    def share(self, value: float) -> float:
        low, high = self.form.bounds
        return (value - low) / (high - low)


def of_row(given: Any) -> list[Criterion]:
    """A list, as JSON or not, or a text with a criterion on each line. Keys that are not ours are the data's own."""
    given = decoded(given)
    items = [line.strip() for line in given.splitlines() if line.strip()] if isinstance(given, str) else given
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | Mapping) for item in items):
        raise Unaskable(f"the row's criteria are {given!r:.40}. Make them a list")
    ours = {*Criterion.model_fields, *_TEXT, *_WEIGHT}
    fields = [{"text": item} if isinstance(item, str) else item for item in items]
    try:
        return [
            Criterion.parse({key: it for key, it in own.items() if key in ours and it is not None}, "a criterion")
            for own in fields
        ]
    except InputError as error:
        raise Unaskable(f"in the row's criteria, {error}") from None


def names_of(criteria: Sequence[Criterion]) -> list[str]:
    return distinct([criterion.name or criterion.text for criterion in criteria])


def weights_of(criteria: Sequence[Criterion]) -> list[float]:
    """Scaled so that the positive ones add up to 1."""
    if not (best := sum(criterion.weight for criterion in criteria if criterion.weight > 0)):
        raise Unaskable("no criterion has a weight above 0")
    return [criterion.weight / best for criterion in criteria]

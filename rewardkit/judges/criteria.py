"""Weighted rubrics and checklists."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.joining import distinct
from rewardkit.core.settings import Settings
from rewardkit.judges.parsing.forms import YES_OR_NO, VerdictForm, scale
from rewardkit.judges.prompts import CannotJudge
from rewardkit.preference.values.cells import decoded

_TEXT_KEYS = ("text", "criterion", "description")
_WEIGHT_KEYS = ("weight", "points")


def _check_ascending(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] >= ends[1]:
        raise ValueError("write it as [lowest, highest]")
    return ends


Scale = Annotated[tuple[int, int], AfterValidator(_check_ascending)]


class Criterion(Settings):
    """One item of a checklist. It is judged yes or no, unless it has a `scale`."""

    text: str = Field(min_length=1, validation_alias=AliasChoices(*_TEXT_KEYS))
    name: str | None = None
    weight: float = Field(1.0, validation_alias=AliasChoices(*_WEIGHT_KEYS))
    scale: Scale | None = None
    veto: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _veto_has_no_negative_weight(self) -> Self:
        if self.veto and self.weight < 0:
            raise ValueError("a veto is a criterion that must be met, so its weight cannot be negative")
        return self

    @property
    def form(self) -> VerdictForm:
        return scale(*self.scale) if self.scale else YES_OR_NO

    def normalised(self, value: float) -> float:
        """The verdict mapped to 0 to 1: (value - low) / (high - low)."""
        low, high = self.form.bounds
        return (value - low) / (high - low)


def parse_criteria(cell: Any) -> list[Criterion]:
    """A row's criteria, from a list (or its JSON) or a text with one on each line. Unknown keys are ignored."""
    cell = decoded(cell)
    items = [line.strip() for line in cell.splitlines() if line.strip()] if isinstance(cell, str) else cell
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | Mapping) for item in items):
        raise CannotJudge(f"the row's criteria are {cell!r:.40}. Make them a list")
    known_keys = {*Criterion.model_fields, *_TEXT_KEYS, *_WEIGHT_KEYS}
    entries = [{"text": item} if isinstance(item, str) else item for item in items]
    try:
        return [
            Criterion.parse(
                {key: value for key, value in entry.items() if key in known_keys and value is not None}, "a criterion"
            )
            for entry in entries
        ]
    except InputError as error:
        raise CannotJudge(f"in the row's criteria, {error}") from None


def names_of(criteria: Sequence[Criterion]) -> list[str]:
    return distinct([criterion.name or criterion.text for criterion in criteria])


def weights_of(criteria: Sequence[Criterion]) -> list[float]:
    """The weights, scaled so that the positive ones add up to 1."""
    if not (positive_total := sum(criterion.weight for criterion in criteria if criterion.weight > 0)):
        raise CannotJudge("no criterion has a weight above 0")
    return [criterion.weight / positive_total for criterion in criteria]

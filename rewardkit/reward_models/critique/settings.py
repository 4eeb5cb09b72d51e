"""The settings of `train-rm --kind critique`."""

from typing import Any, ClassVar

from pydantic import Field

from rewardkit.preference.rows import Row
from rewardkit.reward_models.critique.columns import validate_critiques
from rewardkit.reward_models.settings import OutcomeSettings


class CritiqueSettings(OutcomeSettings):
    trainer: ClassVar[Any] = "rewardkit.reward_models.critique.training:CritiqueTrainer"
    saved_as: ClassVar[str] = "critique"
    critique_weight: float = Field(1.0, ge=0, description="The weight of the SFT loss on the data's critiques.")
    own_critiques: float = Field(
        0.0, ge=0, le=1, description="The last fraction of the steps, in which the model scores its own critiques."
    )
    max_critique_tokens: int | None = Field(
        None, ge=1, description="The longest critique. By default 1.25 times the data's, up to a third of max_length."
    )

    def validate_row(self, row: Row) -> str | None:
        return super().validate_row(row) or validate_critiques(row)

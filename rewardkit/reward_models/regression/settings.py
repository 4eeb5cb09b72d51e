"""The settings of `train-rm --kind regression`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PrivateAttr, model_validator

from rewardkit.core.settings import Repeatable, with_default
from rewardkit.engine.settings import TruncationSettings
from rewardkit.preference.layouts.ratings import RATING
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import RatingSettings, as_mapping
from rewardkit.reward_models.settings import BradleyTerrySettings, OutcomeSettings


class RegressionSettings(TruncationSettings, OutcomeSettings, RatingSettings):
    trainer: ClassVar[Any] = "rewardkit.reward_models.regression.training:RegressionTrainer"
    saved_as: ClassVar[str] = "regression"
    _rate_factor: float = PrivateAttr(1.0)

    rating_weights: Annotated[dict[str, NonNegativeFloat], BeforeValidator(as_mapping), Repeatable] = Field(
        {},
        description="Weights for the mean of several ratings, as in helpfulness=2. Each is 1 by default.",
    )
    input: Literal["pair", "joined", "response"] | None = with_default(BradleyTerrySettings, "input", None)

    @property
    def rating_names(self) -> list[str]:
        return self.ratings or [RATING]

    @property
    def normalised_weights(self) -> dict[str, float]:
        weights = {name: self.rating_weights.get(name, 1.0) for name in self.rating_names}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    @model_validator(mode="after")
    def _weights_fit_the_ratings(self) -> Self:
        if self.members > 1:
            raise ValueError("an ensemble standardises its members, and so would lose the scale. Remove `members`.")
        if self.rating_weights and len(self.ratings) < 2:
            raise ValueError("`rating_weights` has no effect without several `ratings`. Remove it.")
        if unknown := self.rating_weights.keys() - set(self.ratings):
            raise ValueError(f"`rating_weights` names `{min(unknown)}`, which is not among `ratings`. Remove it.")
        if not any(self.rating_weights.get(name, 1.0) for name in self.rating_names):
            raise ValueError("every one of `rating_weights` is 0. Raise one.")
        return self

    def lower_default_learning_rate(self) -> None:
        """For a decoder. At the usual rate, one step shifts all of its scores by several standard deviations.

        A loss on pairs does not see such a shift, but the squared error does.
        """
        self._rate_factor = 0.2

    def learning_rate_for(self, weights: int) -> float:
        rate = super().learning_rate_for(weights)
        return rate if self.learning_rate is not None else float(f"{self._rate_factor * rate:.2g}")

    def validate_row(self, row: Row) -> str | None:
        return None if row.ratings else "a response with a rating is needed"

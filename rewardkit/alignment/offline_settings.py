"""The settings of the offline methods other than SFT, DPO and RPO."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.alignment.settings import DpoSettings, OfflineSettings
from rewardkit.core.settings import with_default
from rewardkit.preference.rows import Row


class IpoSettings(DpoSettings):
    """Identity Preference Optimization: a squared loss that stops at a fixed gap."""

    per_token: bool = Field(True, description="Divide each response's log-ratio by its length, as TRL does.")


class CdpoSettings(DpoSettings):
    """Conservative DPO, for labels of which some are flipped."""

    flip_rate: float = Field(0.1, ge=0, lt=0.5, description="The share of labels that are thought to be flipped.")


class RdpoSettings(CdpoSettings):
    """Robust DPO: on flipped labels, its mean is DPO's loss on the true ones."""


class HingeSettings(DpoSettings):
    """A hinge loss on DPO's gap, as in SLiC."""


class SimpoSettings(DpoSettings):
    """Simple Preference Optimization, with no reference."""

    without: ClassVar[set[str]] = {"reference_cache"}
    uses_reference: ClassVar[bool] = False
    beta: float = Field(2.0, gt=0, description="The scale of the gap in mean log-prob.")
    gamma: float = Field(0.5, ge=0, description="The margin by which the chosen response should lead.")


class ApoSettings(DpoSettings):
    """Anchored Preference Optimization, which says where each response's likelihood should go."""

    variant: Literal["zero", "down"] = Field(
        "zero", description="zero raises the chosen response; down lowers both, for data worse than the model."
    )


class ScoredPairSettings(DpoSettings):
    def validate_row(self, row: Row) -> str | None:
        if row.scores is None and self.reward is None:
            return "rewards are needed, from chosen_score and rejected_score, from `scores`, or from --reward"
        return super().validate_row(row)


class MmDpoSettings(ScoredPairSettings):
    """DPO whose beta grows with a pair's gap in reward."""

    beta_range: float = Field(0.5, ge=0, description="Beta can grow by this share of itself.")
    gap_rate: float = Field(0.5, gt=0, description="How soon it does, for each unit of reward.")
    eta: float = Field(0.0, ge=0, description="The weight of imitating the chosen response.")


class CopgSettings(ScoredPairSettings):
    """Contrastive Policy Gradient, on any two responses with rewards."""


class KtoSettings(OfflineSettings):
    """Kahneman-Tversky Optimization, on thumbs up and down."""

    base_learning_rate: ClassVar[float] = DpoSettings.base_learning_rate
    uses_reference: ClassVar[bool] = True
    beta: float = with_default(DpoSettings, "beta", 0.1)
    liked_weight: float = Field(1.0, gt=0, description="The weight of a liked response.")
    disliked_weight: float = Field(1.0, gt=0, description="The weight of a disliked response.")

    @model_validator(mode="after")
    def _responses_can_be_swapped(self) -> Self:
        if self.batch_size < 2:
            raise ValueError("KTO finds its KL by swapping a step's responses, so `batch_size` must be at least 2.")
        return self

    def validate_row(self, row: Row) -> str | None:
        return None if row.kind == "thumb" and self.reward is None else super().validate_row(row)


class ProSettings(OfflineSettings):
    """Preference Ranking Optimization, on whole rankings, with no reference."""

    base_learning_rate: ClassVar[float] = DpoSettings.base_learning_rate
    eta: float = Field(
        0.05, ge=0, description="The weight of imitating the best response, times (responses - 1) squared."
    )


class ALolSettings(OfflineSettings):
    """Advantage-Leftover Lunch: imitate responses by how far their rewards beat the usual one."""

    base_learning_rate: ClassVar[float] = DpoSettings.base_learning_rate
    uses_reference: ClassVar[bool] = True
    clip: float = Field(
        0.9, gt=0, le=1, description="A response's weight, policy over reference, stays this near to 1."
    )

    def validate_row(self, row: Row) -> str | None:
        if row.scores is None and self.reward is None:
            return "rewards are needed, from chosen_score and rejected_score, from `scores`, or from --reward"
        return None if len(row.responses) == 1 and self.reward is None else super().validate_row(row)

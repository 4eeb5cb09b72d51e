"""The settings of the online algorithms that learn from who wins: online DPO, rounds, Nash-MD, and CGPO."""

import math
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from rewardkit.alignment.offline.settings import PREFERENCE_LARGE_MODEL_FACTOR, PREFERENCE_LEARNING_RATE, CdpoSettings
from rewardkit.alignment.online.settings.shared import (
    AdaptiveKlSettings,
    ClipSettings,
    OnlineSettings,
    RewardRuleSettings,
)
from rewardkit.alignment.plugins import PAIR_LOSSES, BoundFunction, Choice
from rewardkit.alignment.settings import BETA_HELP, LOSS_OPTIONS_HELP, PAIR_LOSS_HELP
from rewardkit.core.settings import Options, Several, with_default
from rewardkit.core.types import is_one_turn
from rewardkit.preference.rows import Row
from rewardkit.rollouts.settings import KlPenalty, Opponents

_SEVERAL_TURNS = "its response has several turns, and the policy writes one"


class PairRules(NamedTuple):
    flip_rate: float = 0.0
    sft_weight: float = 0.0
    #: Whether the reference is the policy that sampled.
    moving_reference: bool = False


class PairwiseSettings(OnlineSettings):
    """Of an algorithm that makes pairs of a prompt's responses."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.online_dpo:OnlineDpo"

    @property
    def pair_rules(self) -> PairRules:
        return PairRules()

    @property
    def compares_within_groups(self) -> bool:
        return True


class PairLossSettings(PairwiseSettings):
    flip_rate: float = with_default(CdpoSettings, "flip_rate", 0.0)
    loss: Any = Field("dpo", description=PAIR_LOSS_HELP)
    loss_options: Options = Field(None, description=LOSS_OPTIONS_HELP)

    @model_validator(mode="after")
    def _labels_are_smoothed_once(self) -> Self:
        if self.loss in ("cdpo", "rdpo"):
            raise ValueError(f"`flip_rate` already smooths the labels here, so `loss` cannot be {self.loss}. Use dpo.")
        return self

    @property
    def pair_rules(self) -> PairRules:
        return PairRules(self.flip_rate)

    def bind_functions(self) -> dict[str, BoundFunction]:
        return {"loss": self.bind_pair_loss(Choice(PAIR_LOSSES, self.loss, self.loss_options))}


class OnlineDpoSettings(AdaptiveKlSettings, PairLossSettings):
    """DPO on the best and the worst of each prompt's fresh responses."""

    group_size: int = Field(2, ge=2, description="Responses sampled for each prompt.")
    beta: float = Field(0.1, gt=0, description=BETA_HELP)


class TrpaSettings(AdaptiveKlSettings, PairwiseSettings):
    """Trust Region Preference Approximation: every two responses with different rewards are a pair."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.online_dpo:Trpa"
    group_size: int = with_default(OnlineDpoSettings, "group_size", 16)
    beta: float = with_default(OnlineDpoSettings, "beta", 0.1)
    top_reward: float = Field(1.0, description="A winner with at least this reward is at the top level.")
    top_factor: float = Field(2.5, gt=0, description="Beta is this many times larger for a winner at the top level.")
    trust_weight: float = Field(0.001, ge=0, description="The weight of the KL from the policy that sampled.")

    @model_validator(mode="after")
    def _the_trust_region_is_used(self) -> Self:
        self.refuse_with_one_update("trust_weight")
        return self


class RoundSettings(OnlineSettings):
    """Of an algorithm that samples for many prompts at once, and then trains on them for many updates."""

    base_learning_rate: ClassVar[float] = PREFERENCE_LEARNING_RATE
    large_model_factor: ClassVar[float] = PREFERENCE_LARGE_MODEL_FACTOR
    rounds: int = Field(3, ge=1, description="Rounds, or fewer if prompts run out. Each is one step of the run.")
    reuse_prompts: bool = Field(False, description="Every round takes all the prompts, and not a part of its own.")
    batch_size: int = Field(16, ge=1, description="Prompts in one update, over all processes.")
    group_size: int = with_default(OnlineDpoSettings, "group_size", 4)
    save_every: int = Field(1, ge=0, description="Rounds between checkpoints. 0 turns them off.")

    def epoch_limit(self) -> float | None:
        return self.rounds if self.reuse_prompts else 1

    def rows_in_a_step(self, rows: int) -> int:
        return rows if self.reuse_prompts else math.ceil(rows / self.rounds)

    def minibatch_count(self, samples: int) -> int:
        return max(1, math.ceil(samples / self.batch_size))

    def default_eval_every(self, steps: int) -> int:
        return 1


class DpoRoundSettings(RoundSettings, PairLossSettings):
    """The settings of an algorithm that trains with a DPO loss in rounds."""

    #: Whether the data's own responses are trained on. They must then be of one turn, and so must the policy's.
    learns_from_data: ClassVar[bool] = False

    beta: float = with_default(OnlineDpoSettings, "beta", 0.1)
    moving_reference: bool = Field(True, description="A round's reference is the policy that it starts from.")
    eta: float = Field(0.0, ge=0, description="The weight of the SFT loss on the better response.")

    @property
    def pair_rules(self) -> PairRules:
        return PairRules(self.flip_rate, self.eta, self.moving_reference)

    @property
    def kl_penalty(self) -> KlPenalty:
        return KlPenalty(self.beta)

    @property
    def learns_from_reference(self) -> bool:
        return not self.moving_reference

    @model_validator(mode="after")
    def _has_one_turn(self) -> Self:
        if self.learns_from_data and self.has_episodes:
            raise ValueError(
                "this algorithm learns from the data's single turn, so it takes no `environment` or `tools`. "
                "Choose online-dpo."
            )
        return self

    def validate_row(self, row: Row) -> str | None:
        return _SEVERAL_TURNS if self.learns_from_data and not all(map(is_one_turn, row.responses)) else None


class IterativeDpoSettings(DpoRoundSettings, RewardRuleSettings):
    """Rounds of sampling, scoring and DPO, each against the last round's policy."""

    flip_rate: float = with_default(CdpoSettings, "flip_rate", 0.1)


class IterativeRpoSettings(IterativeDpoSettings):
    """Rounds of reasoning RPO: right answers against wrong ones, with an SFT loss on the right."""

    reuse_prompts: bool = with_default(IterativeDpoSettings, "reuse_prompts", True)
    group_size: int = with_default(IterativeDpoSettings, "group_size", 8)
    flip_rate: float = with_default(CdpoSettings, "flip_rate", 0.0)
    eta: float = with_default(IterativeDpoSettings, "eta", 1.0)


class RejectionSamplingSettings(RoundSettings, RewardRuleSettings):
    """Rounds of SFT on the best of each prompt's responses."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.rejection_sampling:RejectionSampling"
    base_learning_rate: ClassVar[float] = 1e-4
    large_model_factor: ClassVar[float] = 1.0
    group_size: int = with_default(RoundSettings, "group_size", 8)


class SpinSettings(DpoRoundSettings):
    """Self-play: rounds of DPO in which the data's response beats the policy's own."""

    trainer: ClassVar[str] = "rewardkit.alignment.online.online_dpo:SpinTrainer"
    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.online_dpo:Spin"
    needs_reward: ClassVar[bool] = False
    learns_from_data: ClassVar[bool] = True
    reward: Any = Field(None, description="Only measured. By default the overlap in words with the data's response.")
    reuse_prompts: bool = with_default(RoundSettings, "reuse_prompts", True)
    group_size: int = with_default(OnlineSettings, "group_size", 1)

    @property
    def compares_within_groups(self) -> bool:
        return False

    def validate_row(self, row: Row) -> str | None:
        if (response := row.best_response) is None:
            return "a response to learn from is needed, and not an undesirable one"
        return None if is_one_turn(response) else _SEVERAL_TURNS


class NashMdSettings(AdaptiveKlSettings, ClipSettings, OnlineSettings):
    """Nash mirror descent: win against a blend of the policy and its reference."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.policy_gradient:NashMd"
    reference_share: float = Field(0.5, ge=0, le=1, description="The reference's fraction of the opponent's logits.")

    @property
    def opponents(self) -> Opponents | None:
        return Opponents(self.reference_share)


class CgpoSettings(ClipSettings, PairwiseSettings):
    """Constrained Generative Policy Optimization: raise a reward among the responses that judges pass."""

    trainer: ClassVar[str] = "rewardkit.alignment.online.cgpo:CgpoTrainer"
    constraint: Several = Field(
        min_length=1, description="A judge that passes or fails a response. Repeat it for several."
    )
    optimizer: Literal["crpg", "codpo", "crraft"] = Field(
        "crpg", description="A policy gradient, online DPO, or SFT on the best response that passes."
    )
    group_size: int = with_default(OnlineSettings, "group_size", 4)
    kl_limit: float = Field(20.0, gt=0, description="A response whose log-ratio reaches this earns nothing.")
    beta: float = Field(0.1, gt=0, description="CODPO's KL weight.")
    eta: float = Field(0.2, ge=0, description="CODPO's weight of the SFT loss on the better response.")

    @model_validator(mode="after")
    def _fits_its_optimizer(self) -> Self:
        unused = ["kl_limit"] if self.optimizer == "codpo" else ["beta", "eta"]
        self.refuse_unused(unused + ["clip", "importance_cap"] * (self.optimizer != "crpg"), f"with {self.optimizer}")
        if self.optimizer == "codpo" and self.group_size < 2:
            raise ValueError("codpo makes pairs, so `group_size` must be at least 2.")
        return self

    @property
    def opponents(self) -> Opponents | None:
        """A reward is calibrated against the row's own response, or else against one by the reference."""
        return None if self.optimizer == "codpo" else Opponents(1.0, is_baseline=True)

    @property
    def pair_rules(self) -> PairRules:
        return PairRules(sft_weight=self.eta)

    @property
    def compares_within_groups(self) -> bool:
        return False

    def bind_functions(self) -> dict[str, BoundFunction]:
        return {"loss": BoundFunction(Choice(PAIR_LOSSES, "dpo"), self)}

"""The settings of the online methods that learn from who wins: pairs, rounds, Nash-MD, and CGPO's constraints."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.alignment.offline_settings import CdpoSettings
from rewardkit.alignment.settings import DpoSettings, OnlineSettings
from rewardkit.core.settings import Several, with_default
from rewardkit.core.types import is_one_turn
from rewardkit.preference.rows import Row


class UnscaledSettings(OnlineSettings):
    """Only a reward's order, or its gaps as log-odds, matter."""

    without: ClassVar[set[str]] = {"scale_rewards"}
    scale_rewards: bool = False


class OnlineDpoSettings(UnscaledSettings):
    """DPO on the best and the worst of each prompt's fresh responses."""

    without: ClassVar[set[str]] = UnscaledSettings.without | {"clip", "importance_cap"}
    group_size: int = Field(2, ge=2, description="Responses sampled for each prompt.")
    beta: float = with_default(DpoSettings, "beta", 0.1)
    flip_rate: float = with_default(CdpoSettings, "flip_rate", 0.0)


class TrpaSettings(OnlineDpoSettings):
    """Trust Region Preference Approximation: every two responses with different rewards are a pair."""

    without: ClassVar[set[str]] = OnlineDpoSettings.without | {"flip_rate"}
    group_size: int = with_default(OnlineDpoSettings, "group_size", 16)
    top_reward: float = Field(1.0, description="A winner with at least this reward is at the top level.")
    top_factor: float = Field(2.5, gt=0, description="Beta is this many times larger for such a winner.")
    trust_weight: float = Field(0.001, ge=0, description="The weight of the KL from the policy that sampled.")


class IterativeDpoSettings(OnlineDpoSettings):
    """Rounds of sampling, scoring and DPO, each against the last round's policy."""

    without: ClassVar[set[str]] = OnlineDpoSettings.without | {"minibatches", "epochs", "kl_target", "kl_horizon"}
    base_learning_rate: ClassVar[float] = DpoSettings.base_learning_rate
    rounds: int = Field(3, ge=1, description="Rounds, or fewer if prompts run out. Each is one step of the run.")
    reuse_prompts: bool = Field(False, description="Every round takes all the prompts, and not its own share.")
    moving_reference: bool = Field(True, description="A round's reference is the policy that it starts from.")
    batch_size: int = Field(16, ge=1, description="Prompts in one update, over all processes.")
    group_size: int = with_default(OnlineDpoSettings, "group_size", 4)
    flip_rate: float = with_default(CdpoSettings, "flip_rate", 0.1)
    eta: float = Field(0.0, ge=0, description="The weight of imitating the better response.")
    save_every: int = Field(1, ge=0, description="Rounds between checkpoints. 0 turns them off.")

    @model_validator(mode="after")
    def _count_rounds(self) -> Self:
        self.epochs = self.rounds if self.reuse_prompts else 1
        return self

    @property
    def learns_from_reference(self) -> bool:
        return not self.moving_reference

    @property
    def updates_once(self) -> bool:
        return False

    def rows_in_a_step(self, rows: int) -> int:
        return rows if self.reuse_prompts else math.ceil(rows / self.rounds)

    def updates_in_a_pass(self, units: int) -> int:
        return max(1, math.ceil(units / self.batch_size))

    def usual_eval_every(self, steps: int) -> int:
        return 1


class IterativeRpoSettings(IterativeDpoSettings):
    """Rounds of reasoning RPO: right answers against wrong ones, and imitation of the right."""

    reuse_prompts: bool = with_default(IterativeDpoSettings, "reuse_prompts", True)
    group_size: int = with_default(IterativeDpoSettings, "group_size", 8)
    flip_rate: float = with_default(CdpoSettings, "flip_rate", 0.0)
    eta: float = with_default(IterativeDpoSettings, "eta", 1.0)


class RejectionSamplingSettings(IterativeDpoSettings):
    """Rounds of imitating the best of each prompt's responses."""

    without: ClassVar[set[str]] = IterativeDpoSettings.without | {"beta", "flip_rate", "eta", "moving_reference"}
    base_learning_rate: ClassVar[float] = 1e-4
    group_size: int = with_default(IterativeDpoSettings, "group_size", 8)


class SpinSettings(IterativeDpoSettings):
    """Self-play: rounds of DPO in which the data's response beats the policy's own."""

    without: ClassVar[set[str]] = IterativeDpoSettings.without | {
        "cut_off_penalty",
        "doubt_weight",
        "response_faults",
        "mask_truncated",
    }
    reward: Any = Field(None, description="Only measured. By default the overlap in words with the data's response.")
    reuse_prompts: bool = with_default(IterativeDpoSettings, "reuse_prompts", True)
    group_size: int = with_default(OnlineSettings, "group_size", 1)
    flip_rate: float = with_default(CdpoSettings, "flip_rate", 0.0)

    def validate_row(self, row: Row) -> str | None:
        if (response := row.best_response) is None:
            return "a response to learn from is needed, and not a disliked one"
        return None if is_one_turn(response) else "its response has several turns, and the policy writes one"


class NashMdSettings(UnscaledSettings):
    """Nash mirror descent: win against a blend of the policy and its reference."""

    reference_share: float = Field(0.5, ge=0, le=1, description="The reference's share of the opponent's logits.")


class CgpoSettings(UnscaledSettings):
    """Constrained Generative Policy Optimization: raise a reward among the responses that judges pass."""

    without: ClassVar[set[str]] = UnscaledSettings.without | {"kl_target", "kl_horizon"}
    constraint: Several = Field(
        min_length=1, description="A judge that passes or fails a response. Repeat it for several."
    )
    optimizer: Literal["crpg", "codpo", "crraft"] = Field(
        "crpg", description="A policy gradient, online DPO, or imitation of the best response that passes."
    )
    group_size: int = with_default(OnlineSettings, "group_size", 4)
    kl_limit: float = Field(20.0, gt=0, description="A response whose log-ratio reaches this earns nothing.")
    beta: float = Field(0.1, gt=0, description="CODPO's KL weight.")
    eta: float = Field(0.2, ge=0, description="CODPO's weight of imitating the better response.")

    @model_validator(mode="after")
    def _fits_its_optimizer(self) -> Self:
        unused = ["kl_limit"] if self.optimizer == "codpo" else ["beta", "eta"]
        self.refuse_unused(unused + ["clip", "importance_cap"] * (self.optimizer != "crpg"), f"with {self.optimizer}")
        if self.optimizer == "codpo" and self.group_size < 2:
            raise ValueError("codpo makes pairs, so `group_size` must be at least 2.")
        return self

"""The settings of the offline algorithms."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.alignment.plugins import PAIR_LOSSES, BoundFunction, Choice
from rewardkit.alignment.settings import BETA_HELP, LOSS_OPTIONS_HELP, PAIR_LOSS_HELP, PolicySettings
from rewardkit.core.loading.imports import import_ours
from rewardkit.core.settings import Options, PathText
from rewardkit.core.steps import BLANK_LINE
from rewardkit.engine.settings import EpochSettings, RunSettings, Saving, TrainSettings, TruncationSettings
from rewardkit.preference.rows import Row
from rewardkit.reward_models.process.settings import Separator

PREFERENCE_LEARNING_RATE = 1e-5
PREFERENCE_LARGE_MODEL_FACTOR = 0.5
NEEDS_REWARDS = "rewards are needed, from chosen_score and rejected_score, from `scores`, or from --reward"
#: (beta, eta), as each variant's authors set them.
RPO_DEFAULTS = {
    "regularized": (0.5, 0.2),
    "regularized-sum": (0.01, 0.005),
    "reasoning": (0.1, 1.0),
    "reward-aware": (0.2, 1.0),
}


class OfflineSettings(PolicySettings, TruncationSettings, EpochSettings, RunSettings):
    """The settings that all offline algorithms share."""

    trainer: ClassVar[str] = "rewardkit.alignment.offline.trainer:OfflineTrainer"
    base_learning_rate: ClassVar[float] = PREFERENCE_LEARNING_RATE
    large_model_factor: ClassVar[float] = PREFERENCE_LARGE_MODEL_FACTOR
    #: Whether the loss needs a reference model's log-probs.
    uses_reference: ClassVar[bool] = False
    #: Whether only the differences between the rewards of a row's responses matter.
    compares_responses: ClassVar[bool] = True
    reward: Any = Field(
        None, description="A reward that decides which response is better, in place of the data's labels."
    )
    whole_text: bool = Field(
        False,
        description="Learn all that the chat template writes after the prompt, as TRL does. By default only what the "
        "policy would sample is learnt: not a tool's result, or a newline after the stop token.",
    )

    def validate_row(self, row: Row) -> str | None:
        if len(row.responses) < 2:
            return "two responses are needed, such as chosen and rejected"
        if not row.has_preference and self.reward is None:
            return "their order is needed, from a label or from --reward"
        return None

    @property
    def reference_cache_folder(self) -> str | None:
        return None

    @property
    def holds_reference(self) -> bool:
        return self.uses_reference and not self.lora_rank and not self.reference_cache_folder

    @property
    def sampling_engine(self) -> str | None:
        return "local" if self.report_samples else None

    def optional_sampling(self) -> Saving | None:
        return Saving("--report-samples 0", {"report_samples": 0}) if self.report_samples else None

    def memory_savings(self) -> list[Saving]:
        sampling = self.optional_sampling() if "report_samples" in self.model_fields_set else None
        return ([sampling] if sampling else []) + super().memory_savings()

    def memory_advice(self) -> list[str]:
        gathers_to_sample = self.report_samples > 0 and self.strategy in ("fsdp", "zero3")
        return ["--report-samples 0"] * gathers_to_sample + super().memory_advice()


class SftSettings(OfflineSettings):
    """Supervised fine-tuning on each row's best response."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.offline.algorithm:Sft"
    base_learning_rate: ClassVar[float] = 1e-4
    large_model_factor: ClassVar[float] = 1.0
    default_router_aux_loss_coef: ClassVar[float] = TrainSettings.default_router_aux_loss_coef
    all_turns: bool = Field(False, description="Learn the assistant's turns in the prompt too, as in a whole dialogue.")
    prompt_loss: bool = Field(False, description="Learn every token of the conversation, the user's included.")

    @model_validator(mode="after")
    def _one_choice_of_tokens(self) -> Self:
        if self.prompt_loss:
            self.refuse_unused(["all_turns", "whole_text", "max_prompt_length"], "with `prompt_loss`")
        elif self.all_turns and self.whole_text:
            raise ValueError("`whole_text` with `all_turns` would learn the user's later turns. Use `prompt_loss`.")
        return self

    def validate_row(self, row: Row) -> str | None:
        if not row.responses:
            return "a response is needed"
        return None if len(row.responses) == 1 and self.reward is None else super().validate_row(row)


class PairSettings(OfflineSettings):
    """Of an algorithm that is one loss on pairs."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.offline.algorithm:PairAlgorithm"
    #: A function in `alignment/losses.py`.
    loss_name: ClassVar[str]
    beta: float = Field(0.1, gt=0, description=BETA_HELP)

    def bind_functions(self) -> dict[str, BoundFunction]:
        loss = import_ours(f"rewardkit.alignment.losses:{self.loss_name}")
        return {"loss": BoundFunction(Choice(PAIR_LOSSES, loss), self)}


class ReferencePairSettings(PairSettings):
    uses_reference: ClassVar[bool] = True
    reference_cache: PathText | None = Field(
        None,
        description="A folder in which to keep the reference's log-probs, so that it needs no copy or second pass.",
    )

    @property
    def reference_cache_folder(self) -> str | None:
        return self.reference_cache

    def memory_advice(self) -> list[str]:
        return ["--reference-cache"] * self.holds_reference + super().memory_advice()


class DpoSettings(ReferencePairSettings):
    """Direct Preference Optimization, or another loss on pairs."""

    loss: Any = Field("dpo", description=PAIR_LOSS_HELP)
    loss_options: Options = Field(None, description=LOSS_OPTIONS_HELP)

    def bind_functions(self) -> dict[str, BoundFunction]:
        return {"loss": self.bind_pair_loss(Choice(PAIR_LOSSES, self.loss, self.loss_options))}


class RpoSettings(ReferencePairSettings):
    """Regularized, reasoning or reward-aware preference optimisation."""

    loss_name: ClassVar[str] = "rpo"
    variant: Literal["regularized", "regularized-sum", "reasoning", "reward-aware"] = Field(
        "regularized", description="Which of the methods that are called RPO."
    )
    beta: float = Field(None, gt=0, description="The KL weight. By default the variant's own.")  # type: ignore[assignment]
    eta: float | None = Field(
        None,
        ge=0,
        description="The weight of the SFT loss, or the scale of the reward margin. By default the variant's own.",
    )
    distance: Literal["squared", "backward-kl", "forward-kl"] | None = Field(
        None, description="How reward-aware RPO compares the implicit margin with the true one. By default backward-kl."
    )

    @model_validator(mode="after")
    def _fill_in_the_variant(self) -> Self:
        if self.variant == "reward-aware":
            self.distance = self.distance or "backward-kl"
        else:
            self.refuse_unused(["distance"], "unless `variant` is reward-aware")
        beta, eta = RPO_DEFAULTS[self.variant]
        self.beta = self.beta or beta
        self.eta = eta if self.eta is None else self.eta
        return self

    def validate_row(self, row: Row) -> str | None:
        if self.variant == "reward-aware" and row.scores is None and self.reward is None:
            return "reward-aware RPO needs rewards, from chosen_score and rejected_score or from --reward"
        return super().validate_row(row)


class IpoSettings(ReferencePairSettings):
    """Identity Preference Optimization: a squared loss that stops at a fixed margin."""

    loss_name: ClassVar[str] = "ipo"
    per_token: bool = Field(True, description="Divide each response's log-ratio by its length, as TRL does.")


class CdpoSettings(ReferencePairSettings):
    """Conservative DPO, for labels of which some are flipped."""

    loss_name: ClassVar[str] = "cdpo"
    flip_rate: float = Field(0.1, ge=0, lt=0.5, description="The fraction of labels that are thought to be flipped.")


class RdpoSettings(CdpoSettings):
    """Robust DPO: on flipped labels, its mean is DPO's loss on the true ones."""

    loss_name: ClassVar[str] = "rdpo"


class HingeSettings(ReferencePairSettings):
    """A hinge loss on DPO's margin, as in SLiC."""

    loss_name: ClassVar[str] = "hinge"


class SimpoSettings(PairSettings):
    """Simple Preference Optimization, with no reference."""

    loss_name: ClassVar[str] = "simpo"
    beta: float = Field(2.0, gt=0, description="The scale of the margin in mean log-prob.")
    gamma: float = Field(0.5, ge=0, description="The margin by which the chosen response should lead.")


class OrpoSettings(OfflineSettings):
    """Odds Ratio Preference Optimization: SFT and a preference loss in one, with no reference."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.offline.orpo:Orpo"
    base_learning_rate: ClassVar[float] = 3e-5
    large_model_factor: ClassVar[float] = 1.0
    beta: float = Field(0.1, gt=0, description="The weight of the odds-ratio loss, which the paper calls lambda.")
    prompt_loss: bool = Field(False, description="Take the SFT loss on the prompt too, as TRL does.")

    @model_validator(mode="after")
    def _one_choice_of_tokens(self) -> Self:
        if self.prompt_loss:
            self.refuse_unused(["whole_text"], "with `prompt_loss`")
        return self


class ApoSettings(ReferencePairSettings):
    """Anchored Preference Optimization, which says where each response's likelihood should go."""

    loss_name: ClassVar[str] = "apo"
    variant: Literal["zero", "down"] = Field(
        "zero", description="zero raises the chosen response; down lowers both, for data worse than the model."
    )


class ScoredPairSettings(ReferencePairSettings):
    def validate_row(self, row: Row) -> str | None:
        return NEEDS_REWARDS if row.scores is None and self.reward is None else super().validate_row(row)


class MmDpoSettings(ScoredPairSettings):
    """DPO whose beta grows with a pair's margin in reward."""

    loss_name: ClassVar[str] = "mm_dpo"
    beta_range: float = Field(0.5, ge=0, description="w in MM-DPO's beta scaling, 1 + w (1 - exp(-k margin)).")
    gap_rate: float = Field(0.5, gt=0, description="k in MM-DPO's beta scaling, 1 + w (1 - exp(-k margin)).")
    eta: float = Field(0.0, ge=0, description="The weight of the SFT loss on the chosen response.")


class CopgSettings(ScoredPairSettings):
    """Contrastive Policy Gradient, on any two responses with rewards."""

    loss_name: ClassVar[str] = "copg"


class KtoSettings(OfflineSettings):
    """Kahneman-Tversky Optimization, on binary feedback."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.offline.unpaired:Kto"
    uses_reference: ClassVar[bool] = True
    beta: float = Field(0.1, gt=0, description=BETA_HELP)
    liked_weight: float = Field(1.0, gt=0, description="The weight of a desirable response.")
    disliked_weight: float = Field(1.0, gt=0, description="The weight of an undesirable response.")

    @model_validator(mode="after")
    def _responses_can_be_swapped(self) -> Self:
        if self.batch_size < 2:
            raise ValueError("KTO finds its KL by swapping a step's responses, so `batch_size` must be at least 2.")
        return self

    def validate_row(self, row: Row) -> str | None:
        return None if row.kind == "thumb" and self.reward is None else super().validate_row(row)


class ProSettings(OfflineSettings):
    """Preference Ranking Optimization, on whole rankings, with no reference."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.offline.unpaired:Pro"
    eta: float = Field(
        0.05, ge=0, description="The weight of the SFT loss on the best response, times (responses - 1) squared."
    )


class ALolSettings(OfflineSettings):
    """Advantage-Leftover Lunch: SFT, weighted by how far each response's reward beats the usual one."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.offline.unpaired:ALol"
    uses_reference: ClassVar[bool] = True
    clip: float = Field(
        0.9, gt=0, le=1, description="A response's importance weight, policy over reference, stays this near to 1."
    )

    def validate_row(self, row: Row) -> str | None:
        if row.scores is None and self.reward is None:
            return NEEDS_REWARDS
        return None if len(row.responses) == 1 and self.reward is None else super().validate_row(row)


class ValueSettings(OfflineSettings):
    """Of an algorithm that trains a value head beside the policy. Give it a `ValueAlgorithm` as `algorithm_class`."""

    trainer: ClassVar[str] = "rewardkit.alignment.offline.value:ValueTrainer"
    compares_responses: ClassVar[bool] = False
    #: Whether the head's output goes through a sigmoid, in the loss and in the saved reward.
    values_are_probabilities: ClassVar[bool] = False
    critic: Any = Field(
        "shared",
        description="Where the value head sits: shared (on the policy), policy (on a copy of it) or a model's path.",
    )
    critic_learning_rate: float | None = Field(
        None, gt=0, description="The critic's learning rate. By default the policy's, or more for a bare head."
    )
    separator: Separator = Field(
        BLANK_LINE,
        description="A regular expression, at which a response is split into steps, unless its row has some.",
    )

    @model_validator(mode="after")
    def _reads_whole_responses(self) -> Self:
        unused = ["whole_text", "truncation", "max_prompt_length"]
        self.refuse_unused(unused, "with a value head, which reads a response as it was sampled, and all of it")
        return self

    def validate_row(self, row: Row) -> str | None:
        return None if row.responses else "a response is needed"

"""The settings that every trainer has. This file must stay free of torch, for the sake of `--help`."""

import math
from datetime import date
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import PathText, Settings
from rewardkit.engine.loop_settings import FREE_LOOP_SETTINGS, LoopSettings
from rewardkit.engine.model_settings import ModelSettings
from rewardkit.engine.optimizer_settings import OptimizerSettings
from rewardkit.engine.templates.options import FIXED_DATE
from rewardkit.engine.templates.settings import TemplateSettings
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import READING_SETTINGS, DataSettings

Precision = Literal["auto", "fp32", "bf16"]
Schedule = Literal["constant", "linear", "cosine", "inverse-sqrt"]
Truncation = Literal["prompt-first", "end", "drop"]
SHORTEST_LIMIT = 8
DEFAULT_MAX_LENGTH = 8192
FORMAT_1_MAX_LENGTH = 2048
LONGEST_WITH_REASONING = 32768
LONGEST_FOR_REWARDS = 8192
NEW_TOKENS = 128
NEW_TOKENS_IN_A_CHAT = 512
NEW_TOKENS_WITH_REASONING = 8192
SMALL_MODEL = 1e8
#: Above this many weights, default learning rates move from what suits our own runs towards the published recipes.
LARGE_MODEL = 4e8
MAX_LENGTH_HELP = (
    f"Tokens in a prompt and one response. By default the model's context, up to {DEFAULT_MAX_LENGTH:,}, "
    f"or {LONGEST_WITH_REASONING:,} if its chat template has reasoning."
)
NEW_TOKENS_HELP = (
    f"The longest response. By default {NEW_TOKENS_IN_A_CHAT}, or {NEW_TOKENS_WITH_REASONING:,} if the chat template "
    f"has reasoning, or {NEW_TOKENS} with no template; at most half of --max-length."
)
PUSH_HELP = "Upload the model and its card to this owner/name on the hub. A new repository is private."


class Saving(NamedTuple):
    """A way to need less memory that leaves the result as it is."""

    flag: str
    changes: dict[str, Any]
    needs_gpu: bool = False
    needs_frozen_model: bool = False


class TrainSettings(LoopSettings, OptimizerSettings, ModelSettings, TemplateSettings, DataSettings):
    #: The `Trainer` class, or its module:name. Ours are only named, as they need torch.
    trainer: ClassVar[Any]
    #: The default learning rate for a model of up to 100 million weights.
    base_learning_rate: ClassVar[float] = 5e-5
    #: The fraction of the scaled base rate that the published recipes use for models of billions of weights.
    large_model_factor: ClassVar[float] = 1.0
    default_router_aux_loss_coef: ClassVar[float] = 0.001
    #: These change nothing in the result but its rounding, so they may differ when a run is resumed.
    free_on_resume: ClassVar[set[str]] = {
        *("output", "overwrite", "push_to_hub"),
        *FREE_LOOP_SETTINGS,
        *("strategy", "shard_group_size", "micro_batch_tokens", "activation_checkpointing", "device_memory"),
        *("offload_optimizer", "offload_frozen", "reference_cache", "token_cache"),
        *("dry_run", "plan_processes", "plan_device"),
        *READING_SETTINGS,
    }
    #: Settings that format 1 of run.yaml lacked, each with the value that gives a run of that format its behaviour.
    format_1_defaults: ClassVar[dict[str, Any]] = {"template_date": FIXED_DATE, "router_aux_loss_coef": 0.0}

    output: PathText = Field(description="The folder for the run. The same command again resumes an unfinished one.")
    overwrite: bool = Field(False, description="Replace a run that is already in the folder.")
    max_steps: int | None = Field(None, ge=1, description="Stop after this many steps.")
    batch_size: int = Field(16, ge=1, description="Pairs, responses or prompts in one step, over all processes.")
    learning_rate: float | None = Field(
        None, ge=0, description="The peak learning rate. By default it follows from the method and model size."
    )
    schedule: Schedule = Field("linear", description="How the learning rate falls after its warm-up.")
    warmup_steps: int | None = Field(None, ge=0, description="Learning-rate warm-up steps. By default 5% of the run.")
    warmup_ratio: float | None = Field(
        None, ge=0, le=1, description="The warm-up as a fraction of the run, in place of --warmup-steps."
    )
    warmup_from_zero: bool = Field(
        False, description="Give the first step of a warm-up the rate 0, as transformers does. It then learns nothing."
    )
    min_rate_ratio: float = Field(
        0.0, ge=0, le=1, description="The fraction of the peak learning rate at which a linear or cosine schedule ends."
    )
    router_aux_loss_coef: float | None = Field(
        None,
        ge=0,
        description="The weight of the MoE load-balancing loss. By default 0.001 in train-rm and sft, else 0.",
    )
    max_length: int | None = Field(None, ge=SHORTEST_LIMIT, description=MAX_LENGTH_HELP)
    chat_template: bool = Field(True, description="Use the tokenizer's chat template, if it has one.")
    template_date: date | None = Field(None, description="The date that a chat template prints. By default today's.")
    precision: Precision = Field("auto", description="The compute dtype. auto is bf16 on a GPU that has it.")
    shared_prefix: bool = Field(
        True, description="Compute a prompt once for all its responses, if the model allows it."
    )
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="Tokens in a micro-batch; by default what fits. Without dropout, it changes no result."
    )
    strategy: Literal["auto", "ddp", "fsdp", "zero2", "zero3"] = Field(
        "auto", description="How several processes share the work. auto is the launcher's choice, or else what fits."
    )
    shard_group_size: int | None = Field(
        None,
        ge=1,
        description="With FSDP, the processes that share one copy of a model, such as those of a node (HSDP). "
        "It must divide the process count. By default all of them; --strategy auto tries one node's first.",
    )
    activation_checkpointing: bool = Field(
        False, description="Save memory by recomputing activations. By default on only if the run needs it."
    )
    device_memory: float | None = Field(
        None, gt=0, description="GiB that each process may plan to use. By default what its device has free."
    )
    offload_optimizer: bool = Field(False, description="Keep the optimiser's state in the host's memory.")
    token_cache: PathText | None = Field(
        None,
        description="A folder in which tokenised data is kept between runs. "
        "By default it is kept only until the run is finished.",
    )
    dry_run: bool = Field(
        False, description="Check data and settings, estimate memory and count calls. Loads no weights."
    )
    shuffle: bool = Field(True, description="Take rows in a new random order in each epoch.")
    seed: int = Field(0, ge=0, description="The seed of new weights, data order and sampling.")

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.strategy not in ("auto", "fsdp"):
            self.refuse_unused(["shard_group_size"], f"with strategy {self.strategy}")
        if self.warmup_ratio is not None:
            self.refuse_unused(["warmup_steps"], "beside `warmup_ratio`")
        if self.min_rate_ratio and self.schedule not in ("linear", "cosine"):
            self.refuse_unused(["min_rate_ratio"], f"with the schedule {self.schedule}")
        return self

    @property
    def reads_reasoning(self) -> bool | None:
        """Whether an outcome reward model is shown a response's reasoning. None for any other model."""
        return None

    def take_format_1_defaults(self) -> None:
        """Apply `format_1_defaults`. They do not count as given, so they are not handed on to a stage."""
        vars(self).update(
            {name: value for name, value in self.format_1_defaults.items() if name not in self.model_fields_set}
        )

    @property
    def offloads_frozen(self) -> bool:
        """Whether the models that are not trained wait in the host's memory."""
        return False

    @property
    def holds_reference(self) -> bool:
        """Whether the run needs a second copy of the model, as its reference."""
        return False

    @property
    def sampling_engine(self) -> str | None:
        """The generator that samples any responses. None if sampling is turned off."""
        return "local"

    def optional_sampling(self) -> Saving | None:
        """How to turn off sampling that only a report needs. Unless it was asked for, a run does so to fit."""
        return None

    def memory_savings(self) -> list[Saving]:
        """The savings that a subclass's settings offer, and that are not yet in use."""
        return []

    def memory_advice(self) -> list[str]:
        """The flags of a subclass that may help after running out of memory."""
        return []

    def validate_row(self, row: Row) -> str | None:
        """What a row lacks for this training, if anything. Every row has a prompt."""
        return None

    def epoch_limit(self) -> float | None:
        """The most passes over the data. None leaves it to `max_steps`."""
        return 1

    def rows_in_a_step(self, rows: int) -> int:
        return self.batch_size

    def default_eval_every(self, steps: int) -> int:
        return max(math.ceil(steps / 4), 10)

    def learning_rate_for(self, weights: int) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        factor = min(1.0, max(self.large_model_factor, LARGE_MODEL / weights))
        return self.scaled_learning_rate(factor * self.base_learning_rate, weights)

    def scaled_learning_rate(self, base: float, weights: int) -> float:
        """base * min(1, sqrt(100M / weights)), and ten times that with LoRA."""
        rate = base * min(1.0, (SMALL_MODEL / weights) ** 0.5) * (10 if self.lora_rank else 1)
        return float(f"{rate:.2g}")


#: The size of DeepSpeed's communication buckets. Its default is ten times this, whatever the model's size.
BUCKET_WEIGHTS = 50_000_000


class EpochSettings(TrainSettings):
    """The settings of a run that may take any number of passes over its data."""

    epochs: float | None = Field(None, gt=0, description="Stop after this many passes. One, without --max-steps.")

    def epoch_limit(self) -> float | None:
        return self.epochs or (None if self.max_steps else 1)


class TruncationSettings(Settings):
    """For a trainer whose responses come from the data."""

    truncation: Truncation = Field(
        "prompt-first",
        description="What a row over --max-length loses: the start of its prompt, down to half the limit, and then the "
        "end of its responses (prompt-first); only its end, as in TRL's DPO and SFT (end); or its place (drop).",
    )
    max_prompt_length: int | None = Field(None, ge=1, description="Keep only the last this many tokens of a prompt.")


class RunSettings(TrainSettings):
    """The settings of a command that trains a model itself, and not through other commands."""

    plan_processes: int | None = Field(None, ge=1, description="In a dry run, estimate for this many processes.")
    plan_device: Literal["cpu", "cuda"] | None = Field(None, description="In a dry run, estimate for this device.")
    push_to_hub: str | None = Field(None, description=PUSH_HELP)

    @model_validator(mode="after")
    def _plans_only_in_a_dry_run(self) -> Self:
        if not self.dry_run:
            self.refuse_unused(["plan_processes", "plan_device"], "without `dry_run`")
        return self

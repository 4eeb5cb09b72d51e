"""What the trainers share before their first step."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, first_line
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward
from rewardkit.engine.artifacts import trained_prompts
from rewardkit.engine.artifacts.model_folder import write_manifest
from rewardkit.engine.artifacts.run_folder import RunFolder
from rewardkit.engine.artifacts.staging import staged
from rewardkit.engine.distributed.context import DistributedContext, resolve_precision
from rewardkit.engine.distributed.placement import Placement, placing_rewards
from rewardkit.engine.distributed.strategies import Strategy, open_strategy
from rewardkit.engine.evaluation_sets import PooledSets, rows_by_set
from rewardkit.engine.models.export import save_adapter, save_heads, save_model
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import Network
from rewardkit.engine.settings import FORMAT_1_MAX_LENGTH, RunSettings, TrainSettings
from rewardkit.engine.templates.options import TemplateOptions
from rewardkit.engine.training.adapters import adapt
from rewardkit.engine.training.memory import planning
from rewardkit.engine.training.memory.estimate import RunFootprint
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.shared_tokens import Encoder, SharedTokens
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row

T = TypeVar("T")


def read_as_in_run(source: ModelSource, settings: TrainSettings, folder: RunFolder, today: date) -> int:
    """Give a model the run's template, and return its `max_length`. A resumed run keeps what it began with."""
    source.use_template(settings)
    template_date = date.fromisoformat(str(settings.template_date or folder.earlier_setting("template_date") or today))
    source.template_options = TemplateOptions(source.template_options.kwargs, template_date, settings.reads_reasoning)
    default = FORMAT_1_MAX_LENGTH if folder.began_in_format == 1 else None
    return source.max_length(settings.max_length or folder.earlier_setting("max_length"), default)


class Setup:
    """The checked rows of a run, and the choices that follow from its model. No weights are loaded yet."""

    def __init__(
        self,
        settings: RunSettings,
        rows: DiskDataset[Row],
        held_out: DiskDataset[Row],
        drop_counts: DropCounts,
        folder: RunFolder,
        set_of_source: Mapping[str, str] | None = None,
    ) -> None:
        """`set_of_source` names the evaluation set of each `Row.source`, if there are several."""
        self.folder = folder
        self.settings = settings
        self.rows = rows
        self.held_out = held_out
        self.set_of_source = set_of_source or {}
        #: What `encode_held_out` made, if there are several evaluation sets.
        self.pooled_sets: PooledSets[Any] | None = None
        self.drop_counts = drop_counts
        self.held_out_drop_counts = DropCounts("held-out ", settings.skip_bad_rows)
        self.source = ModelSource.of(settings, folder.earlier_setting("revision"))
        self.distributed = DistributedContext()
        self.max_length = read_as_in_run(self.source, settings, folder, self.distributed.broadcast(date.today()))
        self.template_date = self.source.template_options.today.isoformat()
        self.processes = settings.plan_processes or self.distributed.size
        self.device = torch.device(settings.plan_device or self.distributed.device)
        self.precision = resolve_precision(settings.precision, self.device)
        self.chat_template = self.source.uses_chat_template(settings)
        self.lora_alpha = settings.lora_alpha or (settings.lora_rank and 2.0 * settings.lora_rank)
        #: The values chosen for settings that were left open.
        self.automatic: dict[str, Any] = {
            name: getattr(self, name)
            for name in ("max_length", "precision", "chat_template", "template_date", "lora_alpha")
        }
        self.automatic["revision"] = self.source.commit or settings.revision
        self.paths: dict[str, str] = {}
        #: These two are set by `plan_memory`.
        self.token_limit: int | None = None
        self.memory: dict[str, Any] = {}
        #: Closed when the run ends, however it ends.
        self.resources = ExitStack()
        self.is_for_second_model = False

    @cached_property
    def strategy(self) -> Strategy:
        settings = self.settings
        strategy = open_strategy(settings.strategy, self.distributed, self.precision, settings.shard_group_size)
        return self.resources.enter_context(closing(strategy))

    @cached_property
    def placement(self) -> Placement:
        settings = self.settings
        offload = settings.offloads_frozen
        return Placement(self.device, self.strategy, offload, settings.load_in_4bit, settings.activation_checkpointing)

    @cached_property
    def tokens(self) -> SharedTokens:
        return SharedTokens(self.settings, self.folder, self.distributed)

    def encode(self, encoder: Encoder[T], rows: DiskDataset[Row] | None = None) -> DiskDataset[T]:
        """The training samples that `encoder(rows, drop_counts)` yields, of which there must be some.

        Every process calls this. They share the tokenising, and it is cached. `encoder` may be called twice.
        """
        samples = self.tokens.encode(encoder, self.rows if rows is None else rows, self.drop_counts)
        if not len(samples):
            reasons = "; ".join(self.drop_counts.lines())
            raise InputError(f"nothing is left to train on: {reasons}. Mend the rows, or raise --max-length.")
        return samples

    def encode_held_out(self, encoder: Encoder[T], rows: DiskDataset[Row] | None = None) -> DiskDataset[T]:
        rows = self.held_out if rows is None else rows
        if not self.set_of_source:
            return self.tokens.encode(encoder, rows, self.held_out_drop_counts)
        encoded = {
            name: self.tokens.encode(encoder, set_rows, self.held_out_drop_counts)
            for name, set_rows in rows_by_set(rows, self.set_of_source).items()
        }
        for name in (name for name, samples in encoded.items() if not len(samples)):
            log.warning(f"the evaluation set {name} has no figures, as none of its rows is left")
        self.pooled_sets = PooledSets({name: samples for name, samples in encoded.items() if len(samples)})
        return self.pooled_sets

    def save_tokens(self) -> None:
        """Every process calls this once the run has begun. It frees the cache's memory."""
        self.tokens.save()
        del self.tokens

    def plan_memory(self, requirements: MemoryRequirements) -> None:
        """Choose values for the memory settings that were left open."""
        settings = self.settings
        node_size = planning.node_size(settings, self.distributed, self.device)
        try:
            footprint = RunFootprint(requirements, settings, self.precision, self.device.type, node_size)
        except InputError:
            raise
        except (AttributeError, ValueError) as error:
            if settings.dry_run:
                raise InputError(
                    f"the memory of this kind of model cannot be estimated ({first_line(error)})."
                ) from error
            log.warning(
                f"no memory is planned, as that of this kind of model cannot be estimated ({first_line(error)})"
            )
            vars(settings)["strategy"] = "ddp" if settings.strategy == "auto" else settings.strategy
            return
        memory = min(self.distributed.gather(planning.device_memory(settings, self.device)))
        plan = planning.choose(footprint, settings, self.processes, memory)
        cures = planning.cures(footprint, settings, self.processes, memory) if plan.peak > memory else []
        # A reward that ordered the data was placed before these choices.
        vars(self).pop("strategy", None)
        vars(self).pop("placement", None)
        vars(settings).update(plan.choices)
        self.token_limit = plan.token_limit
        choices = {**plan.choices, "splits": plan.token_limit < footprint.largest_sample}
        self.memory = plan.memory | {"device_bytes": round(memory), "choices": choices, "cures": cures}

    def open(self, model: Any, tokenizer: Any = None) -> ModelSource:
        return ModelSource(model, tokenizer, self.settings.trust_remote_code)

    def why_not_alike(self, source: ModelSource) -> str | None:
        """Why a model cannot read the policy's own tokens."""
        if not source.is_decoder:
            return "it is not a decoder"
        if not self.source.tokenizer.get_vocab().items() <= source.tokenizer.get_vocab().items():
            return "its vocabulary is not the policy's"
        return None if source.context >= self.max_length else f"it reads only {source.context} tokens"

    def open_alike(self, model: Any, role: str) -> ModelSource:
        """A language model that reads the policy's own tokens, and has a logit for each of the policy's."""
        source = self.open(model, self.source.tokenizer if isinstance(model, torch.nn.Module) else None)
        reason = "it is a classifier" if source.is_classifier else self.why_not_alike(source)
        if not reason and source.config.get_text_config().vocab_size < self.source.config.get_text_config().vocab_size:
            reason = "it has fewer logits than the policy"
        if reason:
            raise InputError(
                f"`{source.name}` cannot be {role}: {reason}. Give a language model of the policy's family."
            )
        return source

    def for_second_model(self, source: ModelSource, max_length: int) -> "Setup":
        """The same run, whose `ready`, `save` and `manifest` are for another trained model. Call it while loading."""
        other = copy(self)
        other.strategy = self.strategy
        other.placement = self.placement
        other.source = source
        other.max_length = max_length
        other.chat_template = self.chat_template if source is self.source else source.uses_chat_template(self.settings)
        other.is_for_second_model = True
        return other

    def ready(self, role: str, network: Network, is_decoder: bool = True, fully_trained: Sequence[str] = ()) -> None:
        """Give a network its LoRA adapters, its device and its forward mode."""
        adapt(
            network, self.settings, self.source, fully_trained, is_second=self.is_for_second_model or role == "critic"
        )
        network.budget_override = self.settings.micro_batch_tokens
        network.limit_override = self.token_limit
        self.paths[role] = self.placement.checked(network, self.max_length, is_decoder, self.settings.shared_prefix)
        log.info(f"{role}: {self.paths[role]}")

    def build(self, reward: RewardBuilder) -> Reward:
        with placing_rewards(self.placement):
            return reward()

    def save(
        self,
        network: Network,
        folder: Path,
        manifest: dict[str, Any] | None = None,
        heads: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """Stock weights, with any adapters merged in; and the adapters alone in `adapter/`. All processes call it."""
        with staged(folder) if self.distributed.is_main else nullcontext() as partial:
            if self._has_adapter(network):
                self._write(network, partial and partial / "adapter", is_adapter=True)
            self._write(network, partial, is_adapter=False)
            if partial and manifest:
                save_heads(heads or {}, partial)
                write_manifest(partial, manifest)

    def write_for_checkpoint(self, network: Network, folder: Path | None) -> None:
        """The adapters alone where they will do, or else stock weights. Only the main process gives a `folder`."""
        self._write(network, folder, self._has_adapter(network))

    def _has_adapter(self, network: Network) -> bool:
        """Whether there are adapters that fit a base model which can be opened by name."""
        return bool(network.adapted) and self.source.fits_adapters

    def _write(self, network: Network, folder: Path | None, is_adapter: bool) -> None:
        (save_adapter if is_adapter else save_model)(network, folder)
        if folder:
            self.source.tokenizer.save_pretrained(folder)
            prompts = self.folder.prompts
            if self.is_for_second_model:
                prompts |= trained_prompts.of_model(self.source.name)
            prompts.write(folder)
            if network.towers and not is_adapter:
                self.source.copy_processor(folder)

    def manifest(self, kind: str) -> dict[str, Any]:
        return {
            "kind": kind,
            "max_length": self.max_length,
            "chat_template": self.chat_template,
            **self.source.template_options.for_manifest(),
        }


def held_rewards(*rewards: RewardBuilder | None) -> list[ModelFootprint]:
    sources = [source for reward in rewards if reward for source in reward.models]
    return [ModelFootprint("reward", source, _task_of(source)) for source in sources]


def _task_of(source: ModelSource) -> str:
    if source.is_classifier:
        return "SequenceClassification"
    return "CausalLM" if source.is_decoder else ""

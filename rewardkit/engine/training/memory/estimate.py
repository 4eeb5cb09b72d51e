"""An estimate of a run's peak memory on each device, from configs and token counts alone."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from rewardkit.engine.kernels.logprobs import DISTRIBUTION_DIVISOR, logits_at_once
from rewardkit.engine.settings import BUCKET_WEIGHTS, TrainSettings
from rewardkit.engine.tokens.packing import Example, balanced_partition, pass_tokens, passes, response_tokens
from rewardkit.engine.training.memory.model_shape import Shape
from rewardkit.engine.training.memory.requirements import (
    BYTES_PER_LOGIT,
    GIB,
    MOST_WEIGHTS_COPIED,
    MemoryRequirements,
    Rollouts,
)
from rewardkit.engine.training.schedule import Schedule

#: Python, torch and its kernels; on a GPU, the CUDA context and communication buffers.
CPU_RUNTIME = 0.6 * GIB
GPU_RUNTIME = 1.5 * GIB
#: What the allocator holds beyond the activations themselves, as a factor.
SLACK = 1.1
FOUR_BIT_BYTES = 0.516  # with its scales
EIGHT_BIT_STATE_BYTES = 2 + 8 / 256  # two moments, with their scales
#: The fp32 tables of a chunk's size that a loss on whole distributions holds for each model, with their gradients.
DISTRIBUTION_COPIES = 6
STEPS_SEARCHED = 200
SAMPLES_SEARCHED = 4096


class RunFootprint:
    """What estimates of one run have in common, whatever its settings for memory."""

    def __init__(
        self, requirements: MemoryRequirements, settings: TrainSettings, precision: str, device: str, node_size: int = 1
    ) -> None:
        self.node_size = node_size
        self.requirements = replace(
            requirements, models=[model for model in requirements.models if model.is_on(device)]
        )
        self.device = device
        self.value_bytes = 2 if precision == "bf16" else 4
        self.shapes = [Shape.of(model, settings) for model in self.requirements.models]
        self.shares_prefixes = settings.shared_prefix and requirements.models[0].source.is_decoder
        self._schedule = Schedule(settings, len(requirements.data))
        self._largest: dict[tuple[int, int, int], tuple[int, int, bool]] = {}

    @cached_property
    def largest_sample(self) -> int:
        """The tokens of the largest pair or group."""
        return max(pass_tokens([example], self.shares_prefixes) for update in self._updates for example in update)

    def largest_pass(self, budget: int, limit: int, processes: int) -> tuple[int, int, bool]:
        """The largest micro-batch's tokens and response tokens, and whether any update accumulates several."""
        if (budget, limit, processes) not in self._largest:
            largest = (0, 0)
            accumulates = False
            for examples in self._updates:
                for indices in balanced_partition([example.tokens for example in examples], processes):
                    batches = passes([examples[index] for index in indices], budget, limit, self.shares_prefixes)
                    accumulates |= len(batches) > 1
                    sizes = ((pass_tokens(batch, self.shares_prefixes), response_tokens(batch)) for batch in batches)
                    largest = max(largest, max(sizes, default=largest))
            self._largest[budget, limit, processes] = (*largest, accumulates)
        return self._largest[budget, limit, processes]

    @cached_property
    def _updates(self) -> list[list[Example]]:
        """The first steps' updates, and the longest row if later steps may come to it."""
        data = self.requirements.data
        updates: list[list[Example]] = []
        for step in range(1, self._schedule.steps + 1):
            if len(updates) == STEPS_SEARCHED or sum(map(len, updates)) >= SAMPLES_SEARCHED:
                return [*updates, self.requirements.examples([max(data, key=lambda row: row.example.tokens)])]
            updates.append(self.requirements.examples([data[row] for row in self._schedule.batch(step)]))
        return updates


class Estimate:
    """The memory of one plan: `settings` must leave nothing open. A pair or group above `token_limit` is split."""

    def __init__(self, footprint: RunFootprint, settings: TrainSettings, processes: int, token_limit: int) -> None:
        self.requirements = footprint.requirements
        self.shapes = footprint.shapes
        self.device = footprint.device
        self.value_bytes = footprint.value_bytes
        self.settings = settings
        self.strategy = settings.strategy
        self.shard_count = settings.shard_group_size or processes
        self.budget = settings.micro_batch_tokens or token_limit
        self.largest_pass = footprint.largest_pass(self.budget, token_limit, processes)
        self.held: dict[str, float] = {"runtime": CPU_RUNTIME if self.device == "cpu" else GPU_RUNTIME}
        self.on_host = 0.0
        for model, shape in zip(self.requirements.models, self.shapes, strict=True):
            if model.trained:
                self._add_trained(model.role, shape)
            elif model.source.device:
                self._add(f"{model.role} weights", self._frozen_bytes(shape))
            else:
                self._add_frozen(model.role, shape)

    def summary(self) -> dict[str, Any]:
        """Updating, sampling and saving take turns, so only the largest counts."""
        tokens, response_tokens, accumulates = self.largest_pass
        updating = self._updating(tokens, response_tokens)
        if not accumulates:
            # With a single micro-batch, gradients are allocated as activations are freed.
            updating["less gradients"] = -min(self._transient_gradients(), updating["activations"])
        sampling = self._sampling(self._rollouts) if self._rollouts else {}
        phases = {"updating": updating, "sampling": sampling, "saving": self._saving()}
        peak = sum(self.held.values()) + max(sum(parts.values()) for parts in phases.values())
        return {
            "peak_bytes": round(peak),
            **{
                name: {part: round(size) for part, size in parts.items() if size}
                for name, parts in {"held": self.held, **phases}.items()
            },
            "offloaded_bytes": round(self.on_host),
            "saving_bytes": self.shapes[0].saving_bytes,
            "micro_batch_tokens": tokens,
        }

    @property
    def _rollouts(self) -> Rollouts | None:
        """With these settings' generator, which may not be the one that the run was prepared with."""
        rollouts = self.requirements.rollouts
        engine = self.settings.sampling_engine
        return replace(rollouts, engine=engine) if rollouts and engine else None

    def _add(self, part: str, size: float, offloaded: bool = False) -> None:
        if offloaded and self.device != "cpu":
            self.on_host += size
        else:
            self.held[part] = self.held.get(part, 0) + size

    def _transient_gradients(self) -> float:
        """The bytes of gradients that exist only from a backward pass to its update. DeepSpeed's are never freed."""
        sizes = [size for part, size in self.held.items() if part.endswith("gradients")]
        return 0 if self.strategy.startswith("zero") else sum(sizes)

    def _shard_fraction(self, *strategies: str) -> float:
        return 1 / self.shard_count if self.strategy in strategies else 1.0

    def _frozen_bytes(self, shape: Shape) -> float:
        return self.value_bytes * shape.block_matrices + 4 * shape.outside_blocks

    def _add_frozen(self, role: str, shape: Shape) -> None:
        if role == "reference" and not self.settings.holds_reference:
            return
        fraction = self._shard_fraction("fsdp", "zero2", "zero3")
        offloaded = self.settings.offloads_frozen
        self._add(f"{role} weights", self.value_bytes * shape.block_matrices * fraction, offloaded)
        self._add(f"{role} weights", 4 * shape.outside_blocks * fraction, offloaded and self.strategy != "ddp")

    def _add_trained(self, role: str, shape: Shape) -> None:
        settings = self.settings
        is_zero = self.strategy.startswith("zero")
        adapters = (settings.lora_rank or 0) * shape.adapter_sides
        trained = adapters + shape.adapter_copies if settings.lora_rank else shape.total
        weights: float = (self.value_bytes if is_zero else 4) * trained
        if settings.trains_own_adapter and role == "policy":
            weights += 4 * adapters  # their starting state
        if settings.load_in_4bit:
            self._add(f"{role} weights", FOUR_BIT_BYTES * (shape.block_matrices - shape.experts))
            weights += 4 * shape.outside_blocks + self.value_bytes * shape.experts
        elif settings.lora_rank:
            weights += self._frozen_bytes(shape)
        self._add(f"{role} weights", weights * self._shard_fraction("fsdp", "zero3"))
        local = trained * self._shard_fraction("fsdp", "zero2", "zero3")
        self._add(f"{role} gradients", 4 * local, settings.offload_optimizer and is_zero)
        if is_zero:
            self._add("communication buffers", 4 * min(trained, 3 * BUCKET_WEIGHTS))
        has_master = is_zero or settings.offload_optimizer
        state = self._optimizer_bytes(shape, trained) * local / trained
        self._add(f"{role} optimiser", state + 4 * local * has_master, settings.offload_optimizer)

    def _optimizer_bytes(self, shape: Shape, trained: int) -> float:
        settings = self.settings
        if settings.optim == "adafactor":
            # While it updates a weight, it makes three temporary tensors of that size.
            factors = shape.adapter_sides if settings.lora_rank else shape.matrix_sides
            return 4 * factors + 12 * (shape.adapter_copies if settings.lora_rank else shape.largest_layer)
        if settings.optim == "adamw-8bit":
            in_fp32 = min(shape.embeddings, shape.adapter_copies) if settings.lora_rank else shape.embeddings
            return EIGHT_BIT_STATE_BYTES * (trained - in_fp32) + 8 * in_fp32
        return {"adamw": 8, "rmsprop": 4, "sgd": 0}[settings.optim] * trained

    def _updating(self, tokens: int, response_tokens: int) -> dict[str, float]:
        settings = self.settings
        parts = dict.fromkeys(("activations", "logits", "gathered weights"), 0.0)
        for model, shape in zip(self.requirements.models, self.shapes, strict=True):
            if not model.trained:
                continue
            block = shape.block_matrices / shape.layers
            if self.strategy in ("fsdp", "zero3"):
                # Embeddings and head stay gathered, with their gradients. Blocks come one model at a time:
                # one at work and one on its way, with a gradient and its fp32 copy.
                parts["gathered weights"] += (4 if settings.lora_rank else 8) * shape.outside_blocks
                parts["gathered weights"] += (3 * self.value_bytes + 4) * block * (shape is self.shapes[0])
            # Norms keep their inputs in fp32 under autocast too, and each adapter keeps a copy of its input.
            layer = self.value_bytes * shape.saved_by_a_layer + (self.value_bytes == 2) * 10 * shape.width
            if self.value_bytes == 2 and self.strategy == "ddp" and not settings.lora_rank:
                layer += 2 * block / tokens
            if settings.lora_dropout:
                # Each adapter also keeps its mask, which is in fp32 on a CPU.
                layer += (self.value_bytes + (4 if self.device == "cpu" else 1)) * shape.adapter_inputs / shape.layers
            checkpointed = 2 * layer + 4 * shape.width * shape.layers
            per_token = checkpointed if settings.activation_checkpointing else layer * shape.layers
            parts["activations"] += SLACK * tokens * per_token
        if self.requirements.models[0].task == "CausalLM":
            shape = self.shapes[0]
            parts["logits"] = (
                2.0 * self.value_bytes * min(response_tokens * shape.vocabulary, logits_at_once(self.device))
            )
            head_bytes = (0 if settings.lora_rank else 4) + (2 if self.value_bytes == 2 else 0)
            parts["logits"] += head_bytes * shape.vocabulary * shape.width
        return parts | {"teachers' distributions": self._teaching(response_tokens)}

    def _teaching(self, response_tokens: int) -> float:
        """Each teacher's states and a copy of its head, and one chunk of every model's distributions."""
        teachers = [
            shape for model, shape in zip(self.requirements.models, self.shapes, strict=True) if model.is_teacher
        ]
        if not teachers:
            return 0
        copies_head = self.value_bytes == 2 or self.strategy != "ddp"
        states = sum(4 * response_tokens * shape.width for shape in teachers)
        heads = sum(copies_head * self.value_bytes * shape.vocabulary * shape.width for shape in teachers)
        chunk = min(response_tokens * self.shapes[0].vocabulary, logits_at_once(self.device) / DISTRIBUTION_DIVISOR)
        return states + heads + 4 * DISTRIBUTION_COPIES * (1 + len(teachers)) * chunk

    def _sampling(self, rollouts: Rollouts) -> dict[str, float]:
        shape = self.shapes[0]
        if rollouts.engine == "vllm-server":
            return {}
        fraction = rollouts.fraction_at_once(self.budget)
        parts = {
            "rollout cache": fraction * self.value_bytes * rollouts.tokens * shape.layers * shape.cached_by_a_layer
        }
        parts["sampling work"] = fraction * self.value_bytes * rollouts.prompt_tokens * shape.saved_by_a_layer / 2
        parts["sampling work"] += fraction * BYTES_PER_LOGIT * rollouts.responses * shape.vocabulary
        if rollouts.engine == "vllm":
            parts["vLLM's weights"] = self.value_bytes * shape.total / rollouts.ranks_per_engine
        elif self.strategy in ("fsdp", "zero3"):
            parts["whole copy to sample from"] = self.value_bytes * shape.total
        elif self.value_bytes == 2 and self.strategy == "ddp":
            copied = shape.vocabulary * shape.width if self.settings.lora_rank else shape.total
            parts["bf16 copy to sample from"] = 2 * copied
        if rollouts.engine == "local" and shape.total <= MOST_WEIGHTS_COPIED:
            parts["rearranged matrices"] = self.value_bytes * shape.total - parts.get("bf16 copy to sample from", 0)
        return parts | {"less gradients": -self._transient_gradients()}

    def _saving(self) -> dict[str, float]:
        """Gathered or merged weights go to the host, which on a CPU is the device."""
        shape = self.shapes[0]
        is_sharded = self.strategy in ("fsdp", "zero3")
        if self.device != "cpu" or not (is_sharded or self.settings.lora_rank):
            return {}
        copied = shape.total if is_sharded else shape.block_matrices
        return {"copy to save": min(4 * copied, shape.saving_bytes), "less gradients": -self._transient_gradients()}

"""A stock transformers model, run in the quickest forward mode that gives its stock results."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, is_out_of_memory
from rewardkit.engine.kernels import attention
from rewardkit.engine.kernels.allocator import free_device
from rewardkit.engine.kernels.efficient_layers import EfficientLayers, install_efficient_layers
from rewardkit.engine.kernels.fused_attention import Fused
from rewardkit.engine.kernels.overriding import overriding
from rewardkit.engine.kernels.rotary import fix_frequencies
from rewardkit.engine.models.adapters.layers import adapters_at_start
from rewardkit.engine.models.multimodal import take_towers, text_trunk
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.tokens import packing
from rewardkit.engine.tokens.packing import Example, HasExample, Ids, Tree, grow_tree, length_buckets
from rewardkit.engine.tokens.responses import Positions
from rewardkit.engine.tokens.splitting import active_splitter, splitting

R = TypeVar("R")
Sample = TypeVar("Sample", bound=HasExample)
#: The defaults, where no memory plan sets them.
CPU_TOKEN_BUDGET = 1024
GPU_TOKEN_BUDGET = 4096
TOKEN_LIMIT = 32768


class ForwardMode(Enum):
    """A reward's description gives the value as its `path`."""

    SHARED = "shared-prefix"  # one tree of tokens through the trunk, then our head
    PADDED = "plain"  # padded rows through the trunk, then our head
    STOCK = "plain (the model's own forward)"


class Network(ShardedModule):
    def __init__(self, model: Any, precision: str) -> None:
        super().__init__()
        self.model = model
        self.precision = precision
        self.forward_mode = ForwardMode.STOCK
        self.budget_override: int | None = None
        self.limit_override: int | None = None
        self.max_length: int | None = None
        #: Whether a pass that ran out of memory can be made again without the other processes.
        self.can_retry = True
        #: The parts of a multimodal model that text never reaches, by name. They stay on the host, untouched.
        self.towers: dict[str, nn.Module] = {}
        self.device: torch.device = model.device
        self.weight_count: int = model.num_parameters()
        #: Whether shared-prefix attention is one fused call.
        self.fused = False
        #: Whether the shared-prefix mode runs our memory-efficient layers.
        self.efficient_layers = False
        #: Rises whenever the weights change.
        self.version = 0
        #: Gathers a weight, however it is sharded.
        self.full_tensor: Callable[[Tensor], Tensor] = Tensor.detach
        #: peft's view of the model, if it has adapters. In a list, so that torch does not register it too.
        self.adapted: list[Any] = []

    def __call__(self, examples: Sequence[Any], *arguments: Any, **options: Any) -> Any:
        def read(examples: Sequence[Any]) -> Tensor:
            return ShardedModule.__call__(self, examples, *arguments, **options)

        splitter = active_splitter()
        return splitter.read(read, examples) if splitter else read(examples)

    @property
    def trunk(self) -> Any:
        return text_trunk(self.model)

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def can_pad(self) -> bool:
        return True

    @property
    def shares_prefixes(self) -> bool:
        return self.forward_mode is ForwardMode.SHARED

    @property
    def token_budget(self) -> int:
        """The tokens that a micro-batch is filled up to."""
        return self.budget_override or (CPU_TOKEN_BUDGET if self.device.type == "cpu" else GPU_TOKEN_BUDGET)

    @property
    def token_limit(self) -> int:
        """A pair or group with more tokens than this is split."""
        return self.limit_override or self.budget_override or TOKEN_LIMIT

    def micro_batches(self, samples: Sequence[HasExample]) -> list[list[int]]:
        budget = 1 if self.is_sharded and not self.can_pad else self.token_budget
        return packing.micro_batches([sample.example for sample in samples], budget, self.shares_prefixes)

    def split(self, example: Example) -> list[Example]:
        return packing.split_example(example, self.token_limit, self.shares_prefixes)

    @torch.no_grad()
    def infer(self, work: Callable[[list[Sample]], Sequence[R]], samples: Sequence[Sample]) -> list[R]:
        """`work`'s result for each sample, in order, computed in micro-batches."""

        def in_micro_batches() -> list[R]:
            results: dict[int, R] = {}
            with splitting(self.token_limit, self.shares_prefixes):
                for batch in self.micro_batches(samples):
                    results.update(zip(batch, work([samples[index] for index in batch]), strict=True))
            return [results[index] for index in range(len(samples))]

        return self.within_memory(in_micro_batches, samples, can_split=True)

    def within_memory(self, work: Callable[[], R], samples: Sequence[HasExample], can_split: bool) -> R:
        """`work()`, which reads `samples`. If it runs out of memory, it starts again with smaller micro-batches."""
        while True:
            try:
                return work()
            except Exception as error:
                if not (is_out_of_memory(error) and self.can_retry and self._halve_passes(samples, can_split)):
                    raise
            # Only out here have the failed pass's tensors been let go.
            free_device()

    def _halve_passes(self, samples: Sequence[HasExample], can_split: bool) -> bool:
        """Halve the largest micro-batch. Returns False if it cannot be made any smaller."""

        def largest(budget: int, limit: int) -> int:
            passes = packing.passes(examples, budget, limit if can_split else None, self.shares_prefixes)
            return max((packing.pass_tokens(batch, self.shares_prefixes) for batch in passes), default=0)

        examples = [sample.example for sample in samples]
        failed = largest(self.token_budget, self.token_limit)
        half = max(1, failed // 2)
        if largest(min(self.token_budget, half), half) >= failed:
            return False
        self.budget_override = min(self.token_budget, half)
        self.limit_override = half
        log.warning(f"a pass of {failed:,} tokens ran out of memory. From now on, passes hold {half:,}")
        return True

    def autocast(self, keep_casts: bool = False) -> Any:
        """`keep_casts` caches the bf16 weights. That pays when they are used again, but is a full copy of the model."""
        is_bf16 = self.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=keep_casts) if is_bf16 else nullcontext()

    def follow(self, other: "Network") -> None:
        """Take the forward mode that was checked on a model of the same architecture."""
        self.forward_mode = other.forward_mode
        self.fused = other.fused
        self.efficient_layers = other.efficient_layers and install_efficient_layers(self.trunk)
        if other.max_length:
            self.read_up_to(other.max_length)

    def read_up_to(self, max_length: int) -> None:
        self.max_length = max_length
        fix_frequencies(self.model, max_length)

    def set_towers_aside(self) -> None:
        self.towers |= take_towers(self.model)

    def add_lora(self, rank: int, alpha: float, fully_trained: Sequence[str] = (), **options: Any) -> None:
        from rewardkit.engine.models.adapters.lora import add_adapters

        self.adapted = [add_adapters(self.model, rank, alpha, list(fully_trained), **options)]

    def without_adapters(self) -> AbstractContextManager[None]:
        """Inside, any adapters are as they were before training: at zero, unless a PeftModel brought them."""
        return adapters_at_start(self.model) if self.adapted else nullcontext()

    def probe(self, examples: Sequence[Example]) -> Tensor:
        """What the start-up check compares between forward modes."""
        return self(examples)

    def idle_pass(self) -> Tensor:
        return self([Example([0], [[0]])])

    def states(self, sequences: list[Ids], wanted: Sequence[Positions]) -> Tensor:
        """The last hidden states at the `wanted` positions of each sequence, concatenated: (positions, width)."""
        trunk = self.trunk
        if self.forward_mode is not ForwardMode.SHARED:
            return self.padded(sequences, wanted, lambda rows, **inputs: trunk(**inputs, use_cache=False)[0])
        tree = grow_tree(sequences)
        places: list[int] = []
        for row, positions in zip(tree.places, wanted, strict=True):
            places += row[positions] if isinstance(positions, slice) else map(row.__getitem__, positions)
        return self.through(*self.tree_inputs(tree), torch.tensor(places, device=self.device))

    def tree_inputs(self, tree: Tree) -> tuple[Tensor, Tensor, attention.Layout]:
        """The tree's token ids and position ids, each as one row, and its attention layout."""
        layout = (Fused if self.fused else attention.Branches)(tree, self.device)
        rows = [[row + [0] * layout.padding] for row in (tree.ids, tree.positions)]
        ids, positions = torch.tensor(rows, device=self.device)
        return ids, positions, layout

    def through(self, ids: Tensor, positions: Tensor, layout: attention.Layout, wanted: Tensor | None) -> Tensor:
        """The last hidden states at the `wanted` indices of one row, or at all of them."""
        trunk = self.trunk
        layout_option = (
            {"efficient": EfficientLayers(layout, trunk.layers[-1], wanted)}
            if self.efficient_layers
            else {"tree_layout": layout}
        )
        with overriding(self.text_config, "_attn_implementation", attention.NAME):
            states = trunk(input_ids=ids, position_ids=positions, use_cache=False, **layout_option)[0][0]
        return states if self.efficient_layers or wanted is None else states.index_select(0, wanted)

    def padded(self, sequences: list[Ids], wanted: Sequence[Positions], run: Callable[..., Tensor]) -> Tensor:
        """`run(indices, input_ids=, attention_mask=)` on right-padded rows of similar length, at `wanted`."""
        pad_id = getattr(self.text_config, "pad_token_id", None) or 0
        # Sharded layers must be called equally often on every process, so there all rows go in one call.
        most_padding = 1 << 30 if self.is_sharded else 48 if self.device.type == "cpu" else 1024
        buckets = list(length_buckets(list(map(len, sequences)), most_padding if self.can_pad else -1))
        if self.is_sharded and len(buckets) > 1:
            raise InputError(
                "this model cannot read padded rows, so it cannot be sharded. Use --strategy ddp or zero2."
            )
        results: dict[int, Tensor] = {}
        for rows in buckets:
            lengths = torch.tensor([len(sequences[row]) for row in rows], device=self.device)
            width = len(sequences[rows[0]])
            ids = torch.tensor(
                [sequences[row] + [pad_id] * (width - len(sequences[row])) for row in rows], device=self.device
            )
            mask = (torch.arange(width, device=self.device) < lengths[:, None]).long()
            outputs = run(rows, input_ids=ids, attention_mask=mask)
            results.update({row: output[wanted[row]] for row, output in zip(rows, outputs.unbind(), strict=True)})
        return torch.cat([results[row] for row in range(len(sequences))])

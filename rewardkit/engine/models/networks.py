"""A stock transformers model, run in the quickest forward mode that gives its stock results."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, is_out_of_memory
from rewardkit.engine.kernels import attention
from rewardkit.engine.kernels.allocator import free_device
from rewardkit.engine.kernels.efficient_layers import EfficientLayers, install_efficient_layers
from rewardkit.engine.kernels.fused_attention import Fused
from rewardkit.engine.kernels.logprobs import (
    DistributionReader,
    MaskReader,
    cast_once,
    logits_at_once,
    token_entropies,
    token_logprobs,
)
from rewardkit.engine.kernels.overriding import overriding
from rewardkit.engine.kernels.rotary import fix_frequencies
from rewardkit.engine.models.adapter_layers import adapters_at_start
from rewardkit.engine.models.multimodal import take_towers, text_trunk
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.tokens import packing
from rewardkit.engine.tokens.packing import Example, HasExample, Ids, Tree, grow_tree, length_buckets
from rewardkit.engine.tokens.splitting import active_splitter, splitting
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask

R = TypeVar("R")
Sample = TypeVar("Sample", bound=HasExample)
Output = Literal["log-probs", "states", "both", "entropy", "unprojected"]
#: Positions in one sequence.
Positions = slice | list[int]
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
        from rewardkit.engine.models.lora import add_adapters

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


def sequences_of(examples: Sequence[Example]) -> list[Ids]:
    return [example.prompt + response for example in examples for response in example.responses]


def before_each_token(examples: Sequence[Example]) -> tuple[list[Ids], list[Positions]]:
    """The sequences and positions that predict each response token. A response's last token predicts nothing.

    With no prompt, nothing predicts the first token either. It gets a stand-in, and must not be under the loss mask.
    """
    sequences = [sequence[:-1] for sequence in sequences_of(examples)]
    prompts = (example.prompt for example in examples for _ in example.responses)
    return sequences, [
        slice(len(prompt) - 1, len(sequence)) if prompt else [0, *range(len(sequence))]
        for prompt, sequence in zip(prompts, sequences, strict=True)
    ]


def trained_indices(examples: Sequence[Example]) -> list[int]:
    """The indices, among all response tokens, of those under the loss mask. Empty if no example has a mask."""
    if not any(example.loss_mask for example in examples):
        return []
    masks = (mask for example in examples for mask in example.response_masks)
    return [index for index, is_trained in enumerate(chain.from_iterable(masks)) if is_trained]


def vocabulary_masks(example: Example) -> list[VocabularyMask]:
    """`Example.vocabulary_masks`, spelt out even where every token is kept."""
    return example.vocabulary_masks or [VocabularyMask.keeping_all(sum(mask)) for mask in example.response_masks]


def by_response(values: Tensor, examples: Sequence[Example]) -> list[Tensor]:
    return list(values.split([len(response) for example in examples for response in example.responses]))


class Policy(Network):
    """A language model. `forward` gives the log-prob of every response token, response after response.

    Outside a loss mask, the values mean nothing: no logits are computed there, as a tool's result may be long.
    Under an example's vocabulary masks, log-probs are renormalised over the tokens that those keep.
    """

    def forward(
        self,
        examples: Sequence[Example],
        temperature: float = 1.0,
        give: Output | MaskReader | DistributionReader = "log-probs",
    ) -> Any:
        if give == "states":
            with self.autocast():
                return self.states(*before_each_token(examples))
        if give == "unprojected":
            return self._unprojected(examples)
        if isinstance(give, DistributionReader):
            return self._read(examples, temperature, give)
        if isinstance(give, MaskReader):
            return self._read(examples, temperature, give)[0]
        values, states = self._read(examples, temperature, token_entropies if give == "entropy" else token_logprobs)
        return (values, states) if give == "both" else values

    def loose_weights(self) -> list[nn.Parameter]:
        return list(self.model.get_output_embeddings().parameters())

    def _read(
        self, examples: Sequence[Example], temperature: float, measure: Callable[..., Tensor] = token_logprobs
    ) -> tuple[Tensor, Tensor]:
        """Log-probs, and the states that they came from (logits, in the stock mode)."""
        targets = torch.tensor(
            [id for example in examples for response in example.responses for id in response], device=self.device
        )
        rows_at_once = self.logit_rows_at_once
        mask = None
        if any(example.vocabulary_masks for example in examples):
            mask = VocabularyMask.concatenate([part for example in examples for part in vocabulary_masks(example)])
            rows_at_once = max(1, rows_at_once // 2)  # masking copies a chunk's logits, and their gradient
        trained = trained_indices(examples)
        head: Callable[[Tensor], Tensor]
        with self.autocast():
            if self.forward_mode is ForwardMode.STOCK:
                states = self.padded(*before_each_token(examples), lambda rows, **inputs: self.model(**inputs).logits)
                head = nn.Identity()
                if mask is None and not isinstance(measure, MaskReader | DistributionReader):
                    trained = []  # picking rows would copy the logits
            else:
                states = self.states(*before_each_token(examples))
                head = self._head_for_chunks() if len(trained or targets) > rows_at_once else self.logits
            if not trained:
                return measure(head, states, targets, temperature, rows_at_once, mask), states
            indices = targets.new_tensor(trained)
            values = measure(head, states[indices], targets[indices], temperature, rows_at_once, mask)
            return values.new_zeros(len(targets), *values.shape[1:]).index_copy(0, indices, values), states

    def _unprojected(self, examples: Sequence[Example]) -> tuple[Tensor, ...]:
        """The states before each token, then the head's weight and any bias. In the stock mode, the logits alone."""
        inputs = before_each_token(examples)
        with self.autocast():
            if self.forward_mode is ForwardMode.STOCK:
                return (self.padded(*inputs, lambda rows, **inputs: self.model(**inputs).logits),)
            states = self.states(*inputs)
        head = self.model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise InputError("whole distributions cannot be read under an adapter on the output layer. Leave it out.")
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        # Sharded weights are freed as this pass ends, and these are used until the backward pass has.
        return states, *(weight.detach().to(dtype, copy=self.is_sharded) for weight in head.parameters())

    @property
    def logit_rows_at_once(self) -> int:
        return max(1, logits_at_once(self.device.type) // self.text_config.vocab_size)

    def logits(self, states: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        return self.scaled_and_capped(head.forward(states) if self.is_sharded else head(states))

    def _head_for_chunks(self) -> Callable[[Tensor], Tensor]:
        head = self.model.get_output_embeddings()
        if self.precision == "fp32" or type(head) is not nn.Linear or head.weight.dtype != torch.float32:
            return self.logits
        product = cast_once(head)
        return lambda states: self.scaled_and_capped(product(states))

    def scaled_and_capped(self, logits: Tensor) -> Tensor:
        config = self.text_config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap


class Classifier(Network):
    """A sequence classifier. `forward` gives fp32 logits: (responses, labels)."""

    def __init__(self, model: Any, precision: str, marks_response: bool = False) -> None:
        super().__init__(model, precision)
        self.marks_response = marks_response
        *_, last = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
        last.register_forward_hook(_in_float32)

    @property
    def can_pad(self) -> bool:
        """A stock decoder needs a pad id to find its last token, and XLNet reads its last place, pad or not."""
        has_pad = getattr(self.text_config, "pad_token_id", None) is not None
        return self.forward_mode is not ForwardMode.STOCK or (has_pad and self.text_config.model_type != "xlnet")

    def forward(self, examples: Sequence[Example]) -> Tensor:
        sequences = sequences_of(examples)
        with self.autocast():
            if self.forward_mode is not ForwardMode.STOCK:
                return self.model.score(
                    self.states(sequences, [slice(len(sequence) - 1, len(sequence)) for sequence in sequences])
                ).float()
            prompt_lengths = torch.tensor(
                [len(example.prompt) for example in examples for _ in example.responses], device=self.device
            )

            def run(rows: list[int], **inputs: Tensor) -> Tensor:
                if self.marks_response:
                    places = torch.arange(inputs["input_ids"].shape[1], device=self.device)
                    inputs["token_type_ids"] = (places >= prompt_lengths[rows, None]).long()
                return self.stock_logits(**inputs)[:, None]

            return self.padded(sequences, [slice(1)] * len(sequences), run).float()

    def stock_logits(self, **inputs: Tensor) -> Tensor:
        """The logits of the stock forward: (rows, labels)."""
        return self.model(**inputs).logits


def _in_float32(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A hook that computes the head again in fp32. In bf16, rewards of 20.01 and 20.05 would tie."""
    if output.dtype == torch.float32:
        return output
    with torch.autocast(output.device.type, enabled=False):
        return nn.functional.linear(
            inputs[0].float(), layer.weight.float(), None if layer.bias is None else layer.bias.float()
        )

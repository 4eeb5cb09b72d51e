"""Token log-probs without ever holding all the logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rewardkit.engine.kernels.allocator import trim_heap
from rewardkit.engine.kernels.compiling import Kernel
from rewardkit.engine.kernels.masking import kept_tokens, masked, packed
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask

CPU_LOGITS_AT_ONCE = 1 << 26
#: Each chunk adds a gradient of the whole head, which on a GPU costs as much as the products of a few hundred rows.
GPU_LOGITS_AT_ONCE = 1 << 28
#: How many logits a CPU has in fp32 at a time, so that they stay in its cache.
WIDENED_AT_ONCE = 1 << 20
#: A loss on whole distributions makes several fp32 copies of each, so its chunks are smaller by this factor.
DISTRIBUTION_DIVISOR = 16


def logits_at_once(device: str) -> int:
    return CPU_LOGITS_AT_ONCE if device == "cpu" else GPU_LOGITS_AT_ONCE


class _TargetLogprobs(torch.autograd.Function):
    """log softmax(logits / temperature)[target]. It saves only the logits, where torch would save fp32 copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.temperature = temperature
        return _by_rows(_log_softmax, [logits.detach(), targets[:, None]], temperature)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        inputs = [logits.detach(), targets[:, None], grad_output[:, None] / ctx.temperature]
        return _by_rows(_log_softmax_backward, inputs, ctx.temperature), None, None


def _rows_widened_at_once(logits: Tensor) -> int:
    return max(1, WIDENED_AT_ONCE * (1 if logits.is_cpu else 16) // logits.shape[1])


def _by_rows(kernel: Kernel, tensors: list[Tensor], temperature: float) -> Tensor:
    """Call `kernel` on all rows if it is compiled, and otherwise on a few at a time, as it then makes fp32 copies."""
    logits = tensors[0]
    rows = _rows_widened_at_once(logits)

    def plain() -> Tensor:
        blocks = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
        first = kernel.function(*next(blocks), temperature)
        result = first.new_empty(len(logits), *first.shape[1:])
        result[:rows] = first
        for start, block in zip(range(rows, len(logits), rows), blocks, strict=True):
            result[start : start + rows] = kernel.function(*block, temperature)
        return result

    return kernel(*tensors, temperature, plain=plain)


@Kernel
def _log_softmax(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return _scaled(logits, temperature).log_softmax(-1).gather(1, targets)[:, 0]


@Kernel
def _log_softmax_backward(logits: Tensor, targets: Tensor, weights: Tensor, temperature: float) -> Tensor:
    gradient = _scaled(logits, temperature).softmax(-1).mul_(-weights)
    if logits.is_cpu:
        return gradient.scatter_add_(1, targets, weights).to(logits.dtype)
    # A scatter would keep the compiler from fusing the cast.
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return torch.where(is_target, gradient + weights, gradient).to(logits.dtype)


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


class _Cast(torch.autograd.Function):
    """A weight's ready-made copy in bf16. Each use sends its own gradient back, so that they add up in fp32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


def cast_once(head: nn.Linear) -> Callable[[Tensor], Tensor]:
    """The head in bf16. Autocast would cast it anew for each chunk, and again in the backward pass."""
    copy = head.weight.detach().bfloat16()
    return lambda states: nn.functional.linear(states, _Cast.apply(head.weight, copy), head.bias)


def token_logprobs(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    temperature: float,
    rows_at_once: int,
    mask: VocabularyMask | None = None,
) -> Tensor:
    """log p(target) in fp32 for each row of `states`. With a `mask`, p is renormalised over the tokens in that."""

    def chunk(states: Tensor, targets: Tensor, mask: VocabularyMask | None) -> Tensor:
        logits = head(states) if mask is None else masked(head(states), mask)
        return _TargetLogprobs.apply(logits, targets, temperature)

    return _chunk_by_chunk(chunk, _chunks(states, targets, mask, rows_at_once))


def _chunk_by_chunk(read: Callable[..., Tensor], chunks: Sequence[Sequence[Any]]) -> Tensor:
    """`read(states, ...)` for each chunk, joined. Only one chunk's logits are held at a time."""
    *earlier, last = chunks

    def read_chunk(states: Tensor, *others: Any) -> Tensor:
        if states.is_cpu and len(earlier) > 3:
            trim_heap()  # each chunk's gradient for the head may leave a hole in it
        return read(states, *others)

    # The backward pass recomputes earlier chunks. It needs the last one first, so that one is saved.
    recomputed = [checkpoint(read_chunk, *part, use_reentrant=False) for part in earlier]
    return torch.cat([*recomputed, read_chunk(*last)])


def _chunks(
    rows: Tensor, targets: Tensor, mask: VocabularyMask | None, size: int
) -> list[tuple[Tensor, Tensor, VocabularyMask | None]]:
    parts = targets.split(size)
    masks = [None] * len(parts) if mask is None else mask.split(list(map(len, parts)))
    return list(zip(rows.split(size), parts, masks, strict=True))


class MaskReader:
    """For a pass with no gradient. For each row it gives the target's log-prob under a mask, and without one.

    Rows that come with no mask get one from the model that reads them: its top-k and top-p tokens, and the target.
    """

    def __init__(self, top_k: int, top_p: float) -> None:
        self.top_k = top_k
        self.top_p = top_p
        #: The masks of all the rows so far, in order.
        self.masks: list[VocabularyMask] = []

    @torch.no_grad()
    def __call__(
        self,
        head: Callable[[Tensor], Tensor],
        states: Tensor,
        targets: Tensor,
        temperature: float,
        rows_at_once: int,
        mask: VocabularyMask | None = None,
    ) -> Tensor:
        results = []
        for chunk_states, chunk_targets, chunk_mask in _chunks(states, targets, mask, rows_at_once):
            logits = head(chunk_states)
            for block in _chunks(logits, chunk_targets, chunk_mask, _rows_widened_at_once(logits)):
                results.append(self._read(*block, temperature))
        return torch.cat(results)

    def _read(self, logits: Tensor, targets: Tensor, mask: VocabularyMask | None, temperature: float) -> Tensor:
        logits = _scaled(logits, temperature)
        targets = targets[:, None]
        if mask is None:
            # An engine rounds differently, and so may have kept a token that just fails to be kept here.
            kept = kept_tokens(logits, self.top_k, self.top_p).scatter_(1, targets, True)
            self.masks.append(packed(kept))
            within_mask = logits.masked_fill(~kept, -math.inf)
        else:
            self.masks.append(mask)
            within_mask = masked(logits, mask)
        return torch.cat([values.log_softmax(-1).gather(1, targets) for values in (within_mask, logits)], 1)


class DistributionReader:
    """For each row it gives a loss on whole distributions, and the target's log-prob under the policy and each teacher.

    A teacher is its head, and its states for the same rows. Vocabulary masks are ignored.
    """

    def __init__(
        self, teachers: Sequence[tuple[Callable[[Tensor], Tensor], Tensor]], loss: Callable[..., Tensor]
    ) -> None:
        self.teachers = teachers
        self.loss = loss

    def __call__(
        self,
        head: Callable[[Tensor], Tensor],
        states: Tensor,
        targets: Tensor,
        temperature: float,
        rows_at_once: int,
        mask: VocabularyMask | None = None,
    ) -> Tensor:
        def chunk(states: Tensor, targets: Tensor, *teacher_states: Tensor) -> Tensor:
            logprobs = [_scaled(head(states), temperature).log_softmax(-1)]
            for (teacher_head, _), rows in zip(self.teachers, teacher_states, strict=True):
                # Models of one family pad their vocabulary to different sizes.
                logits = teacher_head(rows)[:, : logprobs[0].shape[1]]
                logprobs.append(_scaled(logits, temperature).log_softmax(-1))
            of_targets = (table.gather(1, targets[:, None])[:, 0] for table in logprobs)
            return torch.stack([self.loss(*logprobs).float(), *of_targets], 1)

        columns = [states, targets, *(rows for _, rows in self.teachers)]
        size = max(1, rows_at_once // DISTRIBUTION_DIVISOR)
        return _chunk_by_chunk(chunk, list(zip(*(column.split(size) for column in columns), strict=True)))


@torch.no_grad()
def token_entropies(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    temperature: float,
    rows_at_once: int,
    mask: VocabularyMask | None = None,
) -> Tensor:
    """The entropy of each row's whole distribution, whatever its target or its mask."""
    return torch.cat([_by_rows(_entropy, [head(part)], temperature) for part in states.split(rows_at_once)])


@Kernel
def _entropy(logits: Tensor, temperature: float) -> Tensor:
    return torch.special.entr(_scaled(logits, temperature).softmax(-1)).sum(-1)

"""Top-k and top-p, and their result as a `VocabularyMask`. The sampler and the trainer both use these."""

import math

import torch
from torch import Tensor, nn

from rewardkit.engine.tokens.vocabulary_mask import WORD_BITS, VocabularyMask

#: A sort takes several times the memory of its input.
SORTED_AT_ONCE = 1 << 24


def kept_tokens(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """For each row of fp32 `logits`, after the temperature: whether each token is kept. A `top_k` of 0 is no limit.

    As in transformers and vLLM, `top_p` is a fraction of the probability that `top_k` leaves. Tokens that tie with
    the last kept one are kept too, so the result does not depend on the order of a sort.
    """
    is_possible = ~logits.isneginf()
    if top_p == 1 and top_k >= logits.shape[1]:
        return is_possible
    blocks = logits.split(max(1, SORTED_AT_ONCE // logits.shape[1]))
    cutoffs = torch.cat([_lowest_kept_logit(block, top_k, top_p) for block in blocks])
    return is_possible & ~(logits < cutoffs)  # NaN is kept, for the check of the log-probs to find


def _lowest_kept_logit(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    top = logits.topk(top_k).values if 0 < top_k < logits.shape[1] else logits.sort(descending=True).values
    cutoff = top[:, -1:]
    if top_p < 1:
        log_total = logits.masked_fill(logits < cutoff, -math.inf).logsumexp(-1, keepdim=True)
        last = ((top - log_total).exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
        cutoff = top.gather(1, last.clamp(max=top.shape[1] - 1))
    return cutoff.clone()  # a view would keep all of `top`


def packed(kept: Tensor) -> VocabularyMask:
    """From booleans: (positions, vocabulary)."""
    bits = nn.functional.pad(kept, (0, -kept.shape[1] % WORD_BITS)).view(len(kept), -1, 8)
    words = (bits * _bit_values(kept.device)).sum(-1, dtype=torch.uint8).view(torch.int64)
    rows, columns = words.nonzero(as_tuple=True)
    arrays = (words.count_nonzero(-1), columns.short(), words[rows, columns])
    return VocabularyMask(*(array.cpu().numpy() for array in arrays))


def masked(logits: Tensor, mask: VocabularyMask) -> Tensor:
    """The logits, with -inf outside the mask. Those outside get no gradient."""
    device = logits.device
    positions, vocabulary = logits.shape
    counts, columns, stored = (torch.tensor(array, device=device) for array in (mask.counts, mask.columns, mask.words))
    words = torch.where(counts == 0, -1, 0)[:, None].repeat(1, math.ceil(vocabulary / WORD_BITS))
    words[torch.repeat_interleave(counts, output_size=len(stored)), columns.long()] = stored
    is_dropped = (words.view(torch.uint8)[..., None] & _bit_values(device)) == 0
    return logits.masked_fill(is_dropped.view(positions, -1)[:, :vocabulary], -math.inf)


def _bit_values(device: torch.device) -> Tensor:
    return (1 << torch.arange(8, device=device)).to(torch.uint8)

"""Sampling from the policy itself: one prefill for each prompt, and finished responses leave the batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from rewardkit.core.errors import TrainingError
from rewardkit.core.joining import regroup
from rewardkit.engine.kernels.masking import kept_tokens, packed
from rewardkit.engine.models.export import sampling_weights, stock_copy
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Ids
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask
from rewardkit.engine.training.memory.requirements import CACHED_PER_TRAINED_TOKEN, sampling_batch_size
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.generation.local.decoding import CachedDecoder, Decoder, start_decoding
from rewardkit.generation.local.decoding_weights import arranged_for_decoding
from rewardkit.generation.local.prefix_cache import PrefixCache

#: Shorter responses do not repay rearranging the weights.
MIN_TOKENS_TO_ARRANGE = 8


class LocalGenerator(Generator):
    is_engine = False

    def __init__(self, policy: Policy, stop_ids: Sequence[int]) -> None:
        self.policy = policy
        self.stop_ids = set(stop_ids)
        self._sampling_policy = policy
        self._prefixes: PrefixCache | None = None
        self._draws_by_gumbel = False
        #: The tokens that have gone through the model, padding included.
        self.model_tokens = 0

    def cache_prefixes(self, tokens: int | None) -> None:
        """From now on, keep the keys and values of up to that many tokens. The weights must not change after this."""
        capacity = CACHED_PER_TRAINED_TOKEN * self.policy.token_budget // 2 if tokens is None else tokens
        self._prefixes = PrefixCache(capacity) if capacity else None
        # Cached states differ from a fresh prefill's by rounding, which seldom changes a Gumbel-max draw.
        self._draws_by_gumbel = True

    def close(self) -> None:
        self._prefixes = None

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Gather a sharded policy once for all its responses, and not once for each token."""
        policy = self.policy
        if policy.is_sharded:
            unsharded = stock_copy(policy, dict(sampling_weights(policy))).to(policy.device)
            self._sampling_policy = Policy(unsharded, policy.precision)
            self._sampling_policy.follow(policy)
        try:
            yield
        finally:
            self._sampling_policy = policy

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        responses: dict[int, list[Completion]] = {}
        is_long = sampling.max_new_tokens >= MIN_TOKENS_TO_ARRANGE
        weight_layout = arranged_for_decoding(self._sampling_policy) if is_long else nullcontext()
        with self.policy.autocast(keep_casts=True), weight_layout:
            for batch in self._batches(requests, sampling):
                responses.update(zip(batch, self._sample([requests[index] for index in batch], sampling), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[int]]:
        """Indices of requests, in batches of similar prompt length whose KV cache fits the token budget."""
        batch: list[int] = []
        for index in sorted(range(len(requests)), key=lambda index: len(requests[index].prompt)):
            responses = sum(requests[member].count for member in [*batch, index])
            longest = len(requests[index].prompt) + sampling.max_new_tokens
            is_full = responses > sampling_batch_size(self.policy.token_budget, longest)
            if batch and (is_full or requests[index].temperature != requests[batch[0]].temperature):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def start(self, prompts: Sequence[Ids]) -> Decoder:
        """A decoder that has prefilled these prompts."""
        return start_decoding(self._sampling_policy, prompts, self._prefixes)

    def _sample(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """Decode one batch. The host waits for the device only once for each token, to learn what was drawn."""
        decoder = self.start([request.prompt for request in requests])
        self.model_tokens += decoder.prefilled
        device = decoder.logits.device
        draws = torch.from_numpy(np.concatenate([_uniform_draws(request, sampling) for request in requests])).to(device)
        stops = torch.tensor(list(self.stop_ids), dtype=torch.long, device=device)
        responses = [
            _Response(request.prompt, request.limited(sampling)) for request in requests for _ in range(request.count)
        ]
        batch_sampling = responses[0].sampling
        limits = {response.sampling.max_new_tokens for response in responses}
        # For each row in the batch, its response, or None if that has ended.
        rows: list[_Response | None] = list(responses)
        is_finished = torch.zeros(len(rows), dtype=torch.bool, device=device)
        # A group's responses share one row of the decoder until a second token is needed.
        prompt_rows: Tensor | None = stops.new_tensor(
            [n for n, request in enumerate(requests) for _ in range(request.count)]
        )
        for position in range(sampling.max_new_tokens):
            logits = decoder.logits if prompt_rows is None else decoder.logits[prompt_rows]
            tokens, logprobs, kept = _draw(logits, draws[:, position], batch_sampling, self._draws_by_gumbel)
            _record(rows, tokens, logprobs, logits, sampling.alternatives)
            if kept is not None and sampling.wants_masks:
                _record_masks(rows, kept)
            ended = [row for row in rows if row is not None and row.ends(self.stop_ids)]
            if ended and self._prefixes and isinstance(decoder, CachedDecoder):
                places = range(len(rows)) if prompt_rows is None else prompt_rows.tolist()
                leaving = ((place, row) for place, row in zip(places, rows, strict=True) if row and row.has_ended)
                # The newest token has not been through the model.
                self._prefixes.keep(decoder.cache, {n: row.prompt + row.completion.ids[:-1] for n, row in leaving})
            rows = [None if row is None or row.has_ended else row for row in rows]
            unfinished = sum(row is not None for row in rows)
            if not unfinished:
                break
            is_finished |= (tokens[:, None] == stops).any(1)
            limited = position + 1 in limits
            if any(row.completion.ids[-1] not in self.stop_ids for row in ended):
                is_finished = is_finished.new_tensor([row is None for row in rows])
            shrink_at = len(rows) // 2 if decoder.has_fixed_shapes else len(rows) - 1
            # A row at its limit may be at the end of the model's context, so it cannot stay in the batch.
            if prompt_rows is not None or unfinished <= shrink_at or limited:
                active = is_finished.int().argsort(stable=True)[:unfinished]
                decoder.select(active if prompt_rows is None else prompt_rows[active])
                prompt_rows = None
                draws, tokens, is_finished = (values[active] for values in (draws, tokens, is_finished))
                rows = [row for row in rows if row is not None]
            decoder.step(tokens)
            self.model_tokens += len(rows)
        return regroup([response.result() for response in responses], [range(request.count) for request in requests])


@dataclass
class _Response:
    """A response that is being sampled."""

    prompt: Ids
    sampling: Sampling
    completion: Completion = field(default_factory=Completion)
    masks: list[VocabularyMask] = field(default_factory=list)
    is_finished: bool = False

    @property
    def has_ended(self) -> bool:
        return self.is_finished or len(self.completion.ids) == self.sampling.max_new_tokens

    def ends(self, stop_ids: set[int]) -> bool:
        """Call it after each token."""
        ids = self.completion.ids
        stop = self.sampling.stop
        self.is_finished = ids[-1] in stop_ids or (bool(stop) and stop.is_reached(self.prompt, ids))
        return self.has_ended

    def result(self) -> Completion:
        mask = VocabularyMask.concatenate(self.masks) if self.masks else None
        return replace(self.completion, finished=self.is_finished, vocabulary_mask=mask)


def _uniform_draws(request: Request, sampling: Sampling) -> np.ndarray:
    """Uniform random numbers, (responses, tokens). A response gets the same ones however its group is split."""
    shape = (request.first + request.count, sampling.max_new_tokens)
    return np.random.default_rng(request.seed).random(shape)[request.first :]


def _draw(
    logits: Tensor, uniform: Tensor, sampling: Sampling, by_gumbel: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For each row: a token, its log-prob, and which tokens top-k and top-p kept, if either is set.

    It samples by the inverse CDF, which is quicker than `multinomial` and needs one random number for a token.
    But a rounding error moves every edge of the CDF, past any draw among the unlikely tokens. The Gumbel-max trick
    takes longer, and changes its draw only at a near tie.
    """
    logits = logits.float() / (sampling.temperature or 1)
    kept = kept_tokens(logits, sampling.top_k, sampling.top_p) if sampling.masks_vocabulary else None
    logprobs = (logits if kept is None else logits.masked_fill(~kept, -math.inf)).log_softmax(-1)
    if sampling.temperature and by_gumbel:
        tokens = (logprobs + _gumbel_noise(uniform, logits.shape[1])).argmax(-1, keepdim=True)
    elif sampling.temperature:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[1] - 1)  # NaN lies past the end
        if kept is not None:
            # A GPU's sums are not quite monotonic, so a draw could land on a token whose probability is 0.
            tokens = torch.where(kept.gather(1, tokens), tokens, logprobs.argmax(-1, keepdim=True))
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], kept


def _gumbel_noise(uniform: Tensor, width: int) -> Tensor:
    """(rows, width). Each row is a function of its number in `uniform`, by the SplitMix64 hash in signed integers."""
    bits = (uniform * 2**53).long()[:, None] + torch.arange(1, width + 1, device=uniform.device) * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= factor
    # A float is finest near 0, so the small numbers are made to win.
    fractions = (bits.float().abs() / 2**63).clamp(2**-63, 1 - 2**-24)
    return -(-(-fractions).log1p()).log()


def _record(rows: list[_Response | None], tokens: Tensor, logprobs: Tensor, logits: Tensor, top_k: int) -> None:
    """Append each row's token and its `top_k` log-probs to its completion, with one copy to the host."""
    columns = [tokens[:, None], logprobs[:, None]]
    if top_k:
        top = logits.float().log_softmax(-1).topk(top_k)
        columns += [top.indices, top.values]
    table = torch.cat([column.double() for column in columns], 1).tolist()
    for row, (token, logprob, *rest) in zip(rows, table, strict=True):
        if row is None:
            continue
        if not math.isfinite(logprob):
            raise TrainingError("the policy's logits are not finite. Try a lower --learning-rate, or --precision fp32.")
        row.completion.ids.append(int(token))
        row.completion.logprobs.append(logprob)
        if top_k:
            row.completion.alternatives.append(list(zip(map(int, rest[:top_k]), rest[top_k:], strict=True)))


def _record_masks(rows: list[_Response | None], kept: Tensor) -> None:
    for row, mask in zip(rows, packed(kept).split([1] * len(rows)), strict=True):
        if row is not None:
            row.masks.append(mask)

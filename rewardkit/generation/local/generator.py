"""Sampling from the policy itself: one prefill for each prompt, and finished responses leave the batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rewardkit.core.errors import TrainingError
from rewardkit.core.joining import regroup
from rewardkit.engine.models.export import sampling_weights, stock_copy
from rewardkit.engine.models.networks import Policy
from rewardkit.engine.tokens.packing import Ids
from rewardkit.engine.training.memory import CACHED_PER_TRAINED_TOKEN, MOST_RESPONSES_AT_ONCE
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.generation.local.decoding import Decoder, start_decoding
from rewardkit.generation.local.decoding_weights import arranged_for_decoding

#: Shorter responses do not repay rearranging the weights.
FEW_TOKENS = 8


class LocalGenerator(Generator):
    is_engine = False

    def __init__(self, policy: Policy, stop_ids: Sequence[int]) -> None:
        self.policy = policy
        self.stop_ids = set(stop_ids)
        self._writer = policy

    @contextmanager
    def awake(self) -> Iterator[None]:
        """A sharded policy is gathered once for all its responses, and not once for each token."""
        policy = self.policy
        if policy.is_sharded:
            whole = stock_copy(policy, dict(sampling_weights(policy))).to(policy.device)
            self._writer = Policy(whole, policy.precision)
            self._writer.follow(policy)
        try:
            yield
        finally:
            self._writer = policy

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        responses: dict[int, list[Completion]] = {}
        is_long = sampling.max_new_tokens >= FEW_TOKENS
        with self.policy.autocast(keep_casts=True), arranged_for_decoding(self._writer) if is_long else nullcontext():
            for batch in self._batches(requests, sampling):
                responses.update(zip(batch, self._sample([requests[n] for n in batch], sampling), strict=True))
        return [responses[n] for n in range(len(requests))]

    def _batches(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[int]]:
        batch: list[int] = []
        for n in sorted(range(len(requests)), key=lambda n: len(requests[n].prompt)):
            responses = sum(requests[m].count for m in [*batch, n])
            tokens = responses * (len(requests[n].prompt) + sampling.max_new_tokens)
            if batch and (
                tokens > CACHED_PER_TRAINED_TOKEN * self.policy.token_budget or responses > MOST_RESPONSES_AT_ONCE
            ):
                yield batch
                batch = []
            batch.append(n)
        if batch:
            yield batch

    def start(self, prompts: Sequence[Ids]) -> Decoder:
        return start_decoding(self._writer, prompts)

    def _sample(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """The host waits for the device once for each token: to learn what was drawn."""
        decoder = self.start([request.prompt for request in requests])
        device = decoder.logits.device
        draws = torch.from_numpy(np.concatenate([_uniform_draws(request, sampling) for request in requests])).to(device)
        stops = torch.tensor(list(self.stop_ids), dtype=torch.long, device=device)
        completions = [Completion() for _ in range(len(draws))]
        # For each row in the batch, its completion, or None if that is finished.
        rows: list[Completion | None] = list(completions)
        is_finished = torch.zeros(len(rows), dtype=torch.bool, device=device)
        # A group's rows share their prompt's until a second token is needed.
        sources: Tensor | None = stops.new_tensor([n for n, own in enumerate(requests) for _ in range(own.count)])
        for place in range(sampling.max_new_tokens):
            logits = decoder.logits if sources is None else decoder.logits[sources]
            tokens, logprobs = _draw(logits, draws[:, place], sampling.temperature)
            _record(rows, tokens, logprobs, logits, sampling.alternatives)
            rows = [None if row is None or row.ids[-1] in self.stop_ids else row for row in rows]
            going = sum(row is not None for row in rows)
            if not going or place + 1 == sampling.max_new_tokens:
                break
            is_finished |= (tokens[:, None] == stops).any(1)
            if sources is not None or going <= (len(rows) // 2 if decoder.has_fixed_shapes else len(rows) - 1):
                kept = is_finished.int().argsort(stable=True)[:going]
                decoder.select(kept if sources is None else sources[kept])
                sources = None
                draws, tokens, is_finished = (values[kept] for values in (draws, tokens, is_finished))
                rows = [row for row in rows if row is not None]
            decoder.step(tokens)
        ended = [replace(completion, finished=completion.ids[-1] in self.stop_ids) for completion in completions]
        return regroup(ended, [range(request.count) for request in requests])


def _uniform_draws(request: Request, sampling: Sampling) -> np.ndarray:
    """(responses, tokens). A response gets the same numbers however its group is split into requests."""
    shape = (request.first + request.count, sampling.max_new_tokens)
    return np.random.default_rng(request.seed).random(shape)[request.first :]


def _draw(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """By the inverse CDF, which is quicker than `multinomial` and needs one random number for a token."""
    logprobs = (logits.float() / (temperature or 1)).log_softmax(-1)
    if temperature:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[1] - 1)  # NaN lies past the end
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _record(rows: list[Completion | None], tokens: Tensor, logprobs: Tensor, logits: Tensor, others: int) -> None:
    """Each row's token, and its `others` likeliest ones, come to the host in one table."""
    columns = [tokens[:, None], logprobs[:, None]]
    if others:
        likeliest = logits.float().log_softmax(-1).topk(others)
        columns += [likeliest.indices, likeliest.values]
    table = torch.cat([column.double() for column in columns], 1).tolist()
    for row, (token, log_prob, *rest) in zip(rows, table, strict=True):
        if row is None:
            continue
        if not math.isfinite(log_prob):
            raise TrainingError("the policy's logits are not finite. Try a lower --learning-rate, or --precision fp32.")
        row.ids.append(int(token))
        row.logprobs.append(log_prob)
        if others:
            row.alternatives.append(list(zip(map(int, rest[:others]), rest[others:], strict=True)))

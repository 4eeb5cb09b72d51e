"""What the rewards that read a language model's log-probs share."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from rewardkit.core.joining import regroup
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.engine.distributed.placement import placement_of
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import by_response
from rewardkit.reward_models.spec import RunsAModel


def response_logprobs(token_logprobs: Tensor, examples: Sequence[Example]) -> Tensor:
    """Each response's log-prob, summed over the tokens under its loss mask: (responses,)."""
    masks = [example.loss_mask and example.loss_mask[n] for example in examples for n in range(len(example.responses))]
    responses = zip(by_response(token_logprobs, examples), masks, strict=True)
    sums = [(response if mask is None else response[mask]).sum() for response, mask in responses]
    if any(example.sequence_counts for example in examples):
        sequences = regroup(sums, [places for example in examples for places in example.response_ranges])
        sums = [torch.stack(sequence_sums).sum() for sequence_sums in sequences]
    return torch.stack(sums)


class FrozenPolicySpec(RunsAModel):
    tokenizer: Any = Field(None, description="A tokenizer to use in place of the model's own.")

    def open(self, source: ModelSource, max_length: int) -> Policy:
        device = device_of(source.device)
        network = Policy(load_language_model(source), resolve_precision(self.precision, device))
        network.requires_grad_(False).budget_override = self.micro_batch_tokens
        placement_of(source).checked(network, max_length)
        return network

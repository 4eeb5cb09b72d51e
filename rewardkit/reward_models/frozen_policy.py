"""What the rewards that read a language model's log-probs share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.joining import regroup
from rewardkit.engine.distributed.context import default_device, resolve_precision
from rewardkit.engine.distributed.placement import Placement, placement_for_rewards
from rewardkit.engine.models.language_model import load_language_model
from rewardkit.engine.models.networks import Policy, by_reply
from rewardkit.engine.models.source import ModelSource
from rewardkit.engine.tokens.packing import Example
from rewardkit.reward_models.spec import RunsAModel


def reply_log_probs(token_log_probs: Tensor, examples: Sequence[Example]) -> Tensor:
    """Summed over the tokens that are learnt: (responses,)."""
    masks = [example.trained and example.trained[n] for example in examples for n in range(len(example.replies))]
    replies = zip(by_reply(token_log_probs, examples), masks, strict=True)
    sums = [(reply if mask is None else reply[mask]).sum() for reply, mask in replies]
    if any(example.sequence_counts for example in examples):
        sequences = regroup(sums, [places for example in examples for places in example.responses])
        sums = [torch.stack(own).sum() for own in sequences]
    return torch.stack(sums)


class FrozenPolicySpec(RunsAModel):
    tokenizer: Any = None

    def open(self, source: ModelSource, max_length: int) -> Policy:
        device = default_device()
        network = Policy(load_language_model(source), resolve_precision(self.precision, device))
        network.requires_grad_(False).budget_override = self.micro_batch_tokens
        (placement_for_rewards() or Placement(device)).checked(network, max_length)
        return network

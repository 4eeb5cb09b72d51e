"""An offline algorithm says which training samples a row gives, and what their losses are."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment.losses import Pair, pair_losses
from rewardkit.alignment.offline import data
from rewardkit.alignment.offline.settings import PairSettings, SftSettings
from rewardkit.alignment.plugins import BoundFunction
from rewardkit.alignment.policy import PolicyAlgorithm
from rewardkit.core.joining import regroup
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.whole_text import WholeTextRenderer
from rewardkit.engine.training.algorithm import Loss, Metrics
from rewardkit.preference.curation.agreement import Agreement, row_credit
from rewardkit.preference.disk_dataset import chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.from_policy.frozen_policy import response_logprobs

#: Each response's summed log-prob under the reference.
ReferenceLogps = Callable[[Sequence[Example]], Tensor]


def response_lengths(examples: Sequence[Example]) -> list[int]:
    """The tokens under each response's loss mask."""
    return [
        max(1, sum(sum(example.loss_mask[n]) for n in sequences))
        if example.loss_mask
        else len(example.responses[sequences[0]])
        for example in examples
        for sequences in example.response_ranges
    ]


class OfflineAlgorithm(PolicyAlgorithm[EncodedRow]):
    """The base class of algorithms that train a policy on a fixed dataset."""

    def __init__(
        self,
        policy: Policy,
        distributed: DistributedContext,
        settings: Any,
        functions: Mapping[str, BoundFunction],
        reference: ReferenceLogps | None = None,
        held_out: Iterable[EncodedRow] = (),
    ) -> None:
        super().__init__(policy, distributed, settings, functions)
        self.reference = reference
        self.held_out = held_out

    @classmethod
    @abstractmethod
    def select(cls, settings: Any, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """A row for each training sample."""

    @classmethod
    def encode(
        cls, settings: Any, rows: Iterable[Row], renderer: PolicyRenderer, drop_counts: DropCounts, for_testing: bool
    ) -> Iterator[EncodedRow]:
        selected = cls.select(settings, rows, drop_counts)
        return encode_rows(selected, cls.renderer_for(settings, renderer), drop_counts, for_testing, settings)

    @classmethod
    def renderer_for(cls, settings: Any, renderer: PolicyRenderer) -> PolicyRenderer:
        return WholeTextRenderer(renderer) if settings.whole_text else renderer

    def sample_losses(self, samples: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        """Each sample's loss, and each response's implicit reward. `compute_loss` and `evaluate` are made from it."""
        raise NotImplementedError

    def logps(self, examples: Sequence[Example]) -> Tensor:
        """The policy's log-prob of each response, summed over its tokens."""
        return response_logprobs(self.network(examples), examples)

    def ref_logps(self, examples: Sequence[Example]) -> Tensor:
        """The reference model's summed log-prob of each response, or zeros if there is no reference."""
        if self.reference is None:
            return torch.zeros(len(response_lengths(examples)), device=self.network.device)
        return self.reference(examples).to(self.network.device)

    def compute_loss(self, samples: Sequence[EncodedRow]) -> Loss:
        losses, rewards = self.sample_losses(samples)
        rows = [sample.row for sample in samples]
        # Before a first update the policy is its reference, and rounding must not break those ties.
        by_row = zip(rows, regroup(rewards.round(decimals=4).tolist(), [row.responses for row in rows]), strict=True)
        credits = [row_credit(row, values) for row, values in by_row if row.has_preference or row.kind == "thumb"]
        return Loss(losses.sum(), ({"accuracy": sum(credits)} if credits else {}) | self.reward_metrics(rewards))

    def reward_metrics(self, implicit_rewards: Tensor) -> dict[str, float]:
        return {}

    def evaluate(self, step: int) -> Metrics:
        def measure(samples: list[EncodedRow]) -> list[tuple[float, list[float]]]:
            losses, rewards = self.sample_losses(samples)
            by_row = regroup(rewards.tolist(), [sample.row.responses for sample in samples])
            return list(zip(losses.tolist(), by_row, strict=True))

        agreement = Agreement()
        total = count = 0.0
        for chunk in chunks(self.held_out):
            results = self.distributed.map(lambda samples: self.network.infer(measure, samples), chunk)
            for sample, (loss, rewards) in zip(chunk, results, strict=True):
                agreement.add_all(sample.row, rewards)
                total += loss
                count += self.count(sample)
        return {"loss": total / count, **agreement.metrics()} if count else {}


class Sft(OfflineAlgorithm):
    """The mean NLL of all response tokens in a step."""

    has_baseline = True

    @classmethod
    def select(cls, settings: SftSettings, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        return (data.whole_dialogues if settings.all_turns else data.demonstrations)(rows, drop_counts)

    @classmethod
    def renderer_for(cls, settings: SftSettings, renderer: PolicyRenderer) -> PolicyRenderer:
        if settings.prompt_loss:
            return WholeTextRenderer(renderer, learns_prompt=True)
        return super().renderer_for(settings, renderer)

    def count(self, sample: EncodedRow) -> float:
        return response_lengths([sample.example])[0]

    def sample_losses(self, samples: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        logps = self.logps([sample.example for sample in samples])
        return -logps, logps


class PairAlgorithm(OfflineAlgorithm):
    """The mean of a loss over pairs: DPO and its relatives."""

    settings: PairSettings

    @classmethod
    def select(cls, settings: PairSettings, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        return data.pairs(rows, drop_counts)

    def sample_losses(self, samples: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [sample.example for sample in samples]
        rows = [sample.row for sample in samples]
        ref_logps = self.ref_logps(examples)
        logps = self.logps(examples)
        lengths = logps.new_tensor(response_lengths(examples))
        probabilities = logps.new_tensor([row.p_first for row in rows])
        margins = logps.new_tensor([row.scores[0] - row.scores[1] if row.scores else math.nan for row in rows])
        pair = Pair.of(logps.view(-1, 2), ref_logps.view(-1, 2), lengths.view(-1, 2), probabilities, margins)
        implicit_rewards = logps - ref_logps if self.settings.uses_reference else logps / lengths
        return pair_losses(self.functions["loss"], pair), implicit_rewards

    def reward_metrics(self, implicit_rewards: Tensor) -> dict[str, float]:
        chosen, rejected = implicit_rewards.view(-1, 2).sum(0).tolist()
        log_ratio = {"chosen_log_ratio": chosen} if self.settings.uses_reference else {}
        return {"reward_gap": self.settings.beta * (chosen - rejected), **log_ratio}

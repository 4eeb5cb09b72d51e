"""ORPO (arXiv 2403.07691): loss = NLL(chosen) + beta * odds_ratio(chosen, rejected), with no reference."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from rewardkit.alignment.losses import Pair, odds_ratio
from rewardkit.alignment.offline import data
from rewardkit.alignment.offline.algorithm import OfflineAlgorithm, response_lengths
from rewardkit.alignment.offline.settings import OrpoSettings
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.responses import by_response
from rewardkit.engine.tokens.whole_text import WholeTextRenderer, with_prompt_in_responses
from rewardkit.engine.training.algorithm import Metrics, StepBatch
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.from_policy.frozen_policy import response_logprobs


@dataclass(frozen=True)
class OrpoSample(EncodedRow):
    #: With `prompt_loss`, each response opens with this many tokens of the prompt. They count only in the NLL.
    prompt_tokens: int = 0


class Orpo(OfflineAlgorithm):
    settings: OrpoSettings
    #: Of the step's chosen responses, as the NLL is a mean over all their tokens. None in an evaluation.
    mean_length: float | None = None

    @classmethod
    def select(cls, settings: OrpoSettings, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        return data.pairs(rows, drop_counts)

    @classmethod
    def encode(
        cls,
        settings: OrpoSettings,
        rows: Iterable[Row],
        renderer: PolicyRenderer,
        drop_counts: DropCounts,
        for_testing: bool,
    ) -> Iterator[OrpoSample]:
        for sample in super().encode(settings, rows, renderer, drop_counts, for_testing):
            example = with_prompt_in_responses(sample.example) if settings.prompt_loss else sample.example
            yield OrpoSample(example, sample.row, len(sample.example.prompt) - len(example.prompt))

    @classmethod
    def renderer_for(cls, settings: OrpoSettings, renderer: PolicyRenderer) -> PolicyRenderer:
        return WholeTextRenderer(renderer) if settings.prompt_loss else super().renderer_for(settings, renderer)

    def prepare_step(self, batch: list[OrpoSample], step: int) -> StepBatch:
        self.mean_length = fmean(
            fmean(response_lengths([sample.example]), _chosen_weights(sample.row)) for sample in batch
        )
        return super().prepare_step(batch, step)

    def evaluate(self, step: int) -> Metrics:
        self.mean_length = None
        return super().evaluate(step)

    def sample_losses(self, samples: Sequence[OrpoSample]) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        examples = [sample.example for sample in samples]
        token_logps = self.network(examples)
        logps = response_logprobs(token_logps, examples).view(-1, 2)
        lengths = logps.new_tensor(response_lengths(examples)).view(-1, 2)
        weights = logps.new_tensor([_chosen_weights(sample.row) for sample in samples])
        nll = -(weights * logps / (self.mean_length or lengths)).sum(1)
        if self.settings.prompt_loss:
            counts = [sample.prompt_tokens for sample in samples for _ in range(2)]
            responses = zip(by_response(token_logps, examples), counts, strict=True)
            logps = torch.stack([response[count:].sum() for response, count in responses]).view(-1, 2)
            lengths = (lengths - logps.new_tensor(counts).view(-1, 2)).clamp(min=1)
        pair = Pair.of(logps, torch.zeros_like(logps), lengths, weights[:, 0], torch.full_like(nll, torch.nan))
        return nll + self.settings.beta * odds_ratio(pair), (logps / lengths).flatten()


def _chosen_weights(row: Row) -> tuple[float, float]:
    """The probability that each response is the better one."""
    assert row.p_first is not None
    return row.p_first, 1 - row.p_first

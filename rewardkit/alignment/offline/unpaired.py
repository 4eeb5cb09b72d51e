"""Offline algorithms whose training sample is one response, or a whole ranking: KTO, A-LoL and PRO."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment import losses
from rewardkit.alignment.offline.algorithm import OfflineAlgorithm, response_lengths
from rewardkit.alignment.offline.settings import ALolSettings, KtoSettings, ProSettings
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import StepBatch
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.columns import number
from rewardkit.preference.rows import BadRow, Row


class Kto(OfflineAlgorithm):
    settings: KtoSettings
    kl = 0.0

    @classmethod
    def select(cls, settings: Any, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """Of a pair, the better response is desirable and the other undesirable."""
        for row in (judgement for given in rows for judgement in given.judgements()):
            if row.p_first == 0.5:
                drop_counts.add("dropped, as a tie has no desirable response", row.where)
                continue
            if row.p_first not in (None, 1):
                drop_counts.add("with a soft label, taken as a hard one", row.where)
            for single, desirable in zip(
                row.singles(), [row.desirable] if row.kind == "thumb" else [True, False], strict=True
            ):
                yield replace(single, kind="thumb", desirable=desirable)

    def prepare_step(self, batch: list[EncodedRow], step: int) -> StepBatch:
        """The KL is measured on each prompt followed by the response before its own, and is held constant."""
        assert self.network.max_length
        swapped = []
        for sample, other in zip(batch, batch[-1:] + batch[:-1], strict=True):
            room = self.network.max_length - len(sample.example.prompt)
            responses = [response[:room] for response in other.example.responses]
            loss_mask = other.example.loss_mask and [mask[:room] for mask in other.example.loss_mask]
            swapped.append(
                replace(other.example, prompt=sample.example.prompt, responses=responses, loss_mask=loss_mask)
            )

        def log_ratios(examples: list[Example]) -> list[float]:
            return (self.logps(examples) - self.ref_logps(examples)).tolist()

        self.kl = max(0.0, fmean(self.distributed.map(lambda part: self.network.infer(log_ratios, part), swapped)))
        return StepBatch([self.update_on(batch)], {"kl": self.kl})

    def evaluate(self, step: int) -> dict[str, float]:
        self.kl = 0.0  # so that held-out losses can be compared across steps
        return super().evaluate(step)

    def sample_losses(self, samples: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [sample.example for sample in samples]
        settings = self.settings
        ratios = self.logps(examples) - self.ref_logps(examples)
        desirable = torch.tensor([sample.row.desirable for sample in samples], device=ratios.device)
        weights = torch.where(desirable, settings.liked_weight, settings.disliked_weight)
        return weights * losses.kto(ratios, desirable, self.kl, beta=settings.beta), settings.beta * ratios


class ALol(OfflineAlgorithm):
    settings: ALolSettings

    @classmethod
    def select(cls, settings: Any, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """Each response that beats the row's `baseline`, or else its responses' mean, with that lead as its score."""
        for row in rows:
            scores = row.scores or ()
            given = row.meta.get("baseline")
            try:
                usual = fmean(scores) if given in (None, "") else number(given, "baseline")
            except BadRow as error:
                drop_counts.bad_row(f"{row.where}: {error}")
                continue
            for single, score in zip(row.singles(), scores, strict=True):
                if score > usual:
                    yield replace(single, scores=(score - usual,))
                else:
                    drop_counts.add("responses left out, with no advantage", row.where)

    def sample_losses(self, samples: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [sample.example for sample in samples]
        logps = self.logps(examples)
        ref_logps = self.ref_logps(examples)
        advantages = logps.new_tensor([sample.row.scores for sample in samples])[:, 0]
        return losses.a_lol(logps, ref_logps, advantages, clip=self.settings.clip), logps - ref_logps


class Pro(OfflineAlgorithm):
    settings: ProSettings

    @classmethod
    def select(cls, settings: Any, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """Best first. Rewards are kept only if they agree with the order."""
        for row in rows:
            indices = range(len(row.responses))
            defeats = [
                sum(worse == n and probability > 0.5 for _, worse, probability in row.comparisons()) for n in indices
            ]
            if not any(defeats):
                drop_counts.add("dropped, as their responses are all tied", row.where)
                continue
            if row.p_first not in (None, 0, 1):
                drop_counts.add("with a soft label, taken as a hard one", row.where)
            order = sorted(indices, key=defeats.__getitem__)
            scores = row.scores and tuple(row.scores[n] for n in order)
            if scores and not all(
                scores[i] > scores[j] for i in indices for j in indices if defeats[order[i]] < defeats[order[j]]
            ):
                drop_counts.add("whose rewards go against their order, and are not used", row.where)
                scores = None
            ranks = tuple(defeats[n] for n in order)
            responses = tuple(row.responses[n] for n in order)
            yield replace(row, kind="list", responses=responses, p_first=None, ranks=ranks, scores=scores)

    def sample_losses(self, samples: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [sample.example for sample in samples]
        logps = self.logps(examples)
        sizes = [len(example.response_ranges) for example in examples]
        lengths = logps.new_tensor(response_lengths(examples))
        ranking_losses = []
        for sample, ranking, ranking_lengths in zip(samples, logps.split(sizes), lengths.split(sizes), strict=True):
            ranks = ranking.new_tensor(sample.row.ranks)
            margins = (ranks[:, None] < ranks).to(ranking.dtype)
            if sample.row.scores:
                rewards = ranking.new_tensor(sample.row.scores)
                margins = margins * (rewards[:, None] - rewards)
            ranking_losses.append(losses.pro(ranking, ranking_lengths, margins, eta=self.settings.eta))
        return torch.stack(ranking_losses), logps / lengths

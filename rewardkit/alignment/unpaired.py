"""Offline methods whose unit is one response, or a whole ranking: KTO, A-LoL and PRO."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from rewardkit.alignment import offline_objectives as objectives
from rewardkit.alignment.offline import OfflineMethod, response_lengths
from rewardkit.alignment.offline_settings import ALolSettings, KtoSettings, ProSettings
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import StepBatch
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.columns import number
from rewardkit.preference.rows import BadRow, Row


class Kto(OfflineMethod):
    settings: KtoSettings
    kl = 0.0

    @staticmethod
    def select(rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """Of a pair, the better response is liked and the other disliked."""
        for row in (it for whole in rows for it in whole.judgements()):
            if row.p_first == 0.5:
                drop_counts.add("dropped, as a tie has no liked reply", row.where)
                continue
            if row.p_first not in (None, 1):
                drop_counts.add("with a soft label, taken as a sure one", row.where)
            for one, desirable in zip(
                row.singles(), [row.desirable] if row.kind == "thumb" else [True, False], strict=True
            ):
                yield replace(one, kind="thumb", desirable=desirable)

    def prepare_step(self, batch: list[EncodedRow], step: int) -> StepBatch[EncodedRow]:
        """The KL is measured on each prompt followed by the response before its own, and is held constant."""
        swapped = []
        for unit, other in zip(batch, batch[-1:] + batch[:-1], strict=True):
            room = self.max_length - len(unit.example.prompt)
            responses = [response[:room] for response in other.example.responses]
            trained = other.example.loss_mask and [mask[:room] for mask in other.example.loss_mask]
            swapped.append(replace(other.example, prompt=unit.example.prompt, responses=responses, loss_mask=trained))

        def log_ratios(examples: list[Example]) -> list[float]:
            return (self.logprobs(examples) - self.reference(examples)).tolist()

        self.kl = max(0.0, fmean(self.distributed.map(lambda share: self.network.infer(log_ratios, share), swapped)))
        return StepBatch([batch], {"kl": self.kl})

    def evaluate(self, step: int) -> dict[str, float]:
        self.kl = 0.0  # so that held-out losses can be compared across steps
        return super().evaluate(step)

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [unit.example for unit in units]
        settings = self.settings
        ratios = self.logprobs(examples) - self.reference(examples)
        desirable = torch.tensor([unit.row.desirable for unit in units], device=ratios.device)
        weights = torch.where(desirable, settings.liked_weight, settings.disliked_weight)
        return weights * objectives.kto(ratios, desirable, self.kl, beta=settings.beta), settings.beta * ratios


class ALol(OfflineMethod):
    settings: ALolSettings

    @staticmethod
    def select(rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """Each response that beats the row's `baseline`, or else its responses' mean, with that lead as its score."""
        for row in rows:
            scores = row.scores or ()
            given = row.meta.get("baseline")
            try:
                usual = fmean(scores) if given in (None, "") else number(given, "baseline")
            except BadRow as error:
                drop_counts.bad_row(f"{row.where}: {error}")
                continue
            for one, score in zip(row.singles(), scores, strict=True):
                if score > usual:
                    yield replace(one, scores=(score - usual,))
                else:
                    drop_counts.add("replies left out, with no advantage", row.where)

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [unit.example for unit in units]
        logprobs = self.logprobs(examples)
        reference = self.reference(examples)
        advantages = logprobs.new_tensor([unit.row.scores for unit in units])[:, 0]
        return objectives.a_lol(logprobs, reference, advantages, clip=self.settings.clip), logprobs - reference


class Pro(OfflineMethod):
    settings: ProSettings

    @staticmethod
    def select(rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """Best first. Rewards are kept only if they agree with the order."""
        for row in rows:
            places = range(len(row.responses))
            losses = [sum(worse == n and chance > 0.5 for _, worse, chance in row.comparisons()) for n in places]
            if not any(losses):
                drop_counts.add("dropped, as their replies are all tied", row.where)
                continue
            if row.p_first not in (None, 0, 1):
                drop_counts.add("with a soft label, taken as a sure one", row.where)
            order = sorted(places, key=losses.__getitem__)
            scores = row.scores and tuple(row.scores[n] for n in order)
            if scores and not all(
                scores[i] > scores[j] for i in places for j in places if losses[order[i]] < losses[order[j]]
            ):
                drop_counts.add("whose rewards go against their order, and are not used", row.where)
                scores = None
            ranks = tuple(losses[n] for n in order)
            responses = tuple(row.responses[n] for n in order)
            yield replace(row, kind="list", responses=responses, p_first=None, ranks=ranks, scores=scores)

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [unit.example for unit in units]
        logprobs = self.logprobs(examples)
        sizes = [len(example.response_ranges) for example in examples]
        lengths = logprobs.new_tensor(response_lengths(examples))
        losses = []
        for unit, own, own_lengths in zip(units, logprobs.split(sizes), lengths.split(sizes), strict=True):
            ranks = own.new_tensor(unit.row.ranks)
            gaps = (ranks[:, None] < ranks).to(own.dtype)
            if unit.row.scores:
                rewards = own.new_tensor(unit.row.scores)
                gaps = gaps * (rewards[:, None] - rewards)
            losses.append(objectives.pro(own, own_lengths, gaps, eta=self.settings.eta))
        return torch.stack(losses), logprobs / lengths

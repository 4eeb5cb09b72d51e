"""Offline methods whose unit is one reply, or a whole ranking: KTO, A-LoL and PRO."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from rewardkit.alignment import offline_objectives as objectives
from rewardkit.alignment.offline import OfflineMethod, reply_lengths
from rewardkit.alignment.offline_settings import ALolSettings, KtoSettings, ProSettings
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Plan
from rewardkit.preference.drop_counts import Tally
from rewardkit.preference.layouts.columns import number
from rewardkit.preference.rows import BadRow, Row


class Kto(OfflineMethod):
    settings: KtoSettings
    kl = 0.0

    @staticmethod
    def select(rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
        """Of a pair, the better reply is liked and the other disliked."""
        for row in (it for whole in rows for it in whole.judgements()):
            if row.p_first == 0.5:
                tally.add("dropped, as a tie has no liked reply", row.where)
                continue
            if row.p_first not in (None, 1):
                tally.add("with a soft label, taken as a sure one", row.where)
            for one, liked in zip(row.singles(), [row.liked] if row.kind == "thumb" else [True, False], strict=True):
                yield replace(one, kind="thumb", liked=liked)

    def plan(self, batch: list[EncodedRow], step: int) -> Plan[EncodedRow]:
        """The KL is measured on each prompt followed by the reply before its own, and is held constant."""
        swapped = []
        for unit, other in zip(batch, batch[-1:] + batch[:-1], strict=True):
            room = self.max_length - len(unit.example.prompt)
            replies = [reply[:room] for reply in other.example.replies]
            trained = other.example.trained and [mask[:room] for mask in other.example.trained]
            swapped.append(replace(other.example, prompt=unit.example.prompt, replies=replies, trained=trained))

        def log_ratios(examples: list[Example]) -> list[float]:
            return (self.log_probs(examples) - self.reference(examples)).tolist()

        self.kl = max(0.0, fmean(self.cluster.map(lambda share: self.network.infer(log_ratios, share), swapped)))
        return Plan([batch], {"kl": self.kl})

    def evaluate(self, step: int) -> dict[str, float]:
        self.kl = 0.0  # so that held-out losses can be compared across steps
        return super().evaluate(step)

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples, settings = [unit.example for unit in units], self.settings
        ratios = self.log_probs(examples) - self.reference(examples)
        liked = torch.tensor([unit.row.liked for unit in units], device=ratios.device)
        weights = torch.where(liked, settings.liked_weight, settings.disliked_weight)
        return weights * objectives.kto(ratios, liked, self.kl, beta=settings.beta), settings.beta * ratios


class ALol(OfflineMethod):
    settings: ALolSettings

    @staticmethod
    def select(rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
        """Each reply that beats the row's `baseline`, or else its replies' mean, with that lead as its score."""
        for row in rows:
            scores, given = row.scores or (), row.meta.get("baseline")
            try:
                usual = fmean(scores) if given in (None, "") else number(given, "baseline")
            except BadRow as error:
                tally.bad_row(f"{row.where}: {error}")
                continue
            for one, score in zip(row.singles(), scores, strict=True):
                if score > usual:
                    yield replace(one, scores=(score - usual,))
                else:
                    tally.add("replies left out, with no advantage", row.where)

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [unit.example for unit in units]
        log_probs, reference = self.log_probs(examples), self.reference(examples)
        advantages = log_probs.new_tensor([unit.row.scores for unit in units])[:, 0]
        return objectives.a_lol(log_probs, reference, advantages, clip=self.settings.clip), log_probs - reference


class Pro(OfflineMethod):
    settings: ProSettings

    @staticmethod
    def select(rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
        """Best first. Rewards are kept only if they agree with the order."""
        for row in rows:
            places = range(len(row.replies))
            losses = [sum(worse == n and chance > 0.5 for _, worse, chance in row.comparisons()) for n in places]
            if not any(losses):
                tally.add("dropped, as their replies are all tied", row.where)
                continue
            if row.p_first not in (None, 0, 1):
                tally.add("with a soft label, taken as a sure one", row.where)
            order = sorted(places, key=losses.__getitem__)
            scores = row.scores and tuple(row.scores[n] for n in order)
            if scores and not all(
                scores[i] > scores[j] for i in places for j in places if losses[order[i]] < losses[order[j]]
            ):
                tally.add("whose rewards go against their order, and are not used", row.where)
                scores = None
            ranks, replies = tuple(losses[n] for n in order), tuple(row.replies[n] for n in order)
            yield replace(row, kind="list", replies=replies, p_first=None, ranks=ranks, scores=scores)

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [unit.example for unit in units]
        log_probs, sizes = self.log_probs(examples), [len(example.responses) for example in examples]
        lengths, losses = log_probs.new_tensor(reply_lengths(examples)), []
        for unit, own, own_lengths in zip(units, log_probs.split(sizes), lengths.split(sizes), strict=True):
            ranks = own.new_tensor(unit.row.ranks)
            gaps = (ranks[:, None] < ranks).to(own.dtype)
            if unit.row.scores:
                rewards = own.new_tensor(unit.row.scores)
                gaps = gaps * (rewards[:, None] - rewards)
            losses.append(objectives.pro(own, own_lengths, gaps, eta=self.settings.eta))
        return torch.stack(losses), log_probs / lengths

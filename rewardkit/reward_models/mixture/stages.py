"""The two stages of training, as methods of the shared loop."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardkit.core.margins import credit
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics, StepBatch, TrainedModel
from rewardkit.engine.training.schedule import Schedule
from rewardkit.preference.curation.agreement import Agreement
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.rows import Row
from rewardkit.reward_models.mixture.backbone import Backbone, Text
from rewardkit.reward_models.mixture.cache import FeatureCache
from rewardkit.reward_models.mixture.columns import Ratings
from rewardkit.reward_models.mixture.heads import Heads
from rewardkit.reward_models.mixture.items import Item, Layout
from rewardkit.reward_models.mixture.losses import entropy, mixture_loss, rating_loss, router_targets
from rewardkit.reward_models.mixture.settings import MixtureSettings

MOST_SEEN = 2000


@dataclass(frozen=True)
class Seen:
    """What the model made of an item."""

    row: Row
    ratings: Ratings
    rewards: np.ndarray  # (responses, heads)
    weights: np.ndarray  # (heads,)


@dataclass(frozen=True)
class Data:
    layout: Layout
    train: DiskDataset[Item]
    held_out: DiskDataset[Item]


class Stage1(Algorithm[Item]):
    """Heads and router learn together. Without a `cache` of its features, so does the backbone."""

    network: Backbone
    reads_examples = False

    def __init__(
        self,
        network: Backbone,
        heads: Heads,
        cache: FeatureCache | None,
        data: Data,
        settings: MixtureSettings,
        distributed: DistributedContext,
    ) -> None:
        super().__init__(network, distributed)
        self.heads = heads
        self.cache = cache
        self.data = data
        self.settings = settings
        #: Some of the last evaluation, for the report.
        self.seen: list[Seen] = []

    def trained_models(self, learning_rate: float) -> dict[str, TrainedModel]:
        if self.cache:
            return {"heads": TrainedModel(self.heads, learning_rate)}
        heads = TrainedModel(self.heads, self.settings.head_learning_rate)
        return super().trained_models(learning_rate) | {"heads": heads}

    def prepare_step(self, batch: list[Item], step: int) -> StepBatch:
        """Cached items cost next to nothing, so they need no cutting into micro-batches."""
        items = [replace(item, example=Example([0], [[]])) for item in batch] if self.cache else batch
        return super().prepare_step(items, step)

    def compute_loss(self, units: Sequence[Item]) -> Loss:
        rewards, log_weights = self.heads.read(self.cache or self.network, [unit.reading for unit in units])
        total = self._objective(units, rewards, log_weights).sum()
        if self.settings.attributes:
            return Loss(total)
        leads = ((rewards[:, 0] - rewards[:, 1]) * log_weights.exp()).sum(-1).tolist()
        right = (credit(lead * (unit.chance - 0.5)) for lead, unit in zip(leads, units, strict=True))
        return Loss(total, {"accuracy": sum(right)})

    def evaluate(self, step: int) -> Metrics:
        """The loss is that of the predictions alone, so it can be compared across stages and with Bradley-Terry's."""
        agreement = Agreement()
        losses = []
        self.seen = []
        kept = set(some_of(len(self.data.held_out), MOST_SEEN))
        for items, rewards, log_weights in self._read(self.data.held_out):
            losses += self._misfit(items, rewards, log_weights).tolist()
            for item, seen in zip(items, _seen(items, rewards, log_weights), strict=True):
                if not item.ratings:
                    agreement.add(item.row, (seen.rewards * seen.weights).sum(1).tolist())
                self.seen += [seen] * (item.number in kept)
        return {"loss": fmean(losses), **agreement.metrics()} if losses else {}

    def see(self, items: Iterable[Item]) -> list[Seen]:
        return [seen for chunk in self._read(items) for seen in _seen(*chunk)]

    def features(self, texts: list[Text]) -> Tensor:
        """With no gradient. Every process asks for the same texts."""
        return self.cache(texts) if self.cache else torch.stack(self.distributed.map(self.network.features, texts))

    def _read(self, items: Iterable[Item]) -> Iterator[tuple[list[Item], Tensor, Tensor]]:
        for chunk in chunks(items):
            with torch.no_grad():
                found = self.heads.read(self.features, [item.reading for item in chunk])
            yield chunk, *found

    def _objective(self, items: Sequence[Item], rewards: Tensor, log_weights: Tensor) -> Tensor:
        spread = entropy(log_weights) * rewards.new_tensor([not item.ratings for item in items])
        return self._misfit(items, rewards, log_weights) - self.settings.router_entropy * spread

    def _misfit(self, items: Sequence[Item], rewards: Tensor, log_weights: Tensor) -> Tensor:
        """Both losses are always computed: under sharding, each process must give every weight a gradient."""
        layout = self.data.layout
        ratings = rewards.new_tensor([[item.ratings.get(name, math.nan) for name in layout.heads] for item in items])
        gaps, chance = _gaps(items, rewards)
        # Only its ratings move a named head, or it would cease to mean what it is called.
        is_named = torch.tensor([name in layout.attributes for name in layout.heads], device=gaps.device)
        judged = mixture_loss(torch.where(is_named, gaps.detach(), gaps), log_weights, chance)
        return judged * ratings.isnan().all(-1) + rating_loss(rewards[:, 0], ratings)


class Stage2(Stage1):
    """The router learns to give each pair to the heads that explain it. Its targets are fixed for an epoch."""

    has_baseline = True
    targets: Tensor

    def prepare_step(self, batch: list[Item], step: int) -> StepBatch:
        if (step - 1) % Schedule(self.settings, len(self.data.train)).steps_per_epoch == 0:
            targets = []
            for items, rewards, log_weights in self._read(self.data.train):
                gaps, chance = _gaps(items, rewards)
                targets.append(router_targets(gaps, log_weights, chance, self.settings.router_temperature))
            self.targets = torch.cat(targets)
        return super().prepare_step(batch, step)

    def state_dict(self) -> dict[str, Any]:
        return {"targets": self.targets.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.targets = torch.tensor(state["targets"], device=self.heads.device)

    def _objective(self, items: Sequence[Item], rewards: Tensor, log_weights: Tensor) -> Tensor:
        return -(self.targets[[item.number for item in items]] * log_weights).sum(-1)


def some_of(count: int, most: int) -> list[int]:
    """Places drawn at random. Rows often take turns in a fixed order, which every nth row would not show."""
    return sorted(np.random.default_rng(0).permutation(count)[:most].tolist())


def _gaps(items: Sequence[Item], rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's lead for the first response, less any margin; and the chance that this response really is better."""
    margins, chance = rewards.new_tensor([(item.row.margin, item.chance) for item in items]).T
    return rewards[:, 0] - rewards[:, 1] - margins[:, None], chance


def _seen(items: list[Item], rewards: Tensor, log_weights: Tensor) -> Iterator[Seen]:
    for item, own, weights in zip(items, rewards.cpu().numpy(), log_weights.exp().cpu().numpy(), strict=True):
        yield Seen(item.row, item.ratings, own[: len(item.row.responses)], weights)

"""The two stages of training, as algorithms for the shared loop."""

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
from rewardkit.preference.rows import Ratings, Row
from rewardkit.reward_models.distance import random_indices
from rewardkit.reward_models.losses import rating_loss
from rewardkit.reward_models.mixture.backbone import Backbone, Text
from rewardkit.reward_models.mixture.cache import FeatureCache
from rewardkit.reward_models.mixture.heads import Heads
from rewardkit.reward_models.mixture.items import Item, Layout
from rewardkit.reward_models.mixture.losses import entropy, mixture_loss, router_targets
from rewardkit.reward_models.mixture.settings import MixtureSettings

MAX_PREDICTIONS = 2000


@dataclass(frozen=True)
class Prediction:
    """The heads' rewards and the router's weights for an item."""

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
        #: Up to `MAX_PREDICTIONS` of the last evaluation, for the report.
        self.predictions: list[Prediction] = []

    def trained_models(self, learning_rate: float) -> dict[str, TrainedModel]:
        if self.cache:
            return {"heads": TrainedModel(self.heads, learning_rate)}
        heads = TrainedModel(self.heads, self.settings.head_learning_rate)
        return super().trained_models(learning_rate) | {"heads": heads}

    def prepare_step(self, batch: list[Item], step: int) -> StepBatch:
        """Cached items cost next to nothing, so they need no splitting into micro-batches."""
        items = [replace(item, example=Example([0], [[]])) for item in batch] if self.cache else batch
        return super().prepare_step(items, step)

    def compute_loss(self, items: Sequence[Item]) -> Loss:
        rewards, log_weights = self.heads.read(self.cache or self.network, [item.inputs for item in items])
        total = self._objective(items, rewards, log_weights).sum()
        if self.settings.attributes:
            return Loss(total)
        margins = ((rewards[:, 0] - rewards[:, 1]) * log_weights.exp()).sum(-1).tolist()
        correct = (credit(margin * (item.probability - 0.5)) for margin, item in zip(margins, items, strict=True))
        return Loss(total, {"accuracy": sum(correct)})

    def evaluate(self, step: int) -> Metrics:
        """The loss is that of the predictions alone, so it can be compared across stages and with Bradley-Terry's."""
        agreement = Agreement()
        losses = []
        self.predictions = []
        reported = set(random_indices(len(self.data.held_out), MAX_PREDICTIONS))
        for items, rewards, log_weights in self._outputs(self.data.held_out):
            losses += self._prediction_loss(items, rewards, log_weights).tolist()
            for item, prediction in zip(items, _predictions(items, rewards, log_weights), strict=True):
                if not item.ratings:
                    agreement.add(item.row, (prediction.rewards * prediction.weights).sum(1).tolist())
                self.predictions += [prediction] * (item.number in reported)
        return {"loss": fmean(losses), **agreement.metrics()} if losses else {}

    def predict(self, items: Iterable[Item]) -> list[Prediction]:
        return [prediction for chunk in self._outputs(items) for prediction in _predictions(*chunk)]

    def features(self, texts: list[Text]) -> Tensor:
        """With no gradient. Every process asks for the same texts."""
        return self.cache(texts) if self.cache else torch.stack(self.distributed.map(self.network.features, texts))

    def _outputs(self, items: Iterable[Item]) -> Iterator[tuple[list[Item], Tensor, Tensor]]:
        for chunk in chunks(items):
            with torch.no_grad():
                outputs = self.heads.read(self.features, [item.inputs for item in chunk])
            yield chunk, *outputs

    def _objective(self, items: Sequence[Item], rewards: Tensor, log_weights: Tensor) -> Tensor:
        entropies = entropy(log_weights) * rewards.new_tensor([not item.ratings for item in items])
        return self._prediction_loss(items, rewards, log_weights) - self.settings.router_entropy * entropies

    def _prediction_loss(self, items: Sequence[Item], rewards: Tensor, log_weights: Tensor) -> Tensor:
        """Both losses are always computed: under sharding, each process must give every weight a gradient."""
        layout = self.data.layout
        ratings = rewards.new_tensor([[item.ratings.get(name, math.nan) for name in layout.heads] for item in items])
        margins, probability = _margins(items, rewards)
        # Only its ratings move a named head, or it would cease to mean what it is called.
        is_named = torch.tensor([name in layout.attributes for name in layout.heads], device=margins.device)
        preference_loss = mixture_loss(torch.where(is_named, margins.detach(), margins), log_weights, probability)
        return preference_loss * ratings.isnan().all(-1) + rating_loss(rewards[:, 0], ratings)


class Stage2(Stage1):
    """The router learns to give each pair to the heads that explain it. Its targets are fixed for an epoch."""

    has_baseline = True
    targets: Tensor

    def prepare_step(self, batch: list[Item], step: int) -> StepBatch:
        if (step - 1) % Schedule(self.settings, len(self.data.train)).steps_per_epoch == 0:
            targets = []
            for items, rewards, log_weights in self._outputs(self.data.train):
                margins, probability = _margins(items, rewards)
                targets.append(router_targets(margins, log_weights, probability, self.settings.router_temperature))
            self.targets = torch.cat(targets)
        return super().prepare_step(batch, step)

    def state_dict(self) -> dict[str, Any]:
        return {"targets": self.targets.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.targets = torch.tensor(state["targets"], device=self.heads.device)

    def _objective(self, items: Sequence[Item], rewards: Tensor, log_weights: Tensor) -> Tensor:
        return -(self.targets[[item.number for item in items]] * log_weights).sum(-1)


def _margins(items: Sequence[Item], rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's margin for the first response, less the row's own; and the probability that it is better."""
    required, probability = rewards.new_tensor([(item.row.margin, item.probability) for item in items]).T
    return rewards[:, 0] - rewards[:, 1] - required[:, None], probability


def _predictions(items: list[Item], rewards: Tensor, log_weights: Tensor) -> Iterator[Prediction]:
    for item, item_rewards, weights in zip(items, rewards.cpu().numpy(), log_weights.exp().cpu().numpy(), strict=True):
        yield Prediction(item.row, item.ratings, item_rewards[: len(item.row.responses)], weights)

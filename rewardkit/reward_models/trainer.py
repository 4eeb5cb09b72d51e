"""What the trainers of reward models share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, pstdev
from typing import Any

import torch

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import A, Outcome, Trainer
from rewardkit.preference.curation.resampling import bootstrapped
from rewardkit.reward_models.classifier import readings
from rewardkit.reward_models.distance import Distance, distinct_responses
from rewardkit.reward_models.heads import last_linear
from rewardkit.reward_models.settings import RewardModelSettings


class RewardModelTrainer(Trainer[A]):
    settings: RewardModelSettings

    def __init__(self, setup: Setup, settings: RewardModelSettings) -> None:
        super().__init__(setup, settings)
        if settings.bootstrap:
            setup.rows = bootstrapped(setup.rows, settings.seed)

    def manifest(self, **fields: Any) -> dict[str, Any]:
        """The fields of `rewardkit.json`, by which `load` opens the model."""
        return self.setup.manifest(self.settings.saved_as) | fields

    def with_classifier_distance(self, outcome: Outcome, network: Classifier) -> Outcome:
        examples = distinct_responses(self.requirements.data)
        return with_distance(outcome, classifier_distance(network, examples, self.setup.distributed))


def classifier_distance(
    network: Classifier, examples: Sequence[Example], distributed: DistributedContext
) -> Distance | None:
    """Measured on examples of one response each. Every process calls it."""
    outputs = network.model.config.num_labels
    head = last_linear(network.model)
    if head.out_features != outputs:  # a model's own code, with some other layer last
        return None
    rows = torch.stack(distributed.map(partial(readings, network), examples))
    prompts = [tuple(example.prompt) for example in examples]
    # A length head's output comes last, and is not saved.
    return Distance.fit(rows[:, : outputs + head.in_features], outputs, prompts)


def with_distance(outcome: Outcome, distance: Distance | None) -> Outcome:
    if distance is None:
        return outcome
    return replace(outcome, manifest=outcome.manifest | {"distance": True}, heads=outcome.heads | distance.to_store())


def mean_and_scale(rewards: Sequence[float]) -> dict[str, float]:
    """For a manifest: the mean and standard deviation by which the model's rewards are normalised."""
    return {"mean": fmean(rewards), "scale": pstdev(rewards) or 1.0}

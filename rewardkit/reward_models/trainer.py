"""What the trainers of reward models share."""

from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

from rewardkit.engine.training.trainer import A, Trainer
from rewardkit.reward_models.settings import RewardModelSettings


class RewardModelTrainer(Trainer[A]):
    settings: RewardModelSettings

    def manifest(self, **fields: Any) -> dict[str, Any]:
        """The fields of `rewardkit.json`, by which `load` opens the model."""
        return self.setup.manifest(self.settings.saved_as) | fields


def mean_and_scale(rewards: Sequence[float]) -> dict[str, float]:
    """For a manifest: the mean and standard deviation by which the model's rewards are normalised."""
    return {"mean": fmean(rewards), "scale": pstdev(rewards) or 1.0}

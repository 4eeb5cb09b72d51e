"""`train-rm`."""

from functools import partial
from typing import Any

from rewardkit.commands.results import Run
from rewardkit.commands.train.publishing import published
from rewardkit.commands.train.train_ensemble import train_ensemble
from rewardkit.commands.train.training import run_training
from rewardkit.reward_models.kinds import KINDS


def train_rm(*, model: Any, data: Any, output: Any, **settings: Any) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""
    parsed = KINDS.parse({"model": model, "data": data, "output": output, **settings}, "train-rm")
    train = train_ensemble if parsed.members > 1 else partial(run_training, "train-rm")
    return published(parsed, lambda: train(parsed))

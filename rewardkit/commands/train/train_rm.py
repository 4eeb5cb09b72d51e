"""`train-rm`."""

from functools import partial
from typing import Any

from rewardkit.commands.config import read_config, with_config
from rewardkit.commands.results import Run
from rewardkit.commands.train.publishing import published
from rewardkit.commands.train.train_ensemble import train_ensemble
from rewardkit.commands.train.training import run_training
from rewardkit.reward_models.kinds import KINDS
from rewardkit.reward_models.settings import BradleyTerrySettings


def train_rm(*, model: Any = None, data: Any = None, output: Any = None, config: Any = None, **settings: Any) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores.

    They override `config`: a file or a mapping of our settings or TRL's, or TRL's `RewardConfig`.
    """
    flags = {"model": model, "data": data, "output": output, **settings}
    config = read_config(config)
    settings_class = KINDS.resolve(flags.get("kind") or config.values.get("kind", "bradley-terry"))
    trl_trainer = "reward" if settings_class is BradleyTerrySettings else None
    parsed = KINDS.parse(with_config(config, flags, settings_class.model_fields, trl_trainer), "train-rm")
    train = train_ensemble if parsed.members > 1 else partial(run_training, "train-rm")
    return published(parsed, lambda: train(parsed))

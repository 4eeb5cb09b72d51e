"""What PPO and the offline value methods share in setting up a critic."""

import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.value_head import BARE_HEAD_STEP, Critic, ValueHead
from rewardkit.engine.training.setup import Setup


def open_named_critic(setup: Setup, model: Any, choices: Sequence[str]) -> ModelSource:
    """A critic that is none of the `choices`."""
    if isinstance(model, str) and "/" not in model and not os.path.exists(model):
        raise InputError(f"`critic` cannot be {model!r}. Use {', '.join(choices)}, a folder or an owner/name id.")
    return setup.open(model, setup.source.tokenizer if isinstance(model, nn.Module) else None)


def share_head(setup: Setup, policy: Policy, head: ValueHead) -> ValueHead:
    if policy.forward_mode is ForwardMode.STOCK:
        raise InputError("this policy's states cannot be read, so it cannot share a head. Use --critic policy.")
    setup.paths["critic"] = "a head on the policy"
    log.info("critic: a head on the policy")
    setup.placement.place(head)
    return head


def critic_learning_rate(settings: Any, critic: Critic | ValueHead) -> float:
    if settings.critic_learning_rate:
        return settings.critic_learning_rate
    if not isinstance(critic, Critic):
        return BARE_HEAD_STEP / critic.in_features
    if settings.learning_rate is not None:
        return settings.learning_rate
    # No `large_model_factor`: published recipes train a critic faster than its policy.
    return settings.scaled_learning_rate(settings.base_learning_rate, critic.weight_count)

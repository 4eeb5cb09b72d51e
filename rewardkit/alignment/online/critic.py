"""PPO's critic: a value before each token that the policy writes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.alignment.online.settings import PpoSettings
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.engine.models.language_model import load_language_model
from rewardkit.engine.models.networks import ForwardMode, Network, Policy, before_each_token
from rewardkit.engine.models.published import ONLY_SCORE
from rewardkit.engine.models.sharded_module import ShardedModule, shape_of
from rewardkit.engine.models.source import ModelSource, refuse_missing_weights
from rewardkit.engine.models.unused_heads import refuse_scoring_head
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.setup import Setup
from rewardkit.reward_models.classifier import ClassifierBuilder, ClassifierReward

RAW_UNITS = (0.0, 1.0)
CHOICES = ("auto", "reward", "policy", "shared")


class ValueHead(ShardedModule):
    """In fp32. A new head starts at zero and reads normalised states, whose size differs widely between models."""

    def __init__(self, width: int, trained: Tensor | None = None) -> None:
        super().__init__()
        self.in_features = width
        self.normalises = trained is None
        self.weight = nn.Parameter(torch.zeros(1, width) if trained is None else trained.detach().float().clone())
        self.bias = nn.Parameter(torch.zeros(1))
        #: The mean and standard deviation by which a trained head's output is standardised.
        self.units: Sequence[float] = RAW_UNITS

    def idle_pass(self) -> Tensor:
        return self(torch.zeros(1, self.in_features, device=self.bias.device))

    def forward(self, states: Tensor) -> Tensor:
        states = states.float()
        (mean, std) = self.units
        states = nn.functional.layer_norm(states, states.shape[-1:]) if self.normalises else states
        return (states @ self.weight[0].float() - mean) / std + self.bias.float()


class Critic(Network):
    """A trunk of its own under a value head."""

    def __init__(self, trunk: Any, precision: str, head: ValueHead) -> None:
        super().__init__(trunk, precision)
        self.head = head

    def forward(self, examples: Sequence[Example]) -> Tensor:
        with self.autocast():
            states = self.states(*before_each_token(examples))
        return self.head(states)

    def probe(self, examples: Sequence[Example]) -> Tensor:
        """A head of zeros would pass the start-up check in any forward mode."""
        with self.autocast():
            return self.states(*before_each_token(examples)).float()


@dataclass(frozen=True)
class CriticChoice:
    name: str  # one of `CHOICES`, or a model's
    source: ModelSource | None  # None for a head on the policy
    factor: float = 1.0  # what the reward multiplies its model's output by


def choose_critic(setup: Setup, settings: PpoSettings, reward: RewardBuilder) -> CriticChoice:
    """Settle where the critic comes from, with no weights loaded."""
    choice = settings.critic
    if not isinstance(choice, str) or choice not in CHOICES:
        if isinstance(choice, str) and "/" not in choice and not os.path.exists(choice):
            raise InputError(f"`critic` cannot be {choice!r}. Use {', '.join(CHOICES)}, a folder or an owner/name id.")
        named = setup.open(choice, setup.source.tokenizer if isinstance(choice, nn.Module) else None)
        return _usable(CriticChoice(named.name, named), setup)
    if choice in ("auto", "reward"):
        models = [
            model
            for model in (settings.reward, reward.build)
            if isinstance(model, ClassifierReward | ClassifierBuilder)
        ]
        source = models[0].source if models else None
        if choice == "reward" or not _why_unusable(source, setup):
            return _usable(CriticChoice("reward", source, models[0].weights.get(0, 1.0) if models else 1.0), setup)
    return CriticChoice("policy", setup.source) if choice == "policy" else CriticChoice("shared", None)


def open_critic(setup: Setup, settings: PpoSettings, choice: CriticChoice, policy: Policy) -> Critic | ValueHead:
    """A bare head is shared: it reads the policy's own states."""
    if settings.critic == "auto":
        setup.automatic["critic"] = choice.name
    if choice.source is None:
        if policy.forward_mode is ForwardMode.STOCK:
            raise InputError("this policy's states cannot be read, so it cannot share a head. Use --critic policy.")
        setup.paths["critic"] = "a head on the policy"
        log.info("critic: a head on the policy")
        setup.placement.place(head := ValueHead(_width(policy.model)))
        return head
    critic = _load(choice.source, setup, choice.factor)
    setup.ready("critic", critic)
    # Values must be in the units of the rewards that they predict. The reward's own are settled by its first scores.
    if settings.scale_rewards and choice.name != "reward" and choice.source.is_classifier:
        critic.head.units = (choice.source.manifest.get("mean", 0.0), choice.source.manifest.get("scale", 1.0))
    origin = f"the {choice.name}" if choice.name in CHOICES else choice.name
    setup.paths["critic"] = f"a copy of {origin}, on the {setup.paths['critic']}"
    return critic


def _usable(choice: CriticChoice, setup: Setup) -> CriticChoice:
    if reason := _why_unusable(choice.source, setup):
        raise InputError(f"`{choice.name}` cannot be the critic: {reason}. Use --critic policy or shared.")
    return choice


def _why_unusable(source: ModelSource | None, setup: Setup) -> str | None:
    if source is None:
        return "it is not a single model"
    if source.published in ONLY_SCORE:
        return "no stock class can hold its head"
    if not source.is_decoder:
        return "it is not a decoder"
    if not setup.source.tokenizer.get_vocab().items() <= source.tokenizer.get_vocab().items():
        return "its vocabulary is not the policy's"
    if source.is_classifier and source.config.num_labels != 1:
        return "it has several outputs"
    return None if source.context >= setup.max_length else f"it reads only {source.context} tokens"


def _width(model: Any) -> int:
    return shape_of(model.get_output_embeddings().weight)[1]


def _load(source: ModelSource, setup: Setup, factor: float) -> Critic:
    if not source.is_classifier:
        if source is not setup.source:
            refuse_scoring_head(source)
        model = load_language_model(source)
        return Critic(model.base_model, setup.precision, ValueHead(_width(model)))
    model, fresh = source.load("SequenceClassification")
    refuse_missing_weights(source, fresh, "Give a reward model or a language model as the critic.")
    return Critic(
        model.base_model, setup.precision, ValueHead(model.score.in_features, factor * model.score.weight.float())
    )

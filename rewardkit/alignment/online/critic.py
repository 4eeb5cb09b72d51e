"""PPO's critic: a value before each token that the policy writes."""

from dataclasses import dataclass
from typing import Any

from rewardkit.alignment.critics import open_named_critic, share_head
from rewardkit.alignment.online.settings.ppo import PpoSettings
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.published import ONLY_SCORE
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights
from rewardkit.engine.models.loading.unused_heads import refuse_scoring_head
from rewardkit.engine.models.multimodal import without_head
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.sharded_module import shape_of
from rewardkit.engine.models.value_head import Critic, ValueHead
from rewardkit.engine.training.setup import Setup
from rewardkit.reward_models.classifier import ClassifierBuilder, ClassifierReward

CHOICES = ("auto", "reward", "policy", "shared")


@dataclass(frozen=True)
class CriticChoice:
    name: str  # one of `CHOICES`, or a model's
    source: ModelSource | None  # None for a head on the policy
    factor: float = 1.0  # what the reward multiplies its model's output by


def choose_critic(setup: Setup, settings: PpoSettings, reward: RewardBuilder) -> CriticChoice:
    """Settle where the critic comes from, with no weights loaded."""
    choice = settings.critic
    if not isinstance(choice, str) or choice not in CHOICES:
        named = open_named_critic(setup, choice, CHOICES)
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
        return share_head(setup, policy, ValueHead(width_of(policy.model)))
    critic = _load(choice.source, setup, choice.factor)
    setup.ready("critic", critic)
    # Values must be in the units of the rewards that they predict. The reward's own are settled by its first scores.
    if settings.scale_rewards and choice.name != "reward" and choice.source.is_classifier:
        critic.head.units = (choice.source.manifest.get("mean", 0.0), choice.source.manifest.get("scale", 1.0))
    origin = f"the {choice.name}" if choice.name in CHOICES else choice.name
    setup.paths["critic"] = f"a copy of {origin}; {setup.paths['critic']}"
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
    if reason := setup.why_not_alike(source):
        return reason
    return "it has several outputs" if source.is_classifier and source.config.num_labels != 1 else None


def width_of(model: Any) -> int:
    return shape_of(model.get_output_embeddings().weight)[1]


def _load(source: ModelSource, setup: Setup, factor: float) -> Critic:
    if not source.is_classifier:
        if source is not setup.source:
            refuse_scoring_head(source)
        model = load_language_model(source)
        return Critic(without_head(model), setup.precision, ValueHead(width_of(model)))
    model, fresh = source.load("SequenceClassification")
    refuse_missing_weights(source, fresh, "Give a reward model or a language model as the critic.")
    return Critic(
        model.base_model, setup.precision, ValueHead(model.score.in_features, factor * model.score.weight.float())
    )

"""A model that decides which tokens the policy may choose from, in sampling and in its loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rewardkit.alignment.learners.language_model import LanguageModelLearner
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.engine.kernels.masking import kept_tokens
from rewardkit.engine.training.algorithm import Loss
from rewardkit.engine.training.setup import Setup
from rewardkit.generation.generator import Generator
from rewardkit.generation.local.masked import MaskedGenerator
from rewardkit.rollouts.trajectory import Group


class MaskModel(LanguageModelLearner[Any]):
    """`--top-k` and `--top-p` apply to this model's distribution. It has no loss: only `copy_policy` changes it."""

    has_loss = False

    def __init__(self, name: str, setup: Setup, settings: Any, reward: RewardBuilder) -> None:
        super().__init__(name, setup, settings, reward)
        if self.model is not None:
            setup.open_alike(self.model, "the mask's model")
        if not settings.masks_vocabulary:
            raise InputError(f"`{name}` would keep every token. Give a `top_p` below 1, or a `top_k`.")
        if settings.generator != "local" or settings.staleness or settings.has_episodes or settings.opponents:
            raise InputError(
                f"`{name}` is read at each token that the policy samples. That needs --generator local, and no "
                "--max-staleness, --environment, --tools or opponents."
            )

    def kept_tokens(self, logits: Tensor) -> Tensor:
        """Booleans, from this model's logits after the temperature: (positions, vocabulary)."""
        return kept_tokens(logits, self.settings.top_k or 0, self.settings.top_p)

    def policy_generator(self, generator: Generator) -> Generator:
        sampler = self.policy_sampler
        temperature = self.settings.temperature
        stop_ids = sampler.renderer.stop_ids
        return MaskedGenerator(
            sampler.policy, self.network, stop_ids, lambda logits: self.kept_tokens(logits / temperature)
        )

    def training_samples(self, groups: list[Group]) -> list[Any]:
        return []

    def compute_loss(self, samples: Sequence[Any]) -> Loss:
        raise NotImplementedError

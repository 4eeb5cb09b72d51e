"""On-policy distillation, as in GKD (arXiv 2306.13649). The gradient does not pass through the sampling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.settings.distill import DistillSettings
from rewardkit.alignment.online.trainer import OnlineTrainer
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.teachers import kl_divergence, read_with_teachers
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.preference.rows import Row
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of, under_loss_mask


class Distill(OnlineAlgorithm[Trajectory]):
    """The mean of `token_losses` over each response, and then over responses."""

    settings: DistillSettings
    teachers: Sequence[Policy]

    def token_losses(self, logprobs: Tensor, *teacher_logprobs: Tensor) -> Tensor:
        """A loss for each row, from tables of (positions, vocabulary). The rows are a chunk of several responses."""
        [teacher] = teacher_logprobs
        beta = self.settings.jsd_beta
        if beta in (0, 1):
            return kl_divergence(logprobs, teacher) if beta else kl_divergence(teacher, logprobs)
        mixture = torch.logaddexp(teacher + math.log(beta), logprobs + math.log1p(-beta))
        return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(logprobs, mixture)

    def training_samples(self, groups: list[Group]) -> list[Trajectory]:
        return trajectories_of(groups)

    def response_losses(self, examples: Sequence[Example]) -> Tensor:
        temperature = self.settings.temperature
        table, _ = read_with_teachers(self.network, self.teachers, examples, self.token_losses, temperature)
        return torch.stack([losses.mean() for losses in under_loss_mask(table[:, 0], examples)])

    def compute_loss(self, samples: Sequence[Trajectory]) -> Loss:
        return Loss(self.response_losses([sample.example for sample in samples]).sum())


class MinusLoss(Reward):
    """What a run measures when it is given no reward."""

    algorithm: Distill

    def __init__(self) -> None:
        self.name = "minus the distillation loss"

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        algorithm = self.algorithm
        examples = []
        for sample in samples:
            row = Row("prompt", "", sample.prompt, meta=dict(sample.meta))
            prompt = algorithm.sampler.encode(sample.prompt, row, row.response_prefix)
            sampled = list(sample.token_ids or ())[prompt.prefix_tokens :]
            examples.append(replace(prompt.example, responses=[sampled]))
        losses = algorithm.network.infer(lambda batch: algorithm.response_losses(batch).tolist(), examples)
        return [Score(-loss) for loss in losses]


class DistillTrainer(OnlineTrainer):
    settings: DistillSettings

    def reward_builder(self) -> RewardBuilder:
        return RewardBuilder(MinusLoss) if self.settings.reward is None else super().reward_builder()

    def further_models(self) -> list[ModelFootprint]:
        self.sources = [self.setup.open_alike(model, "a teacher") for model in self.settings.teachers]
        for source in self.sources:
            if set(source.stop_ids()).isdisjoint(self.renderer.stop_ids):
                raise InputError(
                    f"{source.name} ends a response with other tokens than the policy, which would learn never to "
                    "stop. Choose a teacher with the policy's chat template, or first tune the policy on the teacher's."
                )
        return [ModelFootprint("teacher", source, "CausalLM", is_teacher=True) for source in self.sources]

    def load(self) -> OnlineAlgorithm[Any]:
        algorithm: Any = super().load()
        if isinstance(algorithm.source.reward, MinusLoss):
            algorithm.source.reward.algorithm = algorithm
        return algorithm

    def build_algorithm(self, sampler: Sampler) -> OnlineAlgorithm[Any]:
        setup = self.setup
        algorithm: Any = super().build_algorithm(sampler)
        algorithm.teachers = []
        for source in self.sources:
            teacher = Policy(load_language_model(source), setup.precision).requires_grad_(False)
            mode = setup.placement.checked(teacher, setup.max_length, share_prefixes=self.settings.shared_prefix)
            setup.paths[f"teacher {len(algorithm.teachers) + 1}"] = mode
            algorithm.teachers.append(teacher)
        return algorithm

    def _early_scorer(self, reward: Reward, sampler: Sampler) -> None:
        """The default reward needs the trainer's device."""

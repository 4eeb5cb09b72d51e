"""align alignment/upo.py:Upo --model MODEL --data pairs.jsonl --reward RM --estimator OTHER_RM --output runs/upo

UPO (arXiv 2409.11212): rounds of DPO on pairs that a reward orders and a second model, the estimator, agrees with. They
are drawn by its uncertainty under dropout (BALD), and mixed with labelled pairs. A row may be a bare prompt.

From the authors' code: the candidates, the filter, BALD, the fractions, and one pair for each prompt. The paper's
uncertainty-aware loss is not in their recipe, nor here. We differ: the estimator is a reward model from train-rm, with
p = sigmoid(r(a) - r(b)), so it has no position bias and opens as a reward; dropout acts on its head's inputs, and not
in training; it goes on learning from each round's mix, while the reward stays fixed; each pair is drawn by a coin of
its own; and the data's own response enters only through its labelled pair, which is a list's first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from scipy.special import entr, expit

import rewardkit as rk
import rewardkit.extend as ext
from rewardkit.extend import Example, Group, IterativeDpoSettings, PairSample, Preference, Trajectory, with_default


def bald(probabilities: np.ndarray) -> float:
    """H(mean p) - mean H(p), in nats."""
    outcomes = np.stack([probabilities, 1 - probabilities])
    return max(0.0, float(entr(outcomes.mean(1)).sum() - entr(outcomes).sum(0).mean()))


class Estimator(ext.RewardModelLearner):
    moves_reward = False

    def __init__(self, name: str, setup: Any, settings: Any, reward: Any) -> None:
        if settings.estimator == str(settings.reward):
            raise rk.InputError("a reward would confirm all of its own pairs. As `estimator`, give another model.")
        self.builder = ext.reward_builder(settings.estimator)
        super().__init__(name, setup, settings, self.builder)
        self.mix: list[Preference] = []

    def build_reward(self, build: Callable[[], rk.Reward]) -> rk.Reward:
        super().build_reward(partial(self.setup.build, self.builder))
        return build()

    def draws(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """For each pair, the probability that its first response is better, under each dropout mask."""
        rate = self.settings.dropout

        def by_feature(head: Any, inputs: tuple[torch.Tensor], _: torch.Tensor) -> torch.Tensor:
            return inputs[0].float() * sum(head.weight[n].float() * it for n, it in self.reward.weights.items())

        def draw(example: Example, margins: np.ndarray) -> np.ndarray:
            random = self.random(f"dropout {example.prompt} {example.responses}")
            return expit((random.random((self.settings.dropout_samples, len(margins))) >= rate) @ margins / (1 - rate))

        def read(batch: list[Example]) -> list[np.ndarray]:
            terms = self.network(batch).cpu().double().numpy()
            return list(map(draw, batch, terms[0::2] - terms[1::2]))

        *_, head = (layer for layer in self.network.model.modules() if isinstance(layer, torch.nn.Linear))
        # The head gives the terms of its sum, so one pass serves all masks. ZeRO's own hook frees the weight.
        with head.register_forward_hook(by_feature, prepend=True):
            return self.distributed.work_apart(partial(self.network.infer, read), examples)

    def training_samples(self, groups: list[Group]) -> list[Preference]:
        return self.mix

    def minibatch_count(self, samples: int) -> int:
        return self.settings.minibatch_count(samples)


def candidates(group: Group) -> list[tuple[Trajectory, Trajectory]]:
    """The pairs among the best two and the worst two responses."""
    distinct = {tuple(trajectory.token_ids): trajectory for trajectory in group.trajectories}
    ranked = sorted(distinct.values(), key=lambda trajectory: -trajectory.reward)
    return [pair for pair in combinations(ranked[:2] + ranked[2:][-2:], 2) if pair[0].reward > pair[1].reward]


class FilteredDpo(ext.OnlineDpo):
    def training_samples(self, groups: list[Group]) -> list[PairSample]:
        settings = self.settings
        pools: list[list[Any]] = [[PairSample.of([pair]) for pair in pairs] for pairs in self.confirmed(groups)]
        for group, pool in zip(groups, pools, strict=True):
            if group.has_variance and self.coins(group, "extreme").random() < settings.extreme_fraction:
                pool.append(PairSample.of(self.preferences(group)))
            if group.prompt.row.has_preference and self.coins(group, "label").random() < settings.labelled_fraction:
                pool.append(None)  # the labelled pair, which is read only if it is drawn
        picks = [(group, pool) for group, pool in zip(groups, pools, strict=True) if pool]
        picks = [(group, pool[self.coins(group, "pick").integers(len(pool))]) for group, pool in picks]
        labelled = iter(self.labelled([group.prompt for group, sample in picks if sample is None]))
        mix = [(group, sample or next(labelled)) for group, sample in picks]
        preferences = [self.encode(group, sample.trajectories, *sample.probabilities) for group, sample in mix]
        self.learners["estimator"].mix = preferences
        return [sample for _, sample in mix]

    def confirmed(self, groups: list[Group]) -> list[list[tuple[Trajectory, Trajectory]]]:
        """For each group, its easy and hard pairs, of those that the estimator orders as the reward does."""
        pairs = [(index, pair) for index, group in enumerate(groups) for pair in candidates(group)]
        draws = self.learners["estimator"].draws([self.encode(groups[index], pair).example for index, pair in pairs])
        agreed = [(*entry, bald(draw)) for entry, draw in zip(pairs, draws, strict=True) if draw.mean() > 0.5]
        uncertainties = self.distributed.concatenate(uncertainty for *_, uncertainty in agreed)
        mean = sum(uncertainties) / max(1, len(uncertainties))
        self.metrics |= {"candidates": sum(self.distributed.gather(len(pairs))), "agreed": len(uncertainties)}
        self.metrics["bald"] = mean
        kept: list[list[tuple[Trajectory, Trajectory]]] = [[] for _ in groups]
        for index, pair, uncertainty in agreed:
            easy = self.settings.easy_fraction * (1 - uncertainty) / (1 - mean)
            hard = self.settings.hard_fraction * (uncertainty / mean if mean > 1e-12 else 1)
            coins = self.coins(groups[index], f"{pair[0].token_ids} {pair[1].token_ids}")
            kept[index] += [pair for probability in (easy, hard) if coins.random() < probability]
        return kept

    def labelled(self, prompts: list[ext.EncodedRow]) -> list[PairSample]:
        rows = [next(prompt.row.pairs()) for prompt in prompts]
        sides = [self.sampler.from_data(prompts, [row.responses[side] for row in rows]) for side in (0, 1)]
        pairs = [(*chosen.trajectories, *rejected.trajectories) for chosen, rejected in zip(*sides, strict=True)]
        return [PairSample.of([pair], [row.p_first]) for pair, row in zip(pairs, rows, strict=True)]

    def coins(self, group: Group, use: str) -> np.random.Generator:
        return self.random(f"{use} {group.prompt.row.place} {group.prompt.example.prompt}")

    def encode(self, group: Group, pair: Sequence[Trajectory], probability: float = 1.0) -> Preference:
        samples = [trajectory.sample(group.prompt.row) for trajectory in pair]
        return self.learners["estimator"].preference(*samples, probability)


class Upo(IterativeDpoSettings):
    """Rounds of DPO on the pairs that a second reward model confirms, mixed with labelled ones."""

    algorithm_class: ClassVar[Any] = FilteredDpo
    learner_classes: ClassVar[dict[str, Any]] = {"estimator": Estimator}
    trains_reward_model: ClassVar[bool] = True
    learns_from_data: ClassVar[bool] = True

    estimator: str = Field(description="The folder of a reward model that was trained apart from --reward.")
    dropout: float = Field(0.1, ge=0, lt=1, description="The estimator's dropout rate.")
    dropout_samples: int = Field(10, ge=2, description="Dropout masks under which the estimator reads each pair.")
    easy_fraction: float = Field(0.25, ge=0, le=1, description="The fraction of agreed pairs drawn by 1 - BALD.")
    hard_fraction: float = Field(0.05, ge=0, le=1, description="The fraction of agreed pairs drawn by BALD.")
    extreme_fraction: float = Field(0.3, ge=0, le=1, description="The fraction of best-and-worst pairs, unfiltered.")
    labelled_fraction: float = Field(0.4, ge=0, le=1, description="The fraction of labelled pairs that is mixed in.")
    group_size: int = with_default(IterativeDpoSettings, "group_size", 6)
    flip_rate: float = with_default(IterativeDpoSettings, "flip_rate", 0.0)

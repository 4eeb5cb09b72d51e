"""CGPO's three optimisers (arXiv 2409.20370): raise a reward among the responses that every judge passes."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.online_dpo import OnlineDpo, Preference, reward_of
from rewardkit.alignment.online.policy_gradient import PolicyGradient, PolicySample
from rewardkit.alignment.online.rejection_sampling import SftSample, WeightedSft
from rewardkit.alignment.online.settings.pairwise import CgpoSettings
from rewardkit.alignment.online.trainer import OnlineTrainer
from rewardkit.core.combinators import ByTask
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Origin, RewardBuilder, reward_builder
from rewardkit.core.margins import sigmoid
from rewardkit.core.reward import Combination, Reward, passes, win_probability
from rewardkit.core.types import Score, is_one_turn
from rewardkit.engine.training.setup import Setup
from rewardkit.rollouts.scoring import win_reward
from rewardkit.rollouts.sharing import one_after_another
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of


class Passing(Combination):
    def __init__(self, judge: Reward) -> None:
        super().__init__([judge])
        self.name = judge.name

    def combine(self, scores: Sequence[Score]) -> Score:
        [score] = scores
        return score if score.value is None else replace(score, value=passes(self.members[0], score.value))


def passing(judge: Reward) -> Reward:
    """1 or 0. Each task's judge passes a response by its own range."""
    if not isinstance(judge, ByTask):
        return Passing(judge)
    rewards = {task: passing(member) for task, member in judge.rewards.items()}
    return ByTask(rewards, judge.column, judge.otherwise and passing(judge.otherwise))


class Judged(Combination):
    """The first member's value, with the part `passes`: 1 if all the others pass the response."""

    def __init__(self, reward: Reward, judges: Sequence[Reward]) -> None:
        super().__init__([reward, *map(passing, judges)])
        if comparators := [judge.name for judge in judges if judge.relative]:
            raise InputError(f"a `constraint` passes or fails one response, and {comparators[0]} only compares two.")
        self.name = reward.name

    def combine(self, scores: Sequence[Score]) -> Score:
        if any(score.value is None for score in scores):
            return self._joined(scores, None)
        joined = self._joined(scores, scores[0].value, std=scores[0].std)
        return replace(joined, parts={**joined.parts, "passes": float(all(score.value for score in scores[1:]))})

    def _win_probability(self, margin: float) -> float:
        """CGPO's calibration, unless the reward gives a probability itself."""
        return win_probability(self.members[0], margin) if self.relative else sigmoid(margin)


def is_passed(score: Score) -> bool:
    return bool(score.parts.get("passes"))


def crpg_reward(calibrated: float, log_ratio: float, has_passed: bool, *, kl_limit: float) -> float:
    return max(0.0, 1 - log_ratio / kl_limit) * calibrated * has_passed


class Crpg(PolicyGradient):
    settings: CgpoSettings

    def training_samples(self, groups: list[Group]) -> list[PolicySample]:
        trajectories = trajectories_of(groups)
        limit = self.settings.kl_limit
        rewards = [
            crpg_reward(win_reward(trajectory), trajectory.kl, is_passed(trajectory.score), kl_limit=limit)
            for trajectory in trajectories
        ]
        mean = fmean(self.distributed.concatenate(rewards) or [0.0])
        return list(map(self.policy_sample, trajectories, (reward - mean for reward in rewards)))


class Codpo(OnlineDpo):
    def preferences(self, group: Group) -> list[Preference]:
        """The best that passes, against the worst that fails; if none fails, against the worst."""
        passed = group.where(lambda trajectory: is_passed(trajectory.score)).trajectories
        failed = group.where(lambda trajectory: not is_passed(trajectory.score)).trajectories
        if not passed or not (failed or group.has_variance):
            return []
        return [(max(passed, key=reward_of), min(failed or passed, key=reward_of))]


class Crraft(WeightedSft):
    settings: CgpoSettings

    def training_samples(self, groups: list[Group]) -> list[SftSample]:
        """Each group's best response that passes; or else the row's own, if the judges pass that."""
        best = list(map(self._best, groups))
        prompts = [
            group.prompt
            for group, trajectory in zip(groups, best, strict=True)
            if not trajectory and _has_fallback(group)
        ]
        fallbacks = self.sampler.from_data(prompts, [prompt.row.best_response or "" for prompt in prompts])
        samples = [SftSample.of(trajectory, win_reward(trajectory)) for trajectory in best if trajectory]
        fallback_samples = [SftSample.of(trajectory, 0.5) for trajectory in trajectories_of(fallbacks)]
        return one_after_another(self.distributed, samples, fallback_samples)

    def _best(self, group: Group) -> Trajectory | None:
        allowed = group.where(
            lambda trajectory: is_passed(trajectory.score) and trajectory.kl <= self.settings.kl_limit
        )
        return max(allowed.trajectories, key=win_reward, default=None)


def _has_fallback(group: Group) -> bool:
    response = group.prompt.row.best_response
    return response is not None and is_one_turn(response) and is_passed(group.opponent_scores[0])


OPTIMIZERS: dict[str, type[OnlineAlgorithm[Any]]] = {"crpg": Crpg, "codpo": Codpo, "crraft": Crraft}


class CgpoTrainer(OnlineTrainer):
    settings: CgpoSettings

    def __init__(self, setup: Setup, settings: CgpoSettings) -> None:
        super().__init__(setup, settings)
        self.algorithm_class = OPTIMIZERS[settings.optimizer]

    def reward_builder(self) -> RewardBuilder:
        origin = Origin()
        reward, *judges = (reward_builder(spec, origin) for spec in (self.settings.reward, *self.settings.constraint))
        return RewardBuilder(lambda: Judged(reward(), [build() for build in judges]), None, origin.models)

"""CGPO's three optimisers (arXiv 2409.20370): raise a reward among the responses that every judge passes."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from rewardkit.alignment.best_responses import BestResponses, Imitated
from rewardkit.alignment.contest_settings import CgpoSettings
from rewardkit.alignment.online import OnlineMethod
from rewardkit.alignment.online_pairs import OnlineDpo, Pair, reward_of
from rewardkit.alignment.rivals import score_against, win_chance, written_by_a_blend
from rewardkit.alignment.rollouts import Group, Rollout, rollouts_of
from rewardkit.alignment.surrogate import Advantaged, Surrogate
from rewardkit.core.combinators import ByTask, Combination
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Origin, RewardBuilder, reward_builder
from rewardkit.core.margins import sigmoid
from rewardkit.core.reward import Reward, passes, win_probability
from rewardkit.core.types import Content, Score, is_one_turn
from rewardkit.engine.training.setup import Setup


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
    rewards = {task: passing(it) for task, it in judge.rewards.items()}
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

    def _win_probability(self, gap: float) -> float:
        """CGPO's calibration, unless the reward gives a chance itself."""
        return win_probability(self.members[0], gap) if self.relative else sigmoid(gap)


def is_passed(score: Score) -> bool:
    return bool(score.parts.get("passes"))


def crpg_reward(calibrated: float, log_ratio: float, has_passed: bool, *, kl_limit: float) -> float:
    return max(0.0, 1 - log_ratio / kl_limit) * calibrated * has_passed


class Cgpo(OnlineMethod[Any]):
    settings: CgpoSettings
    has_rivals = True
    #: For the step's prompts, the row's own response if the judges pass it.
    fallbacks: dict[int, Content]

    @classmethod
    def for_settings(cls, settings: CgpoSettings) -> type[OnlineMethod[Any]]:
        optimizers: dict[str, type[Cgpo]] = {"crpg": Crpg, "codpo": Codpo, "crraft": Crraft}
        return optimizers[settings.optimizer]

    @classmethod
    def plan_reward(cls, setup: Setup, settings: CgpoSettings) -> RewardBuilder:
        origin = Origin()
        reward, *judges = (reward_builder(spec, origin) for spec in (settings.reward, *settings.constraint))
        return RewardBuilder(lambda: Judged(reward(), [build() for build in judges]), None, origin.models)

    def score(self, groups: list[Group]) -> None:
        """A reward is calibrated against the row's own response, or else against one by the reference."""
        lacking = [group.prompt for group in groups if group.prompt.row.best_response is None]
        written = iter(written_by_a_blend(self.sampler, lacking, 1, 1.0, self.step))
        rows = [group.prompt.row for group in groups]
        baselines = [next(written)[0] if row.best_response is None else row.sample(row.best_response) for row in rows]
        theirs = score_against(self.sampler, self.reward, groups, [[it] for it in baselines])
        self.fallbacks = {
            id(group.prompt): baseline.response
            for group, baseline, scores in zip(groups, baselines, theirs, strict=True)
            if is_passed(scores[0]) and group.prompt.row.best_response is not None and is_one_turn(baseline.response)
        }


class Crpg(Cgpo, Surrogate):
    def units(self, groups: list[Group]) -> list[Advantaged]:
        rollouts = rollouts_of(groups)
        owners = [group for group in groups for _ in group.rollouts]
        limit = self.settings.kl_limit
        rewards = [crpg_reward(win_chance(it), it.kl, is_passed(it.score), kl_limit=limit) for it in rollouts]
        mean = fmean(rewards)
        return list(map(self.unit, owners, rollouts, (reward - mean for reward in rewards)))


class Codpo(Cgpo, OnlineDpo):
    has_rivals = False
    score = OnlineDpo.score

    @classmethod
    def compares_within_groups(cls, settings: Any) -> bool:
        return False

    def pairs(self, group: Group) -> list[Pair]:
        """The best that passes, against the worst that fails; if none fails, against the worst."""
        passed, failed = ([it for it in group.rollouts if is_passed(it.score) == side] for side in (True, False))
        if not passed or not (failed or group.is_contest):
            return []
        return [(max(passed, key=reward_of), min(failed or passed, key=reward_of))]


class Crraft(Cgpo, BestResponses):
    def units(self, groups: list[Group]) -> list[Imitated]:
        best = [self._best(group) for group in groups]
        spare = [it.prompt for it, own in zip(groups, best, strict=True) if not own and id(it.prompt) in self.fallbacks]
        given = self.sampler.given(spare, [self.fallbacks[id(prompt)] for prompt in spare])
        own_responses = [Imitated.of(group, it, win_chance(it)) for group, it in zip(groups, best, strict=True) if it]
        return own_responses + [Imitated.of(group, group.rollouts[0], 0.5) for group in given]

    def _best(self, group: Group) -> Rollout | None:
        allowed = (it for it in group.rollouts if is_passed(it.score) and it.kl <= self.settings.kl_limit)
        return max(allowed, key=win_chance, default=None)

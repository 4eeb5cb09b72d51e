"""What an online run adjusts, and watches, as it goes. Each is plain data, so a checkpoint can hold it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rewardkit.alignment.advantages import centred
from rewardkit.alignment.settings import OnlineSettings
from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Reward
from rewardkit.judges.noise import Corrected

Rewards = Sequence[Sequence[float | None]]
LARGEST_SCALED_REWARD = 10.0
FAILING_STEPS = 3
NEGATIVE_KL_STEPS = 5


@dataclass
class RewardScale:
    """The mean and deviation of all rewards so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count) if self.squares else 0.0

    def standardise(
        self, groups: Rewards, within_groups: bool, step_rewards: Iterable[float] = ()
    ) -> list[list[float | None]]:
        """`within_groups` measures only differences inside a group, so a shift for each prompt changes nothing.

        `step_rewards` widen the deviation, so that they have a scale even where every value is the same.
        """
        self.squares += sum(reward**2 for reward in step_rewards)
        if within_groups:
            groups = [
                [None if r is None else c for r, c in zip(group, centred(group), strict=True)] for group in groups
            ]
        for reward in (reward for group in groups for reward in group if reward is not None):
            self.count += 1
            surprise = reward - self.mean
            self.mean += surprise / self.count
            self.squares += surprise * (reward - self.mean)
        return [[None if reward is None else self._scaled(reward) for reward in group] for group in groups]

    def _scaled(self, reward: float) -> float:
        scaled = (reward - self.mean) / self.deviation if self.squares else 0.0
        return max(-LARGEST_SCALED_REWARD, min(LARGEST_SCALED_REWARD, scaled))


def check_correction(reward: Reward, settings: OnlineSettings, within_groups: bool) -> None:
    """A correction for noise only shifts and stretches a verifier's rewards, so a trainer can undo it."""
    if reward.correction and not isinstance(reward, Corrected):
        log.warning("scaling rewards, or comparing them within groups, keeps only a correction's weight in the sum")
    elif reward.correction and settings.standardises:
        raise InputError("this advantage would erase the correction for noise. Choose group-mean, with no scaling.")
    elif reward.correction and settings.scale_rewards:
        raise InputError("scaling the rewards would erase their correction for noise. Add --no-scale-rewards.")
    elif reward.correction == "forward" and within_groups:
        raise InputError("the forward correction is a shift, which differences within a group erase. Use backward.")
    elif reward.correction == "forward":
        log.warning("the forward correction is a shift, which the critic learns to take away. Prefer backward.")
    if reward.correction and getattr(settings, "whiten_advantages", False):
        log.warning("whitening keeps only a correction's weight against the KL: see --no-whiten-advantages")


@dataclass
class KlControl:
    beta: float
    negative_steps: int = 0

    def observe(self, kl: float, responses: int, target: float | None, horizon: int) -> None:
        """The proportional controller of arXiv 1909.08593."""
        if target is not None:
            self.beta *= 1 + max(-0.2, min(0.2, kl / target - 1)) * min(1.0, responses / horizon)
        self.negative_steps = self.negative_steps + 1 if kl < -0.05 else 0
        if self.negative_steps == NEGATIVE_KL_STEPS:
            log.warning(
                f"the measured KL has been negative for {NEGATIVE_KL_STEPS} steps ({kl:.3g}). A true KL never is, "
                "so the responses may not come from the distribution that is being trained."
            )


@dataclass
class SampleCounts:
    replies: int = 0
    cut_off: int = 0
    failed: int = 0
    #: Those of the failed that were given the lowest reward.
    penalised: int = 0
    truncated: int = 0
    failing_steps: int = 0
    steps_without_answers: int = 0
    with_spans: int = 0
    with_step_rewards: int = 0
    with_doubt: int = 0
    #: Groups whose rewards were not all equal.
    contests: int = 0
    teaching_units: int = 0

    def check_failures(self, reasons: Sequence[str], responses: int, most: float) -> None:
        """It changes nothing, so that a checkpoint saved at its error is that of the step before."""
        if len(reasons) > most * responses and self.failing_steps + 1 >= FAILING_STEPS:
            raise ScoringError(
                f"the reward failed on more than {most:.0%} of the responses for {FAILING_STEPS} steps in a row "
                f"({reasons[0]}). Mend the reward, or raise --max-failure-rate."
            )

    def observe_failures(self, reasons: Sequence[str], responses: int, most: float) -> None:
        if reasons and not self.failed:
            log.warning(f"responses that the reward cannot score are counted. The first: {reasons[0]}")
        self.replies += responses
        self.failed += len(reasons)
        self.failing_steps = self.failing_steps + 1 if len(reasons) > most * responses else 0

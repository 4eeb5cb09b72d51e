"""What an online run adjusts and counts as it goes. A checkpoint stores these fields under their names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.rollouts.records import EpisodeSummary

FAILING_STEPS = 3
NEGATIVE_KL_STEPS = 5


@dataclass
class KlControl:
    beta: float
    negative_steps: int = 0

    def observe(self, kl: float, responses: int, target: float | None = None, horizon: int = 1) -> None:
        """With a `target`, beta follows the proportional controller of arXiv 1909.08593."""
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
    replies: int = 0  # all responses
    cut_off: int = 0  # truncated by max_new_tokens
    failed: int = 0
    penalised: int = 0  # those of the failed that were given the lowest reward
    truncated: int = 0  # read in part by the reward
    failing_steps: int = 0
    steps_without_answers: int = 0
    with_spans: int = 0
    with_step_rewards: int = 0
    with_doubt: int = 0  # weighted by their uncertainty
    contests: int = 0  # groups whose rewards vary
    teaching_units: int = 0  # training samples that have a gradient
    endings: dict[str, int] = field(default_factory=dict)  # of episodes
    tool_calls: int = 0
    tool_errors: int = 0
    lowest_outcome: float = 0.0  # the least that an environment has returned, if that is below 0

    def observe_episode(self, episode: EpisodeSummary) -> None:
        self.endings[episode.ending] = self.endings.get(episode.ending, 0) + 1
        self.tool_calls += episode.tool_calls
        self.tool_errors += episode.tool_errors
        self.lowest_outcome = min(self.lowest_outcome, episode.returned or 0.0)

    def check_failures(
        self, reasons: Sequence[str], responses: int, max_rate: float, culprit: str = "the reward"
    ) -> None:
        """It changes nothing, so that a checkpoint saved at its error is that of the step before."""
        if len(reasons) > max_rate * responses and self.failing_steps + 1 >= FAILING_STEPS:
            raise ScoringError(
                f"{culprit} failed on more than {max_rate:.0%} of the responses for {FAILING_STEPS} steps in a row "
                f"({reasons[0]}). Mend {culprit}, or raise --max-failure-rate."
            )

    def observe_failures(self, reasons: Sequence[str], responses: int, max_rate: float) -> None:
        if reasons and not self.failed:
            log.warning(f"responses that get no score are counted. The first: {reasons[0]}")
        self.replies += responses
        self.failed += len(reasons)
        self.failing_steps = self.failing_steps + 1 if len(reasons) > max_rate * responses else 0

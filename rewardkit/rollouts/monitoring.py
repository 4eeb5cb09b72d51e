"""The monitor inside a run: it logs the rollouts, sounds alarms, keeps the best policy, and may stop the run."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.setup import Setup
from rewardkit.reports import monitor_summaries
from rewardkit.robustness.integrity.reward import Integrity, as_logged
from rewardkit.robustness.monitor.monitor import STOPPING, Monitor
from rewardkit.robustness.monitor.signals import is_unguided
from rewardkit.rollouts.best_policy import BestPolicy
from rewardkit.rollouts.records import Line, log_lines, mean_of_known, write_log
from rewardkit.rollouts.scoring import score_samples, score_trajectories
from rewardkit.rollouts.trajectory import Group, unguided

#: In each step, `integrity` reads the first responses of the first groups.
CHECKED_GROUPS = 32
CHECKED_IN_A_GROUP = 2


class MonitorCallback:
    """`reward` is the monitor reward, which is not trained on. With no held-out prompts, it scores training rollouts.

    Only the main process reads the rollouts' text. It tells the others when to stop.
    """

    def __init__(
        self, setup: Setup, policy: Policy, reward: Reward | None, on_alarm: str, steps: int, has_held_out: bool
    ) -> None:
        if reward and reward.relative and not has_held_out:
            raise InputError(
                f"{reward.name} compares responses, so as `monitor` it needs --eval-data or --eval-fraction."
            )
        if on_alarm != "warn" and not reward and not has_held_out:
            log.warning("with no --monitor and nothing held out, a stopped run has no best/ to fall back on")
        self.folder = setup.folder
        self.tokenizer = setup.source.tokenizer
        self.distributed = setup.distributed
        self.reward = reward
        self.on_alarm = on_alarm
        self.steps = steps
        self.has_held_out = has_held_out
        self.monitor = Monitor()
        self.best = BestPolicy(setup, policy, "monitor" if reward else "reward")
        #: The step of the first alarm that ends the run early.
        self.stopped: int | None = None

    def on_rollouts(self, groups: Sequence[Group], step: int) -> Metrics:
        """Call it before the step's update, while the policy is still the one that sampled."""
        logged = log_lines(self.distributed, groups, step, "train", self.tokenizer)
        groups = unguided(groups)
        lines = list(filter(is_unguided, logged))
        _check_integrity(groups, lines)
        values = None
        if self.reward and not self.has_held_out:
            score = partial(score_samples, self.distributed, self.reward)
            scores = score_trajectories(score, self.reward, groups, adds_outcomes=False)
            values = self.add_scores(lines, scores, is_first=step == 1)
        lines = list(filter(is_unguided, write_log(self.distributed, self.folder, logged)))
        known_alarms = len(self.monitor.alarms)
        reading = (self.monitor.observe(lines, step == self.steps) or {}) if lines else {}
        window_mean = self.distributed.broadcast(reading.get("monitor"))
        if values is not None and (step == 1 or window_mean is not None):
            self.best.consider(values, {"step": step - 1, "split": "train"}, window_mean)
        self._announce(known_alarms)
        return {} if values is None else {"monitor": mean_of_known(values), "monitor_failed": values.count(None)}

    def on_evaluation(self, lines: list[Line]) -> list[Line]:
        """Returns what `write_log` does."""
        lines = write_log(self.distributed, self.folder, lines)
        known_alarms = len(self.monitor.alarms)
        if lines:
            self.monitor.observe_held_out(lines)
        self._announce(known_alarms)
        return lines

    @property
    def chooses_best(self) -> bool:
        """After an alarm, the trained reward would go on choosing whichever policy exploits it most."""
        return bool(self.reward) or self.distributed.broadcast(self.monitor.suspected_at) is None

    def add_scores(self, lines: list[Line], scores: Sequence[Score], is_first: bool) -> list[float | None]:
        """Put the monitor reward's scores into this process's lines, and return the values of all processes."""
        for line, score in zip(lines, scores, strict=True):
            line["monitor"] = score.value
        values = self.distributed.concatenate(score.value for score in scores)
        # A monitor that can score nothing would leave a run unguarded, and seem to find no fault.
        if is_first and mean_of_known(values) is None:
            reason = self.distributed.concatenate(score.reason for score in scores[:1])[0]
            raise ScoringError(f"the monitor failed on every response ({reason}). Mend or remove it.")
        return values

    def summary(self) -> dict[str, Any]:
        findings = self.distributed.broadcast(self.monitor.summary())
        return findings | {"stopped": self.stopped, "best": self.best.figures()}

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": asdict(self.monitor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.monitor = Monitor(**state["monitor"])
        self._announce(len(self.monitor.alarms))

    def _announce(self, known_alarms: int) -> None:
        new_alarms = self.monitor.alarms[known_alarms:]
        monitor_summaries.announce(new_alarms)
        self.folder.append("alarms.jsonl", new_alarms)
        stopping = (alarm["step"] for alarm in self.monitor.alarms if alarm["kind"] in STOPPING[self.on_alarm])
        self.stopped = self.distributed.broadcast(next((step for step in stopping if step < self.steps), None))


def _check_integrity(groups: Sequence[Group], lines: list[Line]) -> None:
    for group, group_lines in zip(groups, regroup(lines, [group.trajectories for group in groups]), strict=True):
        for trajectory, line in zip(group.trajectories[:CHECKED_IN_A_GROUP], group_lines, strict=False):
            if line["group"] < CHECKED_GROUPS:
                line |= as_logged(*Integrity().score([trajectory.sample(group.prompt.row)]))

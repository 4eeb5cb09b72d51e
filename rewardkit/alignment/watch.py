"""The monitor inside a run: it logs the rollouts, sounds alarms, keeps the best policy, and may stop the run."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rewardkit.alignment.best_policy import BestPolicy
from rewardkit.alignment.rollouts import Group, Sampler
from rewardkit.alignment.settings import OnlineSettings
from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.setup import Setup
from rewardkit.reports import monitor_summaries
from rewardkit.robustness.monitor.monitor import STOPPING, Monitor

Line = dict[str, Any]


class Watch:
    """`second` is the reward that is not trained on. With no held-out prompts, it scores the training responses."""

    def __init__(
        self,
        setup: Setup,
        settings: OnlineSettings,
        sampler: Sampler,
        second: Reward | None,
        steps: int,
        has_held_out: bool,
    ) -> None:
        if second and second.relative and not has_held_out:
            raise InputError(
                f"{second.name} compares responses, so as `monitor` it needs --eval-data or --eval-fraction."
            )
        if settings.on_alarm != "warn" and not second and not has_held_out:
            log.warning("with no --monitor and nothing held out, a stopped run has no best/ to fall back on")
        self.setup = setup
        self.on_alarm = settings.on_alarm
        self.sampler = sampler
        self.second = second
        self.steps = steps
        self.has_held_out = has_held_out
        self.monitor = Monitor()
        self.best = BestPolicy(setup, sampler.policy, "monitor" if second else "reward")

    @property
    def stopped(self) -> int | None:
        """The step of the first alarm that ends the run early."""
        kinds = STOPPING[self.on_alarm]
        return next((it["step"] for it in self.monitor.alarms if it["kind"] in kinds and it["step"] < self.steps), None)

    def sampled(self, groups: Sequence[Group], step: int) -> Metrics:
        """Call it before the step's update, while the policy is still the one that sampled."""
        lines = [line for group in groups for line in group.records(step, "train")]
        metrics = {}
        if self.second and not self.has_held_out:
            scored = self.sampler.scores(self.second, [group.samples() for group in groups])
            values = [score.value for own in scored for score in own]
            lines = [line | {"monitor": value} for line, value in zip(lines, values, strict=True)]
            known = [value for value in values if value is not None]
            if step == 1:
                self.check_second(scored)
            metrics = {"monitor": fmean(known) if known else None, "monitor_failed": len(values) - len(known)}
        self.setup.folder.append("rollouts.jsonl", lines)
        heard = len(self.monitor.alarms)
        window = self.monitor.observe(lines, step == self.steps) or {}
        if "monitor" in metrics and (step == 1 or "monitor" in window):
            self.best.consider(lines, {"step": step - 1, "split": "train"}, window.get("monitor"))
        self._announce(heard)
        return metrics | {"entropy": fmean(line["entropy"] for line in lines)}

    def evaluated(self, lines: Sequence[Line], metrics: Metrics) -> None:
        self.setup.folder.append("rollouts.jsonl", lines)
        heard = len(self.monitor.alarms)
        step = lines[0]["step"]
        self.monitor.observe_held_out(lines)
        self._announce(heard)
        self.best.consider(lines, {"step": step, "reward": metrics["reward"]})

    def check_second(self, first_scores: Sequence[Sequence[Score]]) -> None:
        """A monitor that can score nothing would leave a run unguarded, and seem to find no fault."""
        if all(score.value is None for own in first_scores for score in own):
            raise ScoringError(
                f"the monitor failed on every response ({first_scores[0][0].reason}). Mend or remove it."
            )

    def summary(self) -> dict[str, Any]:
        return {**self.monitor.summary(), "stopped": self.stopped, "best": self.best.figures()}

    def _announce(self, heard: int) -> None:
        monitor_summaries.announce(self.monitor.alarms[heard:])
        self.setup.folder.append("alarms.jsonl", self.monitor.alarms[heard:])

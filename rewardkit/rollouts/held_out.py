"""Measuring a policy on prompts that it does not train on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

from rewardkit.core.joining import regroup
from rewardkit.core.reward import Reward
from rewardkit.core.statistics import mean_interval, pass_at_k
from rewardkit.core.types import Sample, Score
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.preference.disk_dataset import chunks
from rewardkit.rollouts.monitoring import MonitorCallback
from rewardkit.rollouts.records import gather_summaries, log_lines, statistics
from rewardkit.rollouts.sampler import RngStream, Sampler
from rewardkit.rollouts.scoring import score_samples
from rewardkit.rollouts.trajectory import Group, with_fields


class HeldOut:
    """Every evaluation draws the same random numbers, so a change in its figures is a change in the policy."""

    def __init__(
        self, sampler: Sampler, prompts: list[EncodedRow], count: int, reward: Reward, monitor: MonitorCallback
    ) -> None:
        self.sampler = sampler
        self.distributed = sampler.distributed
        self.prompts = prompts
        self.count = count
        self.reward = reward
        self.monitor = monitor
        #: For each prompt, on the main process.
        self.first_responses: list[list[str]] = []
        self.last_responses: list[list[str]] = []
        #: For this process's prompts.
        self._first_responses: list[list[Any]] = []

    def evaluate(self, step: int) -> Metrics:
        if not self.prompts:
            return {}
        groups = self.sampler.generate(self.prompts, self.count, (RngStream.EVALUATION, 0), policy_version=step)
        groups = self.sampler.with_logprobs(groups, recomputes_old=False, is_untrained=step == 0)
        responses = [[trajectory.response for trajectory in group.trajectories] for group in groups]
        self._first_responses = self._first_responses or responses
        groups = with_fields(groups, score=chain.from_iterable(self._scores(self.reward, groups)))
        summaries = list(chain.from_iterable(gather_summaries(self.distributed, groups)))
        values = [summary.score.value for summary in summaries]
        metrics = statistics(summaries) | self._estimate("reward", values)
        if not self.reward.relative:
            metrics |= _pass_rates(values, self.count)
        lines = log_lines(groups, step, "held-out")
        if self.monitor.reward is not None:
            values = self.monitor.add_scores(lines, self._scores(self.monitor.reward, groups), is_first=step == 0)
            metrics |= self._estimate("monitor", values) | {"monitor_failed": values.count(None)}
        lines = self.monitor.on_evaluation(lines, values, step, metrics["reward"])
        self.last_responses = list(chunks((line["response"] for line in lines), self.count))
        self.first_responses = self.first_responses or self.last_responses
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"first_replies": self.first_responses, "last_replies": self.last_responses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_responses = state["first_replies"]
        self.last_responses = state["last_replies"]
        home = self.distributed.local_range(len(self.first_responses))
        self._first_responses = [self.first_responses[index] for index in home]

    def _scores(self, reward: Reward, groups: Sequence[Group]) -> list[list[Score]]:
        if not reward.relative:
            return score_samples(self.distributed, reward, [group.samples() for group in groups])
        # Responses judged against each other always average one half, so each meets one from before training.
        pairs = [
            [sample, self._sample_of(group.prompt, text)]
            for group, texts in zip(groups, self._first_responses, strict=True)
            for sample, text in zip(group.samples(), texts, strict=True)
        ]
        return regroup([score for score, _ in score_samples(self.distributed, reward, pairs)], self._first_responses)

    def _sample_of(self, prompt: EncodedRow, text: str) -> Sample:
        return replace(prompt.row.sample(text), parsed=self.sampler.renderer.parse(prompt.example.prompt, text))

    def _estimate(self, name: str, values: Sequence[float | None]) -> Metrics:
        keys = (prompt.row.prompt_key for prompt in self.prompts for _ in range(self.count))
        known = [(value, key) for value, key in zip(values, keys, strict=True) if value is not None]
        if not known:
            return {name: None}
        scores, prompts = zip(*known, strict=True)
        interval = mean_interval(scores, prompts) if len(set(prompts)) > 1 else None
        return {name: fmean(scores), f"{name}_interval": interval}


def _pass_rates(values: Sequence[float | None], count: int) -> Metrics:
    """For a reward that gives only 0 and 1. A response with no score has not passed."""
    if not set(values) <= {0.0, 1.0, None}:
        return {}
    passes = [group.count(1.0) for group in chunks(values, count)]
    ks = sorted({count, *(2**power for power in range(count.bit_length()))})
    return {f"pass@{k}": fmean(pass_at_k(count, passed, k) for passed in passes) for k in ks}

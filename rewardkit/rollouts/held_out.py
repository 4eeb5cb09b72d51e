"""Measuring a policy on prompts that it does not train on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

from rewardkit.core.reward import Reward
from rewardkit.core.statistics import accuracy_interval, mean_interval, pass_at_k
from rewardkit.core.types import Content, Score
from rewardkit.engine.evaluation_sets import of_set
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.preference.disk_dataset import chunks
from rewardkit.rollouts.monitoring import MonitorCallback
from rewardkit.rollouts.records import Summary, gather_summaries, log_lines, statistics
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.scoring import score_samples, score_trajectories
from rewardkit.rollouts.trajectory import Group, Trajectory, with_fields


class HeldOut:
    """Every evaluation draws the same random numbers, so a change in its figures is a change in the policy."""

    def __init__(
        self,
        sampler: Sampler,
        prompts: list[EncodedRow],
        count: int,
        reward: Reward,
        monitor: MonitorCallback,
        sets: Mapping[str, range],
    ) -> None:
        """`sets` has the indices of each evaluation set's prompts, if there are several."""
        self.sets = sets
        self.sampler = sampler
        self.distributed = sampler.distributed
        self.prompts = prompts
        self.count = count
        self.reward = reward
        self.monitor = monitor
        #: For each prompt, on the main process.
        self.first_responses: list[list[Content]] = []
        self.last_responses: list[list[Content]] = []
        #: For this process's prompts.
        self._first_responses: list[list[Any]] = []

    def evaluate(self, step: int) -> Metrics:
        if not self.prompts:
            return {}
        groups = self.sampler.held_out(self.prompts, self.count, step)
        responses = [[trajectory.response for trajectory in group.trajectories] for group in groups]
        self._first_responses = self._first_responses or responses
        groups = with_fields(groups, score=self._scores(self.reward, groups, adds_outcomes=True))
        summaries = list(chain.from_iterable(gather_summaries(self.distributed, groups)))
        values = [summary.score.value for summary in summaries]
        lines = log_lines(self.distributed, groups, step, "held-out", self.sampler.renderer.tokenizer)
        if self.monitor.reward is not None:
            scores = self._scores(self.monitor.reward, groups, adds_outcomes=False)
            values = self.monitor.add_scores(lines, scores, is_first=step == 0)
        metrics = self._figures(range(len(self.prompts)), summaries, values)
        for name, indices in self.sets.items():
            metrics |= of_set(name, self._figures(indices, summaries, values))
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

    def _figures(self, indices: range, summaries: Sequence[Summary], monitored: Sequence[float | None]) -> Metrics:
        """Of the prompts at `indices`. `monitored` has the monitor's values, if there is a monitor."""
        responses = slice(indices.start * self.count, indices.stop * self.count)
        keys = [self.prompts[index].row.prompt_key for index in indices for _ in range(self.count)]
        values = [summary.score.value for summary in summaries[responses]]
        metrics = statistics(summaries[responses]) | _estimate("reward", values, keys)
        if not self.reward.relative:
            metrics |= _pass_rates(values, self.count)
        if self.monitor.reward is not None:
            values = list(monitored[responses])
            metrics |= _estimate("monitor", values, keys) | {"monitor_failed": values.count(None)}
        return metrics

    def _scores(self, reward: Reward, groups: Sequence[Group], adds_outcomes: bool) -> list[Score]:
        score = partial(score_samples, self.distributed, reward)
        if not reward.relative:
            return score_trajectories(score, reward, groups, adds_outcomes)
        # Responses judged against each other always average one half, so each meets one from before training.
        pairs = [
            Group(group.prompt, [trajectory, self._with_response(trajectory, response)])
            for group, responses in zip(groups, self._first_responses, strict=True)
            for trajectory, response in zip(group.trajectories, responses, strict=True)
        ]
        return score_trajectories(score, reward, pairs, adds_outcomes)[::2]

    def _with_response(self, trajectory: Trajectory, response: Content) -> Trajectory:
        """A stand-in for an earlier trajectory, of which only the response is kept."""
        earlier = replace(trajectory, response=response, ending="finished", turns=())
        if isinstance(response, str):
            return replace(earlier, parsed=self.sampler.renderer.parse(trajectory.prompt_ids, response))
        assert trajectory.episode
        outcome = None if response else Score(None, "it failed before its first turn")
        return replace(earlier, episode=replace(trajectory.episode, outcome=outcome))


def _estimate(name: str, values: Sequence[float | None], prompt_keys: Sequence[int]) -> Metrics:
    known = [(value, key) for value, key in zip(values, prompt_keys, strict=True) if value is not None]
    if not known:
        return {name: None}
    scores, prompts = zip(*known, strict=True)
    interval_of = accuracy_interval if set(scores) <= {0.0, 1.0} else mean_interval
    interval = interval_of(scores, prompts) if len(set(prompts)) > 1 else None
    return {name: fmean(scores), f"{name}_interval": interval}


def _pass_rates(values: Sequence[float | None], count: int) -> Metrics:
    """For a reward that gives only 0 and 1. A response with no score has not passed."""
    if not set(values) <= {0.0, 1.0, None}:
        return {}
    passes = [group.count(1.0) for group in chunks(values, count)]
    ks = sorted({count, *(2**power for power in range(count.bit_length()))})
    return {f"pass@{k}": fmean(pass_at_k(count, passed, k) for passed in passes) for k in ks}

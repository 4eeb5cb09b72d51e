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
from rewardkit.rollouts.best_policy import Values
from rewardkit.rollouts.monitoring import MonitorCallback
from rewardkit.rollouts.records import Summary, gather_summaries, log_lines, statistics
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.scoring import score_samples, score_trajectories
from rewardkit.rollouts.trajectory import Group, Trajectory, Turn, trajectories_of, with_fields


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
        reward_moves: bool = False,
    ) -> None:
        """`sets` has the indices of each evaluation set's prompts, if there are several."""
        self.sets = sets
        self.reward_moves = reward_moves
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
        #: If the reward moves, what it needs to score the responses of the policy in best/ again.
        self._best_responses: list[dict[str, Any]] | None = None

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
        holder = self._scores_of_best(groups) if self.monitor.chooses_best else None
        lines = self.monitor.on_evaluation(lines)
        if self.monitor.chooses_best:
            self._choose_best(groups, values, holder, {"step": step, "reward": metrics["reward"]})
        self.last_responses = list(chunks((line["response"] for line in lines), self.count))
        self.first_responses = self.first_responses or self.last_responses
        return metrics

    def _scores_of_best(self, groups: list[Group]) -> Values | None:
        """By the reward as it is now. Scores from an earlier step would favour whatever it has since learnt to see."""
        if self._best_responses is None:
            return None
        home = self.distributed.local_range(len(self.prompts))
        stored = iter(self._best_responses[home.start * self.count : home.stop * self.count])
        earlier = [
            replace(group, trajectories=[self._restored(trajectory, next(stored)) for trajectory in group.trajectories])
            for group in groups
        ]
        scores = self._scores(self.reward, earlier, adds_outcomes=True)
        return self.distributed.concatenate(score.value for score in scores)

    def _choose_best(self, groups: list[Group], values: Values, holder: Values | None, figures: Metrics) -> None:
        """`values` are those of the monitor reward, or else of the trained one."""
        if self.monitor.reward or not self.reward_moves:
            self.monitor.best.consider(values, figures)
        elif self.monitor.best.challenge(values, holder, figures):
            self._best_responses = self.distributed.concatenate(map(_stored, trajectories_of(groups)))

    def _restored(self, trajectory: Trajectory, stored: dict[str, Any]) -> Trajectory:
        earlier = self._with_response(trajectory, stored["response"])
        earlier = replace(earlier, ending=stored["ending"], turns=(Turn(0, stored["length"], 0),), token_ids=[])
        if earlier.episode and "outcome" in stored:
            return replace(earlier, episode=replace(earlier.episode, outcome=Score(stored["outcome"])))
        return earlier

    def state_dict(self) -> dict[str, Any]:
        best = {} if self._best_responses is None else {"best_responses": self._best_responses}
        return {"first_replies": self.first_responses, "last_replies": self.last_responses, **best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best_responses = state.get("best_responses")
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
            return replace(earlier, parsed=self.sampler.renderer.parse(trajectory.prompt_and_prefix[0], response))
        assert trajectory.episode
        outcome = None if response else Score(None, "it failed before its first turn")
        return replace(earlier, episode=replace(trajectory.episode, outcome=outcome))


def _stored(trajectory: Trajectory) -> dict[str, Any]:
    outcome = trajectory.episode and trajectory.episode.outcome
    stored = {"response": trajectory.response, "ending": trajectory.ending, "length": trajectory.length}
    return stored | ({"outcome": outcome.value} if outcome else {})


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

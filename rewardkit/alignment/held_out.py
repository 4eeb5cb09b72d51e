"""Measuring a policy on prompts that it does not train on."""

from collections.abc import Sequence
from statistics import fmean

from rewardkit.alignment.policy import RngStream
from rewardkit.alignment.rollouts import Group, Sampler, rollouts_of, set_scores, statistics
from rewardkit.alignment.watch import Watch
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Reward
from rewardkit.core.statistics import mean_interval, pass_at_k
from rewardkit.core.types import Score
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics


class HeldOut:
    """Every evaluation draws the same random numbers, so a change in its figures is a change in the policy."""

    def __init__(self, sampler: Sampler, prompts: list[EncodedRow], count: int, reward: Reward, watch: Watch) -> None:
        self.sampler = sampler
        self.prompts = prompts
        self.count = count
        self.reward = reward
        self.watch = watch
        self.first_responses: list[list[str]] = []
        self.last_responses: list[list[str]] = []

    def evaluate(self, step: int) -> Metrics:
        if not self.prompts:
            return {}
        groups = self.sampler.sample(self.prompts, self.count, RngStream.EVALUATION, 0, untrained=step == 0)
        self.last_responses = [[rollout.text for rollout in group.rollouts] for group in groups]
        self.first_responses = self.first_responses or self.last_responses
        scores = self._scores(self.reward, groups)
        set_scores(groups, scores)
        metrics = statistics(rollouts_of(groups)) | self._estimate("reward", scores)
        records = [record for group in groups for record in group.records(step, "held-out")]
        if not self.reward.relative:
            metrics |= _pass_rates(scores)
        if self.watch.second is not None:
            watched = self._scores(self.watch.second, groups)
            if step == 0:
                self.watch.check_second(watched)
            values = [score.value for group in watched for score in group]
            metrics |= self._estimate("monitor", watched) | {"monitor_failed": values.count(None)}
            records = [record | {"monitor": value} for record, value in zip(records, values, strict=True)]
        self.watch.evaluated(records, metrics)
        return metrics

    def _scores(self, reward: Reward, groups: Sequence[Group]) -> list[list[Score]]:
        if not reward.relative:
            return self.sampler.scores(reward, [group.samples() for group in groups])
        # Responses judged against each other always average one half, so each meets one from before training.
        duels = [
            [sample, self.sampler.writer.sample_of(group.prompt, text)]
            for group, texts in zip(groups, self.first_responses, strict=True)
            for sample, text in zip(group.samples(), texts, strict=True)
        ]
        return regroup([own for own, _ in self.sampler.scores(reward, duels)], self.first_responses)

    def _estimate(self, name: str, scores: Sequence[Sequence[Score]]) -> Metrics:
        known = [
            (score.value, prompt.row.prompt_key)
            for prompt, group in zip(self.prompts, scores, strict=True)
            for score in group
            if score.value is not None
        ]
        if not known:
            return {name: None}
        values, prompts = zip(*known, strict=True)
        return {
            name: fmean(values),
            f"{name}_interval": mean_interval(values, prompts) if len(set(prompts)) > 1 else None,
        }


def _pass_rates(scores: Sequence[Sequence[Score]]) -> Metrics:
    """For a reward that gives only 0 and 1. A response with no score has not passed."""
    values = [[score.value for score in group] for group in scores]
    if not {value for group in values for value in group} <= {0.0, 1.0, None}:
        return {}
    count = len(values[0])
    ks = sorted({count, *(2**power for power in range(count.bit_length()))})
    return {f"pass@{k}": fmean(pass_at_k(count, group.count(1.0), k) for group in values) for k in ks}

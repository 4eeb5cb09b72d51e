"""The rollout source: prompts in, scored groups of trajectories out."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, groupby
from statistics import fmean
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import TrainingError
from rewardkit.core.joining import regroup
from rewardkit.core.loading.identity import fingerprint, matches
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.rollouts.controls import KlControl, SampleCounts
from rewardkit.rollouts.held_out import HeldOut
from rewardkit.rollouts.monitoring import MonitorCallback
from rewardkit.rollouts.records import Summary, gather_summaries, guided_statistics, mean_of_known, statistics
from rewardkit.rollouts.rewards import Rewards, RewardScale, with_lowest_rewards, without_surplus
from rewardkit.rollouts.sampling.supply import GroupSupply
from rewardkit.rollouts.step_rewards import CUSTOM, MEAN_SPAN
from rewardkit.rollouts.trajectory import Group, StepReward, Trajectory, with_fields

NEARLY_ALL = 0.95
STEPS_WITHOUT_ANSWERS = 3


@dataclass(frozen=True)
class RolloutBatch:
    #: This process's groups. They hold only trajectories that have a reward.
    groups: list[Group]
    step: int = 1
    #: The KL weight for this step.
    beta: float = 0.0
    #: What the rewards were standardised by. Step rewards were not.
    reward_mean: float = 0.0
    reward_std: float = 0.0
    reward_bounds: tuple[float, float] | None = None


class RolloutSource:
    """It takes each step's groups, logs them, and turns their scores into rewards. Every process makes every call."""

    def __init__(self, supply: GroupSupply, reward: Reward, monitor: MonitorCallback, held_out: HeldOut) -> None:
        settings = supply.settings
        self.settings = settings
        self.supply = supply
        self.sampler = supply.sampler
        self.distributed = supply.distributed
        self.reward = reward
        self.monitor = monitor
        self.held_out = held_out
        # Taken now: by a checkpoint, its file may have been edited.
        self.reward_fingerprint = fingerprint(supply.reward, ())
        self.scale = RewardScale()
        #: A task's rewards may be in other units.
        self.task_scales = {kind: RewardScale() for kind in settings.task_kinds}
        self.kl = KlControl(settings.kl_penalty.beta)
        self.counts = SampleCounts()

    def collect(
        self, prompts: Sequence[EncodedRow], step: int, observers: Sequence[Callable[[list[Group]], None]] = ()
    ) -> tuple[RolloutBatch, Metrics]:
        """`observers` get the scored groups while the step has changed nothing, so they may call rewards that fail."""
        settings = self.settings
        groups, sampling_metrics = self.supply.take(prompts, step)
        table = gather_summaries(self.distributed, groups)
        summaries = list(chain.from_iterable(table))
        own = [summary for summary in summaries if not (summary.task or summary.is_guided)]
        sampled = [*summaries, *self.supply.discarded]
        culprit, failures, responses = self._worst_failures(sampled)
        self.counts.check_failures(failures, responses, settings.max_failure_rate, culprit)
        for observe in observers:
            observe([group for group in groups if not group.task])
        monitored = self.monitor.on_rollouts(groups, step)

        # No reward can fail from here on, so the run's state may change.
        self.counts.observe_failures(failures, responses, settings.max_failure_rate)
        # That counted the responses of the reward that fails most. These are those of any other.
        self.counts.replies += len(sampled) - responses
        self.counts.failed += sum(summary.score.value is None for summary in sampled) - len(failures)
        self._count(sampled)
        self._check_answers(own, step)
        by_task = groupby(table, lambda group: group[0].task)
        rewards = [group for task, part in by_task for group in self._rewards(list(part), task)]
        entropy = mean_of_known([summary.entropy for summary in own])
        metrics = statistics(own) | monitored | {"entropy": entropy}
        metrics |= self._reward_metrics(table, rewards) | {"beta": self.kl.beta} | sampling_metrics
        metrics |= guided_statistics(summaries, self.supply.discarded)
        if settings.refills:
            rewards = without_surplus(rewards, len(prompts))
        groups = self._rewarded(groups, table, rewards)
        # An environment's rewards, which add to the reward's, have no known range.
        bounds = self.reward.bounds if settings.environment is None else None
        batch = RolloutBatch(groups, step, self.kl.beta, self.scale.mean, self.scale.std, bounds)
        if metrics["kl"] is not None:
            self.kl.observe(metrics["kl"], len(summaries), settings.kl_penalty.target, settings.kl_penalty.horizon)
        return batch, metrics

    def evaluate(self, step: int) -> Metrics:
        if self.held_out.prompts:
            self.supply.settle()
        return self.held_out.evaluate(step)

    def state_dict(self) -> dict[str, Any]:
        controls: dict[str, Any] = {"scale": asdict(self.scale), "kl": asdict(self.kl), "counts": asdict(self.counts)}
        controls |= self.supply.state_dict()
        if self.task_scales:
            controls["task_scales"] = {kind: asdict(scale) for kind, scale in self.task_scales.items()}
        if self.sampler.episodes:
            controls["environment"] = self.sampler.episodes.source_digest
        return controls | self.held_out.state_dict() | self.monitor.state_dict() | {"reward": self.reward_fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Not refused: mending a function that crashed is a good reason to resume.
        if not matches(state["reward"], self.reward_fingerprint):
            log.warning(
                "the reward's code, spec or server has changed since the checkpoint. Earlier steps had the old one"
            )
        if self.sampler.episodes and state["environment"] != self.sampler.episodes.source_digest:
            log.warning("the environment or a tool has changed since the checkpoint. Earlier steps had the old one")
        self.scale = RewardScale(**state["scale"])
        self.task_scales |= {kind: RewardScale(**scale) for kind, scale in state.get("task_scales", {}).items()}
        self.supply.load_state_dict(state)
        self.kl = KlControl(**state["kl"])
        self.counts = SampleCounts(**state["counts"])
        self.monitor.load_state_dict(state)
        self.held_out.load_state_dict(state)

    def _worst_failures(self, summaries: Sequence[Summary]) -> tuple[str, list[str], int]:
        """The name, failures and responses of the reward that fails most: the run's, or that of a kind of task."""
        rewards = []
        for task in dict.fromkeys(summary.task for summary in summaries):
            scores = [summary.score for summary in summaries if summary.task == task]
            name = f"the reward of `{task}` tasks" if task else self.settings.scorer_name
            rewards.append((name, [score.reason or "" for score in scores if score.value is None], len(scores)))
        return max(rewards, key=lambda reward: len(reward[1]) / reward[2])

    def _count(self, summaries: Sequence[Summary]) -> None:
        counts = self.counts
        for summary in summaries:
            counts.cut_off += not summary.finished
            counts.truncated += summary.score.truncated
            counts.with_spans += any(name.endswith(MEAN_SPAN) for name in summary.score.parts)
            counts.with_step_rewards += summary.squared_step_rewards > 0
            counts.with_doubt += summary.score.value is not None and bool(summary.score.std)
            if summary.episode:
                counts.observe_episode(summary.episode)

    def _check_answers(self, summaries: Sequence[Summary], step: int) -> None:
        counts = self.counts
        # Only from the start: a policy that comes to reason too long later on is the monitor's to report.
        counts.steps_without_answers += fmean(summary.is_truncated_in_reasoning for summary in summaries) >= NEARLY_ALL
        if step == counts.steps_without_answers == STEPS_WITHOUT_ANSWERS:
            raise TrainingError(
                f"in each of the first {step} steps, at least {NEARLY_ALL:.0%} of the responses were truncated "
                f"before their reasoning ended, so they have no answer. Raise --max-new-tokens (it is "
                f"{self.settings.max_new_tokens:,}), or turn reasoning off with --chat-template-kwargs; "
                "then start anew with --overwrite."
            )

    def _rewards(self, table: list[list[Summary]], task: str | None) -> Rewards:
        """Each score's value, or the lowest for a response at fault; scaled; less the penalty for truncation."""
        rules = self.settings.reward_rules
        if rules is None:
            return [[0.0] * len(group) for group in table]
        within_groups = self.settings.compares_within_groups
        scores = [list(map(self._trained_score, group)) for group in table]
        rewards = [[score.value for score in group] for group in scores]
        if rules.penalises_faults:
            rewards = with_lowest_rewards(scores, within_groups)
        if rules.scales:
            squares = sum(summary.squared_step_rewards for group in table for summary in group)
            scale = self.task_scales[task] if task else self.scale
            rewards = scale.standardise(rewards, within_groups, squares)
        penalised = [
            None if reward is None else reward - (0.0 if summary.finished else rules.truncation_penalty)
            for reward, summary in zip(chain.from_iterable(rewards), chain.from_iterable(table), strict=True)
        ]
        return regroup(penalised, table)

    def _trained_score(self, summary: Summary) -> Score:
        """Running out of turns must not pay better than the worst that the environment has returned."""
        score = summary.score
        if score.value is None or not (summary.episode and summary.episode.is_interrupted):
            return score
        return replace(score, value=score.value + self.counts.lowest_outcome)

    def _reward_metrics(self, table: list[list[Summary]], rewards: Rewards) -> Metrics:
        pairs = zip(chain.from_iterable(table), chain.from_iterable(rewards), strict=True)
        penalised = sum(summary.score.value is None and reward is not None for summary, reward in pairs)
        penalised *= self.settings.reward_rules is not None
        distinct = [len(set(own) - {None}) for own, group in zip(rewards, table, strict=True) if not group[0].task]
        self.counts.penalised += penalised
        self.counts.contests += sum(count > 1 for count in distinct)
        return {"penalised": penalised, "equal_groups": distinct.count(1)}

    def _rewarded(self, groups: list[Group], table: list[list[Summary]], rewards: Rewards) -> list[Group]:
        """This process's groups with their rewards and weights, less the trajectories that have none."""
        rules = self.settings.reward_rules
        scores = [summary.score for group in table for summary in group]
        weights = regroup(rules.weights(scores) if rules else [1.0] * len(scores), table)
        home = self.distributed.local_range(len(table))
        groups = with_fields(
            groups,
            reward=(reward for index in home for reward in rewards[index]),
            weight=(weight for index in home for weight in weights[index]),
            step_rewards=(self._step_rewards(group, member) for group in groups for member in group.trajectories),
        )
        if (shaping := self.settings.step_shaping) and shaping.label == CUSTOM:
            by_token = (self.sampler.span_rewards(group, member) for group in groups for member in group.trajectories)
            groups = with_fields(groups, span_rewards=by_token)
        rewarded = (group.where(lambda trajectory: trajectory.reward is not None) for group in groups)
        return [group for group in rewarded if group.trajectories]

    def _step_rewards(self, group: Group, trajectory: Trajectory) -> tuple[StepReward, ...]:
        """The steps of a prefix were given, and earn nothing."""
        spans = trajectory.score.spans
        placed = zip(self.sampler.last_tokens(group, trajectory, spans), spans, strict=True)
        return tuple(StepReward(position, span.reward) for position, span in placed if position >= 0)

"""The online trainer: sample, score, find advantages, update. An algorithm supplies the last two."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardkit.alignment.controls import KlControl, RewardScale, SampleCounts
from rewardkit.alignment.failures import with_lowest_rewards
from rewardkit.alignment.held_out import HeldOut
from rewardkit.alignment.policy import RngStream
from rewardkit.alignment.rollouts import Group, Rollout, Sampler, rollouts_of, set_scores, statistics
from rewardkit.alignment.settings import OnlineSettings
from rewardkit.alignment.step_rewards import MEAN_SPAN, Shaping, last_tokens
from rewardkit.core.console import log
from rewardkit.core.errors import TrainingError
from rewardkit.core.loading.identity import fingerprint, matches
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.engine.models.networks import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Algorithm, Metrics, StepBatch, Unit
from rewardkit.engine.training.memory import ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.robustness.monitor.monitor import Monitor

NEARLY_ALL = 0.95
STEPS_WITHOUT_ANSWERS = 3


class OnlineMethod(Algorithm[Unit]):
    network: Policy
    has_baseline = True
    #: Whether each response is set against a rival from outside its group.
    has_rivals = False
    #: Whether a unit may hold a whole group, and not one response.
    learns_from_groups = False

    def __init__(self, setup: Setup, settings: OnlineSettings, sampler: Sampler, held_out: HeldOut) -> None:
        super().__init__()
        self.network = sampler.policy
        self.settings = settings
        self.watch = held_out.watch
        self.sampler = sampler
        self.held_out = held_out
        self.reward = held_out.reward
        # Taken now: by a checkpoint, its file may have been edited.
        self.reward_fingerprint = fingerprint(self.reward, ())
        self.scale = RewardScale()
        self.kl = KlControl(settings.beta)
        self.counts = SampleCounts()
        self.beta, self.step, self.within_groups = settings.beta, 0, self.compares_within_groups(settings)

    @classmethod
    def for_settings(cls, settings: Any) -> "type[OnlineMethod[Any]]":
        return cls

    @classmethod
    def compares_within_groups(cls, settings: Any) -> bool:
        """Whether only differences inside a group matter."""
        return False

    @classmethod
    def plan_reward(cls, setup: Setup, settings: Any) -> RewardBuilder:
        return reward_builder(settings.reward)

    @classmethod
    def plan_models(
        cls, setup: Setup, settings: Any, reward: RewardBuilder
    ) -> tuple[Callable[..., Any], list[ModelFootprint]]:
        """Check any further models, before weights load. Returns what builds the method, and those models."""
        return cls, []

    @classmethod
    def shaping(cls, settings: Any) -> Shaping | None:
        """How spans become step rewards. None if only a score's value is used."""
        return None

    @abstractmethod
    def units(self, groups: list[Group]) -> Sequence[Unit]:
        """What to learn from. The groups hold only responses that have a reward."""

    def prepare_step(self, batch: list[EncodedRow], step: int) -> StepBatch[Unit]:
        settings = self.settings
        self.step = step
        self.beta = self.kl.beta
        groups = self.sampler.sample(batch, settings.group_size, RngStream.TRAINING, step, untrained=step == 1)
        self.score(groups)
        rollouts = rollouts_of(groups)
        reasons = [rollout.score.reason or "" for rollout in rollouts if rollout.score.value is None]
        self.counts.check_failures(reasons, len(rollouts), settings.max_failure_rate)
        watched = self.watch.sampled(groups, step)
        self.counts.observe_failures(reasons, len(rollouts), settings.max_failure_rate)
        self._count(groups)
        self._check_room_to_answer(rollouts)
        self._set_rewards(groups)
        penalised = sum(rollout.is_penalised for rollout in rollouts)
        self.counts.penalised += penalised
        self._set_weights(groups)
        metrics = statistics(rollouts) | watched | {"penalised": penalised, "beta": self.beta}
        if self.sampler.writer.generator.is_engine:
            metrics |= self._engine_metrics(groups)
        self.kl.observe(metrics["kl"], len(rollouts), settings.kl_target, settings.kl_horizon)

        scored = [kept for group in groups if (kept := group.scored()).rollouts]
        contests = sum(group.is_contest for group in scored)
        trained = self.without_masked(scored)
        units = self.units(trained) if trained else []
        random = self.random(RngStream.MINIBATCHES)
        parts = settings.updates_in_a_pass(len(units))
        orders = [random.permutation(len(units)) for _ in range(settings.update_epochs)]
        updates = [[units[n] for n in part] for order in orders for part in np.array_split(order, parts)]
        self.counts.contests += contests
        self.counts.teaching_units += sum(map(self.teaches, units))
        return StepBatch(updates, metrics | {"equal_groups": len(scored) - contests, "units": len(units)})

    def without_masked(self, groups: list[Group]) -> list[Group]:
        if not self.settings.mask_truncated:
            return groups
        finished = (
            Group(group.prompt, [rollout for rollout in group.rollouts if rollout.finished]) for group in groups
        )
        return [group for group in finished if group.rollouts]

    def teaches(self, unit: Unit) -> bool:
        return True

    def old(self, logprobs: Tensor, stored: Tensor) -> Tensor:
        """The log-probs under the weights that sampled. In a lone update, those weights are still in place."""
        return logprobs.detach() if self.settings.updates_once else stored.to(logprobs.device)

    def score(self, groups: list[Group]) -> None:
        set_scores(groups, self.sampler.scores(self.reward, [group.samples() for group in groups]))

    def random(self, stream: RngStream) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, stream, self.step])

    def last_tokens(self, groups: list[Group]) -> list[list[int]]:
        """For each span of each rollout, the place of the token that completes it."""
        renderer = self.sampler.writer.renderer

        def placed(prompt: EncodedRow, rollout: Rollout) -> list[int]:
            decode = partial(renderer.decode, prompt.row.prompt, prompt.example.prompt)
            return last_tokens(rollout.score.spans, rollout.ids, decode) if rollout.score.spans else []

        responses = [(group.prompt, rollout) for group in groups for rollout in group.rollouts]
        if not any(rollout.score.spans for _, rollout in responses):
            return [[] for _ in responses]
        return self.sampler.distributed.map(lambda share: [placed(*response) for response in share], responses)

    @property
    def has_stopped(self) -> bool:
        return self.watch.stopped is not None

    def evaluate(self, step: int) -> Metrics:
        return self.held_out.evaluate(step)

    def memory(self) -> dict[str, Any]:
        responses = {"first_replies": self.held_out.first_responses, "last_replies": self.held_out.last_responses}
        controls = {"scale": asdict(self.scale), "kl": asdict(self.kl), "counts": asdict(self.counts)}
        return {**controls, **responses, "monitor": asdict(self.watch.monitor), "reward": self.reward_fingerprint}

    def recall(self, memory: dict[str, Any]) -> None:
        # Not refused: mending a function that crashed is a good reason to resume.
        if not matches(memory["reward"], self.reward_fingerprint):
            log.warning(
                "the reward's code, spec or server has changed since the checkpoint. Earlier steps had the old one"
            )
        self.scale = RewardScale(**memory["scale"])
        self.kl = KlControl(**memory["kl"])
        self.counts = SampleCounts(**memory["counts"])
        self.watch.monitor = Monitor(**memory["monitor"])
        self.held_out.first_responses = memory["first_replies"]
        self.held_out.last_responses = memory["last_replies"]

    def _engine_metrics(self, groups: list[Group]) -> Metrics:
        gaps = torch.cat([rollout.old - rollout.sampled for rollout in rollouts_of(groups)])
        if not (gap := float(gaps.abs().mean())) <= self.settings.max_engine_gap:
            raise TrainingError(
                f"vLLM's log-probs differ from the trainer's by {gap:.3g} for each token, so it is not running this "
                "policy. Check that it has the same model and takes new weights, or raise --max-engine-gap."
            )
        capped = float((gaps.exp() > self.settings.importance_cap).float().mean())
        return {"engine_gap": gap, "engine_gap_max": float(gaps.abs().max()), "importance_capped": capped}

    def _count(self, groups: list[Group]) -> None:
        rollouts = rollouts_of(groups)
        self.counts.cut_off += sum(not rollout.finished for rollout in rollouts)
        self.counts.truncated += sum(rollout.score.truncated for rollout in rollouts)
        self.counts.with_spans += sum(any(name.endswith(MEAN_SPAN) for name in r.score.parts) for r in rollouts)
        self.counts.with_step_rewards += sum(any(span.reward for span in r.score.spans) for r in rollouts)

    def _check_room_to_answer(self, rollouts: list[Rollout]) -> None:
        """Only from the start: a policy that comes to reason too long later on is the monitor's to report."""
        unanswered = fmean(rollout.is_truncated_in_reasoning for rollout in rollouts)
        self.counts.steps_without_answers += unanswered >= NEARLY_ALL
        if self.step == self.counts.steps_without_answers == STEPS_WITHOUT_ANSWERS:
            raise TrainingError(
                f"in each of the first {self.step} steps, at least {NEARLY_ALL:.0%} of the responses were truncated "
                f"before their reasoning ended, so they have no answer. Raise --max-new-tokens (it is "
                f"{self.settings.max_new_tokens:,}), or turn reasoning off with --chat-template-kwargs; "
                "then start anew with --overwrite."
            )

    def _set_weights(self, groups: list[Group]) -> None:
        scored = [rollout for rollout in rollouts_of(groups) if rollout.score.value is not None]
        doubted = [rollout for rollout in scored if rollout.score.std] if self.settings.doubt_weight else []
        deviation = float(np.std([rollout.score.value or 0.0 for rollout in scored] or [0])) or 1.0
        self.counts.with_doubt += len(doubted)
        for rollout in doubted:
            rollout.weight = 1 / (1 + self.settings.doubt_weight * ((rollout.score.std or 0.0) / deviation) ** 2)

    def _set_rewards(self, groups: list[Group]) -> None:
        scores = [[rollout.score for rollout in group.rollouts] for group in groups]
        if self.settings.response_faults == "lowest":
            rewards = with_lowest_rewards(scores, self.within_groups)
        else:
            rewards = [[score.value for score in group] for group in scores]
        if self.settings.scale_rewards:
            steps = [span.reward for rollout in rollouts_of(groups) for span in rollout.score.spans]
            rewards = self.scale.standardise(rewards, self.within_groups, steps)
        for rollout, reward in zip(rollouts_of(groups), (reward for group in rewards for reward in group), strict=True):
            penalty = 0.0 if rollout.finished else self.settings.cut_off_penalty
            rollout.reward = None if reward is None else reward - penalty
            rollout.is_penalised = reward is not None and rollout.score.value is None

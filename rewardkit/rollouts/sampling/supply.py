"""Each step's scored groups. They may be sampled and scored some steps ahead, and may be topped up."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.schedule import Schedule
from rewardkit.generation.local.blend import BlendedGenerator
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.rollouts.records import Summary
from rewardkit.rollouts.sampling import mismatch
from rewardkit.rollouts.sampling.early_scoring import EarlyScorer
from rewardkit.rollouts.sampling.pending import PendingBatch
from rewardkit.rollouts.sampling.sampler import RngStream, Sampler
from rewardkit.rollouts.scoring import with_scores, with_scores_against
from rewardkit.rollouts.settings import Opponents, RolloutSettings
from rewardkit.rollouts.sharing import one_after_another
from rewardkit.rollouts.trajectory import Group, with_fields


class GroupSupply:
    """Step n starts the batch of step n + `max_staleness`. Every process makes every call.

    A batch's prompts follow from its step's number. So a resumed run starts again those that were under way, and no
    prompt is lost or taken twice.
    """

    def __init__(
        self,
        settings: RolloutSettings,
        sampler: Sampler,
        reward: Reward,
        prompts: DiskDataset[EncodedRow],
        scorer: EarlyScorer | None = None,
    ) -> None:
        """Without a `scorer`, a batch is scored in its own step, once all of it is there."""
        self.settings = settings
        self.sampler = sampler
        self.distributed = sampler.distributed
        self.reward = reward
        self.prompts = prompts
        self.schedule = Schedule(settings, len(prompts))
        self.scorer = scorer
        #: The responses that the last step sampled and did not return, on all processes.
        self.discarded: Sequence[Summary] = ()
        self._pending: dict[int, PendingBatch] = {}

    def take(self, prompts: Sequence[EncodedRow], step: int) -> tuple[list[Group], Metrics]:
        settings = self.settings
        sampler = self.sampler
        generator = sampler.generator
        needs_probe = generator.is_engine and (settings.staleness > 0 or generator.servers > 1)
        if self.scorer:
            self.scorer.begin_step(step)
        with sampler.awake(step - 1):
            probe = mismatch.start_probe(sampler, prompts[0], step) if needs_probe else None
            for later in range(step, max(step, min(step + settings.staleness, self.schedule.steps)) + 1):
                if later not in self._pending:
                    batch = prompts if later == step else [self.prompts[row] for row in self.schedule.batch(later)]
                    self._pending[later] = self._start(batch, (RngStream.TRAINING, later))
        probed = mismatch.probe_metrics(sampler, probe, settings.max_engine_gap) if probe else {}
        groups = self._scored(self._pending[step], step)
        del self._pending[step]
        groups, metrics = self._refilled(groups, len(prompts), step)
        cap = settings.max_importance_weight
        if settings.staleness:
            metrics |= probed | mismatch.staleness_metrics(self.distributed, groups, step, cap)
        elif generator.is_engine:
            metrics |= mismatch.engine_metrics(self.distributed, groups, settings.max_engine_gap, cap)
        return groups, metrics

    def settle(self) -> None:
        """Wait until the reward is no longer in use."""
        for pending in self._pending.values():
            pending.wait_for_scores()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Batches that were under way are started again."""

    def close(self) -> None:
        if self.scorer:
            self.scorer.close()
        for pending in self._pending.values():
            pending.cancel()

    def _start(self, prompts: Sequence[EncodedRow], stream: tuple[int, ...]) -> PendingBatch:
        return self.sampler.start(prompts, self.settings.group_size, stream, scorer=self.scorer)

    def _scored(self, pending: PendingBatch, step: int) -> list[Group]:
        settings = self.settings
        groups = self._with_logprobs(pending.groups(), step)
        if self.scorer:
            return with_fields(groups, score=pending.scores())
        if (opponents := settings.opponents) is None:
            return with_scores(self.distributed, self.reward, groups)
        rules = settings.reward_rules
        faults_lose = bool(rules and rules.penalises_faults) and not opponents.is_baseline
        samples = self._opponent_samples(opponents, pending.prompts, groups, step)
        return with_scores_against(self.distributed, self.reward, groups, samples, faults_lose)

    def _with_logprobs(self, groups: list[Group], step: int, recomputes_old: bool = False) -> list[Group]:
        settings = self.settings
        sampler = self.sampler
        assert sampler.reference
        # In bf16, sampling rounds differently from training, and the first ratio must still be 1. With one update in
        # a step, old_logprobs = logprobs.detach(), so that pass is needed only where it also gives ref_logprobs.
        gives_reference = step == 1 and sampler.reference.is_the_start and settings.learns_from_reference
        recomputes_old |= sampler.policy.precision != "fp32" and (not settings.updates_once or gives_reference)
        may_be_stale = settings.staleness > 0
        reader = sampler.reader
        return reader.with_logprobs(groups, recomputes_old, step == 1, settings.learns_from_reference, may_be_stale)

    def _refilled(self, groups: list[Group], wanted: int, step: int) -> tuple[list[Group], Metrics]:
        """DAPO's dynamic sampling: further prompts, drawn at random, until `wanted` groups have scores that vary."""
        if not self.settings.refills:
            return groups, {}
        used = set(self.schedule.batch(step))
        sampled = wanted
        for attempt in range(self.settings.refills):
            varied = sum(self.distributed.gather(sum(map(_has_varied_scores, groups))))
            if varied >= wanted:
                break
            count = min(wanted, math.ceil((wanted - varied) * sampled / max(varied, 1)))
            random = np.random.default_rng([self.settings.seed, RngStream.REFILLS, step, attempt])
            drawn = random.choice(len(self.prompts), min(count + len(used), len(self.prompts)), replace=False).tolist()
            rows = sorted(drawn, key=used.__contains__)[:count]
            with self.sampler.awake(step - 1):
                pending = self._start([self.prompts[row] for row in rows], (RngStream.REFILLS, step, attempt))
            groups = one_after_another(self.distributed, groups, self._scored(pending, step))
            used.update(rows)
            sampled += len(rows)
        return groups, {"refill_prompts": sampled - wanted}

    def _opponent_samples(
        self, opponents: Opponents, prompts: Sequence[EncodedRow], groups: list[Group], step: int
    ) -> list[list[Sample]]:
        """The models themselves always write these: no engine can blend two."""
        sampler = self.sampler
        assert sampler.reference
        stop_ids = sampler.renderer.stop_ids
        blend = BlendedGenerator(sampler.policy, sampler.reference.network, stop_ids, opponents.reference_fraction)
        generate = partial(replace(sampler, generator=blend).generate, stream=(RngStream.OPPONENTS, step))
        if not opponents.is_baseline:
            return [group.samples() for group in generate(prompts, self.settings.group_size)]
        rows = [group.prompt.row for group in groups]
        homes = self.distributed.ranges(sum(row.best_response is None for row in rows))
        written = iter(generate([prompt for prompt in prompts if prompt.row.best_response is None], 1, homes=homes))
        return [
            next(written).samples() if row.best_response is None else [row.sample(row.best_response)] for row in rows
        ]


def _has_varied_scores(group: Group) -> bool:
    return len({trajectory.score.value for trajectory in group.trajectories} - {None}) > 1

"""How far the sampler's log-probs lie from the trainer's. A broken engine and a stale batch are measured apart."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rewardkit.core.errors import TrainingError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.rollouts.sampling.pending import PendingBatch
from rewardkit.rollouts.sampling.sampler import RngStream, Sampler
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of, with_fields

PROBE_RESPONSES = 4
PROBE_TOKENS = 16


def engine_metrics(distributed: DistributedContext, groups: Sequence[Group], limit: float, cap: float) -> Metrics:
    """For groups that the trainer's own weights have sampled. A guided response was sampled under another prompt."""
    trajectories = [trajectory for trajectory in trajectories_of(groups) if not trajectory.is_guided]
    mean, largest, capped = _mismatch(distributed, trajectories, cap)
    _check(mean, limit)
    return {"engine_gap": mean, "engine_gap_max": largest, "importance_capped": capped}


def staleness_metrics(distributed: DistributedContext, groups: Sequence[Group], step: int, cap: float) -> Metrics:
    trajectories = [trajectory for trajectory in trajectories_of(groups) if trajectory.turns]
    steps = distributed.concatenate(trajectory.staleness(step) for trajectory in trajectories) or [0]
    mean, _, capped = _mismatch(distributed, trajectories, cap)
    staleness = {"staleness": float(np.mean(steps)), "staleness_max": max(steps)}
    return staleness | {"stale_gap": mean, "importance_capped": capped}


def start_probe(sampler: Sampler, prompt: EncodedRow, step: int) -> PendingBatch:
    """A few fresh tokens from each server. They show a broken one, where a batch is stale or comes from several."""
    tokens = min(PROBE_TOKENS, sampler.sampling.max_new_tokens)
    # Under an engine's own mask, a position that keeps one token would agree with any weights.
    sampling = replace(sampler.sampling, max_new_tokens=tokens, needs_masks=False)
    short = replace(sampler, episodes=None, sampling=sampling)
    prompts = [replace(prompt, example=sampler.renderer.fit_prompt(prompt.example, tokens))]
    return short.start(prompts * max(1, sampler.generator.servers), PROBE_RESPONSES, (RngStream.PROBES, step))


def probe_metrics(sampler: Sampler, probe: PendingBatch, limit: float) -> Metrics:
    """Call it before the weights change."""
    groups = probe.groups()
    if sampler.sampling.masks_vocabulary:
        groups, _ = sampler.reader.under_masks(groups)
    else:
        groups = with_fields(groups, old_logprobs=sampler.reader.compute_logprobs(sampler.policy, groups))
    by_server = np.array(sampler.distributed.concatenate(_measure(group.trajectories, np.inf) for group in groups))
    tokens, sums, maxima, _ = by_server.T
    _check(mean := float((sums / tokens).max()), limit)
    return {"engine_gap": mean, "engine_gap_max": float(maxima.max())}


def _mismatch(distributed: DistributedContext, trajectories: Sequence[Trajectory], cap: float) -> list[float]:
    """Over all tokens: the mean and the largest absolute log-ratio, and the fraction of ratios over `cap`."""
    tokens, sums, maxima, capped = np.array(distributed.gather(_measure(trajectories, cap))).T
    count = max(1, tokens.sum())
    return [float(sums.sum() / count), float(maxima.max()), float(capped.sum() / count)]


def _measure(trajectories: Sequence[Trajectory], cap: float) -> list[float]:
    differences = [(trajectory.old_logprobs - trajectory.sampler_logprobs).numpy() for trajectory in trajectories]
    log_ratios = np.concatenate([np.empty(0), *differences])
    sizes = np.abs(log_ratios)
    return [len(sizes), float(sizes.sum()), float(sizes.max(initial=0)), int((log_ratios > np.log(cap)).sum())]


def _check(mismatch: float, limit: float) -> None:
    if not mismatch <= limit:
        raise TrainingError(
            f"vLLM's log-probs differ from the trainer's by {mismatch:.3g} for each token, so it is not running "
            "this policy. Check that it has the same model and takes new weights, or raise --max-engine-gap."
        )

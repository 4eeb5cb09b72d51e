"""Preparing an online run, and reviewing it at its end."""

import math
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from rewardkit.alignment.controls import check_correction
from rewardkit.alignment.group_settings import GrpoSettings
from rewardkit.alignment.held_out import HeldOut
from rewardkit.alignment.online import OnlineMethod
from rewardkit.alignment.online_calls import count_online
from rewardkit.alignment.policy import Writer, before_and_after, open_policy, policy_manifest
from rewardkit.alignment.reference import held_reference, open_reference, plan_average
from rewardkit.alignment.rollouts import Sampler
from rewardkit.alignment.settings import STEP_SETTINGS, OnlineSettings
from rewardkit.alignment.step_rewards import shaped
from rewardkit.alignment.watch import Watch
from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.engine.distributed.processes import described
from rewardkit.engine.models.language_model import check_room, renderer_for, usual_new_tokens
from rewardkit.engine.tokens.examples import EncodedRow, require_samples
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint, Rollouts
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Outcome, Prepared, Setup, Training, held_rewards
from rewardkit.generation.backends import Backend
from rewardkit.generation.generator import Sampling
from rewardkit.generation.vllm.sizing import TrainingLoad
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.reports import monitor_summaries
from rewardkit.reports.summaries import SummaryRows
from rewardkit.rollouts.prompts import encode_prompts, prompts_to_show


def prepare(setup: Setup, settings: OnlineSettings, algorithm: type[OnlineMethod[Any]], calls: CallCount) -> Prepared:
    renderer = renderer_for(setup.source, setup.max_length, setup.chat_template)
    room = settings.max_new_tokens or usual_new_tokens(renderer)
    settings.max_new_tokens = setup.automatic["max_new_tokens"] = room
    check_room(room, setup.max_length)
    prompts = require_samples(encode_prompts(setup.rows, renderer, room, setup.drop_counts), setup.drop_counts)
    held_out_prompts = list(encode_prompts(setup.held_out, renderer, room, setup.held_out_drop_counts))
    planned_reward = algorithm.plan_reward(setup, settings)
    planned_monitor = None if settings.monitor is None else reward_builder(settings.monitor)
    averaged = plan_average(setup, settings.average_with)
    build_method, own_models = algorithm.plan_models(setup, settings, planned_reward)
    count = setup.automatic["eval_samples"] = settings.eval_samples or settings.group_size
    if not settings.dry_run:
        backend = Backend(settings, setup.source, setup.max_length, setup.distributed)
        # A base in 4 bits is not the one that vLLM holds, and an engine in fp32 has no kernels for adapters.
        sends_adapters = not settings.load_in_4bit and (settings.generator != "vllm" or setup.precision == "bf16")
        backend.check_for_training(settings.temperature, settings.lora_rank if sends_adapters else None)
    count_online(
        calls, setup, settings, algorithm.has_rivals, planned_reward, planned_monitor, prompts, held_out_prompts
    )
    calls.announce()

    def start() -> Training:
        reward = setup.build(planned_reward)
        if reward.relative and settings.group_size < 2 and not algorithm.has_rivals:
            raise InputError(f"{reward.name} compares responses, so `group_size` must be at least 2.")
        check_correction(reward, settings, algorithm.compares_within_groups(settings))
        policy = open_policy(setup, renderer)
        load = TrainingLoad(rollouts, _held_while_sampling(setup.memory)) if settings.generator == "vllm" else None
        generator = backend.open(renderer.stop_ids, setup.precision, policy, setup.folder.path, load)
        writer = Writer(
            setup, setup.resources.enter_context(closing(generator)), renderer, Sampling(room, settings.temperature)
        )
        sampler = Sampler(writer, policy, open_reference(setup, policy, averaged, settings.average_share), settings)
        monitor = setup.build(planned_monitor) if planned_monitor else None
        watch = Watch(setup, settings, sampler, monitor, Schedule(settings, len(prompts)).steps, bool(held_out_prompts))
        held_out = HeldOut(sampler, held_out_prompts, count, shaped(reward, algorithm.shaping(settings)), watch)
        method = build_method(setup, settings, sampler, held_out)
        shown = prompts_to_show(setup.held_out or setup.rows, settings.report_samples, renderer, room)
        before: list[str] = []
        if not held_out_prompts:
            setup.before_training.append(lambda: before.extend(writer.first_responses(shown)))

        def finish() -> Outcome:
            _review(method)
            first, last = (
                [texts[0] for texts in responses] for responses in (held_out.first_responses, held_out.last_responses)
            )
            samples = before_and_after(shown, first or before, last or writer.first_responses(shown))
            counted = ("replies", "cut_off", "failed", "penalised", "truncated")
            sampled = {name: getattr(method.counts, name) for name in counted}
            summary: dict[str, Any] = {"sampled": sampled, **watch.summary()}
            summary["reward"] = described(reward, setup.distributed)
            summary["monitor"] = described(monitor, setup.distributed) if monitor else None
            facts = _review_steps(method) + monitor_summaries.findings(summary) + monitor_summaries.kept(summary)
            tables = {**monitor_summaries.samples(summary), "Responses before and after": samples}
            return Outcome(policy_manifest(setup), summary, facts, tables)

        return Training(method, finish)

    models = [
        ModelFootprint("policy", setup.source, "CausalLM", trained=True),
        *own_models,
        *held_reference(setup, averaged),
    ]
    models += held_rewards(planned_reward, planned_monitor)
    rollouts = _largest_rollouts(setup, settings, prompts, len(held_out_prompts) * count)
    needs = MemoryRequirements(
        models, prompts, partial(_largest_update, settings, algorithm.learns_from_groups), rollouts
    )
    return Prepared(needs, start)


def _held_while_sampling(estimate: dict[str, Any]) -> float:
    """The trainer's bytes on each device between updates."""
    return sum(estimate["held"].values()) + estimate["sampling"].get("less gradients", 0) if estimate else 0


def _largest_update(settings: OnlineSettings, in_groups: bool, batch: list[EncodedRow]) -> list[Example]:
    """As if every response ran to its limit."""
    longest = sorted(batch, key=lambda row: -row.example.tokens)[
        : math.ceil(len(batch) / settings.updates_in_a_pass(len(batch)))
    ]
    responses = [[0] * settings.max_new_tokens] * settings.group_size
    units = [responses] if in_groups else [[response] for response in responses]
    return [Example(row.example.prompt, unit) for row in longest for unit in units]


def _largest_rollouts(
    setup: Setup, settings: OnlineSettings, prompts: DiskDataset[EncodedRow], evaluated: int
) -> Rollouts:
    team = settings.vllm_tensor_parallel
    responses = math.ceil(
        max(settings.rows_in_a_step(len(prompts)) * settings.group_size, evaluated) * team / setup.processes
    )
    # A batch is as wide as its longest prompt.
    lengths = [prompts[n].example.tokens for n in range(0, len(prompts), max(1, len(prompts) // 2000))]
    width = math.ceil(np.quantile(lengths, 1 - 1 / (1 + responses)))
    prompt_tokens = responses // settings.group_size * width
    tokens = responses * (width + settings.max_new_tokens)
    return Rollouts(responses, tokens, prompt_tokens, settings.generator, team, settings.group_size)


def _review(method: OnlineMethod[Any]) -> None:
    """A run can finish without its reward having told it anything."""
    counts = method.counts
    if counts.failed == counts.replies:
        raise ScoringError(f"the reward failed on all {counts.replies} responses. rollouts.jsonl has the reasons.")
    has_no_signal = (
        not method.scale.squares if method.settings.scale_rewards else method.within_groups and not counts.contests
    )
    if has_no_signal and not (counts.with_spans and counts.teaching_units and method.within_groups):
        log.warning("the reward never told two responses apart, so it taught the policy nothing")
    elif not counts.teaching_units:
        log.warning("no response had an advantage over another, or passed its judges, so the policy learnt nothing")
    if method.settings.doubt_weight and not counts.with_doubt:
        log.warning("`doubt_weight` had no effect, as no score had a std")
    if counts.truncated:
        cut = f"{counts.truncated:,} of {counts.replies:,}"
        log.warning(f"the reward read only part of {cut} samples: see its max_length")


def _review_steps(method: OnlineMethod[Any]) -> SummaryRows:
    counts = method.counts
    settings = method.settings
    if not counts.with_spans:
        if unused := [name for name in STEP_SETTINGS if name in settings.model_fields_set and getattr(settings, name)]:
            log.warning(f"`{unused[0]}` had no effect, as the reward gave no spans")
        return []
    given = f"{counts.with_spans:,} of {counts.replies:,} responses had spans"
    if (shaping := method.shaping(settings)) is None:
        return [("Step rewards", f"not used, though {given}: only each score's value was")]
    if isinstance(settings, GrpoSettings):
        return [("Step rewards", f"{settings.step_rewards}. {given}")]
    if not counts.with_step_rewards:
        log.warning("every step reward came out as 0. If the spans are not scores of steps, use --step-rewards raw")
    return [("Step rewards", f"{shaping}. {given}, and {counts.with_step_rewards:,} a step reward other than 0")]

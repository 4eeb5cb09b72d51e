"""An online run: check the prompts and the reward, wire up a rollout source, and review the run at its end."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from rewardkit.alignment.learners.learner import Learner
from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.settings import OnlineSettings
from rewardkit.alignment.policy import PolicyTrainer
from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.imports import imported
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward
from rewardkit.engine.artifacts.run_files import LEARNERS
from rewardkit.engine.distributed.processes import described
from rewardkit.engine.models.language_model import check_room, default_max_new_tokens
from rewardkit.engine.models.networks import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint, Rollouts
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup, held_rewards
from rewardkit.engine.training.trainer import Outcome
from rewardkit.generation.backends import Backend
from rewardkit.generation.generator import Sampling
from rewardkit.generation.vllm.sizing import TrainingLoad
from rewardkit.judges.noise import Corrected
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reports import episode_summaries, monitor_summaries
from rewardkit.reports.summaries import SummaryRows
from rewardkit.rollouts.best_policy import policy_manifest
from rewardkit.rollouts.calls import count_calls, steps_done, visits_left
from rewardkit.rollouts.controls import SampleCounts
from rewardkit.rollouts.guidance import Guidance
from rewardkit.rollouts.held_out import HeldOut
from rewardkit.rollouts.monitoring import MonitorCallback
from rewardkit.rollouts.prompts import encode_prompts, prompts_to_show
from rewardkit.rollouts.sampling.early_scoring import EarlyScorer
from rewardkit.rollouts.sampling.guided import GuidedSupply
from rewardkit.rollouts.sampling.reference import open_averaged, open_reference
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.sampling.supply import GroupSupply
from rewardkit.rollouts.scoring import NoReward
from rewardkit.rollouts.source import RolloutSource
from rewardkit.rollouts.step_rewards import shaped

PROMPTS_MEASURED = 2000


class OnlineTrainer(PolicyTrainer[OnlineAlgorithm[Any]]):
    settings: OnlineSettings

    def __init__(self, setup: Setup, settings: OnlineSettings) -> None:
        super().__init__(setup, settings)
        renderer = self.renderer
        new_tokens = settings.max_new_tokens or default_max_new_tokens(renderer)
        settings.max_new_tokens = setup.automatic["max_new_tokens"] = new_tokens
        check_room(new_tokens, setup.max_length)
        self.prompts = setup.encode(self._encode)
        self.held_out = list(setup.encode_held_out(self._encode))
        self.reward = self.reward_builder()
        self.guidance = Guidance.of(self.algorithm_class, settings)
        self.episodes = None
        if settings.has_episodes:
            from rewardkit.rollouts.episodes.runner import EpisodeRunner

            self.episodes = EpisodeRunner(settings, renderer, has_reward=settings.reward is not None)
        if settings.staleness and settings.monitor is not None and not self.held_out:
            raise InputError(
                "stale rollouts do not measure the policy that best/ would keep, so with --max-staleness a `monitor` "
                "needs --eval-data or --eval-fraction."
            )
        if self.guidance.changes_prompts and settings.monitor is not None and not self.held_out:
            raise InputError("this algorithm changes its prompts, so a `monitor` needs --eval-data or --eval-fraction.")
        self.monitor = None if settings.monitor is None else reward_builder(settings.monitor)
        self.averaged = open_averaged(setup, settings.average_with)
        policy, reference = self.policy_footprints()
        self.learners = self._checked_learners()
        of_learners = [model for learner in self.learners for model in learner.footprints()]
        further_models = [replace(model, is_second=True) for model in self.further_models() + of_learners]
        self.eval_samples = setup.automatic["eval_samples"] = settings.eval_samples or settings.group_size
        if not settings.dry_run:
            self.backend = Backend(settings, setup.source, setup.max_length, setup.distributed)
            # A base in 4 bits is not the one that vLLM holds, and an engine in fp32 has no kernels for adapters.
            sends_adapters = not settings.load_in_4bit and (settings.generator != "vllm" or setup.precision == "bf16")
            self.backend.check_for_training(settings.temperature, settings.lora_rank if sends_adapters else None)
        count_calls(self.calls, setup, settings, self.reward, self.monitor, self.prompts, self.held_out, self.guidance)
        self.calls.announce()
        learning = [learner.footprints()[0].source for learner in self.learners if learner.moves_reward]
        held = held_rewards(self.reward, self.monitor, *self.guidance.task_rewards.values())
        rewards = [model for model in held if model.source not in learning]
        models = [policy, *further_models, *reference, *rewards]
        self.rollouts = self._largest_rollouts()
        self.requirements = MemoryRequirements(models, self.prompts, self._largest_update, self.rollouts)

    def reward_builder(self) -> RewardBuilder:
        return RewardBuilder(NoReward) if self.settings.reward is None else reward_builder(self.settings.reward)

    def further_models(self) -> list[ModelFootprint]:
        """Check any other trained models, before weights load."""
        return []

    def _checked_learners(self) -> list[Learner[Any]]:
        setup = self.setup
        settings = self.settings
        schedule = Schedule(settings, len(self.prompts))
        learners = []
        for name, learner_class in settings.learners().items():
            if not name.isidentifier() or name in ("network", "critic"):
                raise InputError(f"a learner cannot be called {name!r}. Name it as a variable, such as `verifier`.")
            learner = imported(learner_class)(name, setup, settings, self.reward)
            if learner.trains_alone(schedule.steps):
                raise InputError(f"`{name}` trains alone for all {schedule.steps} steps. Shorten its warm-up.")
            if settings.early_stopping and learner.trains_alone(2 * schedule.eval_every):
                raise InputError(
                    f"early stopping would count steps in which `{name}` trains alone. Raise --eval-every."
                )
            learner.plan(schedule, self.calls, visits_left(schedule, steps_done(setup), self.prompts))
            learners.append(learner)
        self.reward_moves = any(learner.moves_reward for learner in learners)
        follows = settings.early_stopping_metric or ("reward" if settings.monitor is None else "monitor")
        if self.reward_moves and settings.early_stopping and "reward" in follows:
            raise InputError("early stopping cannot follow a reward that changes. Give a `monitor` for it to follow.")
        return learners

    def build_algorithm(self, sampler: Sampler) -> OnlineAlgorithm[Any]:
        return self.algorithm_class(sampler, self.settings, self.functions)

    def load(self) -> OnlineAlgorithm[Any]:
        setup = self.setup
        settings = self.settings
        learners = self.learners
        del self.learners  # they are about to hold weights
        build_reward = partial(setup.build, self.reward)
        for learner in learners:
            build_reward = partial(learner.build_reward, build_reward)
        reward = build_reward()
        self.check_reward(reward)
        sampler = self._sampler(self.load_policy())
        for learner in learners:
            learner.load(sampler)
            sampler = replace(sampler, generator=learner.policy_generator(sampler.generator))
        monitor_reward = setup.build(self.monitor) if self.monitor else None
        steps = Schedule(settings, len(self.prompts)).steps
        monitor = MonitorCallback(setup, sampler.policy, monitor_reward, settings.on_alarm, steps, bool(self.held_out))
        shaped_reward = shaped(reward, settings.step_shaping)
        sets = {} if setup.pooled_sets is None else setup.pooled_sets.ranges
        held_out = HeldOut(sampler, self.held_out, self.eval_samples, shaped_reward, monitor, sets, self.reward_moves)
        algorithm = self.build_algorithm(sampler)
        monitor.best.further_manifest = algorithm.manifest
        supply = setup.resources.enter_context(closing(self._supply(algorithm, shaped_reward)))
        algorithm.learners = {learner.name: learner for learner in learners}
        algorithm.source = RolloutSource(supply, reward, monitor, held_out)
        rows = setup.held_out or setup.rows
        self.shown_prompts = prompts_to_show(rows, settings.report_samples, self.renderer, self._room_for)
        return algorithm

    def _encode(self, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[EncodedRow]:
        return encode_prompts(rows, self.renderer, self._room_for, drop_counts, continues=True)

    @property
    def _room_for(self) -> int:
        """An episode's prompt is never truncated: its turns get the room that is left."""
        return 1 if self.settings.has_episodes else self.settings.max_new_tokens

    def _supply(self, algorithm: OnlineAlgorithm[Any], reward: Reward) -> GroupSupply:
        parts = (self.settings, algorithm.sampler, reward, self.prompts)
        if not self.guidance.is_used:
            return GroupSupply(*parts, self._early_scorer(reward, algorithm.sampler))
        builders = self.guidance.task_rewards.items()
        rewards = {kind: shaped(self.setup.build(builder), self.settings.step_shaping) for kind, builder in builders}
        return GuidedSupply(*parts, guide=algorithm, guidance=self.guidance, task_rewards=rewards)

    def _early_scorer(self, reward: Reward, sampler: Sampler) -> EarlyScorer | None:
        """None where all groups finish together, or where the reward needs the trainer's device."""
        settings = self.settings
        if settings.opponents or not (settings.staleness or sampler.episodes or sampler.generator.servers):
            return None
        if self.reward.models or self.reward_moves:
            if settings.staleness:
                log.warning("the reward has a model on this device, so it cannot score ahead. `rewardkit serve` can")
            return None
        # A user's code may rely on the main thread, as `signal.alarm` does, unless it was asked to run ahead.
        return EarlyScorer(reward, has_thread=settings.staleness > 0 or not UserCode(reward).plain())

    def _sampler(self, policy: Policy) -> Sampler:
        setup = self.setup
        settings = self.settings
        load = TrainingLoad(self.rollouts, _held_while_sampling(setup.memory)) if settings.generator == "vllm" else None
        generator = self.backend.open(self.renderer.stop_ids, setup.precision, policy, setup.folder.path, load)
        setup.resources.enter_context(closing(generator))
        reference = open_reference(setup, policy, self.averaged, settings.average_share)
        sampling = Sampling.of(settings, self.renderer.tokenizer, wants_masks=True)
        episodes = None
        if self.episodes:
            episodes = setup.resources.enter_context(self.episodes.opened(generator, sampling))
        return Sampler(
            policy,
            generator,
            self.renderer,
            sampling,
            setup.distributed,
            settings.seed,
            reference,
            episodes,
            settings.eval_temperature,
        )

    def check_reward(self, reward: Reward) -> None:
        """A correction for noise only shifts and stretches a verifier's rewards, so a trainer can undo it."""
        settings = self.settings
        if reward.relative and settings.group_size < 2 and not settings.opponents:
            raise InputError(f"{reward.name} compares responses, so `group_size` must be at least 2.")
        if not reward.correction:
            return
        if not isinstance(reward, Corrected):
            log.warning("scaling rewards, or comparing them within groups, keeps only a correction's weight in the sum")
        elif settings.standardises:
            raise InputError("this advantage would erase the correction for noise. Choose group-mean, with no scaling.")
        elif settings.reward_rules and settings.reward_rules.scales:
            raise InputError("scaling the rewards would erase their correction for noise. Add --no-scale-rewards.")
        elif reward.correction == "forward" and settings.compares_within_groups:
            raise InputError("the forward correction is a shift, which differences within a group erase. Use backward.")
        elif reward.correction == "forward":
            log.warning("the forward correction is a shift, which the critic learns to take away. Prefer backward.")

    def before_first_step(self, algorithm: OnlineAlgorithm[Any]) -> None:
        if not self.held_out:
            self.first_responses = algorithm.sampler.first_responses(self.shown_prompts)

    def evaluate(self, algorithm: OnlineAlgorithm[Any], step: int) -> Metrics:
        """One round of sampling serves all the sets."""
        return algorithm.evaluate(step)

    def checkpoint_outcome(self, algorithm: OnlineAlgorithm[Any], step: int, is_evaluated: bool) -> Outcome:
        return Outcome(policy_manifest(self.setup) | algorithm.manifest)

    def after_going_back(self, algorithm: OnlineAlgorithm[Any], step: int, state: dict[str, Any]) -> None:
        """The report shows that step's responses. Alarms and counts still cover all steps."""
        algorithm.source.held_out.load_state_dict(state)

    def finish(self, algorithm: OnlineAlgorithm[Any]) -> Outcome:
        source = algorithm.source
        distributed = self.setup.distributed
        self._review(source)
        if self.held_out:
            evaluations = (source.held_out.first_responses, source.held_out.last_responses)
            samples = self.before_and_after(*([texts[0] for texts in responses] for responses in evaluations))
        else:
            samples = self.before_and_after(self.first_responses, algorithm.sampler.first_responses(self.shown_prompts))
        counts = asdict(source.counts)
        sampled = {name: counts[name] for name in ("replies", "cut_off", "failed", "penalised", "truncated")}
        summary = {"sampled": sampled, **source.monitor.summary(), "reward": described(source.reward, distributed)}
        if self.episodes:
            summary["episodes"] = episode_summaries.totals(
                counts["endings"], counts["tool_calls"], counts["tool_errors"]
            )
            episode_summaries.warn(summary["episodes"])
        summary["monitor"] = described(source.monitor.reward, distributed) if source.monitor.reward else None
        facts = (
            episode_summaries.rows(summary.get("episodes"))
            + self._review_steps(source.counts)
            + monitor_summaries.findings(summary)
            + monitor_summaries.checkpoint_rows(summary)
        )
        for name, learner in algorithm.learners.items():
            if not learner.has_loss:
                continue
            if not learner.trained_on:
                log.warning(f"`{name}` never had anything to learn from, so it is saved as it began")
            learner.save(self.setup.folder.path / LEARNERS / name)
            figures = {"learning_rate": learner.learning_rate, "trained_on": learner.trained_on, **learner.summary()}
            summary.setdefault("learners", {})[name] = figures
            facts += [*learner.findings(), ("Also trained", f"{LEARNERS}/{name}")]
        return Outcome(
            policy_manifest(self.setup) | algorithm.manifest,
            summary,
            self.function_rows() + facts,
            monitor_summaries.samples(summary) | samples,
        )

    def _review(self, source: RolloutSource) -> None:
        """A run can finish without its reward having told it anything."""
        counts = source.counts
        rules = self.settings.reward_rules
        within_groups = self.settings.compares_within_groups
        if counts.failed == counts.replies:
            raise ScoringError(
                f"{self.settings.scorer_name} failed on all {counts.replies} responses. rollouts.jsonl has the reasons."
            )
        has_no_signal = not source.scale.squares if rules and rules.scales else within_groups and not counts.contests
        if has_no_signal and not (counts.with_spans and counts.teaching_units and within_groups):
            log.warning("the reward never told two responses apart, so it taught the policy nothing")
        elif not counts.teaching_units:
            log.warning("no response had an advantage over another, or passed its judges, so the policy learnt nothing")
        if rules and rules.uncertainty_weight and not counts.with_doubt:
            log.warning("`doubt_weight` had no effect, as no score had a std")
        if counts.truncated:
            log.warning(
                f"the reward read only part of {counts.truncated:,} of {counts.replies:,} samples: see its max_length"
            )

    def _review_steps(self, counts: SampleCounts) -> SummaryRows:
        settings = self.settings
        if not counts.with_spans:
            given = settings.model_dump(include=set(settings.of_step_rewards), exclude_unset=True)
            if unused := [name for name in settings.of_step_rewards if given.get(name)]:
                log.warning(f"`{unused[0]}` had no effect, as the reward gave no spans")
            return []
        with_spans = f"{counts.with_spans:,} of {counts.replies:,} responses had spans"
        if settings.step_shaping is None:
            return [("Step rewards", f"not used, though {with_spans}: only each score's value was")]
        if settings.step_shaping.label:
            return [("Step rewards", f"{settings.step_shaping.label}. {with_spans}")]
        if not counts.with_step_rewards:
            log.warning("every step reward came out as 0. If the spans are not scores of steps, use --step-rewards raw")
        nonzero = f"{counts.with_step_rewards:,} a step reward other than 0"
        return [("Step rewards", f"{settings.step_shaping}. {with_spans}, and {nonzero}")]

    def _largest_update(self, batch: list[EncodedRow]) -> list[Example]:
        """As if every response ran to its limit."""
        settings = self.settings
        if self.guidance.trains_on_new_prompts:
            widest = replace(batch[0], example=Example([0] * self._prompt_room, []))
            batch = [widest] * (len(batch) + self.guidance.added_prompts)
        count = math.ceil(len(batch) / settings.minibatch_count(len(batch)))
        longest = sorted(batch, key=lambda row: -row.example.tokens)[:count]
        responses = [[0] * self._response_room(longest[0].example.tokens)] * settings.group_size
        responses *= 1 + self.guidance.has_retries
        samples = [responses] if self.algorithm_class.learns_from_groups else [[response] for response in responses]
        return [Example(row.example.prompt, sample) for row in longest for sample in samples]

    @property
    def _prompt_room(self) -> int:
        """Only this bounds a prompt that the algorithm writes."""
        return self.setup.max_length - self.settings.max_new_tokens

    def _response_room(self, prompt_tokens: int) -> int:
        """An environment's messages may fill all of the context."""
        return self.setup.max_length - prompt_tokens if self.episodes else self.settings.max_new_tokens

    def _largest_rollouts(self) -> Rollouts:
        settings = self.settings
        prompts = self.prompts
        tensor_parallel = settings.vllm_tensor_parallel
        step_prompts = settings.rows_in_a_step(len(prompts)) + self.guidance.added_prompts
        step_responses = max(step_prompts * settings.group_size, len(self.held_out) * self.eval_samples)
        responses = math.ceil(step_responses * tensor_parallel / self.setup.processes)
        # A batch is as wide as its longest prompt.
        lengths = [prompt.example.tokens for prompt in prompts.evenly_spaced(PROMPTS_MEASURED)]
        width = math.ceil(np.quantile(lengths, 1 - 1 / (1 + responses)))
        width = self._prompt_room if self.guidance.is_used else width
        # A process's responses may begin in the middle of a group.
        straddles = responses % settings.group_size > 0
        prompt_tokens = min(responses, math.ceil(responses / settings.group_size) + straddles) * width
        if self.guidance.has_hints or self.guidance.has_retries:  # each response has a prompt of its own
            prompt_tokens = responses * width
        tokens = responses * (width + self._response_room(width))
        group_size = min(settings.group_size, responses)
        return Rollouts(responses, tokens, prompt_tokens, settings.generator, tensor_parallel, group_size)


def _held_while_sampling(estimate: dict[str, Any]) -> float:
    """The trainer's bytes on each device between updates."""
    return sum(estimate["held"].values()) + estimate["sampling"].get("less gradients", 0) if estimate else 0

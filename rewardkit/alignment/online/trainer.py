"""An online run: check its settings and prompts, connect its models to a rollout source, and save its results."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from rewardkit.alignment.learners.learner import Learner
from rewardkit.alignment.online import review
from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.peak_sizes import PeakSizes
from rewardkit.alignment.online.settings.shared import OnlineSettings
from rewardkit.alignment.policy import PolicyTrainer
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.imports import imported
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward
from rewardkit.engine.artifacts.run_files import LEARNERS
from rewardkit.engine.distributed.processes import described
from rewardkit.engine.models.loading.language_model import check_room, default_max_new_tokens
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup, held_rewards
from rewardkit.engine.training.trainer import Outcome
from rewardkit.generation.backends import Backend
from rewardkit.generation.generator import Sampling
from rewardkit.generation.vllm.sizing import TrainingLoad
from rewardkit.judges.combinations.noise import Corrected
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reports import episode_summaries, monitor_summaries
from rewardkit.rollouts.best_policy import policy_manifest
from rewardkit.rollouts.calls import count_calls, steps_done, visits_left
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


class OnlineTrainer(PolicyTrainer[OnlineAlgorithm[Any]]):
    settings: OnlineSettings

    def __init__(self, setup: Setup, settings: OnlineSettings) -> None:
        super().__init__(setup, settings)
        renderer = self.renderer
        new_tokens = settings.max_new_tokens or default_max_new_tokens(renderer)
        settings.max_new_tokens = setup.automatic["max_new_tokens"] = new_tokens
        check_room(new_tokens, setup.max_length)
        self.prompts = setup.encode(self._encode)
        self.schedule = Schedule(settings, len(self.prompts))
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
        peak = PeakSizes(settings, self.guidance, setup.max_length, self.algorithm_class.learns_from_groups)
        self.rollouts = peak.rollouts(self.prompts, len(self.held_out) * self.eval_samples, setup.processes)
        self.requirements = MemoryRequirements(models, self.prompts, peak.update, self.rollouts)

    def reward_builder(self) -> RewardBuilder:
        return RewardBuilder(NoReward) if self.settings.reward is None else reward_builder(self.settings.reward)

    def further_models(self) -> list[ModelFootprint]:
        """Check any other trained models, before weights load."""
        return []

    def _checked_learners(self) -> list[Learner[Any]]:
        setup = self.setup
        settings = self.settings
        schedule = self.schedule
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
            learner.check_run(schedule, self.calls, visits_left(schedule, steps_done(setup), self.prompts))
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
        steps = self.schedule.steps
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
        review.check_signal(self.settings, source)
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
            + review.step_reward_rows(self.settings, source.counts)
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


def _held_while_sampling(estimate: dict[str, Any]) -> float:
    """The trainer's bytes on each device between updates."""
    return sum(estimate["held"].values()) + estimate["sampling"].get("less gradients", 0) if estimate else 0

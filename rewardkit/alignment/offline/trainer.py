"""An offline run: tokenise the data's responses, load the policy and its reference, and show what changed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from rewardkit.alignment.offline.algorithm import OfflineAlgorithm, ReferenceLogps
from rewardkit.alignment.offline.data import ordered_by
from rewardkit.alignment.offline.reference_cache import ReferenceCache
from rewardkit.alignment.offline.settings import OfflineSettings
from rewardkit.alignment.policy import PolicyTrainer
from rewardkit.core.loading.specs import reward_builder
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint, Rollouts
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.generation.generator import Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.from_policy.frozen_policy import response_logprobs
from rewardkit.rollouts.prompts import prompts_to_show
from rewardkit.rollouts.sampling.reference import Reference, open_reference
from rewardkit.rollouts.sampling.sampler import Sampler

SHOWN_TOKENS = 48


class OfflineTrainer(PolicyTrainer[OfflineAlgorithm]):
    settings: OfflineSettings

    def __init__(self, setup: Setup, settings: OfflineSettings) -> None:
        super().__init__(setup, settings)
        policy, reference = self.policy_footprints()
        models = self.footprints(policy, reference)
        if settings.reward is None:
            self.refuse_idle_offloading(reference)
            rows = setup.rows
            held_out_rows = setup.held_out
        else:
            rows, held_out_rows = ordered_by(
                reward_builder(settings.reward), setup, self.calls, settings.compares_responses
            )
        self.rows_to_show = held_out_rows or rows
        self.samples = setup.encode(self._encode, rows)
        self.held_out = setup.encode_held_out(partial(self._encode, for_testing=True), held_out_rows)
        self.sampling = Sampling(min(SHOWN_TOKENS, setup.max_length // 2))
        shown = Rollouts(1, setup.max_length, setup.max_length)
        self.requirements = MemoryRequirements(models, self.samples, rollouts=shown)

    def footprints(self, policy: ModelFootprint, reference: list[ModelFootprint]) -> list[ModelFootprint]:
        """Check any other models, before weights load."""
        return [policy, *reference]

    def build_algorithm(self, policy: Policy) -> OfflineAlgorithm:
        arguments = (self.setup.distributed, self.settings, self.functions, self._reference(policy), self.held_out)
        return self.algorithm_class(policy, *arguments)

    def load(self) -> OfflineAlgorithm:
        policy = self.load_policy()
        algorithm = self.build_algorithm(policy)
        # Only now is `report_samples` settled: the plan for memory may have turned it off.
        count = self.settings.report_samples
        self.shown_prompts = prompts_to_show(self.rows_to_show, count, self.renderer, self.sampling.max_new_tokens)
        self.first_responses = self._sampler(policy).first_responses(self.shown_prompts)
        return algorithm

    def before_first_step(self, algorithm: OfflineAlgorithm) -> None:
        if isinstance(algorithm.reference, ReferenceCache):
            examples = (sample.example for sample in chain(self.samples, self.held_out))
            algorithm.reference.fill(algorithm.network, examples, len(self.samples) + len(self.held_out))

    def checkpoint_outcome(self, algorithm: OfflineAlgorithm, step: int, is_evaluated: bool) -> Outcome:
        return Outcome(self.setup.manifest("policy"))

    def after_going_back(self, algorithm: OfflineAlgorithm, step: int, state: dict[str, Any]) -> None:
        """`finish` uses nothing that an evaluation found."""

    def finish(self, algorithm: OfflineAlgorithm) -> Outcome:
        last_responses = self._sampler(algorithm.network).first_responses(self.shown_prompts)
        return Outcome(
            self.setup.manifest("policy"),
            facts=self.function_rows(),
            tables=self.before_and_after(self.first_responses, last_responses),
        )

    def _encode(self, rows: Iterable[Row], drop_counts: DropCounts, for_testing: bool = False) -> Iterator[EncodedRow]:
        return self.algorithm_class.encode(self.settings, rows, self.renderer, drop_counts, for_testing)

    def _reference(self, policy: Policy) -> ReferenceLogps | None:
        if folder := self.settings.reference_cache_folder:
            return ReferenceCache(Path(folder), self.setup)
        return partial(_summed_logprobs, open_reference(self.setup, policy)) if self.settings.uses_reference else None

    def _sampler(self, policy: Policy) -> Sampler:
        generator = LocalGenerator(policy, self.renderer.stop_ids)
        return Sampler(policy, generator, self.renderer, self.sampling, self.setup.distributed, self.settings.seed)


def _summed_logprobs(reference: Reference, examples: Sequence[Example]) -> Tensor:
    return response_logprobs(reference(examples, 1.0), examples)

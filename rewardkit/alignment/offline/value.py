"""An offline loss on a policy and a value head, which sits on the policy or on a model of its own."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment.critics import critic_learning_rate, open_named_critic, share_head
from rewardkit.alignment.offline.algorithm import OfflineAlgorithm
from rewardkit.alignment.offline.settings import ValueSettings
from rewardkit.alignment.offline.trainer import OfflineTrainer
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.artifacts.run_files import LEARNERS
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.teachers import kl_divergence, read_with_teachers
from rewardkit.engine.models.value_head import Critic, ValueHead
from rewardkit.engine.tokens.examples import EncodedRow, count_losses, rendered
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.responses import by_response
from rewardkit.engine.training.algorithm import Loss, Metrics, TrainedModel
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.disk_dataset import chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.value_head import FILE, encode_steps, load_head, load_trunk
from rewardkit.rollouts.sampling.reference import open_reference

CHOICES = ("shared", "policy")
FOLDER = f"{LEARNERS}/value"


@dataclass(frozen=True)
class ValuedResponse:
    """One response. Its tokens end with the stop token, unless it was truncated."""

    #: The data row that the response comes from.
    row: Row
    #: For each step, how many tokens there are up to its end.
    step_ends: list[int]
    #: (tokens + 1,): entry t is the value of the prompt and the first t tokens.
    values: Tensor
    #: (tokens,)
    logprobs: Tensor
    #: These two need `uses_reference`. The KL from the reference is exact, over the vocabulary, at each token.
    kl: Any = None
    #: Each token's log-prob under the reference model, if the algorithm uses one.
    ref_logprobs: Any = None


class ValueAlgorithm(OfflineAlgorithm):
    """Write `response_loss`."""

    settings: ValueSettings
    critic: Critic | ValueHead
    critic_rate: float
    #: The reference, if the settings use one.
    teachers: Sequence[Policy] = ()

    @abstractmethod
    def response_loss(self, response: ValuedResponse) -> Loss:
        """One response's loss, with any figures to log. The trainer takes their means over responses."""

    @classmethod
    def select(cls, settings: Any, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """A row for each response, with its own score."""
        for row in rows:
            for index, single in enumerate(row.singles()):
                yield replace(single, scores=row.scores and (row.scores[index],))

    @classmethod
    def encode(
        cls, settings: Any, rows: Iterable[Row], renderer: PolicyRenderer, drop_counts: DropCounts, for_testing: bool
    ) -> Iterator[EncodedRow]:
        for row in cls.select(settings, rows, drop_counts):
            if row.response_prefix:
                drop_counts.bad_row(f"{row.where}: a value head learns whole responses. Remove `response_prefix`.")
                continue
            [sample] = row.samples()
            example = rendered(row, lambda *_: encode_steps(renderer, sample, settings.separator), drop_counts)  # noqa: B023
            if example and example.tokens - 1 > renderer.max_length:
                drop_counts.add("dropped, as they are longer than max_length", row.where)
            elif example:
                count_losses(example, row, drop_counts)
                yield EncodedRow(example, row)

    def trained_models(self, learning_rate: float) -> dict[str, TrainedModel]:
        return super().trained_models(learning_rate) | {"critic": TrainedModel(self.critic, self.critic_rate)}

    def responses(self, samples: Sequence[EncodedRow]) -> Iterator[ValuedResponse]:
        examples: list[Any] = [sample.example for sample in samples]
        if self.teachers:
            table, states = read_with_teachers(self.network, self.teachers, examples, kl_divergence)
            table = table[:, [1, 0, 2]]  # in the order of the fields
        else:
            logprobs, states = self.network(examples, give="both")
            table = logprobs[:, None]
        values = self.critic(examples) if isinstance(self.critic, Critic) else self.critic(states)
        values = values.sigmoid() if self.settings.values_are_probabilities else values
        parts = zip(samples, examples, by_response(values, examples), by_response(table, examples), strict=True)
        for sample, example, own_values, own_table in parts:
            yield ValuedResponse(sample.row, list(example.step_ends), own_values, *own_table[:-1].unbind(1))

    def compute_loss(self, samples: Sequence[EncodedRow]) -> Loss:
        responses = list(self.responses(samples))
        losses = list(map(self.response_loss, responses))
        # A sharded model must be in the backward pass of every process, though a loss may leave it out for some rows.
        unused = sum(0 * (response.values.sum() + response.logprobs.sum()) for response in responses)
        return Loss(
            torch.stack([loss.total for loss in losses]).sum() + unused, _summed(loss.metrics for loss in losses)
        )

    def evaluate(self, step: int) -> Metrics:
        def measure(samples: list[EncodedRow]) -> list[dict[str, float]]:
            return [
                {"loss": float(loss.total), **loss.metrics} for loss in map(self.response_loss, self.responses(samples))
            ]

        sums = _summed(
            figures
            for chunk in chunks(self.held_out)
            for figures in self.distributed.map(lambda samples: self.network.infer(measure, samples), chunk)
        )
        count = sum(map(self.count, self.held_out))
        return {name: total / count for name, total in sums.items()}


def _summed(metrics: Iterable[dict[str, float]]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for figures in metrics:
        sums.update(figures)
    return dict(sums)


class ValueTrainer(OfflineTrainer):
    settings: ValueSettings

    def footprints(self, policy: ModelFootprint, reference: list[ModelFootprint]) -> list[ModelFootprint]:
        setup = self.setup
        choice = self.settings.critic
        #: The model under the head, as it starts.
        self.trunk = setup.source if choice in CHOICES else open_named_critic(setup, choice, CHOICES)
        if reason := "it is a classifier" if self.trunk.is_classifier else setup.why_not_alike(self.trunk):
            raise InputError(f"`{self.trunk.name}` cannot be the critic: {reason}. Use --critic policy or shared.")
        critic = [ModelFootprint("critic", self.trunk, "", trained=True, is_second=True)] * (choice != "shared")
        teacher = [ModelFootprint("reference", setup.source, "CausalLM", is_teacher=True)]
        return [policy, *critic, *teacher * self.settings.uses_reference]

    def build_algorithm(self, policy: Policy) -> OfflineAlgorithm:
        setup = self.setup
        settings = self.settings
        algorithm = self.algorithm_class(policy, setup.distributed, settings, self.functions, None, self.held_out)
        algorithm.teachers = [open_reference(setup, policy).network] if settings.uses_reference else []
        if settings.critic == "shared":
            algorithm.critic = share_head(setup, policy, self._head(self.trunk))
        else:
            algorithm.critic = Critic(load_trunk(self.trunk), setup.precision, self._head(self.trunk))
            setup.ready("critic", algorithm.critic)
        algorithm.critic_rate = critic_learning_rate(settings, algorithm.critic)
        setup.automatic["critic_learning_rate"] = algorithm.critic_rate
        return algorithm

    def _head(self, source: ModelSource) -> ValueHead:
        """A model that has a head from an earlier run goes on with it."""
        if source.manifest.get("value_head", {}).get("probabilities") == self.settings.values_are_probabilities:
            log.info(f"the value head goes on from that of {source.name}")
            return load_head(source)
        return ValueHead(source.skeleton("CausalLM").get_output_embeddings().in_features)

    def checkpoint_outcome(self, algorithm: Any, step: int, is_evaluated: bool) -> Outcome:
        is_shared = isinstance(algorithm.critic, ValueHead)
        return self._with_head("policy", algorithm.critic) if is_shared else Outcome(self.setup.manifest("policy"))

    def finish(self, algorithm: Any) -> Outcome:
        outcome = super().finish(algorithm)
        if isinstance(algorithm.critic, ValueHead):
            policy = self._with_head("policy", algorithm.critic)
            outcome.facts.append(("Value model", "this folder, which also opens as a reward"))
            return replace(outcome, manifest=policy.manifest, heads=policy.heads)
        critic = self._with_head("value-head", algorithm.critic.head)
        self.setup.save(algorithm.critic, self.setup.folder.path / FOLDER, critic.manifest, critic.heads)
        outcome.facts.append(("Value model", FOLDER))
        return outcome

    def _with_head(self, kind: str, head: ValueHead) -> Outcome:
        settings = self.settings
        fields = {
            "width": head.in_features,
            "probabilities": settings.values_are_probabilities,
            "separator": settings.separator,
        }
        weights = {
            f"{FILE}/{name}": self.setup.strategy.full_tensor(weight) for name, weight in head.named_parameters()
        }
        return Outcome(self.setup.manifest(kind) | {"value_head": fields}, heads=weights)

"""A second language model in the loop: an implicit process reward, a generative verifier or an attacker."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from torch import Tensor

from rewardkit.alignment.learners.learner import Learner
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.engine.artifacts.model_folder import model_fingerprint
from rewardkit.engine.models.export import set_stop_ids
from rewardkit.engine.models.loading.language_model import check_room, load_language_model, renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.sharded_module import trained_weights
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import TrainingSample
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.generation.generator import Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.rollouts.sampling.reference import open_reference
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.trajectory import Group, under_loss_mask, with_fields


class LanguageModelLearner(Learner[TrainingSample]):
    """A learner whose network is a language model."""

    network: Policy
    #: Whether `sampler` has a reference: this model as it began.
    has_reference = False

    def __init__(self, name: str, setup: Setup, settings: Any, reward: RewardBuilder) -> None:
        super().__init__(name, setup, settings, reward)
        self.source = setup.source if self.model is None else setup.open(self.model)
        is_copy = self.source is setup.source
        max_length = setup.max_length if is_copy else min(self.source.context, setup.max_length)
        chat_template = setup.chat_template if is_copy else self.source.uses_chat_template(settings)
        self.renderer = renderer_for(self.source, max_length, chat_template)
        check_room(self.sampling().max_new_tokens, max_length)
        # With LoRA, a model is its own reference.
        self._borrows_reference = is_copy and not settings.lora_rank and settings.average_with is None
        self._start = _origin(self.source, settings.model if is_copy else self.model)

    @property
    def model(self) -> Any:
        """The folder or hub id that it starts from. None is the policy's."""
        return None

    def footprints(self) -> list[ModelFootprint]:
        holds_reference = self.has_reference and not (self.settings.lora_rank or self._borrows_reference)
        reference = [ModelFootprint(f"{self.name}'s reference", self.source, "CausalLM")] * holds_reference
        return [ModelFootprint(self.name, self.source, "CausalLM", trained=True), *reference]

    def load(self, policy_sampler: Sampler) -> None:
        renderer = self.renderer
        self.setup = self.setup.for_second_model(self.source, renderer.max_length)
        self.policy_sampler = policy_sampler
        self.network = Policy(load_language_model(self.source), self.setup.precision)
        set_stop_ids(self.network.model, renderer.stop_ids, renderer.tokenizer.bos_token_id)
        self.setup.ready(self.name, self.network)
        reference = None
        if self.has_reference:
            reference = (
                policy_sampler.reference if self._borrows_reference else open_reference(self.setup, self.network)
            )
        #: Samples from this model and reads its log-probs, as the policy's does for the policy.
        self.sampler = replace(
            policy_sampler,
            policy=self.network,
            generator=LocalGenerator(self.network, renderer.stop_ids),
            renderer=renderer,
            sampling=self.sampling(),
            reference=reference,
            episodes=None,
        )

    def sampling(self) -> Sampling:
        """How it writes. The policy's top-p, top-k and stop strings do not apply."""
        return Sampling(max_new_tokens=self.settings.max_new_tokens, temperature=self.settings.temperature)

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """For a loss: the log-probs of each response's tokens, with a gradient."""
        return under_loss_mask(self.network(examples, self.sampler.sampling.temperature), examples)

    def reread(self, groups: list[Group]) -> list[Group]:
        """The policy's groups, with this model's log-probs as `old_logprobs` and its reference's as `ref_logprobs`.

        They are over the whole vocabulary, which must be the policy's.
        """
        unmasked = with_fields(groups, vocabulary_mask=repeat(None))
        return self.sampler.reader.with_logprobs(unmasked, recomputes_old=True, is_untrained=self.step == 1)

    def copy_policy(self) -> None:
        """Take the policy's weights as they are now."""
        strategy = self.setup.strategy
        weights = trained_weights(self.policy_sampler.policy)
        for name, weight in trained_weights(self.network).items():
            strategy.assign(weight, strategy.full_tensor(weights[name]))
        self.network.version += 1

    def manifest(self) -> dict[str, Any]:
        """The fields of its `rewardkit.json`. `kind` decides which reward it opens as."""
        return self.setup.manifest("policy") | ({"reference": self._start} if self.has_reference else {})

    def save(self, folder: Path) -> None:
        self.setup.save(self.network, folder, self.manifest())


def _origin(source: ModelSource, model: Any) -> dict[str, Any] | None:
    """Where a model can be opened again. One that was given as an object cannot."""
    if not isinstance(model, str | Path):
        return None
    if (folder := Path(model).expanduser()).is_dir():
        return {"model": str(folder.resolve()), "fingerprint": model_fingerprint(folder)}
    return {"model": str(model), "revision": source.commit or source.revision}

"""The run's own reward model as a learner, with a Bradley-Terry loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from rewardkit.alignment.learners.anchoring import AnchoredReward, Anchors
from rewardkit.alignment.learners.learner import Learner
from rewardkit.core.combinators import ByTask, Gate
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward, Sum
from rewardkit.core.types import Sample
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.settings import TrainSettings
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.engine.training.algorithm import Loss, Update
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.reward_models.classifier import ClassifierBuilder, classifier_renderer, opening_classifiers
from rewardkit.reward_models.heads import choose_pad_token, head_names, load_with_head
from rewardkit.reward_models.losses import logistic
from rewardkit.reward_models.trainer import mean_and_scale
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.trajectory import Group

KIND = "bradley-terry"
ANCHOR_PROMPTS = 32
ANCHORS_FOR_A_PROMPT = 4
_ONE_MODEL = "one Bradley-Terry model or stock classifier, by its folder or hub id: alone, or in a sum, gate or by-task"


@dataclass(frozen=True)
class Preference:
    """A pair of encoded responses, with the probability that the first is better."""

    #: A prompt with two responses.
    example: Example
    #: The probability that the first is better.
    probability: float


class RewardModelLearner(Learner[Preference]):
    """Write `training_samples`, with `preference`. A run that names no reward gets a new head on the policy's start."""

    network: Classifier
    reward: AnchoredReward
    moves_reward = True

    def __init__(self, name: str, setup: Setup, settings: Any, reward: RewardBuilder) -> None:
        super().__init__(name, setup, settings, reward)
        if settings.reward is None:
            self.source = ModelSource.of(settings, setup.source.commit)
            self.source.use_template(settings)
            self.source.template_options = setup.source.template_options
            choose_pad_token(self.source, setup.chat_template)
        else:
            self.source = _trainable_model(reward)

    def footprints(self) -> list[ModelFootprint]:
        return [ModelFootprint(self.name, self.source, "SequenceClassification", trained=True)]

    def build_reward(self, build: Callable[[], Reward]) -> Reward:
        if self.settings.reward is None:
            renderer = classifier_renderer(self.source, self.setup.max_length, self.setup.chat_template, None)
            return self._open(*load_with_head(self.source, self.settings.seed), renderer, {0: 1.0})

        def open_for_training(builder: ClassifierBuilder, model: Any) -> Reward:
            return self._open(model, head_names(model), builder.renderer, builder.weights)

        with opening_classifiers(open_for_training):
            reward = build()
        # Any other wrapper has read the frozen model's scores or uncertainty, and would go stale.
        if not any(isinstance(member, AnchoredReward) for member in _plain_members(reward)):
            raise InputError(f"{reward.name} cannot go on learning. As `reward`, give {_ONE_MODEL}.")
        return reward

    def _open(self, model: Any, heads: list[str], renderer: Renderer, weights: dict[int, float]) -> Reward:
        self.setup = self.setup.for_second_model(self.source, renderer.max_length)
        self.network = Classifier(model, self.setup.precision, renderer.marks_response)
        self.setup.ready("reward model", self.network, self.source.is_decoder, heads)
        self.reward = AnchoredReward(self.source, self.network, renderer, weights)
        self.reward.use_distance(None)  # it was measured on the features that are about to change
        return self.reward

    def load(self, policy_sampler: Sampler) -> None:
        """The model was loaded with the reward."""

    @property
    def learning_rate(self) -> float:
        """By default, what `train-rm` would choose."""
        default = self.settings.scaled_learning_rate(TrainSettings.base_learning_rate, self.network.weight_count)
        return self.settings.reward_learning_rate or default

    def preference(self, first: Sample, second: Sample, probability: float = 1.0) -> Preference:
        """Two responses to one prompt, as the reward reads them."""
        return Preference(self._encode(first, second), probability)

    def logits(self, samples: Sequence[Sample]) -> list[float]:
        """The model's own outputs, whose differences are log-odds. Every process calls it, with its own samples."""
        scores = self.distributed.work_apart(self.reward.score, samples)
        if reasons := self.distributed.concatenate(score.reason for score in scores if score.value is None):
            raise InputError(f"the reward model cannot read a response ({reasons[0]}). Mend or remove its row.")
        return [self.reward.logit_of(score.value or 0.0) for score in scores]

    def _encode(self, *samples: Sample) -> Example:
        renderer = self.reward.renderer
        return renderer.encode(samples[0].prompt, list(map(renderer.response_of, samples)), samples[0].meta)

    def compute_loss(self, samples: Sequence[Preference]) -> Loss:
        logits = self.network([sample.example for sample in samples])
        rewards = torch.stack([weight * logits[:, index] for index, weight in self.reward.weights.items()]).sum(0)
        margins = rewards[0::2] - rewards[1::2]
        return Loss(logistic(margins, margins.new_tensor([sample.probability for sample in samples])).sum())

    def updates(self, groups: list[Group]) -> Iterator[Update[Any]]:
        if self.reward.anchors is None:
            self._anchor(groups)
        return self._then_rescaled(super().updates(groups))

    def _anchor(self, groups: list[Group]) -> None:
        scored = (group.where(lambda trajectory: trajectory.score.value is not None).samples() for group in groups)
        firsts = (samples[:ANCHORS_FOR_A_PROMPT] for samples in scored if samples)
        local_groups = [list(map(self._encode, samples)) for samples in islice(firsts, ANCHOR_PROMPTS)]
        if anchor_groups := self.distributed.concatenate(local_groups)[:ANCHOR_PROMPTS]:
            self.reward.anchor(anchor_groups, self.distributed)

    def _then_rescaled(self, updates: Iterator[Update[Any]]) -> Iterator[Update[Any]]:
        version = self.network.version
        yield from updates
        if self.reward.anchors and self.network.version != version:
            self.reward.rescale(self.distributed)

    def state_dict(self) -> dict[str, Any]:
        return {"anchors": self.reward.anchors and asdict(self.reward.anchors)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reward.anchors = state["anchors"] and Anchors(**state["anchors"])

    def save(self, folder: Path) -> None:
        """It gives plain logits, as any reward model does."""
        renderer = self.reward.renderer
        manifest = self.setup.manifest(KIND) | {"chat_template": renderer.chat, "input": renderer.input}
        if self.source.is_classifier and self.source.config.num_labels > 1:
            outputs = sorted(self.source.config.id2label.items())
            manifest["rating_weights"] = {name: self.reward.weights.get(index, 0.0) for index, name in outputs}
        if anchors := self.reward.anchors:
            manifest |= mean_and_scale(list(chain(*self.reward.logits(anchors.groups, self.distributed))))
        self.setup.save(self.network, folder, manifest)


def _trainable_model(reward: RewardBuilder) -> ModelSource:
    sources = [source for source in reward.models if source.is_classifier]
    if len(sources) != 1:
        raise InputError(f"`reward` holds {len(sources)} reward models, and just one can learn. Give {_ONE_MODEL}.")
    (source,) = sources
    if source.published or source.manifest.get("kind", KIND) != KIND:
        raise InputError(f"{source.name} cannot go on learning from pairs. As `reward`, give {_ONE_MODEL}.")
    if source.device:
        raise InputError("a reward model that learns is held where the policy is. Remove its `device`.")
    return source


def _plain_members(reward: Reward) -> Iterator[Reward]:
    yield reward
    for member in reward.members if isinstance(reward, Sum | Gate | ByTask) else ():
        yield from _plain_members(member)

"""Trained ensembles that hold one backbone: under several heads, or with several adapters."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch

from rewardkit.core.loading.specs import Origin
from rewardkit.core.reward import Groups, Reward, score_groups, win_probability
from rewardkit.core.types import Sample, Score
from rewardkit.engine.artifacts.model_folder import read_manifest
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models.adapters.lora import read_adapter
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.models.safe_loading import adapter_config
from rewardkit.engine.tokens.packing import Example
from rewardkit.reward_models.brme import output_names, std_of
from rewardkit.reward_models.classifier import ClassifierBuilder, ClassifierReward, renderer_as_trained
from rewardkit.reward_models.distance import Distance
from rewardkit.reward_models.spec import ModelSpec
from rewardkit.robustness.ensembles.ensemble import Ensemble, Join, Rule


@dataclass(frozen=True)
class HeadScore(Score):
    #: The trunk's `std`, which is its distance from the training data, in the first head's units.
    trunk_std: float | None = None


class Head(Reward):
    """One BRME head, which reads its mean and standard deviation from the trunk's outputs."""

    def __init__(self, trunk: Reward, outputs: tuple[str, str]) -> None:
        self.trunk = trunk
        self.outputs = outputs
        self.name = outputs[0]
        self.reads = trunk.reads

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return list(map(self.from_trunk, self.trunk.score(samples)))

    def from_trunk(self, score: Score) -> Score:
        if score.value is None:
            return score
        mean, spread = (score.parts[name] for name in self.outputs)
        return HeadScore(mean, std=std_of(torch.tensor(spread)).item(), truncated=score.truncated, trunk_std=score.std)

    def _win_probability(self, margin: float) -> float:
        return win_probability(self.trunk, margin)


class Heads(Ensemble):
    """Heads on one trunk, so that one forward pass serves all members."""

    def __init__(self, trunk: Reward, count: int, rule: Rule) -> None:
        self.trunk = trunk
        self.heads = [Head(trunk, outputs) for outputs in output_names(count)]
        super().__init__(self.heads, rule)

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return self.score_groups([samples])[0]

    def uncentred_scores(self, groups: Groups) -> list[list[Sequence[Score]]]:
        return [
            [[head.from_trunk(score) for head in self.heads] for score in group]
            for group in score_groups(self.trunk, groups)
        ]

    def _shared_distance(self, scores: Sequence[Score]) -> list[float]:
        std = scores[0].trunk_std if isinstance(scores[0], HeadScore) else None
        return [] if std is None else [std / self.scales[0][1]]

    def describe(self) -> dict[str, Any]:
        return self.trunk.describe() | super().describe() | {"labels": None}


def heads_builder(folder: str, count: int, options: Mapping[str, Any], origin: Origin) -> Join:
    spec = ModelSpec(path=folder, label=0, **options)
    trunk = ClassifierBuilder(spec.open(origin), spec)
    return lambda rule: Heads(trunk(), count, rule)


class Adapter(ClassifierReward):
    """One LoRA member. All share a network and its lock, and each loads its adapter before it scores."""

    adapted: Any
    stored: dict[str, torch.Tensor]

    def _scores(self, examples: list[Example]) -> list[Score]:
        peft.set_peft_model_state_dict(self.adapted, dict(self.stored))
        return super()._scores(examples)


def adapters_builder(backbone: str, folders: Mapping[str, str], options: Mapping[str, Any], origin: Origin) -> Join:
    spec = ModelSpec(path=backbone, **options)
    source = spec.open(origin)
    stored = {name: read_adapter(folder) for name, folder in folders.items()}
    adapter_config(first_folder := next(iter(folders.values())), spec.trust_remote_code)
    renderer = renderer_as_trained(source, spec)

    def join(rule: Rule) -> Ensemble:
        model, _ = source.load("SequenceClassification")
        with quiet_transformers():
            adapted = peft.PeftModel.from_pretrained(model, first_folder)
        network = Classifier(
            model, resolve_precision(spec.precision, device_of(source.device)), renderer.marks_response
        )
        network.requires_grad_(False).budget_override = spec.micro_batch_tokens
        # Never sharded, as its weights are written to.
        Placement(device_of(source.device)).checked(network, renderer.max_length, source.is_decoder)
        first = Adapter(source, network, renderer, {0: 1.0})
        members = [copy.copy(first) for _ in stored]
        for member, (name, weights) in zip(members, stored.items(), strict=True):
            member.name = name
            member.adapted = adapted
            member.stored = weights
            member.use_distance(Distance.stored(folders[name], read_manifest(Path(folders[name]))))
        return Ensemble(members, rule)

    return join

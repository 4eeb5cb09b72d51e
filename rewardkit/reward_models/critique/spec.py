"""A trained critique model as a reward."""

import math
from statistics import fmean, stdev
from typing import Any, Self

from pydantic import Field, model_validator
from torch import Tensor

from rewardkit.core.errors import InputError, ScoringError, TrainingError
from rewardkit.core.joining import joined_critiques
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reward import Reward
from rewardkit.core.settings import PathText
from rewardkit.core.types import Score
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.packing import Example
from rewardkit.generation.generator import Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.reward_models.base import ModelReward
from rewardkit.reward_models.critique.network import CritiqueNetwork, generate_critiques, stored_head
from rewardkit.reward_models.critique.rendering import NO_CRITIQUE, Critique, CritiqueRenderer
from rewardkit.reward_models.distance import Distance
from rewardkit.reward_models.spec import RunsAModel


class CritiqueReward(ModelReward):
    """`value` is the mean reward over the critiques that it writes. Of a sample's `meta` it reads only `tools`."""

    network: CritiqueNetwork
    renderer: CritiqueRenderer

    def __init__(
        self, spec: "CritiqueSpec", source: ModelSource, network: CritiqueNetwork, renderer: CritiqueRenderer
    ) -> None:
        super().__init__(source, network, renderer)
        self.seed = spec.seed
        self.samples: int = source.manifest["samples"] if spec.samples is None else spec.samples
        temperature = float(self.samples > 1) if spec.temperature is None else spec.temperature
        self.sampling = Sampling(renderer.room, temperature)
        self.generator = LocalGenerator(network, renderer.stop_ids)
        # It was measured after a greedy critique, or with none. Any other way would itself count as distance.
        is_as_trained = self.samples == source.manifest["samples"] and not temperature
        self.distance = Distance.stored(source.name, source.manifest) if is_as_trained else None
        self.std_is_distance = self.distance is not None
        self.lacks_std = self.distance is None and self.samples < 2

    def describe(self) -> dict[str, Any]:
        room = self.renderer.room
        return {
            **super().describe(),
            **{"samples": self.samples, "temperature": self.sampling.temperature, "seed": self.seed},
            **{"max_length": self.renderer.max_length + room + 1, "max_critique_tokens": room},
        }

    def _scores(self, cued: list[Example]) -> list[Score]:
        generated = [[NO_CRITIQUE]] * len(cued)
        if self.samples:
            try:
                generated = generate_critiques(self.generator, cued, self.sampling, self.samples, self.seed)
            except TrainingError:
                raise self._damaged() from None
        examples = []
        for example, critiques in zip(cued, generated, strict=True):
            parts = [(example.responses[0], critique, False) for critique in critiques]
            examples.append(self.renderer.with_critiques(example.prompt, parts))
        return list(map(self._mean_score, generated, self.network.readings(examples)))

    def _mean_score(self, critiques: list[Critique], readings: Tensor) -> Score:
        rewards = readings[:, 0].tolist()
        truncated = sum(not critique.finished for critique in critiques)
        if not all(map(math.isfinite, rewards)):
            raise self._damaged()
        spread = stdev(rewards) if len(rewards) > 1 else None
        return Score(
            fmean(rewards),
            std=self.distance.stds(readings)[0] if self.distance else spread,
            parts={"critiques_cut_off": truncated} if truncated else {},
            critique=joined_critiques(map(self.renderer.text, critiques)),
            truncated=bool(truncated),
        )

    def _damaged(self) -> ScoringError:
        return ScoringError(f"{self.name}'s outputs are not finite. Its weights are damaged, or need precision fp32.")


class CritiqueSpec(RunsAModel):
    """A reward model that writes a critique of a response, and then scores it."""

    path: PathText = Field(description="The folder of a model from `train-rm --kind critique`.")
    samples: int | None = Field(
        None, ge=0, description="The number of critiques for each response, or 0 to score without one."
    )
    temperature: float | None = Field(
        None, ge=0, description="The sampling temperature: by default 0 for one critique, and 1 for several."
    )
    seed: int = Field(0, ge=0, description="The seed for sampling critiques.")
    max_critique_tokens: int | None = Field(
        None, ge=1, description="The most tokens in one critique, by default as in training."
    )

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.samples == 0:
            self.refuse_unused(["temperature", "seed", "max_critique_tokens"], "when `samples` is 0")
        elif self.temperature == 0 and (self.samples or 1) > 1:
            raise ValueError("at `temperature` 0 all critiques are the same. Raise it, or remove `samples`.")
        elif not self.temperature and (self.samples or 1) == 1:
            self.refuse_unused(["seed"], "on one critique at `temperature` 0")
        return self

    def builder(self, origin: Origin) -> Builder:
        source = self.source(self.path, origin)
        manifest = source.manifest
        if manifest.get("kind") != "critique":
            raise InputError(f"{source.name} is not a critique model. Train one with train-rm --kind critique.")
        if not manifest["samples"] and self.samples is None and (self.temperature or self.max_critique_tokens):
            raise InputError(f"{source.name} was trained with no critiques, and writes one only if `samples` is 1.")
        max_length = source.max_length(self.max_length or manifest["max_length"])
        room = self.max_critique_tokens or manifest["max_critique_tokens"]
        renderer = CritiqueRenderer(source, max_length, source.uses_chat_template(self), room)
        head = stored_head(source)

        def build() -> Reward:
            device = device_of(source.device)
            network = CritiqueNetwork(load_language_model(source), resolve_precision(self.precision, device), head)
            network.requires_grad_(False).budget_override = self.micro_batch_tokens
            # Never sharded, like a judge: processes write at their own pace.
            Placement(device).checked(network, max_length)
            return CritiqueReward(self, source, network, renderer)

        return build

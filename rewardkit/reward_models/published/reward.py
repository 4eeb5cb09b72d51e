"""A published reward model as a reward."""

import math
from typing import TYPE_CHECKING, Any

import torch

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.engine.distributed.placement import placement_of
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.loading.published import ONLY_SCORE, Published
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.reward_models.base import ModelReward
from rewardkit.reward_models.classifier import (
    format_as_trained,
    output_weights,
    place_for_scoring,
    renderer_as_trained,
    score_of,
)
from rewardkit.reward_models.published.loading import load_published
from rewardkit.reward_models.published.network import OwnCodeClassifier
from rewardkit.reward_models.published.rendering import published_renderer

if TYPE_CHECKING:
    from rewardkit.reward_models.spec import ModelSpec

#: The mean and standard deviation by which an output is normalised.
Normalisation = tuple[float, float]
RAW: Normalisation = (0.0, 1.0)


class PublishedReward(ModelReward):
    """Not a `ClassifierReward`, as critics and exports assume that those have our rendering and a linear head."""

    def __init__(
        self,
        source: ModelSource,
        network: Classifier,
        renderer: Renderer,
        weights: dict[int, float],
        normalisation: Normalisation,
    ) -> None:
        super().__init__(source, network, renderer)
        self.weights = weights
        self.normalisation = normalisation

    def describe(self) -> dict[str, Any]:
        details = {"architecture": self.source.architectures[0], "labels": self.weights}
        return super().describe() | details | {"normalised by": self.normalisation}

    def _scores(self, examples: list[Example]) -> list[Score]:
        mean, std = self.normalisation
        outputs = self.network.infer(lambda batch: ((self.network(batch) - mean) / std).tolist(), examples)
        return [score_of(self.source, self.weights, logits) for logits in outputs]

    def _win_probability(self, margin: float) -> float:
        """The raw margin is the one in log-odds."""
        return super()._win_probability(margin * self.normalisation[1])


class PublishedBuilder:
    """All the checks that need no weights. Calling it loads them."""

    def __init__(self, source: ModelSource, spec: "ModelSpec") -> None:
        self.source = source
        self.spec = spec
        if source.published in ONLY_SCORE and source.stored_name and not source.trust_remote_code:
            raise InputError(
                f"{source.name} is a {source.architectures[0]}, with a head of its authors' own design. "
                "If you have read its code and trust it, set `trust_remote_code`, "
                f"as in '{{type: model, path: {source.name}, trust_remote_code: true}}'."
            )
        if source.published is Published.OWN_CODE and spec.micro_batch_tokens:
            raise InputError(f"{source.name} reads one sequence at a time. Remove `micro_batch_tokens`.")
        self.normalisation = RAW
        if source.published is Published.OPENRLHF:
            self.normalisation = _openrlhf_normalisation(source, spec.normalize_reward)
            # Its pad token is often EOS, where it is read, and a stock classifier would skip that.
            source.config.get_text_config().pad_token_id = None
        if source.is_decoder and not spec.input:
            self.renderer = published_renderer(source, *format_as_trained(source, spec))
        else:
            self.renderer = renderer_as_trained(source, spec)

    def __call__(self) -> Reward:
        source = self.source
        precision = resolve_precision(self.spec.precision, device_of(source.device))
        model = load_published(source)
        if source.published is Published.OWN_CODE:
            network: Classifier = self._own_code_network(model, precision)
        else:
            network = Classifier(model, precision)
            place_for_scoring(network, source, self.renderer.max_length, self.spec.micro_batch_tokens)
        return PublishedReward(source, network, self.renderer, self._output_weights(network), self.normalisation)

    def _own_code_network(self, model: Any, precision: str) -> OwnCodeClassifier:
        network = OwnCodeClassifier(model, precision, self.renderer.marks_response, self.source.name, self._example())
        network.requires_grad_(False)
        placement_of(self.source).place(network)
        log.info(f"{self.source.name or 'reward model'}: its own code, one sequence at a time")
        return network

    def _example(self) -> Example:
        return self.renderer.encode("What is 2+2?", ["It is 4."], {})

    def _output_weights(self, network: Classifier) -> dict[int, float]:
        """Only a pass shows how many outputs a model's own code gives."""
        with torch.no_grad():
            count = network.idle_pass().shape[1]
        labels = self.source.config.id2label if count > 1 else {0: "reward"}
        if count != len(labels):
            raise InputError(
                f"{self.source.name} gives {count} numbers for a response, and its config names {len(labels)} outputs. "
                "If it scores each token, wrap its authors' code in a `function` reward."
            )
        return output_weights(self.source, labels, self.spec) if self.spec.names_outputs or count > 1 else {0: 1.0}


def _openrlhf_normalisation(source: ModelSource, normalize: bool | None) -> Normalisation:
    """OpenRLHF records the mean and standard deviation on its evaluation set. With no record, it changes nothing."""
    config = source.config
    if not (getattr(config, "normalize_reward", False) if normalize is None else normalize):
        return RAW
    if not hasattr(config, "mean") and not normalize:
        return RAW
    mean = getattr(config, "mean", None)
    std = getattr(config, "std", None)
    if not (isinstance(mean, int | float) and isinstance(std, int | float) and math.isfinite(mean + std) and std > 0):
        raise InputError(
            f"{source.name} cannot be normalised: its config has mean {mean} and std {std}. "
            "Set `normalize_reward` to false."
        )
    return mean, std

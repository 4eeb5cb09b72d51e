"""A sequence classifier as a reward: one trained here, or any stock one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import SPEC_TYPES
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.engine.distributed.placement import placement_of
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.loading.published import QWEN_PROCESS
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights
from rewardkit.engine.models.loading.unused_heads import refuse_scoring_head
from rewardkit.engine.models.networks import Network
from rewardkit.engine.settings import LONGEST_FOR_REWARDS
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import EncoderInput, EncoderRenderer, Renderer, ScorerRenderer
from rewardkit.reward_models.base import ModelReward, short_name
from rewardkit.reward_models.distance import Distance
from rewardkit.reward_models.heads import giving_features
from rewardkit.reward_models.settings import BUILT_IN_MANIFESTS

if TYPE_CHECKING:
    from rewardkit.reward_models.spec import ModelSpec

_CHECK_IT = "Check its files; or, to give it a new head, use train-rm."
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")


def classifier_renderer(
    source: ModelSource,
    max_length: int,
    chat_template: bool,
    input: EncoderInput | None,
    default: EncoderInput = "pair",
) -> Renderer:
    if not source.is_decoder:
        encoder_input = input or source.manifest.get("input") or default
        return EncoderRenderer(source.tokenizer, max_length, encoder_input, source.template_options)
    if input:
        raise InputError(f"`input` is for encoders, and {source.name} is a decoder. Remove it.")
    pad_id = source.config.get_text_config().pad_token_id
    return ScorerRenderer(source.tokenizer, max_length, chat_template, pad_id, source.template_options)


class ClassifierReward(ModelReward):
    """`value` is the raw logit. A model that was trained here gives its distance from the training data as `std`."""

    network: Classifier

    def __init__(self, source: ModelSource, network: Classifier, renderer: Renderer, weights: dict[int, float]) -> None:
        super().__init__(source, network, renderer)
        self.weights = weights
        self.use_distance(Distance.stored(source.name, source.manifest))

    def use_distance(self, distance: Distance | None) -> None:
        self.distance = distance
        self.std_is_distance = distance is not None
        self.lacks_std = distance is None

    def describe(self) -> dict[str, Any]:
        labels = self.source.config.id2label
        label_weights = {labels[index]: weight for index, weight in self.weights.items()} if len(labels) > 1 else None
        return super().describe() | {"labels": label_weights}

    def _scores(self, examples: list[Example]) -> list[Score]:
        if self.distance is None or not examples:
            outputs = self.network.infer(lambda batch: self.network(batch).tolist(), examples)
            return [score_of(self.source, self.weights, logits) for logits in outputs]
        labels = self.source.config.num_labels
        rows = torch.stack(readings(self.network, examples))
        scores = [score_of(self.source, self.weights, logits) for logits in rows[:, :labels].tolist()]
        stds = self.distance.stds(rows, [self.weights.get(label, 0.0) for label in range(labels)])
        return [replace(score, std=std) for score, std in zip(scores, stds, strict=True)]


def readings(network: Classifier, examples: Sequence[Example]) -> list[Tensor]:
    """For examples of one response each: the outputs, and then the features that the head read. On the host."""
    with giving_features(network.model):
        return network.infer(lambda batch: [row.clone() for row in network(batch).cpu()], examples)


def score_of(source: ModelSource, weights: dict[int, float], logits: list[float]) -> Score:
    if not all(logit is not None and math.isfinite(logit) for logit in logits):
        raise ScoringError(
            f"{short_name(source)} gave the scores {logits}. Its weights are damaged, or need precision fp32."
        )
    parts = {source.config.id2label[n]: logit for n, logit in enumerate(logits)} if len(logits) > 1 else {}
    return Score(sum(weight * logits[index] for index, weight in weights.items()), parts=parts)


class ClassifierBuilder:
    """All the checks that need no weights. Calling it loads them."""

    def __init__(self, source: ModelSource, spec: "ModelSpec") -> None:
        self.source = source
        self.spec = spec
        _refuse_other_models(source)
        has_one_output = source.config.num_labels == 1 or not source.is_classifier
        labels = source.config.id2label
        self.weights = {0: 1.0} if has_one_output and not spec.names_outputs else output_weights(source, labels, spec)
        # A one-output encoder is a cross-encoder; one with classes, such as sentiments, reads a single text.
        self.renderer = renderer_as_trained(source, spec, "pair" if source.config.num_labels == 1 else "joined")

    def __call__(self) -> Reward:
        source = self.source
        precision = resolve_precision(self.spec.precision, device_of(source.device))
        model, fresh = source.load("SequenceClassification")
        refuse_missing_weights(source, fresh, _CHECK_IT)
        if opener := _OPENER.get():
            return opener(self, model)
        network = Classifier(model, precision, self.renderer.marks_response)
        place_for_scoring(network, source, self.renderer.max_length, self.spec.micro_batch_tokens)
        return ClassifierReward(source, network, self.renderer, self.weights)


Opener = Callable[[ClassifierBuilder, Any], Reward]
_OPENER: ContextVar[Opener | None] = ContextVar("opener", default=None)


@contextmanager
def opening_classifiers(opener: Opener) -> Iterator[None]:
    """A classifier that is built inside, however deep in a spec, is handed to `opener` and not frozen."""
    token = _OPENER.set(opener)
    try:
        yield
    finally:
        _OPENER.reset(token)


def plugin_kind(source: ModelSource) -> str | None:
    """The plug-in's reward type that a model's manifest names, if any. It can never choose a built-in type so."""
    kind = source.manifest.get("kind")
    is_plugin = isinstance(kind, str) and kind not in BUILT_IN_MANIFESTS and kind not in SPEC_TYPES.built_in
    return kind if is_plugin else None


def _refuse_other_models(source: ModelSource) -> None:
    if kind := plugin_kind(source):
        raise InputError(
            f"{source.name} is of the kind {kind!r:.80}, which is not built in: only a plug-in's code can open it. "
            f"If you trust that code, give '{{type: model, path: {source.name}, trust_remote_code: true}}'."
        )
    if source.published:
        raise InputError(
            f"{source.name} is a {source.architectures[0]}, which only `type: model` scores as its authors do. "
            "To host it, use rewardkit serve."
        )
    if any(name.endswith("ForTokenClassification") or name == QWEN_PROCESS for name in source.architectures):
        raise InputError(
            f"{source.name} scores tokens or steps, not whole responses. "
            f"Open it with '{{type: process, path: {source.name}}}'."
        )
    if source.config.architectures and not source.is_classifier and source.is_stored:
        refuse_scoring_head(source)
        architecture = source.architectures[0]
        if not architecture.endswith(_LANGUAGE_MODELS):
            raise InputError(
                f"{source.name} is a {architecture}, which is no sequence classifier or known reward architecture. "
                "To score with its authors' code, wrap that in a `function` reward. To give it a head, use train-rm."
            )
        head = "score.weight" if source.is_decoder else "classifier.weight"
        cure = "It is a language model, not a reward model with a scoring head: train one from it with train-rm."
        refuse_missing_weights(source, [head], cure)


def format_as_trained(source: ModelSource, spec: "ModelSpec") -> tuple[int, bool]:
    """`max_length`, and whether to use the chat template: as in training, unless the spec says otherwise."""
    max_length = source.max_length(spec.max_length or source.manifest.get("max_length"), LONGEST_FOR_REWARDS)
    return max_length, source.uses_chat_template(spec)


def renderer_as_trained(source: ModelSource, spec: "ModelSpec", default: EncoderInput = "pair") -> Renderer:
    return classifier_renderer(source, *format_as_trained(source, spec), spec.input, default)


def place_for_scoring(network: Network, source: ModelSource, max_length: int, micro_batch_tokens: int | None) -> None:
    network.requires_grad_(False).budget_override = micro_batch_tokens
    placement = placement_of(source)
    forward_mode = placement.checked(network, max_length, source.is_decoder)
    if source.is_decoder:
        log.info(f"{source.name or 'reward model'}: {forward_mode}")


def output_weights(source: ModelSource, labels: dict[int, str], spec: "ModelSpec") -> dict[int, float]:
    """The weight of each output that the spec names or numbers."""
    as_trained = source.manifest.get("rating_weights", {})
    wanted = spec.weights or (as_trained if spec.label is None else {spec.label: 1.0})
    indices = {str(index): index for index in labels} | {name: index for index, name in labels.items()}
    if not wanted or any(str(label) not in indices for label in wanted):
        raise InputError(
            f"{source.name} has the outputs {', '.join(labels.values())}. Choose with `label` or `weights`, "
            f"as in '{{type: model, path: {source.name}, label: {labels[len(labels) - 1]}}}'."
        )
    return {indices[str(label)]: weight for label, weight in wanted.items()}

"""Putting a new classifier head on a backbone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights, seeded
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.tokens.rendering import DecoderRenderer


def choose_pad_token(source: ModelSource, chat_template: bool) -> None:
    """A stock classifier reads the last token that is not padding, so the pad must not be what ends a chat."""
    tokenizer = source.tokenizer
    last = DecoderRenderer(tokenizer, source.context, chat_template, source.template_options).closing[-1:]
    candidates = [tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id]
    pad = next((id for id in candidates if id is not None and id not in last), None)
    tokenizer.add_special_tokens({"pad_token": "<|pad|>" if pad is None else tokenizer.convert_ids_to_tokens(pad)})
    source.config.get_text_config().pad_token_id = tokenizer.pad_token_id


def load_with_head(source: ModelSource, seed: int, outputs: Sequence[str] = ("reward",)) -> tuple[Any, list[str]]:
    """The classifier, and the modules that are new or outside its trunk, which LoRA must train in full."""
    pad = source.config.get_text_config().pad_token_id
    is_new_pad = pad is not None and pad >= source.config.get_text_config().vocab_size
    if is_new_pad:
        source.config.get_text_config().pad_token_id = None
    with seeded(seed), quiet_transformers():
        model, fresh = source.load("SequenceClassification", **label_config(outputs), problem_type=None)
        in_trunk = [name for name in fresh if name.startswith(f"{model.base_model_prefix}.")]
        refuse_missing_weights(
            source, [name for name in in_trunk if ".pooler." not in name], "Check the model's files."
        )
        if "score.weight" in fresh:
            model.score.float()
            torch.nn.init.normal_(model.score.weight, std=(model.score.in_features + 1) ** -0.5)
        if is_new_pad:
            model.resize_token_embeddings(len(source.tokenizer), mean_resizing=False)
            model.config.get_text_config().pad_token_id = pad
            source.is_stored = False
    return model, sorted({*head_names(model), *(name.rpartition(".")[0] for name in in_trunk)})


def label_config(labels: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}


def head_names(model: Any) -> list[str]:
    return [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]


def last_linear(model: nn.Module) -> nn.Linear:
    """A classifier's output layer. Find it afresh, as LoRA puts a copy in its place."""
    *_, last = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return last


@contextmanager
def giving_features(model: nn.Module) -> Iterator[None]:
    """Inside, a classifier's outputs are followed by the features that its head read."""

    # Models pool in many ways, but each hands on whatever its last layer gives.
    def add_features(_: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        return torch.cat([outputs.float(), inputs[0].float()], -1)

    with last_linear(model).register_forward_hook(add_features):
        yield

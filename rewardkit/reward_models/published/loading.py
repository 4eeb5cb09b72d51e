"""A published reward model with its own head."""

from typing import Any

from torch import nn

from rewardkit.core.errors import InputError
from rewardkit.engine.models.loading import own_code
from rewardkit.engine.models.loading.published import TWO_LAYER_HEAD, Published
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights
from rewardkit.engine.models.loading.unused_heads import refuse_unused_head


def load_published(source: ModelSource) -> Any:
    if source.published is Published.OPENRLHF:
        model, fresh = source.load("SequenceClassification")
    elif source.has_adapter:
        raise InputError(f"{source.name} is an adapter on a {source.architectures[0]}. Merge it into that model.")
    else:
        load = _with_two_layers if source.published is Published.TWO_LAYERS else _from_own_code
        model, fresh, unused = load(source)
        refuse_unused_head(source, model.base_model_prefix, fresh, unused)
    refuse_missing_weights(source, fresh, "Check the model's files.")
    return model.eval()


def _with_two_layers(source: ModelSource) -> tuple[Any, list[str], list[str]]:
    """Linear, ReLU, linear. On the stock trunk it can share prefixes, which its own code could not."""
    model, fresh, unused = source.load_unchecked("SequenceClassification")
    weights = source.stored_weights(list(TWO_LAYER_HEAD))
    first, second = (nn.Linear(matrix.shape[1], matrix.shape[0], device="meta") for matrix in weights[::2])
    model.score = nn.Sequential(first, nn.ReLU(), second)
    model.score.load_state_dict(dict(zip(model.score.state_dict(), weights, strict=True)), assign=True)
    fresh = [name for name in fresh if name != "score.weight"]
    return model, fresh, [name for name in unused if name not in TWO_LAYER_HEAD]


def _from_own_code(source: ModelSource) -> tuple[Any, list[str], list[str]]:
    model = source.skeleton("SequenceClassification")
    return model, *own_code.fill(model, source.stored_tensors())

"""Building a model from its own code, which was most likely written for transformers 4.

`from_pretrained` of transformers 5 leaves the buffers that such code computes, such as rotary frequencies, as
uninitialised memory, and the model then scores wrongly with no error. So the class is built here.
"""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers
from accelerate import init_empty_weights
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from rewardkit.core.errors import InputError, first_line, is_out_of_memory


@contextmanager
def reporting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"the code that comes with {name or 'the model'} fails under transformers {transformers.__version__} "
            f"({type(error).__name__}: {first_line(error)}). Mend a copy of it, or serve the model from an "
            "environment in which it runs."
        ) from error


def import_class(reference: str, name: str, revision: str | None, config: Any) -> Any:
    """Import the model's class, which runs its code."""
    _restore_docstrings(config)
    return get_class_from_dynamic_module(reference, name, revision=revision)


def build(cls: Any, config: Any) -> Any:
    """The model with its buffers, and no weights."""
    with init_empty_weights(include_buffers=False):
        return cls(_as_in_version_4(config))


def fill(model: Any, weights: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """Load `weights`. Returns the names of those that were missing, and of those that were not used."""
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    fitting = {name: weight for name, weight in weights.items() if shapes.get(name, weight.shape) == weight.shape}
    outcome = model.load_state_dict(fitting, assign=True, strict=False)
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.float()
    return sorted(outcome.missing_keys), outcome.unexpected_keys


def has_unread_converter(tokenizer: Any) -> bool:
    """transformers 5 ignores the converter in a fast tokenizer's own code, and may number its special tokens anew."""
    return isinstance(tokenizer, transformers.TokenizersBackend) and not is_stock(tokenizer)


def is_stock(value: Any) -> bool:
    return type(value).__module__.startswith("transformers.")


def _restore_docstrings(config: Any) -> None:
    """Code that wraps a stock trunk imports docstrings such as LLAMA_INPUTS_DOCSTRING, which are gone."""
    if is_stock(config) and type(config) in transformers.MODEL_MAPPING:
        module = sys.modules[transformers.MODEL_MAPPING[type(config)].__module__]
        for part in ("INPUTS", "START"):
            vars(module).setdefault(f"{config.model_type.upper()}_{part}_DOCSTRING", "")


def _as_in_version_4(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.use_cache = False  # scoring needs no cache, and its interface has changed
    config.pad_token_id = getattr(config, "pad_token_id", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in vars(config) and rope.get("rope_type") == "default":
        config.rope_parameters = None  # which such code reads as `rope_scaling`
    return config

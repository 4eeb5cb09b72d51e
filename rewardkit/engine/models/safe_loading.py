"""A model's files are data. These are the ways, besides `trust_remote_code`, in which they could name code."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import read_yaml

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TRUST_IT = "If you have read it and trust it, set `trust_remote_code`."
_IN_TORCH = (None, "eager", "sdpa")


def forget_kernels(config: Any) -> None:
    """transformers would download and run a kernel that a config names. Its own layers give the same results."""
    if config._attn_implementation not in _IN_TORCH:
        config._attn_implementation_internal = None
    if config._experts_implementation != "eager":
        config._experts_implementation_internal = None
    for inner in vars(config).values():
        if isinstance(inner, PreTrainedConfig):
            forget_kernels(inner)


def refuse_pickles(name: str, weight_files: set[str], trusted: bool) -> None:
    """transformers unpickles a file that a config or an index names, even when it is told to use safetensors."""
    pickles = sorted(str(file) for file in weight_files if not str(file).endswith(".safetensors"))
    if pickles and not trusted:
        raise InputError(
            f"{name} keeps weights in {pickles[0]}, a pickle. Save it as safetensors; or, if you trust it, set "
            "`trust_remote_code` to read it with torch's weights-only loader."
        )


def adapter_config(folder: str | Path, trusted: bool) -> dict[str, Any]:
    """Other kinds than LoRA can have peft import modules, and load further models with their code and pickles."""
    file = Path(folder, ADAPTER_CONFIG)
    if not isinstance(config := read_yaml(file), dict):
        raise InputError(f"{file} is not an adapter's config. Get the adapter again.")
    if not trusted and (config.get("peft_type") != "LORA" or config.get("megatron_config")):
        raise InputError(f"{file} is not for a plain LoRA adapter, and others can load code. {TRUST_IT}")
    return config

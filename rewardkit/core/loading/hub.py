"""Downloading the models on the Hugging Face hub that transformers cannot open alone."""

import os
import re

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.storage.files import MANIFEST

_NEVER_READ = ["*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "checkpoint-*", "best/*"]


def local_folder(name: str, revision: str | None = None) -> str:
    """Download a model that rewardkit trained, or an adapter, and return its folder. Other names come back as given."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or os.path.isdir(os.path.dirname(name)):
        return name
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    for marker in (MANIFEST, "adapter_config.json"):
        try:
            hub.hf_hub_download(name, marker, revision=revision)
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
            continue  # if the hub is at fault, opening the model says so
        try:
            return hub.snapshot_download(name, revision=revision, ignore_patterns=_NEVER_READ)
        except Exception as error:
            raise InputError(f"cannot download {name} ({first_line(error)}). Try again.") from error
    return name

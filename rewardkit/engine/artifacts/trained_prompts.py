"""The prompts that a model was trained on, as `Row.prompt_key` hashes. This file must stay free of torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.loading.hub import local_folder
from rewardkit.core.storage.files import MANIFEST, check_version, read_yaml, to_json, write_text

FORMAT_VERSION = 1
FILE = "trained_prompts.json"


@dataclass(frozen=True)
class TrainedPrompts:
    keys: frozenset[int] = frozenset()
    #: False if the model, or one that it started from, was trained here without a record. It may have seen others.
    is_complete: bool = True

    def __or__(self, other: "TrainedPrompts") -> "TrainedPrompts":
        return TrainedPrompts(self.keys | other.keys, self.is_complete and other.is_complete)

    def write(self, folder: Path) -> None:
        keys = [f"{key:016x}" for key in sorted(self.keys)]
        stored = {"format_version": FORMAT_VERSION, "complete": self.is_complete, "prompt_keys": keys}
        write_text(folder / FILE, to_json(stored) + "\n")


def recorded(folder: Path) -> TrainedPrompts | None:
    """The prompts of this model and of the runs that it started from. None if the folder has no record."""
    file = folder / FILE
    if not file.exists():
        return None
    stored = read_yaml(file)
    check_version(stored, FORMAT_VERSION, file)
    try:
        return TrainedPrompts(frozenset(int(key, 16) for key in stored["prompt_keys"]), stored["complete"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged. Copy it again, or remove it.") from None


def of_model(model: Any) -> TrainedPrompts:
    """What a model that is made from `model` inherits. Only training by rewardkit counts."""
    if isinstance(model, str | os.PathLike):
        name = local_folder(os.path.expanduser(model))
    else:
        name = getattr(model, "name_or_path", "")
    if not name:
        return TrainedPrompts()
    folder = Path(name)
    run = folder.parent if folder.name == "adapter" else folder
    return recorded(folder) or TrainedPrompts(is_complete=not (run / MANIFEST).exists())

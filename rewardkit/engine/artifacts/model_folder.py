"""A saved model's folder: its manifest, and a fingerprint of its files."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import MANIFEST, check_version, read_yaml, write_json
from rewardkit.core.version import __version__
from rewardkit.engine.artifacts.run_files import RECORD

MANIFEST_VERSION = 1
#: Only an ensemble that an earlier release would score wrongly is written in this one.
NEWEST_MANIFEST_VERSION = 2
HEADS = "heads.safetensors"
MODEL_SETTINGS = (
    "model",
    "tokenizer",
    "reward",
    "monitor",
    "labeler",
    "critic",
    "average_with",
    "constraint",
    "proxy",
    "gold",
    "backbone",
)
_MODEL_FILES = ("*.safetensors", "*config.json", "tokenizer.json", "chat_template.*")
_OF_MEMBERS = ("members/*/*.safetensors", "backbone/*.safetensors")


def read_manifest(folder: Path) -> dict[str, Any]:
    """What training recorded about a model; empty for one that was not trained here."""
    if not (folder / MANIFEST).exists():
        if (folder / RECORD).exists():
            raise InputError(f"{folder} is an unfinished run. Give its command again to finish it.")
        return {}
    manifest = read_yaml(folder / MANIFEST)
    check_version(manifest, NEWEST_MANIFEST_VERSION, folder / MANIFEST)
    return manifest


def write_manifest(folder: Path, fields: Mapping[str, Any]) -> None:
    write_json(folder / MANIFEST, {"format_version": MANIFEST_VERSION, "rewardkit": __version__, **fields})


def model_fingerprints(settings: Mapping[str, Any], names: Iterable[str] = MODEL_SETTINGS) -> dict[str, str]:
    paths = (path for name in names for path in paths_in(settings.get(name)))
    return {str(path): model_fingerprint(path) for path in paths if _holds_a_model(path)}


def _holds_a_model(path: Path) -> bool:
    return any(path.glob("*config.json")) or (path / MANIFEST).exists()


def paths_in(setting: Any) -> Iterator[Path]:
    if isinstance(setting, dict | list):
        for item in setting.values() if isinstance(setting, dict) else setting:
            yield from paths_in(item)
    elif isinstance(setting, str) and os.path.exists(os.path.expanduser(setting)):
        yield Path(setting).expanduser()


def model_fingerprint(folder: Path) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    pickles = () if any(folder.glob("*.safetensors")) else ("pytorch_model*.bin",)
    for file in sorted(file for pattern in _MODEL_FILES + _OF_MEMBERS + pickles for file in folder.glob(pattern)):
        hasher.update(b"".join(ownership.sampled_blocks(file)))
    return hasher.hexdigest()

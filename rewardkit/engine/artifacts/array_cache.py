"""Arrays of floats by key, on disk. Each batch is a file with a name of its own, so runs can share a folder."""

import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rewardkit.core.console import log
from rewardkit.core.storage.files import check_version, replacing

FORMAT_VERSION = 1


def stored_in(folder: Path) -> Iterator[tuple[int, np.ndarray]]:
    for file in sorted(folder.glob("*.safetensors")):
        if (arrays := _read(file)) is None:
            log.warning(f"{file} is damaged, so what it held is computed again. It can be removed")
        else:
            yield from zip(arrays["keys"].tolist(), arrays["values"], strict=True)


def _read(file: Path) -> dict[str, np.ndarray] | None:
    """The file's arrays, or None if it is damaged."""
    try:
        with safe_open(file, "np") as stored:
            metadata = stored.metadata() or {}
            if not metadata.get("format_version", "").isdecimal():
                return None
            check_version({"format_version": int(metadata["format_version"])}, FORMAT_VERSION, file)
            arrays = {name: stored.get_tensor(name) for name in ("keys", "values")}
    except SafetensorError:
        return None
    return arrays if metadata.get("checksum") in (None, _checksum(arrays)) else None


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    hasher = xxhash.xxh3_128()
    for array in arrays.values():
        hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()


def store(folder: Path, keys: Sequence[int], values: np.ndarray) -> None:
    arrays: dict[str, np.ndarray] = {"keys": np.array(keys, np.uint64), "values": values.astype(np.float32, order="C")}
    with replacing(folder / f"{uuid.uuid4().hex}.safetensors") as partial:
        save_file(arrays, partial, {"format_version": str(FORMAT_VERSION), "checksum": _checksum(arrays)})

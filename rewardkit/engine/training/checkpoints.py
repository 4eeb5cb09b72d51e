"""Saving and restoring a run in progress, with no pickle.

A checkpoint holds full tensors by name, so a run may resume with another strategy or number of processes.
One that is kept is also a model's folder. A weight that the model's files hold is then not stored again: `aliases`
in state.json gives its name there.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.storage.files import (
    beside,
    check_version,
    digest,
    explaining_disk_faults,
    sync,
    to_json,
    write_json,
)
from rewardkit.engine.artifacts.run_files import checkpoints_in
from rewardkit.engine.artifacts.staging import staged
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.strategies import Strategy
from rewardkit.engine.models.sharded_module import shape_of, trained_weights

#: Format 2 has `aliases`. A checkpoint with none is still written as format 1.
FORMAT_VERSION = 2
BYTES_IN_A_FILE = 1 << 31
_TEXT_MODEL = ".language_model."


def _files(module: nn.Module) -> list[dict[str, nn.Parameter]]:
    """The weights of each file. With their moments they take at most `BYTES_IN_A_FILE`, unless one alone takes more."""
    files: list[dict[str, nn.Parameter]] = []
    room = 0
    for name, weight in trained_weights(module).items():
        size = 12 * math.prod(shape_of(weight))
        if size > room or not files:
            files.append({})
            room = BYTES_IN_A_FILE
        files[-1][name] = weight
        room -= size
    return files


def save(
    folder: Path,
    module: nn.Module,
    strategy: Strategy,
    state: dict[str, Any],
    write_model: Callable[[Path | None], None] | None = None,
) -> None:
    """Each process writes some of the files. All call `write_model`, and only the main one gives it a folder."""
    distributed = strategy.distributed
    checkpoint = folder / f"step-{state['step']}"
    files = _files(module)
    with staged(checkpoint) if distributed.is_main else nullcontext(beside(checkpoint)) as partial:
        if write_model:
            write_model(partial if distributed.is_main else None)
        model_files = distributed.broadcast(sorted(file.name for file in partial.glob("*.safetensors")))
        local_files = [partial / name for name in model_files[distributed.rank :: distributed.size]]
        checksums = {file.name: _checksum(file) for file in local_files}
        in_model = dict(distributed.concatenate(item for file in local_files for item in _keys_by_content(file)))
        aliases: dict[str, str] = {}
        for first in range(0, len(files), distributed.size):
            tensors: dict[str, Tensor] = {}
            for rank, weights in enumerate(files[first : first + distributed.size]):
                for name, weight in weights.items():
                    moments = {f"{name}/{key}": value for key, value in strategy.optimizer_state(weight).items()}
                    gathered = {name: strategy.full_tensor(weight), **moments}
                    if rank == distributed.rank:
                        tensors |= {key: _to_store(value) for key, value in gathered.items()}
                        if in_model and (key := in_model.get(_content_hash(tensors[name]))):
                            aliases[name] = key
                            del tensors[name]
            if tensors:
                with explaining_disk_faults(checkpoint):
                    file = partial / f"part-{first + distributed.rank}.safetensors"
                    save_file(tensors, file)
                    sync(file)
                    checksums[file.name] = _checksum(file)
        checksums = dict(sorted(distributed.concatenate(checksums.items())))
        aliases = dict(distributed.concatenate(aliases.items()))
        if distributed.is_main:
            layout = {"format_version": FORMAT_VERSION, "aliases": aliases} if model_files else {"format_version": 1}
            state = {**layout, "files": list(checksums), "checksums": checksums, **state}
            write_json(partial / "state.json", state | {"state_checksum": _state_checksum(state)})
    distributed.wait()


def _keys_by_content(file: Path) -> list[tuple[str, str]]:
    """Saving may rename, split or merge weights, so only its content shows that a weight is there as it is."""
    with safe_open(file, "pt") as stored:
        keys = stored.keys()
        return [(_content_hash(stored.get_tensor(key)), f"{file.name}/{key}") for key in keys]


def _content_hash(tensor: Tensor) -> str:
    content = tensor.detach().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {xxhash.xxh3_128_hexdigest(content.data)}"


def _checksum(file: Path) -> str:
    """XXH3 is faster than a disk. It finds damage, not tampering."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _state_checksum(state: Mapping[str, Any]) -> str:
    return f"{digest(json.loads(to_json(state))):016x}"


def _verified_state(checkpoint: Path, distributed: DistributedContext) -> dict[str, Any]:
    """Each file is read by one process, and all of them learn of any damage."""
    state = json.loads((checkpoint / "state.json").read_bytes())
    check_version(state, FORMAT_VERSION, checkpoint / "state.json")
    if not state.keys() & {"checksums", "state_checksum"}:
        return state
    if state.pop("state_checksum", None) != _state_checksum(state):
        raise _damaged(checkpoint, "state.json does not match its checksum")
    faults = []
    for name in state["files"][distributed.rank :: distributed.size]:
        try:
            if _checksum(checkpoint / name) != state["checksums"][name]:
                faults.append(f"{name} does not match its checksum")
        except OSError as error:
            faults.append(f"{name}: {error.strerror}")
    if faults := distributed.concatenate(faults):
        raise _damaged(checkpoint, "; ".join(faults))
    return state


def _damaged(checkpoint: Path, fault: str) -> InputError:
    fallback = next((older.name for older in reversed(checkpoints_in(checkpoint.parent)[:-1])), "the start")
    return InputError(f"{checkpoint} is damaged ({fault}). Copy it again, or remove it to go on from {fallback}.")


def _to_store(tensor: Tensor) -> Tensor:
    # A step count may be shared by many weights, and safetensors refuses shared memory.
    return tensor.to("cpu", copy=tensor.ndim == 0).contiguous()


def _as_in_first_release(
    names: dict[nn.Parameter, str], shapes: dict[str, list[int]]
) -> tuple[dict[nn.Parameter, str], dict[str, list[int]]]:
    """Names and shapes for a multimodal model: 0.1.0 stored its language model alone, or its towers as well."""
    stored = {weight: name if name in shapes else name.replace(_TEXT_MODEL, ".") for weight, name in names.items()}
    wanted = set(stored.values())
    return stored, {name: shape for name, shape in shapes.items() if name in wanted or _TEXT_MODEL in name}


def restore(checkpoint: Path, module: nn.Module, strategy: Strategy) -> dict[str, Any]:
    """Load a checkpoint's weights and optimiser, and return its state."""
    names = {weight: name for name, weight in trained_weights(module).items()}
    with ExitStack() as stack:
        try:
            state = _verified_state(checkpoint, strategy.distributed)
            files = {name: stack.enter_context(safe_open(checkpoint / name, "pt")) for name in state["files"]}
        except (OSError, SafetensorError, json.JSONDecodeError, UnicodeError) as error:
            raise _damaged(checkpoint, first_line(error)) from error
        parts = [file for name, file in files.items() if name.startswith("part-")]
        places = {key: (file, key) for file in parts for key in file.keys()}  # noqa: SIM118 - not a dict
        for name, alias in state.get("aliases", {}).items():
            file_name, _, key = alias.partition("/")
            places[name] = (files[file_name], key)
        shapes = {name: file.get_slice(key).get_shape() for name, (file, key) in places.items() if "/" not in name}
        if any(_TEXT_MODEL in name for name in names.values()):
            names, shapes = _as_in_first_release(names, shapes)
        if shapes != {name: shape_of(weight) for weight, name in names.items()}:
            raise InputError(f"{checkpoint} holds another model's weights. Start again with --overwrite.")

        def stored(weight: nn.Parameter, field: str) -> Tensor | None:
            file, key = places.get(f"{names[weight]}/{field}".removesuffix("/"), (None, None))
            return None if file is None else file.get_tensor(key)

        strategy.restore(stored)
    return state

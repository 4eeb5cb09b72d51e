"""Reading and writing the files that hold a model's weights."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_utils import load_state_dict

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.storage.files import apply_umask, write_json
from rewardkit.engine.models import safe_loading

#: A shard ends with the layer that brings it to this size.
SHARD_BYTES = 1 << 31
_SAFETENSORS = "model.safetensors"
_PICKLE = "pytorch_model.bin"


def write_shards(layers: Iterable[dict[str, torch.Tensor]], folder: Path, parameter_count: int) -> None:
    """Write `model.safetensors`, or numbered shards and their index. Only one shard is held at a time."""
    shard: dict[str, torch.Tensor] = {}
    sizes_by_shard: list[dict[str, int]] = []

    def flush() -> None:
        sizes_by_shard.append({name: tensor.nbytes for name, tensor in shard.items()})
        save_file(shard, folder / f"{len(sizes_by_shard)}.partial", {"format": "pt"})
        shard.clear()

    for layer in layers:
        shard.update((name, layer.pop(name).contiguous()) for name in list(layer))
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            flush()
    if shard:
        flush()
    # A shard's name holds their count, which is known only now.
    count = len(sizes_by_shard)
    weight_map: dict[str, str] = {}
    for number, sizes in enumerate(sizes_by_shard, 1):
        file_name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else _SAFETENSORS
        (folder / f"{number}.partial").rename(folder / file_name)
        apply_umask(folder / file_name)
        weight_map |= dict.fromkeys(sizes, file_name)
    if count > 1:
        total_size = sum(sum(sizes.values()) for sizes in sizes_by_shard)
        metadata = {"total_parameters": parameter_count, "total_size": total_size}
        write_json(folder / f"{_SAFETENSORS}.index.json", {"metadata": metadata, "weight_map": weight_map})


class WeightFiles:
    """A model's weight files. Nothing but an index is downloaded until weights are asked for."""

    def __init__(self, model: str, revision: str | None, config: Any, trusted: bool) -> None:
        self.model = model
        self.revision = revision
        self.trusted = trusted
        self._named = str(getattr(config, "transformers_weights", None) or "")
        self._safe_files(self._named or _SAFETENSORS)

    def find(self, name: str) -> str | None:
        quietly = {f"_raise_exceptions_for_{fault}": False for fault in ("missing_entries", "connection_errors")}
        return transformers.utils.cached_file(self.model, name, revision=self.revision, **quietly)

    def are_pickles(self) -> bool:
        return self._file_name() == _PICKLE

    def tensor_names(self) -> set[str]:
        return set(self._index(self._file_name()) or self.tensors("meta"))

    def tensors(self, device: str = "cpu") -> dict[str, torch.Tensor]:
        """The tensors, memory-mapped from their files."""
        tensors: dict[str, torch.Tensor] = {}
        for file in filter(None, map(self.find, self._safe_files(self._file_name()))):
            try:
                tensors |= load_state_dict(file, device, weights_only=True)
            except Exception as error:
                raise InputError(
                    f"{file} is damaged, or holds more than tensors ({first_line(error)[:80]}). Get the model again."
                ) from error
        return tensors

    def dtype(self) -> torch.dtype:
        """fp32 unless every weight has one narrower type. A config's word for it can be wrong."""
        dtypes = {tensor.dtype for tensor in self.tensors("meta").values() if tensor.is_floating_point()}
        return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32

    def _file_name(self) -> str:
        """The name of the weights' file. Pickles are read only where there are no safetensors."""
        present = (name for name in (_SAFETENSORS, _PICKLE) if self._index(name) or self.find(name))
        choice = self._named or next(present, _SAFETENSORS)
        self._safe_files(choice)
        return choice

    def _safe_files(self, name: str) -> set[str]:
        """The file of that name, or its shards. Untrusted pickles are refused."""
        files = set(self._index(name).values()) or {name}
        safe_loading.refuse_pickles(self.model, files, self.trusted)
        return files

    def _index(self, name: str) -> dict[str, str]:
        """The shard of each tensor. Empty if the weights are in one file."""
        index_name = f"{name}.index.json" if name != self._named else name
        index = self.find(index_name) if index_name.endswith(".index.json") else None
        try:
            return dict(json.loads(Path(index).read_bytes())["weight_map"].items()) if index else {}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{index} is damaged ({first_line(error)}). Get the model again.") from error

"""A frozen backbone's features, computed once."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rewardkit.core.console import log, progress
from rewardkit.core.storage.files import digest
from rewardkit.engine.artifacts import array_cache
from rewardkit.engine.training.setup import Setup
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.reward_models.mixture.backbone import Backbone, Text

TEXTS_IN_A_FILE = 512
_NO_PART_IN_FEATURES = ("architectures", "dtype", "transformers_version")


class FeatureCache:
    """A folder stands for every byte of the weights, and an entry for a text's tokens, so none can be stale.

    A run works from a copy of the entries that it needs, in a temporary file.
    """

    def __init__(self, root: Path, setup: Setup, backbone: Backbone) -> None:
        """Made before the backbone is placed, while its weights are not sharded."""
        self.distributed = setup.distributed
        self.backbone = backbone
        self.folder = root / _fingerprint(setup, backbone)
        self._vectors = DiskDataset[bytes]()
        self._indices = dict[int, int]()

    def fill(self, texts: Iterable[Text]) -> None:
        wanted = DiskDataset[Text]()
        indices = dict[int, int]()
        for text in texts:
            if indices.setdefault(_key(text), len(wanted)) == len(wanted):
                wanted.append(text)
        self._keep(entry for entry in array_cache.stored_in(self.folder) if entry[0] in indices)
        local_missing = [indices[key] for key in indices.keys() - self._indices]
        missing = sorted(set(self.distributed.concatenate(local_missing)))
        done = 0
        with progress("features", len(missing)) as advance:
            for chunk in chunks((wanted[index] for index in missing), TEXTS_IN_A_FILE * self.distributed.size):
                keys = list(map(_key, chunk))
                features = torch.stack(self.distributed.map(self.backbone.features, chunk))
                self._keep(zip(keys, features.numpy(), strict=True))
                if self.distributed.is_main:
                    array_cache.store(self.folder, keys, features.numpy())
                advance(done := done + len(chunk), "")
        log.info(f"features: {done:,} texts computed, and {len(wanted) - done:,} found in the cache")

    def __call__(self, texts: Sequence[Text]) -> Tensor:
        joined = bytearray().join(self._vectors[self._indices[_key(text)]] for text in texts)
        return torch.frombuffer(joined, dtype=torch.float32).view(len(texts), -1)

    def _keep(self, entries: Iterable[tuple[int, np.ndarray]]) -> None:
        for key, vector in entries:
            self._indices[key] = len(self._vectors)
            self._vectors.append(vector.tobytes())


def _key(text: Text) -> int:
    return digest([text.prompt, text.response])


def _fingerprint(setup: Setup, backbone: Backbone) -> str:
    """In fp32, as a run saves them: stage 2 then finds what stage 1 computed."""
    weights = setup.distributed.map(
        lambda part: [hashlib.sha256(weight.float().contiguous().numpy().data).hexdigest() for weight in part],
        list(backbone.model.state_dict().values()),
    )
    config = backbone.model.config.to_dict()
    config = {name: config[name] for name in config if not name.startswith("_") and name not in _NO_PART_IN_FEATURES}
    return f"{digest([weights, config, backbone.marks_response, setup.precision]):016x}"

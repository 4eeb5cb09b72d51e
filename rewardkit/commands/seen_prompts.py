"""The prompts that the models inside a reward were trained on, on which a measurement would flatter it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.identity import descriptions, model_folders
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import MANIFEST
from rewardkit.engine.artifacts import trained_prompts
from rewardkit.engine.artifacts.run_folder import read_manifest
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row

LEFT_OUT = "rows left out, as a model was trained on their prompt"


@dataclass(frozen=True)
class SeenPrompts:
    """Both fields are empty unless a model was trained by rewardkit."""

    keys: frozenset[int] = frozenset()
    #: The models that may have been trained on further prompts, of which there is no record.
    unknown: tuple[str, ...] = ()

    def holds(self, row: Row) -> bool:
        return bool(self.keys) and row.prompt_key in self.keys

    def unseen(
        self, rows: DiskDataset[Row], drop_counts: DropCounts, or_all: bool = False, fewest: int = 1
    ) -> DiskDataset[Row]:
        """The rows that no model is known to have been trained on. The others are counted.

        If that leaves under `fewest`, it is an error; with `or_all`, all rows are given, under a warning.
        """
        if self.unknown:
            log.warning(f"cannot know whether {', '.join(self.unknown)} trained on these rows: there is no record")
        if not self.keys:
            return rows
        seen_count = sum(map(self.holds, rows))
        if seen_count and len(rows) - seen_count < fewest:
            amount = "no" if seen_count == len(rows) else "too few"
            fault = f"there are {amount} unseen rows: a model was trained on {seen_count:,} of the {len(rows):,}"
            if not or_all:
                raise InputError(f"{fault}. Give other data, such as the held_out.jsonl of its run.")
            log.warning(f"{fault}, so these figures say little about other prompts")
            return rows
        kept = DiskDataset[Row]()
        for row in rows:
            if self.holds(row):
                drop_counts.add(LEFT_OUT, row.where)
            else:
                kept.append(row)
        return kept


def seen_in(models: Iterable[Any]) -> SeenPrompts:
    """Each model is a folder, a hub id or a loaded model."""
    records = [(model, trained_prompts.of_model(model)) for model in models]
    keys = frozenset[int]().union(*(record.keys for _, record in records))
    unknown = (str(getattr(model, "name_or_path", model)) for model, record in records if not record.is_complete)
    return SeenPrompts(keys, tuple(sorted(unknown)))


def seen_by(reward: Reward, models: Sequence[Any] = ()) -> SeenPrompts:
    """`models` are those of the reward's `RewardBuilder`."""
    here = seen_in(map(run_of, model_folders(reward, models)))
    # A model that is described without a revision lies in a folder, and a server's folders may be out of reach.
    elsewhere = {
        described["model"]
        for described in descriptions(reward)
        if "servers" in described and described.get("revision", "") is None and not Path(described["model"]).is_dir()
    }
    return SeenPrompts(here.keys, (*here.unknown, *sorted(elsewhere)))


def run_of(folder: Path) -> Path:
    """An ensemble of adapters names only its untrained backbone as its model."""
    is_backbone = (folder / MANIFEST).exists() and read_manifest(folder).get("kind") == "backbone"
    return folder.parent if is_backbone else folder

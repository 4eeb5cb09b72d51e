"""Finding the prompts that a model was trained on, so that a measurement can leave them out."""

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
from rewardkit.engine.artifacts.model_folder import read_manifest
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row

LEFT_OUT = "rows left out, as a model was trained on their prompt"


@dataclass(frozen=True)
class SeenPrompts:
    """The training prompts of some models. Both fields are empty unless rewardkit trained one of them."""

    keys: frozenset[int] = frozenset()
    #: The models that may have been trained on further prompts, of which there is no record.
    unknown: tuple[str, ...] = ()

    def holds(self, row: Row) -> bool:
        return bool(self.keys) and row.prompt_key in self.keys

    def unseen(
        self, rows: DiskDataset[Row], drop_counts: DropCounts, or_all: bool = False, fewest: int = 1
    ) -> DiskDataset[Row]:
        """The rows that no model is known to have been trained on. The others are counted in `drop_counts`.

        If fewer than `fewest` remain, this raises an error or, with `or_all`, warns and returns all rows.
        """
        if self.unknown:
            log.warning(f"cannot know whether {', '.join(self.unknown)} trained on these rows: there is no record")
        if not self.keys:
            return rows
        seen_count = sum(map(self.holds, rows))
        if seen_count and len(rows) - seen_count < fewest:
            amount = "no" if seen_count == len(rows) else "too few"
            problem = f"there are {amount} unseen rows: a model was trained on {seen_count:,} of the {len(rows):,}"
            if not or_all:
                raise InputError(f"{problem}. Give other data, such as the held_out.jsonl of its run.")
            log.warning(f"{problem}, so these figures say little about other prompts")
            return rows
        unseen_rows = DiskDataset[Row]()
        for row in rows:
            if self.holds(row):
                drop_counts.add(LEFT_OUT, row.where)
            else:
                unseen_rows.append(row)
        return unseen_rows


def seen_in(models: Iterable[Any]) -> SeenPrompts:
    """The training prompts of `models`, each a folder, a hub id or a loaded model."""
    records = [(model, trained_prompts.of_model(model)) for model in models]
    keys = frozenset[int]().union(*(record.keys for _, record in records))
    unknown = (str(getattr(model, "name_or_path", model)) for model, record in records if not record.is_complete)
    return SeenPrompts(keys, tuple(sorted(unknown)))


def seen_by(reward: Reward, models: Sequence[Any] = ()) -> SeenPrompts:
    """The training prompts of every model inside `reward`. `models` are those of its `RewardBuilder`."""
    local = seen_in(map(run_of, model_folders(reward, models)))
    # A model without a revision is a local folder, and that of a server may not exist on this machine.
    remote = {
        description["model"]
        for description in descriptions(reward)
        if "servers" in description
        and description.get("revision", "") is None
        and not Path(description["model"]).is_dir()
    }
    return SeenPrompts(local.keys, (*local.unknown, *sorted(remote)))


def run_of(folder: Path) -> Path:
    """The run that trained a model: its own folder or, for the backbone of an ensemble of adapters, the parent."""
    is_backbone = (folder / MANIFEST).exists() and read_manifest(folder).get("kind") == "backbone"
    return folder.parent if is_backbone else folder

"""The run that is hardened: how it was trained, and on what."""

import math
import os
from pathlib import Path
from typing import Any

from rewardkit.commands.harden.settings import HardenSettings
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.hub import local_folder
from rewardkit.core.storage.files import MANIFEST, check_version, read_yaml
from rewardkit.engine.artifacts.model_folder import model_fingerprint, read_manifest
from rewardkit.engine.artifacts.run_files import RECORD
from rewardkit.engine.artifacts.run_folder import FORMAT_VERSION
from rewardkit.engine.evaluation_sets import read_sets
from rewardkit.preference.curation.split import unseen_and_seen
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader, needs_preferences
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import READING_SETTINGS, DataSettings
from rewardkit.reward_models.settings import BradleyTerrySettings
from rewardkit.robustness.audit.cases import FEWEST_CASES, read_cases

#: What retraining does not take from the run. New rows come last in the data, so it is always shuffled.
_NOT_INHERITED = {
    *("data", "eval_data", "eval_fraction", "output", "overwrite", "push_to_hub", "shuffle"),
    *("callbacks", "track", "keep_checkpoints", "dry_run", *READING_SETTINGS),
}
#: Of the values that the run chose itself, those that must not be chosen anew.
_PINNED = {"revision", "template_date", "max_length"}


class OriginalRun:
    def __init__(self, options: HardenSettings) -> None:
        self.options = options
        self.path = Path(local_folder(options.reward))
        self.record = self._read_record()
        left_open = {name: value for name, value in self.record["left_open"].items() if name not in _PINNED}
        self._recorded = self.record["settings"] | left_open
        if (kind := self._recorded.get("kind", "bradley-terry")) != "bradley-terry":
            raise InputError(
                f"{self.path} is of the kind {kind}, and harden retrains Bradley-Terry models and their ensembles. "
                "For any other, use `rewardkit audit --export-pairs`."
            )
        fields = BradleyTerrySettings.model_fields
        if unknown := self._recorded.keys() - fields.keys():
            raise InputError(
                f"{self.path} was trained with `{min(unknown)}`, which is unknown here. Upgrade rewardkit."
            )
        self.settings = {
            name: value
            for name, value in self._recorded.items()
            if name not in _NOT_INHERITED and value not in (None, fields[name].default)
        }
        if combine := read_manifest(self.path).get("combine"):
            self.settings["combine"] = combine  # the default may have changed since
        self.settings |= options.train_options or {}
        self._find_base_model()

    @property
    def reads_reasoning(self) -> bool:
        return bool(self.settings.get("show_reasoning"))

    def settings_for(self, growth: float) -> dict[str, Any]:
        """For data that is `growth` times as large. A limit on steps grows too, so each row is seen as often."""
        steps = self.settings.get("max_steps")
        return self.settings | ({"max_steps": math.ceil(steps * growth)} if steps else {})

    def reader(self) -> Reader:
        """It reads as the run did, unless told otherwise."""
        names = DataSettings.model_fields.keys()
        recorded = {name: value for name, value in self._recorded.items() if name in names}
        given = {name: getattr(self.options, name) for name in self.options.model_fields_set & names}
        return Reader(DataSettings.parse(recorded | given, "harden"), needs_preferences)

    def read_data(self, reader: Reader) -> tuple[DiskDataset[Row], DiskDataset[Row]]:
        """(training rows, held-out rows). The prompts that the run held out stay out of training."""
        rows = reader.read_to_disk(self.options.data)
        held_out = withheld = DiskDataset[Row]()
        if (own := self.path / "held_out.jsonl").exists():
            held_out = Reader(DataSettings(data=own)).read_to_disk(own)
            rows, withheld = unseen_and_seen(rows, held_out)
            if not len(rows):
                raise InputError(f"the run in {self.path} held out every prompt of --data. Give its training data.")
        if (eval_data := self._eval_data()) is not None:
            held_out, seen = unseen_and_seen(read_sets(reader, eval_data)[0], rows)
            for row in seen:
                reader.drop_counts.add("evaluation rows left out, as the training data has their prompt", row.where)
        try:
            read_cases(held_out, FEWEST_CASES, 0, DropCounts())
        except InputError:
            raise InputError(
                f"harden measures each round on held-out rows, and has too few. Give --eval-data with {FEWEST_CASES} "
                "or more rows that are not ties, and whose prompts are not in --data."
            ) from None
        # The run's fingerprint covers its evaluation data too, so it says nothing once that is another.
        had_eval_data = self._recorded["eval_data"] is not None
        is_same = fingerprint(rows, held_out if had_eval_data else withheld) == self.record["data_fingerprint"]
        if not is_same and not (had_eval_data and self.options.eval_data is not None):
            log.warning(f"the data is not that of {self.path}, so the retrained model will differ for that reason too")
        return rows, held_out

    def _eval_data(self) -> Any:
        if self.options.eval_data is not None:
            return self.options.eval_data
        recorded = self._recorded["eval_data"]
        parts = (
            recorded.values() if isinstance(recorded, dict) else recorded if isinstance(recorded, list) else [recorded]
        )
        if any(map(_was_in_memory, parts)):
            raise InputError(f"the evaluation data of {self.path} was not a file. Give it again, as --eval-data.")
        return recorded

    def _read_record(self) -> dict[str, Any]:
        if not (self.path / RECORD).is_file():
            raise InputError(
                f"{self.options.reward} has no {RECORD}, so harden cannot know how to train it again. "
                "Give the output folder of train-rm as --reward."
            )
        if not (self.path / MANIFEST).exists():
            read_manifest(self.path)  # says that it is unfinished
        record = read_yaml(self.path / RECORD)
        check_version(record, FORMAT_VERSION, self.path / RECORD)
        if record.get("command") == "harden":
            raise InputError(f"{self.path} is hardened already. Harden its original with more --rounds or --budget.")
        if record.get("command") != "train-rm":
            raise InputError(f"{self.path} is a run of {record.get('command')}. Give one of train-rm as --reward.")
        return record

    def _find_base_model(self) -> None:
        if self.options.base_model is not None:
            self.settings["model"] = self.options.base_model
            for name in ("tokenizer", "revision"):
                if name == "revision" or _was_in_memory(self.settings.get(name)):
                    self.settings.pop(name, None)
            return
        cure = "Give the model that the run started from as --base-model."
        model = self.settings["model"]
        if _was_in_memory(model) or _was_in_memory(self.settings.get("tokenizer")):
            raise InputError(f"{self.path} started from a model or tokenizer in memory. {cure}")
        for folder, recorded in self.record["model_fingerprints"].items():
            if not os.path.isdir(folder):
                raise InputError(f"{self.path} started from {folder}, which is not found from here. {cure}")
            if model_fingerprint(Path(folder)) != recorded:
                raise InputError(f"the model in {folder} has changed since {self.path} was trained from it. {cure}")


def _was_in_memory(setting: Any) -> bool:
    """A run records an object by a description in angle brackets."""
    return isinstance(setting, str) and setting.startswith("<")

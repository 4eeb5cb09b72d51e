"""The rules for which rows a run reads."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.types import as_messages
from rewardkit.engine.evaluation_sets import is_named
from rewardkit.integrations.trl_config.config import Refusal, Rule, TrlConfig, Values, by_name
from rewardkit.integrations.trl_config.steps import evaluation_strategy
from rewardkit.preference.readers.sources import HUB_ID, is_saved_dataset, parts_of, sources
from rewardkit.preference.settings import describe_data

#: Where evaluation is on, and --data has taken the place of the config's splits.
HELD_OUT_FRACTION = 0.05


def check_data(config: TrlConfig) -> Values:
    if config["dataset_mixer"] and "data" not in config.flags:
        raise Refusal(
            "dataset_mixer", "alignment-handbook no longer reads it. Write `dataset_mixture`, or give --data."
        )
    return {}


def data(config: TrlConfig) -> Values:
    """With its held-out split, if evaluation is on."""
    if not (splits := _mixture(config)) and not config["dataset_name"]:
        return {}

    def split(key: str) -> Any:
        if splits and config[key] not in splits:
            raise Refusal(key, f"The mixture has only {' and '.join(splits)}. `test_split_size` makes a test split.")
        return splits[config[key]] if splits else _named(config["dataset_name"], config["dataset_config"], config[key])

    is_evaluated = evaluation_strategy(config) != "no" and not config.flags.keys() & {"eval_data", "eval_fraction"}
    return {"data": split("dataset_train_split")} | ({"eval_data": split("dataset_test_split")} if is_evaluated else {})


def eval_fraction(config: TrlConfig) -> Values:
    """TRL holds nothing out by itself."""
    if config.setting("eval_data") is not None:
        return {}
    is_evaluated = evaluation_strategy(config) != "no" or config.flags.keys() & {"eval_every", "early_stopping"}
    return {"eval_fraction": HELD_OUT_FRACTION if is_evaluated else 0}


def _named(name: str, subset: str | None, split: str) -> Any:
    """As text where our reader takes that, so that the run's record names its data."""
    if os.path.isfile(name):
        if split != "train":
            raise Refusal("dataset_name", f"A file has no split {split}. Give --eval-data or --eval-fraction.")
        return name
    hub_id = f"{name}{f'@{subset}' if subset else ''}:{split}"
    if HUB_ID.fullmatch(hub_id) and not os.path.exists(name):
        return hub_id
    return _loaded(name, split, name=subset)


def _loaded(path: str, split: str, **options: Any) -> Any:
    from datasets import load_dataset, load_from_disk

    try:
        return (
            load_from_disk(path)[split] if is_saved_dataset(Path(path)) else load_dataset(path, split=split, **options)
        )
    except Exception as error:
        raise InputError(
            f"cannot read the split {split} of {path} ({first_line(error)}). Check the name, or give --data."
        ) from error


def _mixture(config: TrlConfig) -> dict[str, Any]:
    """TRL's `datasets`, or alignment-handbook's `dataset_mixture`, by split. Empty if the config has neither."""
    handbooks = config["dataset_mixture"] or {}
    if not (entries := handbooks.get("datasets") or config["datasets"]):
        return {}
    from datasets import concatenate_datasets

    seed = handbooks.get("seed", 0) if handbooks else config["seed"]
    parts = [_part(entry, seed) for entry in entries]
    if any(fractions := [entry.get("fraction") for entry in entries]):
        if None in fractions:
            raise Refusal("datasets", "Give a `fraction` for every entry, or for none.")
        # The largest mixture in those proportions.
        scale = min(len(part) / fraction for part, fraction in zip(parts, fractions, strict=True) if fraction)
        parts = [part.select(range(round(scale * fraction))) for part, fraction in zip(parts, fractions, strict=True)]
    mixture = concatenate_datasets(parts).shuffle(seed) if handbooks else concatenate_datasets(parts)
    test_size = handbooks.get("test_split_size") or config["test_split_size"]
    return dict(mixture.train_test_split(test_size, seed=seed)) if test_size else {"train": mixture}


def _part(entry: Mapping[str, Any], seed: int) -> Any:
    """A `weight` is the fraction of a data set that is taken, at random."""
    files = {name: entry[name] for name in ("data_dir", "data_files") if entry.get(name)}
    subset = entry.get("name") or entry.get("config")
    part = _loaded(entry.get("path") or entry["id"], entry.get("split", "train"), name=subset, **files)
    part = part.select_columns(entry["columns"]) if entry.get("columns") else part
    return part if entry.get("weight") is None else part.shuffle(seed).select(range(int(len(part) * entry["weight"])))


class Conversations:
    """Rows whose prompt is made as in open-r1: a system prompt, and one column as the user's turn."""

    def __init__(self, data: Any, column: str, system_prompt: str | None) -> None:
        self.data = data
        self.column = column
        self.opening = as_messages(system_prompt, "system") if system_prompt else []
        #: For the run's record.
        self.name_or_path = str(describe_data(data))

    def __iter__(self) -> Iterator[Any]:
        for source, records in sources(self.data):
            for place, record in records:
                if isinstance(record, Mapping) and self.column not in record:
                    raise InputError(f"{source}, {place} has no `{self.column}`. Change `dataset_prompt_column`.")
                yield self._with_prompt(record) if isinstance(record, Mapping) else record

    def _with_prompt(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {**record, "prompt": self.opening + as_messages(record[self.column] or "", "user")}


def conversations(config: TrlConfig) -> Values:
    if not config.is_online or not (config["dataset_prompt_column"] or config["system_prompt"]):
        return {}

    def wrapped(data: Any) -> Any:
        if is_named(data):
            return {name: wrapped(part) for name, part in data.items()}
        if len(parts := parts_of(data)) > 1:
            return list(map(wrapped, parts))
        return Conversations(data, config["dataset_prompt_column"] or "prompt", config["system_prompt"])

    return {name: wrapped(config.setting(name)) for name in ("data", "eval_data") if config.setting(name) is not None}


RULES = by_name(check_data)
LATE_RULES = by_name(Rule(data, also_finds=["eval_data"]), Rule(conversations, extends_flags=True), eval_fraction)

"""`--config`: a file of our own settings, or of TRL's."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from rewardkit.core import trl_keys
from rewardkit.core.errors import InputError
from rewardkit.core.storage.documents import read_document


class Config(NamedTuple):
    """A config that has been read. It is passed on in place of its path, as a pipe can be read only once."""

    name: str
    values: dict[str, Any]


def read_config(config: Any) -> Config:
    """From a path, a mapping, or a config object of TRL's."""
    if isinstance(config, Config):
        return config
    is_path = isinstance(config, str | os.PathLike)
    name = os.fspath(config) if is_path else "the config"
    if dataclasses.is_dataclass(config):
        values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.init}
        return Config(name, {key: value.value if isinstance(value, Enum) else value for key, value in values.items()})
    values = read_document(Path(config).expanduser()) if is_path else {} if config is None else config
    if not isinstance(values, Mapping):
        raise InputError(f"{name} holds no settings. Write one on each line, as in `batch_size: 8`.")
    if values.keys() >= {"format_version", "settings"}:
        raise InputError(f"{name} is the record of a run, and not a config. Copy what you need from its `settings`.")
    named = {str(key).replace("-", "_"): value for key, value in values.items()}
    if len(named) < len(values):
        raise InputError(f"{name} gives a setting twice, with hyphens and with underscores. Keep one.")
    return Config(name, named)


def with_config(config: Any, flags: Mapping[str, Any], fields: Collection[str], trainer: str | None) -> dict[str, Any]:
    """The config's settings, with `flags` over them. `trainer` is TRL's for this command, if it has one."""
    source, values = read_config(config)
    flags = {
        name: value for name, value in flags.items() if value is not None or name not in ("model", "data", "output")
    }
    if not _is_trls(values, fields):
        return values | flags
    if trainer is None:
        raise InputError(
            f"{source} is a TRL config. Such a file runs with train-rm (Bradley-Terry), and with align "
            f"{', '.join(name for name in trl_keys.TRAINERS if name != 'reward')}. Otherwise write our own settings."
        )
    from rewardkit.integrations.trl_config.translation import translate

    return translate(trainer, values, flags, fields, source)


def _is_trls(values: Mapping[str, Any], fields: Collection[str]) -> bool:
    """One name of TRL's among ours is a slip, and must not bring in all of TRL's defaults."""
    has_theirs = any(trl_keys.is_trl_key(key) and key not in fields for key in values)
    has_ours = any(key in fields and not trl_keys.is_trl_key(key) for key in values)
    return "model_name_or_path" in values or (has_theirs and not has_ours)

"""Applying the table and the rules to a config, and saying what came of it."""

import os
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.settings import describe, suggestion
from rewardkit.core.storage.files import to_json
from rewardkit.core.trl_keys import KEYS, VARIABLES, is_trl_key
from rewardkit.integrations.trl_config import data_sets, models, objectives, steps, tokens
from rewardkit.integrations.trl_config.config import Refusal, Rule, TrlConfig, Values
from rewardkit.preference.settings import describe_data

#: Each rule may read the settings of those before it.
RULES: dict[str, Rule] = {**models.RULES, **steps.RULES, **objectives.RULES, **data_sets.RULES, **tokens.RULES}
#: These open the model or the data, so they wait until no key is refused.
LATE_RULES: dict[str, Rule] = {**models.LATE_RULES, **tokens.LATE_RULES, **steps.LATE_RULES, **objectives.LATE_RULES}
_LONGEST_SHOWN = 60


def translate(
    trainer: str, given: Mapping[str, Any], flags: Mapping[str, Any], fields: Collection[str], name: str
) -> Values:
    """Our settings for the config `given` of TRL's `trainer`, where our command has the settings `fields`."""
    ours = {
        key: value
        for key, value in given.items()
        if key in fields and not _is_read(key, trainer) and key != "callbacks"
    }
    flags = {key: list(value) if isinstance(value, Iterator) else value for key, value in {**ours, **flags}.items()}
    config = TrlConfig(trainer, {key: value for key, value in given.items() if key not in ours}, flags)
    translation = _Translation(config, fields, name)
    translation.refusals += filter(None, map(translation.validate_key, config.given))
    translation.apply(_copying_rules(trainer) | RULES)
    _set_variables(config.given)
    if config.setting("model") is not None:
        translation.apply(data_sets.LATE_RULES)
        if config.setting("data") is not None:
            translation.apply(LATE_RULES)
            log.info(translation.text())
    return flags | config.translated


def _is_read(key: str, trainer: str) -> bool:
    return key in KEYS and trainer in KEYS[key].trainers


def _copying_rules(trainer: str) -> dict[str, Rule]:
    """A setting with no rule of its own takes its key's value as it is."""
    rules = RULES | LATE_RULES | data_sets.LATE_RULES
    ruled = set(rules).union(*(rule.also_finds for rule in rules.values()))
    return {
        key.setting: Rule(partial(_copied, name, key.setting))
        for name, key in KEYS.items()
        if key.setting and key.setting not in ruled and trainer in key.trainers
    }


def _copied(key: str, setting: str, config: TrlConfig) -> Values:
    return {} if config[key] is None else {setting: config[key]}


def _set_variables(given: Mapping[str, Any]) -> None:
    variables = {variable: given[key] for key, variable in VARIABLES.items() if given.get(key)}
    os.environ.update({name: str(value) for name, value in (variables | dict(given.get("env") or {})).items()})


class _Translation:
    def __init__(self, config: TrlConfig, fields: Collection[str], name: str) -> None:
        self.config = config
        self.fields = fields
        self.name = name
        self.refusals: list[str] = []
        #: For each setting, the keys that it came from.
        self.origins: dict[str, list[str]] = {}

    def validate_key(self, key: str) -> str | None:
        """What is wrong with a key by itself, if anything."""
        trainer = self.config.trainer
        value = self.config.given[key]
        if not is_trl_key(key):
            return f"{key}: neither TRL nor rewardkit has this key.{suggestion(key, [*KEYS, *self.fields])}"
        if key not in KEYS:
            return None
        if not _is_read(key, trainer):
            return (
                None if value is None else f"{key}: TRL's {trainer} trainer has no such key. Is the config for another?"
            )
        default = KEYS[key].default_for(trainer)
        if KEYS[key].setting is None and value not in (None, default) and (value or default):
            return self._line(key, f"It has no equivalent. {KEYS[key].advice or 'Remove it.'}")
        return None

    def _line(self, key: str, cure: str) -> str:
        return f"{key}: {_shown(self.config[key])}. {cure}"

    def apply(self, rules: Mapping[str, Rule]) -> None:
        """All the rules are tried, so that one message names every key that is refused."""
        config = self.config
        for setting, rule in rules.items():
            if (setting in config.flags and not rule.extends_flags) or not self._is_wanted(setting):
                continue
            config.read = {}
            try:
                found = rule.find(config)
            except Refusal as refusal:
                self.refusals.append(self._line(refusal.key, refusal.cure))
            except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError) as error:
                if isinstance(error, InputError) or not (keys := [key for key in config.read if key in config.given]):
                    if not self.refusals:  # or it may only lack what a refused key would have given
                        raise
                else:
                    self.refusals.append(f"{', '.join(keys)}: a value is of the wrong kind ({error}).")
            else:
                found = {name: value for name, value in found.items() if name not in config.flags or rule.extends_flags}
                config.translated |= found
                self.origins |= {name: [*self.origins.get(name, ()), *config.read] for name in found}
        if self.refusals:
            lines = "\n".join(f"  {line}" for line in dict.fromkeys(self.refusals))
            raise InputError(f"{self.name} is a TRL config, and these keys cannot run as they are:\n{lines}")

    def _is_wanted(self, setting: str) -> bool:
        """Whether a rule is for this trainer. One that no key leads to decides for itself."""
        keys = [key for key in KEYS.values() if key.setting == setting]
        return not keys or any(self.config.trainer in key.trainers for key in keys)

    def text(self) -> str:
        config = self.config
        rows = []
        for setting, value in config.translated.items():
            keys = [key for key in self.origins[setting] if key in config.given]
            shown = _shown(describe_data(value) if setting.endswith("data") else value)
            rows.append((f"{setting}: {shown}", ", ".join(dict.fromkeys(keys)) or "as TRL does by default"))
        width = max(len(left) for left, _ in rows)
        lines = [f"{self.name} is a TRL config. In our settings, it is:"]
        lines += [f"  {left:<{width}}  # {origin}" for left, origin in rows]
        used = {key for keys in self.origins.values() for key in keys} | {"env", *VARIABLES}
        unused = [key for key in config.given if key not in used]
        overridden = [key for key in unused if key in KEYS and KEYS[key].setting in config.flags]
        if overridden:
            lines.append(f"overridden by your own settings: {', '.join(overridden)}")
        if idle := [key for key in unused if key not in overridden]:
            lines.append(f"with no effect on this run: {', '.join(idle)}")
        return "\n".join(lines + [f"unlike TRL: {note}" for note in config.notes])


def _shown(value: Any) -> str:
    plain = describe(value)
    text = plain if isinstance(plain, str) and plain.isprintable() else to_json(plain)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."

"""A TRL config while it is translated, and the form of the rules that read it."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardkit.core.trl_keys import KEYS, ONLINE
from rewardkit.preference.readers.sources import sources
from rewardkit.preference.settings import READING_SETTINGS, DataSettings

if TYPE_CHECKING:
    from rewardkit.engine.models.loading.source import ModelSource

Values = dict[str, Any]


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


class Refusal(Exception):
    """A key whose value would change training, and has no equivalent."""

    def __init__(self, key: str, cure: str) -> None:
        self.key = key
        self.cure = cure


class TrlConfig:
    """`config[key]` is the file's value, or else TRL's default. `flags` are our own settings, which override it."""

    def __init__(self, trainer: str, given: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
        self.trainer = trainer
        self.given = given
        self.flags = flags
        self.is_online = trainer in ONLINE
        #: Our settings, as far as they have been found.
        self.translated: Values = {}
        #: The keys that the rule in progress has read.
        self.read: dict[str, None] = {}
        #: Where the run differs from TRL's.
        self.notes: list[str] = []

    def __getitem__(self, key: str) -> Any:
        self.read[key] = None
        value = self.given.get(key)
        return KEYS[key].default_for(self.trainer) if value is None else value

    def word(self, key: str, meanings: Mapping[Any, Any], cure: str = "") -> Any:
        """What the key's value means, out of those that have an equivalent."""
        value = self[key]
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, list | dict) or value not in meanings:
            words = ", ".join(word for word in meanings if isinstance(word, str))
            raise Refusal(key, f"These have an equivalent: {words}. {cure}".rstrip())
        return meanings[value]

    def switch(self, key: str) -> bool:
        """TRL reads YAML 1.1, where a bare `no` is false."""
        return self.word(
            key, {None: False, False: False, True: True, "no": False, "off": False, "yes": True, "on": True}
        )

    def setting(self, name: str, default: Any = None) -> Any:
        """One of our settings. A flag's value is text."""
        return self.translated.get(name, self.flags.get(name, default))

    @cached_property
    def reading(self) -> DataSettings:
        """The flags that say how the data is read."""
        flags = {name: value for name, value in self.flags.items() if name in READING_SETTINGS}
        return DataSettings.parse(flags | {"data": ""}, "this command")

    @cached_property
    def record(self) -> Mapping[str, Any]:
        """The data's first, by which TRL tells its layout."""
        hints = self.reading.hints
        records = (record for _, records in sources(self.setting("data"), hints=hints) for _, record in records)
        return next((record for record in records if isinstance(record, Mapping)), {})

    @cached_property
    def source(self) -> "ModelSource":
        from rewardkit.engine.models.loading.source import ModelSource

        return ModelSource(*map(self.setting, ("model", "tokenizer", "trust_remote_code", "revision")))


Finder = Callable[[TrlConfig], Values]


class Rule(NamedTuple):
    """Finds settings from a config. It is named for its setting, and is skipped when a flag gives that."""

    find: Finder
    #: Its settings of other names, which are then not copied from their keys.
    also_finds: Collection[str] = ()
    #: It extends what a flag gives. So it always runs, and its result replaces the flag.
    extends_flags: bool = False


def by_name(*entries: Rule | Finder) -> dict[str, Rule]:
    rules = (entry if isinstance(entry, Rule) else Rule(entry) for entry in entries)
    return {rule.find.__name__: rule for rule in rules}

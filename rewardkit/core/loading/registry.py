"""The one resolver behind every table that users can extend: losses, advantages, reward types, benchmarks and so on."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.loading.imports import import_object, imported, is_python_file
from rewardkit.core.settings import Settings, suggestion

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Built-in entries, and those that installed packages declare as entry points in `group`.

    A built-in entry is the object itself, or `module:name` if it should be imported only when it is used.
    `accepts` tells whether a user's object is of the right kind, and `expected` says what that kind is.
    """

    def __init__(
        self,
        noun: str,
        group: str,
        built_in: Mapping[str, T | str],
        accepts: Callable[[Any], bool] = callable,
        expected: str = "a function",
    ) -> None:
        self.noun = noun
        self.group = group
        self.built_in = built_in
        self.accepts = accepts
        self.expected = expected

    def resolve(self, choice: Any, locate: Callable[[str], str] = str) -> T:
        """From a built-in name, an entry point's name, `file.py:name`, `module:name`, or the object itself.

        Anything but a built-in name runs a user's code. `locate` turns a file's name into its path.
        """
        if not isinstance(choice, str):
            return self._checked(choice, choice)
        if choice in self:
            return self[choice]
        source, _, name = choice.rpartition(":")
        if not source or not name.isidentifier():
            raise InputError(
                f"there is no {self.noun} {choice!r}. Use {', '.join(self)}, or your own as file.py:name."
                f"{suggestion(choice, self)}"
            )
        return self._checked(import_object(locate(source) if is_python_file(source) else source, name), choice)

    def __getitem__(self, name: str) -> T:
        """A package cannot replace a built-in entry."""
        if name in self.built_in:
            return imported(self.built_in[name])
        points = {point.value: point for point in entry_points(group=self.group, name=name)}
        if not points:
            raise KeyError(name)
        if len(points) > 1:
            raise InputError(f"several packages declare the {self.noun} {name!r}. Write {' or '.join(points)}.")
        return self._checked(self._load(*points.values()), name)

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in entry_points(group=self.group).names

    def __iter__(self) -> Iterator[str]:
        yield from self.built_in
        yield from sorted(entry_points(group=self.group).names - self.built_in.keys())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _load(self, point: EntryPoint) -> Any:
        try:
            return point.load()
        except Exception as error:
            raise InputError(
                f"cannot import the {self.noun} {point.name!r} from {point.value} ({first_line(error)}). "
                "Mend or reinstall its package."
            ) from error

    def _checked(self, entry: Any, choice: Any) -> T:
        if not self.accepts(entry):
            raise InputError(f"{choice!r:.80} is no {self.noun}: it must be {self.expected}.")
        return entry


def subclass_of(base: type) -> Callable[[Any], bool]:
    """For a registry of classes."""
    return lambda entry: isinstance(entry, type) and issubclass(entry, base)


def plug_in_classes(settings: type[Settings]) -> list[type[Settings]]:
    """The class and its bases, as far as they are a user's."""
    return [
        base for base in settings.__mro__ if issubclass(base, Settings) and not base.__module__.startswith("rewardkit.")
    ]


def plug_in_fields(settings: type[Settings]) -> set[str]:
    """The settings that a user's class adds to ours."""
    theirs = plug_in_classes(settings)
    ours = (base for base in settings.__mro__ if issubclass(base, Settings) and base not in theirs)
    return settings.model_fields.keys() - {name for base in ours for name in base.model_fields}

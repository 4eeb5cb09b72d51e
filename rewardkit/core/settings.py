"""The base of every typed group of settings: one definition serves flags, YAML and Python."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import date
from difflib import get_close_matches
from typing import Annotated, Any, Generic, Literal, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from rewardkit.core import trl_keys
from rewardkit.core.errors import InputError
from rewardkit.core.storage.documents import parse_yaml

_QUOTE_IT = ". If it is text, put it in quotes"
PathText = Annotated[
    str, BeforeValidator(lambda path: os.path.expanduser(path) if isinstance(path, str | os.PathLike) else path)
]


class Repeatable:
    """Marks a setting whose flag may be given several times."""


def _as_names(value: Any) -> Any:
    given = [value] if isinstance(value, str) else value
    is_text = isinstance(given, list | tuple) and all(isinstance(item, str) for item in given)
    return [name.strip() for names in given for name in names.split(",") if name.strip()] if is_text else value


#: A list, or one text with commas in it.
Names = Annotated[list[str], BeforeValidator(_as_names), Repeatable]
Several = Annotated[
    list[Any], BeforeValidator(lambda item: item if isinstance(item, list | tuple) else [item]), Repeatable
]


def _as_mapping(value: Any) -> Any:
    return parse_yaml(value, "the options") if isinstance(value, str) else value


#: A mapping, which a flag gives as YAML or JSON.
Options = Annotated[dict[str, Any] | None, BeforeValidator(_as_mapping)]


class PythonOnly:
    """Marks a setting that has no flag."""


def _plain_types(annotation: Any) -> set[Any]:
    """The types of the single values that a setting can hold, at any depth."""
    origin = get_origin(annotation)
    inner = get_args(annotation)
    if origin is Literal:
        return set(map(type, inner))
    if origin is None:
        return {annotation} - {type(None)} if isinstance(annotation, type) else set()
    return set().union(*map(_plain_types, inner[:1] if origin is Annotated else inner))


def _digits_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_digits_as_text, value))
    return str(value) if type(value) is int else value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, protected_namespaces=())

    @field_validator("*", mode="before")
    @classmethod
    def _as_its_writer_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML cannot tell the name 2024 from a number, and pydantic would take `true` for the number 1."""
        types = _plain_types(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and not types & {bool, Any}:
            raise ValueError(f"it is not a switch{_QUOTE_IT * (str in types)}")
        return _digits_as_text(value) if types == {str} else value

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str) -> Self:
        """Validate `values`, with every fault in one message."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise InputError(" ".join(cls._explain(fault, owner) for fault in error.errors())) from None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any], owner: str) -> str:
        message = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            return message
        name = str(fault["loc"][0])
        if fault["type"] in ("extra_forbidden", "missing") and len(fault["loc"]) > 1:
            what = "needs" if fault["type"] == "missing" else "has no setting"
            return f"an entry of `{name}` {what} `{fault['loc'][-1]}`."
        if fault["type"] == "extra_forbidden":
            known = [field.alias or key for key, field in cls.model_fields.items()]
            cure = trl_keys.hint(name, known) or suggestion(name, known) or " Remove it."
            return f"{owner} has no setting `{name}`.{cure}"
        if fault["type"] == "missing":
            return f"{owner} needs `{name}`."
        if fault["type"] == "string_type" and isinstance(fault["input"], int | float):
            message += _QUOTE_IT
        return f"`{name}` cannot be {fault['input']!r:.60}: {message[0].lower()}{message[1:]}."

    def refuse_unused(self, names: Iterable[str], why: str) -> None:
        """For a validator: these settings would have no effect, so giving one is an error."""
        for name in names:
            if name in self.model_fields_set and getattr(self, name) is not None:
                raise ValueError(f"`{name}` has no effect {why}. Remove it.")

    def plain(self) -> dict[str, Any]:
        """The settings as plain data, with an object from a notebook replaced by a description."""
        return {name: self._described(name) for name in type(self).model_fields}

    def _described(self, name: str) -> Any:
        return describe(getattr(self, name))


def with_default(owner: type[Settings], name: str, default: Any) -> Any:
    """Another class's setting, with a default of our own."""
    field = owner.model_fields[name]
    return Field(
        default, description=field.description, **{k: v for item in field.metadata for k, v in asdict(item).items()}
    )


S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Variants(Generic[S]):
    """Settings classes, of which the setting `key` chooses one. The first is the default."""

    key: str
    classes: Mapping[str, type[S]]
    #: From any choice to its class: a built-in one, or a plug-in.
    resolve: Callable[[Any], type[S]]

    def parse(self, values: Mapping[str, Any], owner: str) -> S:
        choice = values.get(self.key, next(iter(self.classes)))
        settings_class = self.resolve(choice)
        if not isinstance(choice, str):
            built_in = (name for name in self.classes if self.classes[name] is settings_class)
            choice = next(built_in, settings_class.__name__)
        for name in values.keys() - settings_class.model_fields.keys():
            if takers := self.taking(name):
                raise InputError(
                    f"`{name}` has no effect with {self.key} {choice}. Remove it, or choose {' or '.join(takers)}."
                )
        return settings_class.parse({**values, self.key: choice}, owner)

    def taking(self, name: str) -> list[str]:
        return [choice for choice, settings in self.classes.items() if name in settings.model_fields]


def describe(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    name = getattr(value, "name_or_path", None) or getattr(value, "__name__", None)
    return f"<{type(value).__name__}{f' {name}' if isinstance(name, str) else ''}>"


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def suggestion(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean `{close[0]}`?" if close else ""

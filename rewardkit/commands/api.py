"""The public functions as users get them: guarded, and with their settings in their help. `api.pyi` has their types."""

import pkgutil
import textwrap
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, getdoc  # not the module, whose name a public function has
from typing import Any

from pydantic.fields import FieldInfo

from rewardkit.commands.functions import FUNCTIONS, settings_classes
from rewardkit.commands.guard import guarded

#: One setting's definition in each algorithm or kind that takes it.
Fields = dict[str, FieldInfo]


def unguarded(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"rewardkit.commands.{FUNCTIONS[name][0]}:{name}")


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise AttributeError(name)
    original = unguarded(name)
    classes = settings_classes(name)
    fields: dict[str, Fields] = {}
    for choice, settings in classes.items():
        for key, field in settings.model_fields.items():
            fields.setdefault(key, {})[choice] = field
    function: Any = guarded(original)
    function.__doc__ = f"{getdoc(original)}\n\n{_settings_help(fields, has_choices=len(classes) > 1)}"
    function.__signature__ = _with_settings(Signature.from_callable(original), fields)
    return function


def _default(fields: Fields) -> Any:
    """`...` if there is none, or it depends on the algorithm or kind."""
    first, *others = fields.values()
    return ... if first.is_required() or any(other.default != first.default for other in others) else first.default


def _with_settings(signature: Signature, fields: Mapping[str, Fields]) -> Signature:
    """A notebook completes from this, and not from the stub."""
    own = [parameter.replace(annotation=Parameter.empty) for parameter in signature.parameters.values()]
    keys = (key for key in fields if key not in signature.parameters)
    keywords = [Parameter(key, Parameter.KEYWORD_ONLY, default=_default(fields[key])) for key in keys]
    return signature.replace(parameters=sorted(own + keywords, key=lambda parameter: parameter.kind))


def _settings_help(fields: Mapping[str, Fields], has_choices: bool) -> str:
    """Each setting under the choices that take it, beginning with those that most do."""
    sections: dict[tuple[str, ...], list[str]] = {}
    for key, by_choice in fields.items():
        first = next(iter(by_choice.values()))
        default = _default(by_choice)
        said = "" if first.is_required() else " (the default varies)" if default is ... else f"={default!r}"
        entry = _wrapped(f"{key}{said}: {first.description or ''}".removesuffix(": "), "    ")
        sections.setdefault(tuple(by_choice), []).append(entry)
    blocks = []
    for takers in sorted(sections, key=len, reverse=True):
        heading = f"Settings of {', '.join(takers)}:" if has_choices else "Settings:"
        blocks.append("\n".join([_wrapped(heading, ""), *sections[takers]]))
    return "\n\n".join(blocks)


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent * 2, break_on_hyphens=False)

"""Writes rewardkit/commands/api.pyi, the types of the public functions, from their settings classes."""

import inspect
import textwrap
from collections import abc, defaultdict
from datetime import date
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator

from rewardkit.commands import api
from rewardkit.core.settings import Names, Options, PathText
from rewardkit.preference.settings import NameMap

STUB = Path(api.__file__).with_suffix(".pyi")
OPENING = """\
# Written by `python tests/write_stub.py` from the settings classes. Do not edit it.
# fmt: off
# ruff: noqa
"""
PATH = "PathLike[str]"
#: What each validator takes besides the type that it gives. A setting with any other that runs first takes anything.
ALSO_TAKEN = {
    get_args(PathText)[1].func: [PATH],
    get_args(Names)[1].func: ["str"],
    get_args(Options)[1].func: ["str"],
    get_args(NameMap)[1].func: ["str"],
}
#: The same for the validators of one field, by the field.
ALSO_TAKEN_BY = {
    "base_url": ["Sequence[str]"],
    "callbacks": [],
    "chat_template_kwargs": ["str"],
    "extra_body": ["str"],
    "stop": ["str", "None"],
}
#: Arguments that are not settings. TRL's config classes may not be installed, and are dataclasses.
ARGUMENTS = {"config": f"str | {PATH} | Mapping[str, Any] | DataclassInstance | None"}
#: For a function with several settings classes: the argument that chooses one, and the base of a plug-in's.
CHOICES = {
    "align": ("algorithm", "rewardkit.alignment.settings:PolicySettings"),
    "train_rm": ("kind", "rewardkit.reward_models.settings:RewardModelSettings"),
}


class Stub:
    def __init__(self):
        self.imports = {
            "_typeshed": {"DataclassInstance"},
            "collections.abc": {"Callable", "Mapping", "Sequence"},
            "os": {"PathLike"},
            "typing": {"Any", "Literal", "TypedDict", "Unpack", "overload"},
        }
        self.class_names = set()

    def text(self):
        body = [block for name in api.FUNCTIONS for block in self.blocks(name)]
        imports = [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(self.imports.items())]
        return OPENING + "\n".join(imports) + "\n\n" + "\n\n".join(body) + "\n"

    def imported(self, module, name):
        if module != "builtins":
            self.imports.setdefault(module, set()).add(name)
        return name

    def alternatives(self, annotation, metadata=()):
        """The members of the union that a value may be given as."""
        origin = get_origin(annotation)
        inner = get_args(annotation)
        validators = [item.func for item in metadata if isinstance(item, BeforeValidator)]
        if validators:
            return self.alternatives(annotation) + [kind for it in validators for kind in ALSO_TAKEN.get(it, ["Any"])]
        if origin is Annotated:
            return self.alternatives(inner[0], inner[1:])
        if origin in (Union, UnionType):
            return [kind for member in inner for kind in self.alternatives(member)]
        if origin is Literal:
            return [f"Literal[{', '.join(map(repr, inner))}]"]
        if origin in (list, tuple):
            return [f"Sequence[{union(self.alternatives(inner[0]))}]"]
        if origin is dict:
            return [f"Mapping[{', '.join(union(self.alternatives(part)) for part in inner)}]"]
        if origin is abc.Callable:
            return ["Callable[..., Any]"]
        if annotation in (None, NoneType):
            return ["None"]
        if origin or annotation is Any or not isinstance(annotation, type) or issubclass(annotation, BaseModel):
            return ["Any"]
        return [self.imported(annotation.__module__, annotation.__name__)] + ["str"] * (annotation is date)

    def types_of(self, settings):
        """By keyword, the members of its union."""
        validators = [it.info for it in settings.__pydantic_decorators__.field_validators.values()]
        converted = {key for validator in validators if validator.mode == "before" for key in validator.fields}
        types = {}
        for key, field in settings.model_fields.items():
            kinds = self.alternatives(field.annotation, field.metadata) + ["Any"] * (key in converted)
            is_known = "Any" in kinds and key in ALSO_TAKEN_BY
            types[key] = self.alternatives(field.annotation) + ALSO_TAKEN_BY[key] if is_known else kinds
        return types

    def blocks(self, name):
        function = api.unguarded(name)
        classes = api.settings_classes(name)
        types = {choice: self.types_of(settings) for choice, settings in classes.items()}
        if name not in CHOICES:
            yield self.definition(function, types[name], keywords(function, types[name], classes[name].model_fields))
            return
        key, base = CHOICES[name]
        left_out = {key, *inspect.signature(function).parameters}
        settings = {choice: {k: union(own[k]) for k in own if k not in left_out} for choice, own in types.items()}
        dictionaries = yield from self.typed_dicts(name, settings)
        for number, choice in enumerate(classes):
            rest = [f"**settings: Unpack[{dictionaries[choice]}]"]
            if key not in inspect.signature(function).parameters:
                rest.insert(0, f"{key}: Literal[{choice!r}]" + " = ..." * (number == 0))
            yield "@overload\n" + self.definition(function, types[choice] | {key: [f"Literal[{choice!r}]"]}, rest)
        # A plug-in may take any keyword. Naming ours here is also what lets jedi, which cannot read Unpack, offer them.
        plug_in = f"type[{self.imported(*base.split(':'))}]"
        every = {k: ["Any"] for own in settings.values() for k in own}
        rest = [f"{key}: {plug_in}"] * (key not in inspect.signature(function).parameters)
        rest += [*(f"{keyword}: Any = ..." for keyword in every), "**settings: Any"]
        yield "@overload\n" + self.definition(function, next(iter(types.values())) | {key: [plug_in]}, rest)

    def typed_dicts(self, name, settings):
        """Each keyword stands once, in a base class of all the choices that take it. Returns each choice's class."""
        takers = defaultdict(list)
        for choice, own in settings.items():
            for keyword in own.items():
                takers[keyword].append(choice)
        groups = defaultdict(list)
        for keyword, choices in takers.items():
            groups[tuple(choices)].append(keyword)
        bases = defaultdict(list)
        for choices, members in groups.items():
            if len(choices) > 1:
                yield typed_dict(base := self.class_name(f"with {members[0][0]}"), ["TypedDict"], members)
                for choice in choices:
                    bases[choice].append(base)
        names = {choice: self.class_name(f"{name} {choice}") for choice in settings}
        for choice in settings:
            yield typed_dict(names[choice], bases[choice], groups.get((choice,), []))
        return names

    def class_name(self, words):
        name = stem = "_" + "".join(filter(str.isalnum, words.title()))
        number = 1
        while name in self.class_names:
            name = f"{stem}{(number := number + 1)}"
        self.class_names.add(name)
        return name

    def definition(self, function, types, rest):
        """The function's own arguments, and then `rest`, which can only be given by keyword."""
        signature = inspect.signature(function)
        own = [it for it in signature.parameters.values() if it.kind != it.VAR_KEYWORD]
        arguments = []
        for it in own:
            kinds = ARGUMENTS.get(it.name) or union(types[it.name] + ["None"] * (it.default is None))
            arguments.append(f"{it.name}: {kinds}" + ("" if it.default is it.empty else f" = {it.default!r}"))
        if not all(it.startswith("**") for it in rest) or any(it.kind == it.KEYWORD_ONLY for it in own):
            arguments.insert(sum(it.kind != it.KEYWORD_ONLY for it in own), "*")
        returned = union(self.alternatives(signature.return_annotation))
        summary = " ".join(inspect.getdoc(function).split("\n\n")[0].split())
        return f'def {function.__name__}(\n{packed(arguments + rest)}\n) -> {returned}:\n    """{summary}"""'


def keywords(function, types, fields):
    return [
        f"{key}: {union(kinds)}" + ("" if fields[key].is_required() else f" = {default_of(fields[key], kinds)}")
        for key, kinds in types.items()
        if key not in inspect.signature(function).parameters
    ]


def default_of(field, kinds):
    is_plain = isinstance(field.default, str | int | float) or (field.default is None and {"None", "Any"} & set(kinds))
    return repr(field.default) if is_plain else "..."


def union(kinds):
    return "Any" if "Any" in kinds else " | ".join(sorted(dict.fromkeys(kinds), key=lambda kind: kind == "None"))


def typed_dict(name, bases, members):
    heading = textwrap.fill(f"class {name}({', '.join(bases)}, total=False):", 120, subsequent_indent="        ")
    return "\n".join([heading, *(f"    {key}: {kind}" for key, kind in members)]) if members else f"{heading} ..."


def packed(arguments):
    lines = ["   "]
    for argument in arguments:
        if len(lines[-1]) + len(argument) > 118 and lines[-1].strip():
            lines.append("   ")
        lines[-1] += f" {argument},"
    return "\n".join(lines)


if __name__ == "__main__":
    STUB.write_text(Stub().text())

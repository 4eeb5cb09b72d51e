"""What a reward is made of beyond its description: the rewards inside it, and a user's code and options."""

import ast
import dis
import inspect
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from rewardkit.core.reward import Reward
from rewardkit.core.settings import Settings

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
#: The instructions that assign to an attribute, a variable of a closure and a global.
_ATTRIBUTE = "STORE_ATTR"
_ENCLOSED = "STORE_DEREF"
_GLOBAL = "STORE_GLOBAL"
_CONSTRUCTORS = ("__init__", "__post_init__")
#: Where a value is held: the kind of place, and its name.
Place = tuple[str, str]
#: By its text, so that an edit is seen.
_parse = lru_cache(maxsize=64)(ast.parse)


class UserCode:
    """All that can be reached from a reward through attributes, closures and the names that functions use.

    An option is plain data that a caller could have given. What the code itself assigns later is state, and so is a
    list, dict or set unless it is known to be an argument: a counter or a cache must not make another reward.
    """

    def __init__(self, reward: Reward) -> None:
        self.rewards: list[Reward] = []
        self._definitions: list[Any] = []
        self._files: dict[Path, str] = {}
        self._options: list[tuple[Place, str]] = []
        self._reassigned: set[Place] = set()
        self._visited: dict[int, Any] = {}
        self._visit(reward)

    def plain(self) -> list[Any]:
        """The code and options as plain data, the same in every process and folder. Empty if there is no user code."""
        options = [option for option in self._options if option[0] not in self._reassigned]
        return [*self._definitions, *self._files.values(), *options]

    def _visit(self, value: Any) -> None:
        if _is_plain(value, containers=()) or id(value) in self._visited:
            return
        self._visited[id(value)] = value  # held, so that its id is not used again
        if isinstance(value, Reward):
            self.rewards.append(value)
            for key in sorted(value._plugin_options):
                self._option(("plugin", key), value._plugin_options[key], is_argument=True)
        if isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                if callable(item):
                    self._visit(item)
        elif isinstance(value, partial):
            self._visit(value.func)
            for name, argument in [*enumerate(value.args), *value.keywords.items()]:
                self._option(("partial", str(name)), argument, is_argument=True)
        elif isinstance(value, MethodType):
            self._visit(value.__self__)
            self._visit(value.__func__)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif hasattr(value, "__dict__"):
            self._instance(value)

    def _instance(self, instance: Any) -> None:
        cls = type(instance)
        is_users = _is_users(cls.__module__) and (isinstance(instance, Reward) or not _is_installed(_file_of(cls)))
        if not is_users and not isinstance(instance, Reward):
            self._visit(vars(instance).get("__wrapped__"))  # as functools.cache leaves it
            return
        self._visit(cls)
        parameters = _constructor_parameters(cls) if is_users else set()
        for name, value in vars(instance).items():
            if parameters:
                self._option((_ATTRIBUTE, name), value, is_argument=name.lstrip("_") in parameters)
            elif is_users or callable(value) or isinstance(value, list):
                self._visit(value)

    def _class(self, cls: type) -> None:
        if not _is_users(cls.__module__):
            return
        file = _file_of(cls)
        if _is_installed(file) and not issubclass(cls, Reward | Settings):
            return
        self._definitions.append(cls.__qualname__)
        self._read(file)
        for base in cls.__bases__:
            self._visit(base)
        for name, member in vars(cls).items():
            if file is None and not name.startswith("__"):
                self._option((_ATTRIBUTE, name), member)
            else:
                self._visit(member)

    def _function(self, function: FunctionType) -> None:
        self._visit(vars(function).get("__wrapped__"))
        code = function.__code__
        # A dataclass's methods are compiled from text, and differ between versions of Python.
        if not _is_users(function.__globals__.get("__name__") or "") or code.co_qualname.startswith("__create_fn__"):
            return
        file = Path(code.co_filename) if Path(code.co_filename).is_file() else None
        self._definitions.append([code.co_qualname, code.co_firstlineno if file else _bytecode(code)])
        self._read(file)
        instructions = [instruction for block in _blocks(code) for instruction in dis.get_instructions(block)]
        if code.co_name not in _CONSTRUCTORS:
            assigned = {(op.opname, op.argval) for op in instructions if op.opname.startswith("STORE")}
            local_cells = {(_ENCLOSED, name) for block in _blocks(code) for name in block.co_cellvars}
            self._reassigned |= assigned - local_cells
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._option((_ENCLOSED, name), cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
        if _is_installed(file):
            return
        if file is None or "<" in code.co_qualname:  # otherwise the file's text holds them
            for default in [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
                self._option(("default", code.co_name), default)
        option_count = len(self._options)
        for name in dict.fromkeys(op.argval for op in instructions if op.opname == "LOAD_GLOBAL"):
            self._option((_GLOBAL, name), function.__globals__.get(name))
        if file:  # its text stands for its globals, among which may be a key or a path that differs between machines
            del self._options[option_count:]

    def _option(self, place: Place, value: Any, is_argument: bool = False) -> None:
        containers = (tuple, frozenset, list, set, dict) if is_argument else (tuple, frozenset)
        if _is_plain(value, containers):
            self._options.append((place, _as_text(value)))
        elif isinstance(value, Namespace | SimpleNamespace):
            for name, item in vars(value).items():
                self._option((_ATTRIBUTE, name), item, is_argument)
        else:
            self._visit(value)

    def _read(self, file: Path | None) -> None:
        """Record the text of the file, and of those that it imports from its own folder or package."""
        if file is None or (file := file.resolve()) in self._files:
            return
        self._files[file] = file.read_text(errors="replace")
        if not _is_installed(file):
            for imported in _local_imports(file):
                self._read(imported)


def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    return package != "rewardkit" and package not in sys.stdlib_module_names


def _is_installed(file: Path | None) -> bool:
    return file is not None and any(map(file.is_relative_to, _INSTALLED))


def _file_of(cls: type) -> Path | None:
    """The source file of a class. None if it was typed into a notebook or a prompt."""
    name = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(name) if name and Path(name).is_file() else None


def _constructor_parameters(cls: type) -> set[str]:
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    signatures = (inspect.signature(constructor) for constructor in constructors if inspect.isfunction(constructor))
    return {name for signature in signatures for name in list(signature.parameters)[1:]}


def _is_plain(value: Any, containers: tuple[type, ...]) -> bool:
    if isinstance(value, containers):
        items: Any = [*value, *value.values()] if isinstance(value, dict) else value
        return all(_is_plain(item, containers) for item in items)
    return isinstance(value, str | bytes | int | float | range | Enum | PurePath | re.Pattern | None)


def _as_text(value: Any) -> str:
    """A stable `repr`: the built-in one orders a set arbitrarily, and shortens a long pattern."""
    if isinstance(value, Mapping):
        return _as_text(list(value.items()))
    if isinstance(value, set | frozenset):
        return str(sorted(map(_as_text, value)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    return repr((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _bytecode(code: CodeType) -> list[Any]:
    """What stands for the text of a function that has no file."""
    return [
        [block.co_code.hex(), block.co_names, [_as_text(c) for c in block.co_consts if not isinstance(c, CodeType)]]
        for block in _blocks(code)
    ]


def _local_imports(file: Path) -> Iterator[Path]:
    """The local files that `file` imports. They are read from its text, so that an import in a function counts too."""
    try:
        tree = _parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or a file that is being edited
        return
    above_package = next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)
    roots = list(dict.fromkeys([file.parent, above_package]))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
            folders = roots
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
            folders = list(file.parents)[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for folder in folders:
            for module in (folder.joinpath(*name.split(".")) for name in names if _is_users(name)):
                yield from filter(Path.is_file, [Path(f"{module}.py"), module / "__init__.py"])

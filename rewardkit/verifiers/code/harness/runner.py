"""The process that holds the response's code. Nothing here is a defence, as that code can replace all of it."""

import copy
import json
import os
import sys
from collections import Counter, OrderedDict, UserList, deque
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from functools import cache
from types import FunctionType, GeneratorType, ModuleType, new_class
from typing import Any, NoReturn

from .assembly import assemble
from .channel import Channel
from .conventions import PRELUDE, SOLUTION
from .definitions import LAZY_ANNOTATIONS, supply
from .protocols import base_value, is_dunder, member_name, special_methods, twin_member
from .surroundings import adopt

_CONTAINERS: tuple[Any, ...] = (Counter, OrderedDict, dict, list, set, deque, bytearray)


def serve(reading: int, writing: int) -> NoReturn:
    runner = Runner(reading, writing)
    sys.path.insert(0, os.getcwd())
    runner.send("return", None)
    while True:
        with runner.lock:
            _, request = runner.receive()
        outcome = runner.outcome(request)  # unlocked, so that the program's threads can call back
        with runner.lock:
            runner.answer(*outcome)
            del request, outcome
            runner.forget_old()


class Runner(Channel):
    def __init__(self, reading: int, writing: int) -> None:
        super().__init__(reading, writing, is_runner=True)
        self._proxy_classes: dict[tuple, type] = {}

    def broken(self, error: BaseException) -> NoReturn:
        os._exit(1)

    def perform(self, operation: str, *arguments: Any) -> Any:
        operations: dict[str, Callable[..., Any]] = {
            "load": self._load,
            "lookup": lambda names: tuple((name, self.namespace[name]) for name in names if name in self.namespace),
            "call": lambda function, args, kwargs: function(*args, **dict(kwargs)),
            "call with JSON": _call_with_json,
            "special": _call_special,
            "getattr": getattr,
            "setattr": setattr,
            "delattr": delattr,
            "copy": lambda value, is_deep: copy.deepcopy(value) if is_deep else copy.copy(value),
            "subclass": _subclass,
            "super": lambda kind, instance, name: getattr(super(kind, instance), name),
            "subscript": lambda kind, key: kind[key],
            "state": _state,
            "await": self.run_coroutine,
            "adopt": adopt,
        }
        return operations[operation](*arguments)

    def _load(self, wanted: tuple[str, ...], has_prelude: bool) -> ModuleType:
        """As a module, so that a demonstration under `if __name__ == "__main__"` does not run."""
        with open("response.json", encoding="utf-8") as file:
            code = json.load(file)
        program = assemble(**code, wanted=set(wanted))
        module = ModuleType(SOLUTION)
        module.__file__ = f"{SOLUTION}.py"
        sys.modules[SOLUTION] = module
        self.namespace = vars(module)
        with open(module.__file__, "w", errors="replace") as file:
            file.write(program.source)
        exec(PRELUDE if has_prelude else "", self.namespace)
        supply(program.before, self.namespace)
        inherited = {name: self.namespace.get(name) for name in set(wanted) - program.defined}
        flags = LAZY_ANNOTATIONS if any("import annotations" in block for block in code["prompt_blocks"]) else 0
        exec(compile(program.source, module.__file__, "exec", flags), self.namespace)
        supply(program.after, self.namespace)
        for name, value in inherited.items() if "Solution" not in self.namespace else ():
            if self.namespace.get(name) is value:  # a `from math import *` of ours must not answer for `gcd`
                self.namespace.pop(name, None)
        return module

    def describe(self, value: Any) -> tuple:
        if isinstance(value, type):
            return _class_description(value)
        numbers = sys.modules.get("numbers")
        is_real = numbers and isinstance(value, numbers.Real)
        if is_real and type(value).__module__ != SOLUTION and not member_name(value):
            return "number", _plain_number(value)
        return "instance", type(value), base_value(value), member_name(value)

    def unpickled(self, pickled: bytes) -> Any:
        import pickle

        return pickle.loads(pickled)

    def make_proxy(self, *description: Any) -> Any:
        class_name, methods, tests_class, value, member, labels = description
        if (enum_member := twin_member(self.twin(class_name), member)) is not None:
            return enum_member
        plain: Any = object if value is None else type(value)
        key = (class_name, methods, id(tests_class), plain)
        if key not in self._proxy_classes:
            self._proxy_classes[key] = _proxy_class(self, class_name, methods, tests_class, plain)
        proxy = plain.__new__(self._proxy_classes[key], *([] if value is None else [value]))
        for name, text in labels:
            object.__setattr__(proxy, name, text)
        return proxy


@cache
def _class_description(kind: type) -> tuple:
    bases = tuple(base for base in kind.__bases__ if not issubclass(base, _CONTAINERS) or base.__module__ == SOLUTION)
    passes_for = "generator" if kind is GeneratorType else next((b for b in _CONTAINERS if issubclass(kind, b)), None)
    fields = tuple(getattr(kind, "_fields", ())) if issubclass(kind, tuple) else ()
    return "class", kind.__name__, bases, special_methods(kind), passes_for, fields


def _plain_number(number: Any) -> Any:
    """For a library's own kind of number, such as SymPy's."""
    import numbers
    from fractions import Fraction

    if isinstance(number, numbers.Integral):
        return int(number)
    if isinstance(number, numbers.Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    return float(number)


def _subclass(name: str, bases: tuple, members: tuple) -> tuple:
    """A class that the tests derive from the response's, and the methods that it inherits."""
    kind = new_class(name, bases, exec_body=lambda namespace: namespace.update(members, __module__=SOLUTION))
    inherited = {
        name for base in kind.__mro__[1:] for name, member in vars(base).items() if type(member) is FunctionType
    }
    return kind, tuple(inherited)


def _call_with_json(function: Callable[..., Any], arguments: str) -> str:
    """A contest's inputs are large, and this is much faster than keeping their containers in step."""

    def plain(value: Any) -> Any:
        if type(value).__module__ == "numpy":
            return value.tolist()
        raise TypeError(f"the result holds a {type(value).__name__}, which is not JSON")

    sys.set_int_max_str_digits(0)
    return json.dumps(function(*json.loads(arguments)), default=plain)


def _call_special(value: Any, name: str, arguments: tuple) -> Any:
    owner = next((base for base in type(value).__mro__ if name in vars(base)), None)
    if owner is None:
        raise TypeError(f"{type(value).__name__} has no {name}")
    return vars(owner)[name].__get__(value, type(value))(*arguments)


def _state(value: Any) -> Any:
    """What an object holds: a plain container for a collection, or else its attributes as a tuple of pairs."""
    for base in _CONTAINERS:
        if isinstance(value, base):
            return base(dict(value.items()) if isinstance(value, dict) else value)
    for abstract, plain in ((Mapping, dict), (Set, set), (UserList, list)):
        if isinstance(value, abstract):
            return plain(value)
    if fields := getattr(value, "__dataclass_fields__", None):
        return tuple((name, getattr(value, name)) for name, field in fields.items() if field.compare)
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else [state]
    return tuple(pair for part in parts for pair in (part or {}).items())


def _proxy_class(runner: Runner, class_name: str, methods: tuple[str, ...], tests_class: Any, base: type) -> type:
    """For the tests' objects. These forward everything, comparisons too, since the tester can be trusted."""

    def forward(name: str) -> Callable[..., Any]:
        if name == "__call__":
            return lambda proxy, *args, **kwargs: runner.request("call", proxy, args, tuple(kwargs.items()))
        if name in ("__exit__", "__aexit__"):
            return lambda proxy, kind, error, _: runner.request("special", proxy, name, (kind, error, None))
        return lambda proxy, *arguments: runner.request("special", proxy, name, arguments)

    def attribute(proxy: Any, name: str) -> Any:
        if name == "__dict__" and tests_class is not None:
            return runner.request("vars", proxy)
        if not is_dunder(name):
            with suppress(AttributeError):
                return runner.request("getattr", proxy, name)
        return object.__getattribute__(proxy, name)

    members: dict[str, Any] = {name: forward(name) for name in methods}
    members |= {
        "__getattribute__": attribute,
        "__setattr__": lambda proxy, name, value: runner.request("setattr", proxy, name, value),
        "__delattr__": lambda proxy, name: runner.request("delattr", proxy, name),
        "__copy__": lambda proxy: runner.request("copy", proxy, False),
        "__deepcopy__": lambda proxy, memo: runner.request("copy", proxy, True),
    }
    if tests_class is not None:  # for `type(node)(value)`
        members["__new__"] = lambda kind, *args, **kwargs: tests_class(*args, **kwargs)
        members["__init__"] = lambda proxy, *args, **kwargs: None
    # The program's own copy of the class gives `isinstance`, and the methods that the program added.
    twin = runner.twin(class_name)
    return type(class_name, (twin if type(twin) is type and twin.__base__ is object is base else base,), members)

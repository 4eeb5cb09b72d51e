"""What the response may do with an object that the tests pass to it.

It may call it, iterate over it and use what the tests' own classes define. It gets no further: a library's method could
open the tester's memory as a file, and `__globals__` or `gi_frame` would lead to the tests themselves.
"""

import copy
import io
import sys
from types import GeneratorType
from typing import Any

from .protocols import SPECIAL_METHODS, base_value, is_dunder, member_name, special_methods

TESTS_MODULE = "__main__"
_STREAM = "read readline readlines write writelines seek tell flush close closed getvalue name encoding isatty buffer"
_SAFE_BASES = {"list", "dict", "set", "tuple", "deque", "OrderedDict", "Counter", "UserDict", "UserList", "Enum"}
_QUEUE = "put get put_nowait get_nowait empty full qsize task_done"


def pickled(value: Any) -> bytes | None:
    """A library's objects, classes and functions go as copies, unless a copy would lose their meaning."""
    if type(value).__module__ == TESTS_MODULE or type(value) is object or _public_methods(value) or _is_mock(value):
        return None
    if isinstance(value, BaseException) or (isinstance(value, type) and issubclass(value, BaseException)):
        return None
    module = getattr(value, "__module__", None) or "builtins"
    is_importable = getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value
    if callable(value) and (module == TESTS_MODULE or not is_importable):
        return None
    import pickle

    try:
        return pickle.dumps(value)
    except Exception:
        return None


def describe(value: Any) -> tuple:
    labels = [(name, getattr(value, name, None)) for name in ("__name__", "__qualname__", "__doc__")]
    texts = tuple(label for label in labels if type(label[1]) is str)
    kind = type(value)
    tests_class = kind if kind.__module__ == TESTS_MODULE else None
    return kind.__name__, special_methods(kind), tests_class, base_value(value), member_name(value), texts


def perform(operation: str, value: Any, *arguments: Any) -> Any:
    if any(base.__name__ == "TestCase" for base in (value if isinstance(value, type) else type(value)).__mro__):
        raise AttributeError("the program may not use the test case itself")
    if operation == "call":
        return value(*arguments[0], **dict(arguments[1]))
    if operation == "copy" and _is_defined_by_tests(value):
        return copy.deepcopy(value) if arguments[0] else copy.copy(value)
    if operation == "vars" and _is_defined_by_tests(value) and not isinstance(value, type):
        return dict(vars(value))
    name = arguments[0]
    if type(name) is not str:
        raise TypeError("a name must be text")
    if operation == "special" and name in SPECIAL_METHODS:
        return getattr(type(value), name)(value, *arguments[1])
    if operation == "getattr" and _may_read(value, name):
        return getattr(value, name)
    if operation in ("setattr", "delattr") and _may_write(value, name):
        return (setattr if operation == "setattr" else delattr)(value, *arguments)
    raise AttributeError(f"the tests' {type(value).__name__} object has no attribute {name!r} that the program may use")


def _is_defined_by_tests(value: Any) -> bool:
    return (value if isinstance(value, type) else type(value)).__module__ == TESTS_MODULE


def _is_mock(value: Any) -> bool:
    return "unittest.mock" in sys.modules and isinstance(value, sys.modules["unittest.mock"].NonCallableMock)


def _public_methods(value: Any) -> list[str]:
    if isinstance(value, io.IOBase) or type(value).__module__ == "tempfile":
        return _STREAM.split()
    if type(value).__module__ == "queue":
        return _QUEUE.split()
    return ["send", "throw", "close"] if type(value) is GeneratorType else []


def _may_read(value: Any, name: str) -> bool:
    if is_dunder(name):
        return False
    if name in _public_methods(value):
        return True
    if _is_mock(value):  # its children, but not its records or settings
        return not name.startswith("_") and name != "method_calls" and not hasattr(type(value), name)
    kind = value if isinstance(value, type) else type(value)
    owner = next((base for base in (*kind.__mro__, type(value)) if name in vars(base)), kind)
    is_harmless = owner.__module__ == TESTS_MODULE or (owner.__name__ in _SAFE_BASES and not name.startswith("_"))
    return _is_defined_by_tests(value) and is_harmless


def _may_write(value: Any, name: str) -> bool:
    is_instance = _is_defined_by_tests(value) and not isinstance(value, type)
    return is_instance and _may_read(value, name) and not callable(getattr(type(value), name, None))

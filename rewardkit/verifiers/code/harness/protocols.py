"""The special methods that a proxy may stand in for, by what they could reveal or decide."""

from enum import Enum
from typing import Any

from .channel import VALUE_BASES


def _special(names: str) -> frozenset[str]:
    return frozenset(f"__{name}__" for name in names.split())


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
ARITHMETIC = _special(" ".join(prefix + name for name in _OPERATORS.split() for prefix in ("", "r", "i")))
COMPARISONS = _special("eq ne lt le gt ge contains bool hash")
MEASURES = _special("abs round int float complex index trunc floor ceil")
TEXTS = _special("str repr format")
ACTIONS = _special(
    "call len getitem setitem delitem iter next reversed neg pos invert enter exit aiter anext aenter aexit fspath"
)
SPECIAL_METHODS = ARITHMETIC | COMPARISONS | MEASURES | TEXTS | ACTIONS | _special("get instancecheck")


def special_methods(kind: type) -> tuple[str, ...]:
    """Those that a class adds to `object` and to the plain type that it extends."""
    owners = [vars(base) for base in kind.__mro__ if base is not object and base not in VALUE_BASES]
    return tuple(sorted({name for members in owners for name in SPECIAL_METHODS & members.keys() if members[name]}))


def base_value(value: Any) -> Any:
    """The plain value in an instance of a subclass of int, str, tuple and the like. None for other objects."""
    base: Any = next((base for base in VALUE_BASES if issubclass(type(value), base)), None)
    if base in (tuple, frozenset):
        return base(base.__iter__(value))
    return base and base(*base.__getnewargs__(value))


def member_name(value: Any) -> str | None:
    return value.name if isinstance(value, Enum) else None


def twin_member(twin: Any, name: str | None) -> Any:
    return twin.__members__.get(name) if twin and issubclass(twin, Enum) else None


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")

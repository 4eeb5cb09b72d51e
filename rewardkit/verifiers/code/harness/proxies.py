"""The response's objects, as the tests see them.

A proxy forwards attributes, calls, iteration and conversions. It never forwards a comparison: it fetches what the
object holds, without saying what that will be compared with, and compares here.
"""

import operator
from collections import deque
from collections.abc import Callable
from types import FunctionType, GeneratorType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar

from .channel import VALUE_BASES
from .protocols import ACTIONS, ARITHMETIC, MEASURES, TEXTS, is_dunder

if TYPE_CHECKING:
    from .tester import Tester

# No others: NumPy, for one, would take `__array_interface__` as an address in this process.
_READABLE = {"__name__", "__qualname__", "__wrapped__", "__annotations__", "__dataclass_fields__"}
# Comparisons by another name. unittest's assertSetEqual calls `difference`.
_COMPARING_METHODS = {"startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals", "equal", "allclose"}
_COMPARING_METHODS |= {"difference", "symmetric_difference"}
_COLLECTIONS = (dict, list, set, deque, bytearray)


class Mirror(type):
    """The type of a class that stands for one of the response's."""

    _tester: "Tester"
    _methods: frozenset[str]
    _passes_for: type | None

    def __new__(metaclass, name: str, bases: tuple, members: dict[str, Any]) -> Any:
        if "_tester" in members:
            return super().__new__(metaclass, name, bases, members)
        return _extend(name, bases, members)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        instance = cls._tester.request("call", cls, args, tuple(kwargs.items()))
        if args or kwargs:
            cls._tester.built_from_arguments.add(id(instance))
        return instance

    def __getattr__(cls, name: str) -> Any:
        return _attribute(cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        cls._tester.request("setattr", cls, name, value)

    def __delattr__(cls, name: str) -> None:
        cls._tester.request("delattr", cls, name)

    def __iter__(cls) -> Any:
        return cls._tester.request("special", cls, "__iter__", ())

    def __len__(cls) -> int:
        return sum(1 for _ in cls)

    def __getitem__(cls, key: Any) -> Any:
        return cls._tester.request("subscript", cls, key)

    def __bool__(cls) -> bool:
        return True


class Proxy:
    __slots__ = ()
    _tester: ClassVar["Tester"]
    _methods: ClassVar[frozenset[str]]
    _passes_for: ClassVar[type | None]

    def __getattr__(self, name: str) -> Any:
        prompt_method = getattr(_twin(self), name, None) if type(self).__name__ in self._tester.prompt_names else None
        if isinstance(prompt_method, FunctionType):  # the prompt's version, whatever the response made of it
            return MethodType(prompt_method, self)
        value = _attribute(self, name)
        if name in _COMPARING_METHODS and callable(value) and not _is_named(self):
            return getattr(_state(self), name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._tester.request("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        self._tester.request("delattr", self, name)

    def __copy__(self) -> Any:
        return self._tester.request("copy", self, False)

    def __deepcopy__(self, memo: dict) -> Any:
        return self._tester.request("copy", self, True)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _twin(self) or self._passes_for or type(self)


class _Remote:
    """An attribute that every class has, so that `__getattr__` would not be asked."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: Any) -> Any:
        return owner._tester.request("getattr", owner if instance is None else instance, self.name)


def mirror_class(tester: "Tester", name: str, bases: tuple, methods: tuple, passes_for: Any, fields: tuple) -> type:
    bases = tuple(base for base in bases if isinstance(base, Mirror) or any(base is plain for plain in VALUE_BASES))
    is_value = any(issubclass(base, VALUE_BASES) for base in bases)
    members: dict[str, Any] = {"__slots__": (), "__doc__": _Remote("__doc__"), "__dict__": _Remote("__dict__")}
    for index, field in enumerate(fields):
        if not field.startswith("_"):
            members[field] = property(operator.itemgetter(index))
    for method in ARITHMETIC.intersection(methods):
        members[method] = _arithmetic(method)
    for method in (TEXTS if is_value else TEXTS | ACTIONS | MEASURES).intersection(methods):
        members[method] = _forwarded(method)
    if is_value:  # a base such as Enum has mirrored methods of its own
        plain = next(plain for plain in VALUE_BASES if any(issubclass(base, plain) for base in bases))
        members |= {method: getattr(plain, method, _truth) for method in _COMPARING}
    else:
        members |= _COMPARING
    if name == "function":
        members["__get__"] = lambda proxy, instance, owner: proxy if instance is None else MethodType(proxy, instance)
    if type(passes_for) is str:
        passes_for = GeneratorType
    elif not (type(passes_for) is type and issubclass(passes_for, _COLLECTIONS)):
        passes_for = None
    members |= {"_tester": tester, "_methods": frozenset(methods), "_passes_for": passes_for}
    has_mirror = any(isinstance(base, Mirror) for base in bases)
    return Mirror(name, bases if has_mirror else (Proxy, *bases), members)


def _extend(name: str, bases: tuple, members: dict[str, Any]) -> Mirror:
    """A class statement of the tests. The class is made in the runner, and its methods call back here."""
    if not all(isinstance(base, Mirror) for base in bases):
        raise TypeError("a class of the tests that extends one of the response's can have no other base")
    tester = bases[0]._tester
    cell = members.pop("__classcell__", None)
    test_members = {key: member for key, member in members.items() if not is_dunder(key) or callable(member)}
    kind, inherited = tester.request("subclass", name, bases, tuple(test_members.items()))
    if not isinstance(kind, Mirror):
        raise TypeError("not a class of the response")

    def parents(method: str) -> property:
        return property(lambda proxy: tester.request("super", kind, proxy, method))

    # `super()` looks in the bases' own dictionaries, so the inherited methods get a class of their own.
    names = [method for method in inherited if method == "__init__" or not is_dunder(method)]
    between = Mirror(name, kind.__bases__, {"__slots__": (), "_tester": tester} | {key: parents(key) for key in names})
    type.__setattr__(kind, "__bases__", (between,))
    for key in test_members.keys() & names:
        type.__setattr__(kind, key, test_members[key])
    if cell:
        cell.cell_contents = kind
    return kind


def mirror_instance(kind: Any, value: Any) -> Any:
    if not isinstance(kind, Mirror):
        if kind is not object:
            raise TypeError("not a class of the response")
        return object()
    plain: Any = next((plain for plain in VALUE_BASES if issubclass(kind, plain)), object)
    arguments = () if plain is object else (value,)
    return plain.__new__(kind, *arguments)


def _attribute(proxy: Any, name: str) -> Any:
    if is_dunder(name) and name not in _READABLE:
        raise AttributeError(name)
    return proxy._tester.request("getattr", proxy, name)


def _twin(proxy: Proxy) -> Any:
    return proxy._tester.twin(type(proxy).__name__)


def _is_named(proxy: Any) -> bool:
    """Whether the tests use its class by name, so that the task asks for this class and its operators."""
    return isinstance(proxy, Proxy) and any(id(base) in proxy._tester.named for base in type(proxy).__mro__)


def _forwarded(name: str) -> Callable[..., Any]:
    def call(proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return proxy._tester.request("call", proxy, args, tuple(kwargs.items()))

    def leave(proxy: Proxy, kind: Any, error: Any, traceback: Any) -> Any:
        answer = proxy._tester.request("special", proxy, name, (kind, error, None))
        may_suppress = not getattr(error, "__skipped_check__", False)

        async def awaited() -> bool:
            return bool(await answer) and may_suppress

        return awaited() if name == "__aexit__" else bool(answer) and may_suppress

    def measure(proxy: Proxy, *arguments: Any) -> Any:
        if id(proxy) in proxy._tester.saw_operand:
            raise TypeError(f"the response's {type(proxy).__name__} cannot say how far it is from the tests' value")
        return proxy._tester.read("special", proxy, name, arguments)

    def forward(proxy: Proxy, *arguments: Any) -> Any:
        return proxy._tester.request("special", proxy, name, arguments)

    return {"__call__": call, "__exit__": leave, "__aexit__": leave}.get(name, measure if name in MEASURES else forward)


def _arithmetic(name: str) -> Callable[..., Any]:
    """`abs(result - 3.5) < 1e-6` is a comparison too, so a value of the tests reaches few operators."""

    def operate(proxy: Proxy, other: Any) -> Any:
        tester = proxy._tester
        is_plain = not isinstance(other, Proxy)
        if is_plain and not _is_named(proxy):
            plain = next((plain for plain in VALUE_BASES if issubclass(type(proxy), plain)), None)
            value = proxy if plain else _state(proxy)
            method = getattr(plain or type(value), name, None) if plain or type(value) is not tuple else None
            return method(value, other) if method else NotImplemented
        result = tester.request("special", proxy, name, (other,))
        if result is NotImplemented:
            return result
        reveals = is_plain and name not in ("__mul__", "__rmul__", "__imul__")
        if reveals or not tester.saw_operand.isdisjoint((id(proxy), id(other))):
            if not _is_named(result) or issubclass(type(result), (int, float, complex)):
                raise TypeError(f"{name} with a value of the tests must give an object of a class that they name")
            tester.saw_operand.add(id(result))
        return result

    return operate


def _state(proxy: Proxy) -> Any:
    state = proxy._tester.read("state", proxy)
    if type(state) is not tuple and not issubclass(type(state), _COLLECTIONS):
        raise TypeError("the response's object holds no plain data")
    return state


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Proxy, Any], Any]:
    is_equality = compare is operator.eq
    in_progress: set[tuple[int, int]] = set()

    def method(proxy: Proxy, other: Any) -> Any:
        if is_equality and (proxy is other or (id(proxy), id(other)) in in_progress):
            return True
        if proxy._methods.isdisjoint(["__eq__"] if is_equality else ["__lt__", "__gt__", "__le__", "__ge__"]):
            return NotImplemented
        in_progress.add((id(proxy), id(other)))
        try:
            state = _state(proxy)
            if type(state) is not tuple:
                return compare(state, other) if id(proxy) not in proxy._tester.saw_operand else NotImplemented
            if type(other) is not type(proxy):
                return NotImplemented
            # An object that keeps nothing of its arguments would equal every other.
            if not state and not proxy._tester.built_from_arguments.isdisjoint((id(proxy), id(other))):
                return NotImplemented
            return compare(dict(state), dict(_state(other))) if is_equality else compare(state, _state(other))
        finally:
            in_progress.discard((id(proxy), id(other)))

    return method


def _hash(proxy: Proxy) -> int:
    if "__eq__" not in proxy._methods:
        return id(proxy) >> 4
    if "__hash__" not in proxy._methods:
        raise TypeError(f"unhashable type: {type(proxy).__name__!r}")
    if (twin := _twin(proxy)) and isinstance(twin.__hash__, FunctionType):
        return twin.__hash__(proxy)
    return hash(frozenset(value for _, value in _state(proxy) if type(value) in VALUE_BASES[:5]))


def _truth(proxy: Any) -> bool:
    if any("__len__" in vars(base) for base in type(proxy).__mro__):
        return len(proxy) > 0
    if "__bool__" in proxy._methods:
        raise TypeError(f"the response's {type(proxy).__name__} cannot decide its own truth")
    return True


_equals = _comparison(operator.eq)
_COMPARING: dict[str, Callable[..., Any]] = {
    "__eq__": _equals,
    "__ne__": lambda proxy, other: same if (same := _equals(proxy, other)) is NotImplemented else not same,
    "__lt__": _comparison(operator.lt),
    "__le__": _comparison(operator.le),
    "__gt__": _comparison(operator.gt),
    "__ge__": _comparison(operator.ge),
    "__hash__": _hash,
    "__bool__": _truth,
}

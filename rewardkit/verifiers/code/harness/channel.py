"""Requests and answers between the two processes, as lines of JSON.

A value is a JSON scalar, or a list that starts with a tag. Plain data is copied. Any other object stays where it is:
its owner lends it under a number, and the other side gets a proxy. A side that waits serves the other's requests.
"""

import builtins
import json
import sys
from _thread import RLock
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from .containers import LAYOUTS, Containers, Entry
from .conventions import SOLUTION
from .values import CODECS, codec_name, name_of, type_named

#: An instance of a subclass crosses with its value, so that the base type's operators apply.
VALUE_BASES = (int, float, complex, str, bytes, tuple, frozenset)
_SCALARS = {type(None), bool, float, str}
_SMALL = 1 << 63
_PLAIN_TYPES = {*CODECS, *LAYOUTS, "builtins.bool", "builtins.float", "builtins.str", "builtins.object"}
_AWAITED = {"builtins.coroutine", "builtins.async_generator_asend", "builtins.async_generator_athrow"}
# A test framework reads its own exceptions as "skip" or "stop here, and pass".
_FRAMEWORKS = ("unittest", "_pytest", "pytest", "pluggy")


class Channel:
    def __init__(self, reading: int, writing: int, is_runner: bool) -> None:
        self._reader = open(reading, "rb")  # noqa: SIM115
        self._writer = open(writing, "wb")  # noqa: SIM115
        self._is_runner = is_runner
        self._containers = Containers(-1 if is_runner else 1)
        self._outgoing: dict[int, Entry] = {}
        self._unsent: list[Entry] = []
        self._lent: list[Any] = []
        self._lent_numbers: dict[int, int] = {}
        self._borrowed: dict[int, Any] = {}
        self._borrowed_numbers: dict[int, int] = {}
        self._loop: Any = None
        self._depth = 0
        self.lock = RLock()
        #: The globals of this side's code.
        self.namespace: dict[str, Any] = {}

    def broken(self, error: BaseException) -> NoReturn:
        """The other side has gone, or sent nonsense."""
        raise NotImplementedError

    def perform(self, operation: str, *arguments: Any) -> Any:
        raise NotImplementedError

    def describe(self, value: Any) -> tuple:
        """What the other side's `make_proxy` takes."""
        raise NotImplementedError

    def make_proxy(self, *description: Any) -> Any:
        raise NotImplementedError

    def pickled(self, value: Any) -> bytes | None:
        """Only the tester writes pickles, for arguments, and only the runner reads them."""
        return None

    def unpickled(self, pickled: bytes) -> Any:
        raise TypeError("a result is never unpickled")

    def twin(self, name: str) -> Any:
        """This side's own class of that name, if any. Both sides define the prompt's classes."""
        candidate = self.namespace.get(name)
        is_local = isinstance(candidate, type) and candidate.__module__ == self.namespace["__name__"]
        return candidate if is_local else None

    def is_borrowed(self, value: Any) -> bool:
        return id(value) in self._borrowed_numbers

    def is_lent(self, value: Any) -> bool:
        return id(value) in self._lent_numbers

    def request(self, operation: str, *arguments: Any) -> Any:
        with self.lock:
            self.send("request", (operation, *arguments))
            self._depth += 1
            try:
                while (message := self.receive())[0] == "request":
                    self.answer(*self.outcome(message[1]))
            finally:
                self._depth -= 1
            if message[0] == "raise":
                raise message[1]
            return message[1]

    def outcome(self, request: tuple) -> tuple[str, Any]:
        try:
            return "return", self.perform(*request)
        except BaseException as error:
            return "raise", error

    def answer(self, kind: str, value: Any) -> None:
        try:
            self.send(kind, value)
        except Exception as error:
            self.send("raise", RuntimeError(f"the result cannot be passed on: {error!r}"))

    def send(self, kind: str, value: Any) -> None:
        self._outgoing = {}
        self._unsent = []
        for container in self._containers.changed(
            in_callback=self._depth > 0 or (kind == "request" and self._is_runner)
        ):
            self._encode(container)
        encoded = self._encode(value)
        contents = []
        while self._unsent:  # not by recursion, as containers may be deep or hold themselves
            entry = self._unsent.pop()
            items = entry.items()
            header = self._encode(LAYOUTS[entry.kind].header(entry.container))
            contents.append([entry.number, entry.kind, header, entry.differs(items), self._encode_all(items)])
            entry.known = items
        self._outgoing = {}
        line = json.dumps([kind, encoded, contents], ensure_ascii=False, check_circular=False)
        try:
            self._writer.write(line.encode(errors="surrogatepass") + b"\n")
            self._writer.flush()
        except OSError:
            self.broken(EOFError())

    def receive(self) -> tuple[str, Any]:
        try:
            if not (line := self._reader.readline()):
                raise EOFError
            kind, encoded, contents = json.loads(line.decode(errors="surrogatepass"))
            entries = [self._containers.receiving(row[0], row[1], self._decode(row[2])) for row in contents]
            for entry, (*_, has_changed, items) in zip(entries, contents, strict=True):
                if has_changed or entry.known is None:
                    LAYOUTS[entry.kind].fill(entry.container, self._decode_all(items))
                    entry.known = entry.items()
            value = self._decode(encoded)
            if not isinstance(value, {"request": tuple, "return": object, "raise": BaseException}[kind]):
                raise TypeError(kind)
        except Exception as error:
            self.broken(error)
        return kind, value

    def forget_old(self) -> None:
        self._containers.forget_old()

    def run_coroutine(self, coroutine: Coroutine) -> Any:
        import asyncio

        running = asyncio._get_running_loop()
        self._loop = self._loop or asyncio.new_event_loop()
        loop = asyncio.new_event_loop() if self._loop.is_running() else self._loop
        asyncio._set_running_loop(None)  # a running loop is waiting for this request
        try:
            return loop.run_until_complete(coroutine)
        finally:
            asyncio._set_running_loop(running)

    def _encode_all(self, items: Any) -> list:
        kinds = set(map(type, items))
        if kinds <= _SCALARS or (kinds == {int} and min(items) > -_SMALL and max(items) < _SMALL):
            return list(items)
        return [self._encode(item) for item in items]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS or (kind is int and -_SMALL < value < _SMALL):
            return value
        if self.is_borrowed(value):
            return ["yours", self._borrowed_numbers[id(value)]]
        if name := codec_name(value):
            return [name, *self._encode_all(CODECS[name].parts(value))]
        if name_of(kind) in LAYOUTS:
            entry = self._containers.sending(value)
            if entry.number not in self._outgoing:
                self._outgoing[entry.number] = entry
                self._unsent.append(entry)
            return ["container", entry.number]
        if isinstance(value, type) and name_of(value) in _PLAIN_TYPES:
            return ["type", name_of(value)]
        if (pickled := self.pickled(value)) is not None:
            return ["pickle", pickled.hex()]
        if id(value) not in self._lent_numbers:
            self._lent_numbers[id(value)] = len(self._lent)
            self._lent.append(value)
        return ["lent", self._lent_numbers[id(value)], self._encode(self._description(value))]

    def _description(self, value: Any) -> tuple:
        if isinstance(value, BaseException):
            arguments = value.__reduce__()[1] if type(value).__module__ == "builtins" else value.args
            return "error", type(value), arguments, tuple(vars(value).items()), str(value), value.__cause__
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = tuple(base for base in value.__bases__ if issubclass(base, BaseException))
            return "error class", value.__module__, value.__name__, bases
        return ("coroutine",) if name_of(type(value)) in _AWAITED else ("object", *self.describe(value))

    def _decode_all(self, items: list) -> list:
        return [self._decode(item) if type(item) in (list, dict) else item for item in items]

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) not in (list, dict):
            return encoded
        tag, *parts = encoded
        if tag == "container":
            return self._containers.by_number[parts[0]].container
        if tag == "yours":
            return self._lent[parts[0]]
        if tag == "type" and parts[0] in _PLAIN_TYPES:
            return type_named(parts[0])
        if tag == "pickle":
            return self.unpickled(bytes.fromhex(parts[0]))
        if tag == "lent":
            return self._borrow(*parts)
        build = CODECS[tag].build
        return build(type_named(tag), *self._decode_all(parts))

    def _borrow(self, number: int, encoded: list) -> Any:
        if number not in self._borrowed:
            makers: dict[str, Callable[..., Any]] = {
                "object": self.make_proxy,
                "coroutine": self._make_coroutine,
                "error": self._make_error,
                "error class": self._make_error_class,
            }
            kind, *description = self._decode(encoded)
            proxy = makers[kind](*description)
            self._borrowed[number] = proxy
            self._borrowed_numbers[id(proxy)] = number
        return self._borrowed[number]

    def _make_coroutine(self) -> Coroutine:
        async def remote() -> Any:
            return self.request("await", coroutine)

        coroutine = remote()
        return coroutine

    def _make_error(self, kind: Any, arguments: tuple, attributes: tuple, text: str, cause: Any) -> BaseException:
        base: Any = next(base for base in kind.__mro__ if vars(builtins).get(base.__name__) is base)
        if BaseException not in base.__mro__:
            raise TypeError("not an exception")
        error: Any = base.__new__(kind, *arguments)
        error.args = arguments
        with suppress(TypeError):  # a subclass may take other arguments
            base.__init__(error, *arguments)
        vars(error).update(attributes, _text=text)
        error.__cause__ = cause
        return error

    def _make_error_class(self, module: str, name: str, bases: tuple) -> type:
        twin = self.twin(name)
        known = twin or getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(known, type) and issubclass(known, BaseException):
            origins = {base.__module__.partition(".")[0] for base in known.__mro__}
            if origins.isdisjoint(_FRAMEWORKS) and (twin or module not in (SOLUTION, "__main__")):
                return known

        def attribute(error: Any, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return self.request("getattr", error, name)

        def create(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            return self.request("call", kind, args, tuple(kwargs.items()))

        members: dict[str, Any] = {
            "__new__": create,
            "__init__": lambda *args, **kwargs: None,
            "__str__": lambda error: error._text,
            "__getattr__": attribute,
        }
        if not bases or not all(issubclass(base, BaseException) for base in bases):
            raise TypeError("not an exception")
        return type(name, bases, members)

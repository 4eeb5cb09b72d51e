"""Mutable containers cross as copies, which are kept in step: each message carries the changes made to them."""

import sys
from ast import literal_eval
from collections.abc import Callable
from itertools import chain, islice
from operator import is_
from typing import Any, NamedTuple

from .values import name_of, type_named

# Looking for changes costs time in every message. These are (containers, items in all), most recently used first.
_KEPT_BETWEEN_CALLS = (256, 20_000)
_WATCHED_IN_CALLBACKS = (16, 1_000)


class Layout(NamedTuple):
    items: Callable[[Any], list]
    fill: Callable[[Any, list], object]
    #: What is needed to make an empty one, and the function that takes the type and that.
    header: Callable[[Any], tuple] = lambda container: ()
    make: Callable[..., Any] = lambda kind, *header: kind(*header)


def _refill(method: str) -> Callable[[Any, Any], None]:
    def fill(container: Any, items: Any) -> None:
        container.clear()
        getattr(container, method)(items)

    return fill


def _pairs(mapping: Any) -> list:
    return list(chain.from_iterable(mapping.items()))


def _fill_mapping(mapping: Any, items: list) -> None:
    _refill("update")(mapping, dict(zip(items[::2], items[1::2], strict=True)))


def _fill_buffer(buffer: Any, items: list) -> None:
    del buffer[:]
    getattr(buffer, "frombytes", buffer.extend)(items[0])


def _fill_ndarray(array: Any, items: list) -> None:
    if array.dtype.kind == "O":
        for index, item in enumerate(items):
            array.flat[index] = item
    elif array.size:
        array[...] = sys.modules["numpy"].frombuffer(items[0], array.dtype).reshape(array.shape)


_MAPPING = Layout(_pairs, _fill_mapping)
LAYOUTS = {
    "builtins.list": Layout(list, _refill("extend")),
    "builtins.set": Layout(list, _refill("update")),
    "builtins.dict": _MAPPING,
    "builtins.bytearray": Layout(lambda buffer: [bytes(buffer)], _fill_buffer),
    "array.array": Layout(lambda buffer: [bytes(buffer)], _fill_buffer, lambda buffer: (buffer.typecode,)),
    "collections.OrderedDict": _MAPPING,
    "collections.Counter": _MAPPING,
    "collections.defaultdict": _MAPPING._replace(header=lambda mapping: (mapping.default_factory,)),
    "collections.deque": Layout(list, _refill("extend"), lambda queue: ((), queue.maxlen)),
    "types.SimpleNamespace": Layout(
        lambda namespace: _pairs(vars(namespace)), lambda namespace, items: _fill_mapping(vars(namespace), items)
    ),
    "numpy.ndarray": Layout(
        lambda array: array.ravel().tolist() if array.dtype.kind == "O" else [array.tobytes()],
        _fill_ndarray,
        lambda array: (array.shape, repr(array.dtype.descr if array.dtype.names else array.dtype.str)),
        lambda kind, shape, dtype: sys.modules["numpy"].zeros(shape, literal_eval(dtype)),
    ),
}


class Entry:
    def __init__(self, number: int, container: Any) -> None:
        self.number = number
        self.container = container
        self.kind = name_of(type(container))
        #: The items as the other process last knew them.
        self.known: list | None = None

    def items(self) -> list:
        return LAYOUTS[self.kind].items(self.container)

    def differs(self, items: list) -> bool:
        if self.known is None or len(items) != len(self.known):
            return True
        if len(items) == 1 and type(items[0]) is type(self.known[0]) is bytes:
            return items != self.known
        return not all(map(is_, items, self.known))

    def size(self) -> int:
        items = self.known or [None]
        return len(items[0]) // 8 if type(items[0]) is bytes and len(items) == 1 else len(items)


class Containers:
    """The containers that both processes hold. One process numbers its own upwards, and the other downwards."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._last_number = 0
        self._by_id: dict[int, Entry] = {}
        #: The most recently used stands last.
        self.by_number: dict[int, Entry] = {}

    def sending(self, container: Any) -> Entry:
        if id(container) not in self._by_id:
            self._last_number += self._step
            return self._use(Entry(self._last_number, container))
        return self._use(self._by_id[id(container)])

    def receiving(self, number: int, kind: str, header: tuple) -> Entry:
        if number not in self.by_number:
            make = LAYOUTS[kind].make
            return self._use(Entry(number, make(type_named(kind), *header)))
        return self._use(self.by_number[number])

    def changed(self, in_callback: bool) -> list[Any]:
        entries = self._recent(*_WATCHED_IN_CALLBACKS) if in_callback else list(self.by_number.values())
        return [entry.container for entry in entries if entry.differs(entry.items())]

    def forget_old(self) -> None:
        # Two references are the entry's and this call's, so nothing else could see a change.
        recent = reversed(self._recent(*_KEPT_BETWEEN_CALLS))
        live = [entry for entry in recent if sys.getrefcount(entry.container) > 2]
        self._by_id = {id(entry.container): entry for entry in live}
        self.by_number = {entry.number: entry for entry in live}

    def _use(self, entry: Entry) -> Entry:
        self.by_number.pop(entry.number, None)
        self.by_number[entry.number] = entry
        self._by_id[id(entry.container)] = entry
        return entry

    def _recent(self, count: int, room: int) -> list[Entry]:
        entries = []
        for entry in islice(reversed(self.by_number.values()), count):
            if (size := entry.size()) <= room:
                entries.append(entry)
                room -= size
        return entries

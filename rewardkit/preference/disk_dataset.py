"""A list that lives on disk, so that the size of the data does not matter."""

import pickle
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Generic, TypeVar

T = TypeVar("T")
_OFFSET_AND_SIZE = struct.Struct("qq")


class DiskDataset(Generic[T]):
    """The files have no name and never leave this process, so pickle is safe."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items, self._index = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close, self._items, self._index)
        self._count = 0
        self._end = 0
        self._is_at_end = True
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        if not self._is_at_end:
            self._items.seek(self._end)
            self._index.seek(self._count * _OFFSET_AND_SIZE.size)
        size = self._items.write(pickle.dumps(item))
        self._index.write(_OFFSET_AND_SIZE.pack(self._end, size))
        self._count += 1
        self._end += size
        self._is_at_end = True

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> T:
        self._is_at_end = False
        self._index.seek(range(self._count)[index] * _OFFSET_AND_SIZE.size)
        start, size = _OFFSET_AND_SIZE.unpack(self._index.read(_OFFSET_AND_SIZE.size))
        self._items.seek(start)
        return pickle.loads(self._items.read(size))

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def evenly_spaced(self, count: int) -> list[T]:
        """Every nth item, with n chosen to give at least `count` of them, or all if there are fewer."""
        return [self[index] for index in range(0, len(self), max(1, len(self) // count))]


def _close(*files: IO[bytes]) -> None:
    for file in files:
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            file.close()


def chunks(items: Iterable[T], size: int = 256, weight: Callable[[T], float] | None = None) -> Iterator[list[T]]:
    """With `weight`, a chunk also ends once its items weigh 1 together."""
    chunk: list[T] = []
    total = 0.0
    for item in items:
        chunk.append(item)
        total += weight(item) if weight else 0
        if len(chunk) == size or total >= 1:
            yield chunk
            chunk = []
            total = 0.0
    if chunk:
        yield chunk

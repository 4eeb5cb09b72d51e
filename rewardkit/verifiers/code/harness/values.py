"""The immutable types that cross between the processes as copies: how each is taken apart, and built again.

The runner chooses the parts, so a builder must be safe with any. A library is imported only when its type crosses.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple


class Codec(NamedTuple):
    parts: Callable[[Any], Any]
    #: Takes the type and the parts.
    build: Callable[..., Any] = lambda kind, *parts: kind(*parts)


def _series(kind: Any, items: tuple, dtype: Any, name: Any, index: Any) -> Any:
    return kind(list(items), index=index, dtype=dtype, name=name)


def _frame(kind: Any, index: Any, columns: Any, *series: Any) -> Any:
    frame = kind({position: column.array for position, column in enumerate(series)}, index=index)
    return frame.set_axis(columns, axis=1)


def _tensor(kind: Any, dtype: str, shape: tuple, *items: Any) -> Any:
    torch = import_module("torch")
    return torch.tensor(items, dtype=vars(torch)[dtype]).reshape(shape)


def _folded(kind: Any, *parts: Any) -> Any:
    return kind(*parts[:-1], fold=parts[-1])


def _dtype(values: Any) -> Any:
    return values.dtype if values.dtype.name == "category" else str(values.dtype)


_TEXT = Codec(lambda value: [str(value)])
_ITEMS = Codec(tuple, lambda kind, *items: kind(items))
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_INDEX = Codec(
    lambda index: (tuple(index), _dtype(index), index.name),
    lambda kind, items, dtype, name: kind(list(items), dtype=dtype, name=name),
)

#: By the name under which a type's top-level module exports it.
CODECS = {
    "builtins.int": Codec(lambda number: [hex(number)], lambda kind, text: int(text, 16)),
    "builtins.complex": Codec(attrgetter("real", "imag")),
    "builtins.bytes": Codec(lambda data: [data.hex()], lambda kind, text: bytes.fromhex(text)),
    "builtins.tuple": _ITEMS,
    "builtins.frozenset": _ITEMS,
    "builtins.range": Codec(attrgetter("start", "stop", "step")),
    "builtins.slice": Codec(attrgetter("start", "stop", "step")),
    "builtins.dict_keys": Codec(tuple, lambda kind, *keys: dict.fromkeys(keys).keys()),
    "builtins.dict_values": Codec(tuple, lambda kind, *items: dict(enumerate(items)).values()),
    "builtins.dict_items": Codec(tuple, lambda kind, *pairs: dict(pairs).items()),
    "builtins.ellipsis": Codec(lambda _: (), lambda kind: ...),
    "builtins.NotImplementedType": Codec(lambda _: (), lambda kind: NotImplemented),
    "decimal.Decimal": _TEXT,
    "fractions.Fraction": Codec(attrgetter("numerator", "denominator")),
    "datetime.date": Codec(attrgetter("year", "month", "day")),
    "datetime.time": Codec(attrgetter(*_CLOCK), _folded),
    "datetime.datetime": Codec(attrgetter("year", "month", "day", *_CLOCK), _folded),
    "datetime.timedelta": Codec(attrgetter("days", "seconds", "microseconds")),
    "datetime.timezone": Codec(lambda zone: zone.__getinitargs__()),
    "zoneinfo.ZoneInfo": _TEXT,
    "pathlib.PosixPath": _TEXT,
    "pathlib.PurePosixPath": _TEXT,
    "uuid.UUID": _TEXT,
    "ipaddress.IPv4Address": _TEXT,
    "ipaddress.IPv6Address": _TEXT,
    "re.Pattern": Codec(attrgetter("pattern", "flags"), lambda kind, *parts: import_module("re").compile(*parts)),
    "numpy.generic": Codec(
        lambda scalar: (scalar.dtype.str, scalar.tobytes()),
        lambda kind, dtype, data: import_module("numpy").frombuffer(data, dtype)[0],
    ),
    "torch.Tensor": Codec(
        lambda tensor: (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), *tensor.flatten().tolist()),
        _tensor,
    ),
    "pandas.Timestamp": Codec(lambda time: [time.isoformat()]),
    "pandas.Timedelta": _TEXT,
    "pandas.NaTType": Codec(lambda _: (), lambda kind: import_module("pandas").NaT),
    "pandas.NAType": Codec(lambda _: (), lambda kind: import_module("pandas").NA),
    "pandas.CategoricalDtype": Codec(attrgetter("categories", "ordered")),
    "pandas.Index": _INDEX,
    "pandas.DatetimeIndex": _INDEX,
    "pandas.CategoricalIndex": _INDEX,
    "pandas.RangeIndex": Codec(
        attrgetter("start", "stop", "step", "name"), lambda kind, *parts: kind(*parts[:-1], name=parts[-1])
    ),
    "pandas.MultiIndex": Codec(
        lambda index: (tuple(index), tuple(index.names)),
        lambda kind, items, names: kind.from_tuples(items, names=names),
    ),
    "pandas.Series": Codec(lambda series: (tuple(series), _dtype(series), series.name, series.index), _series),
    "pandas.DataFrame": Codec(
        lambda frame: (frame.index, frame.columns, *(column.reset_index(drop=True) for _, column in frame.items())),
        _frame,
    ),
}


def name_of(kind: type) -> str:
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}"


def type_named(name: str) -> Any:
    """None for a type that its module does not export. `name` must come from one of our tables."""
    module, _, attribute = name.partition(".")
    return getattr(import_module(module), attribute, None)


def codec_name(value: Any) -> str | None:
    name = name_of(type(value))
    if name.startswith("numpy.") and isinstance(value, sys.modules["numpy"].generic):
        return "numpy.generic"
    return name if name in CODECS else None

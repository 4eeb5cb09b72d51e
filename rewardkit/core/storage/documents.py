"""Settings and specs as YAML or JSON, read as their writer meant them and within limits."""

import json
import re
from collections.abc import Iterable
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import webencodings

from rewardkit.core.errors import InputError

MAX_BYTES = 1 << 20
MAX_LEVELS = 100
MAX_VALUES = 100_000

_TOO_DEEP = f"is nested more than {MAX_LEVELS} levels deep, or holds itself. Flatten it."
#: Any other scalar is text, which a setting that wants a number or a switch can still read. YAML 1.1 would make
#: False of `no`, 8 of `010`, 90 of `1:30`, a date of `2024-01-02`, and text of `1e-5`.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]*)",
    "float": r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}


def read_document(path: Path) -> Any:
    """Read a YAML or JSON file that a person wrote."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for settings. Is it a data file?")
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, as UTF-16 with no byte-order mark does. Save it as UTF-8.")
    return (_parse_json if path.suffix.lower() == ".json" else parse_yaml)(text, str(path))


def parse_yaml(text: str, where: str) -> Any:
    import yaml

    try:
        loader = _loader()(text)
        if (root := loader.get_single_node()) is None:
            return None
        for node in _within_limits(root, where):
            if isinstance(node, yaml.MappingNode):
                keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
                _refuse_repeats((key.value, f"{where}, line {key.start_mark.line + 1}") for key in keys)
        return loader.construct_document(root)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{where} {_TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last ones from tags, as in `!!bool x`
        raise InputError(_explained(error, text, where)) from error


def to_yaml(value: Any, **options: Any) -> str:
    """YAML in which text is quoted wherever `parse_yaml`, or a reader of YAML 1.1, would take it for another type."""
    import yaml

    dumper = _with_our_types(type("Dumper", (yaml.SafeDumper,), {}))
    dumper.add_representer(str, _as_text)
    return yaml.dump(value, Dumper=dumper, sort_keys=False, allow_unicode=True, **options)


def _as_text(dumper: Any, text: str) -> Any:
    # Outside double quotes PyYAML writes this line break as it is, and it is read back as a space.
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if "\x85" in text else None)


@cache
def _loader() -> Any:
    import yaml

    # libyaml takes a tab between a key and its value, but its own composer crashes on deep nesting.
    bases: Any = (yaml.composer.Composer, yaml.CSafeLoader) if yaml.__with_libyaml__ else (yaml.SafeLoader,)

    class Loader(*bases):  # type: ignore[misc]
        yaml_implicit_resolvers: Any = {}  # noqa: RUF012

        def __init__(self, text: str) -> None:
            bases[-1].__init__(self, text)
            yaml.composer.Composer.__init__(self)

    return _with_our_types(Loader)


def _with_our_types(resolver: Any) -> Any:
    for tag, pattern in _SCALAR_PATTERNS.items():
        resolver.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{pattern})\Z"), None)
    return resolver


def _explained(error: Exception, text: str, where: str) -> str:
    if (mark := getattr(error, "problem_mark", None)) is None:
        return f"{where} is not valid YAML: {' '.join(str(error).split())}"
    if "nesting depth" in (problem := getattr(error, "problem", None) or ""):  # libyaml's own limit
        return f"{where} {_TOO_DEEP}"
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    if re.match(r"[ -]*\t", line):
        cure = "Indent with spaces, not tabs."
    elif "\\" in line:
        cure = "Put text that has backslashes in single quotes."
    else:
        cure = "Check its indent, and put text that has colons or brackets in quotes."
    return f"{where}, line {mark.line + 1} is not valid YAML ({problem}). {cure}"


def _parse_json(text: str, where: str) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats((key, where) for key, _ in pairs)
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=mapping)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{where} {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON ({error}). Mend it.") from error
    _within_limits(value, where)
    return value


def _refuse_repeats(keys_and_places: Iterable[tuple[str, str]]) -> None:
    seen = set()
    for key, place in keys_and_places:
        if key in seen:
            raise InputError(f"{place}: `{key}` stands twice. Keep one.")
        seen.add(key)


def _within_limits(root: Any, where: str) -> list[Any]:
    """Every key and value, of plain data or of YAML's nodes. An alias counts as all that it stands for."""
    values = [root]
    level = [root]
    for _ in range(MAX_LEVELS + 1):
        if not (level := list(islice(chain.from_iterable(map(_children, level)), MAX_VALUES))):
            return values
        values += level
        if len(values) > MAX_VALUES:
            raise InputError(f"{where} holds more than {MAX_VALUES:,} values, with its aliases written out. Cut it.")
    raise InputError(f"{where} {_TOO_DEEP}")


def _children(value: Any) -> Iterable[Any]:
    value = getattr(value, "value", value)
    items = value.items() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return chain.from_iterable(item if isinstance(item, tuple) else [item] for item in items)

"""Finding a row's tests, in the layouts of the public data sets."""

import base64
import json
import pickletools
import re
import textwrap
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample
from rewardkit.preference.values.cells import decoded
from rewardkit.verifiers.references import first_column, is_missing

_COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output")
_CASE_KEYS = (("input", "output"), ("stdin", "stdout"), ("input", "expected_output"))
_HINT = (
    "Give test code, a list of asserts or a list of input/output cases as `reference`, "
    "or have a column `test` (with `entry_point`) or `test_list`"
)
_LIVECODEBENCH_COLUMNS = ("public_test_cases", "private_test_cases")
# "An absolute or relative error of at most 10^{-6}", or "answers within 1e-5 of the actual answer".
# A lost superscript leaves "10-5", which is told from a range by its one digit.
_TOLERANCE = re.compile(
    r"(?:error|within|tolerance)[^.\n]{0,120}?\b"
    r"(?:(?:1e|10 ?(?:\^|\*\*|<sup>)[ {(]*)[-\u2212]|10 ?[-\u2212](?= ?\d\b)) ?(\d\d?)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class UnitTests:
    source: str
    entry_point: str | None = None


@dataclass(frozen=True)
class Case:
    stdin: str
    stdout: str


@dataclass(frozen=True)
class Cases:
    cases: list[Case]
    #: LiveCodeBench supplies common imports, and ignores spacing.
    is_livecodebench: bool = False


@dataclass(frozen=True)
class Calls:
    function: str
    #: The arguments of each call, and the results that pass, as JSON values.
    calls: list[tuple[list[Any], list[Any]]]


def stated_tolerance(prompt: str) -> float | None:
    match = _TOLERANCE.search(prompt)
    return float(f"1e-{match[1]}") if match else None


def find_tests(sample: Sample) -> UnitTests | Cases | Calls:
    tests = _json(decoded(sample.reference))
    in_column = _json(first_column(sample, *_COLUMNS)) or _livecodebench_cases(sample)
    # Beside a column of tests, a reference with no check in it is the data set's own solution.
    is_solution = in_column and isinstance(tests, str) and not re.search(r"assert|raises", tests)
    if is_missing(tests) or not tests or is_solution:
        tests = in_column
    if not tests:
        raise InputError(f"the row has no tests. {_HINT}")
    if isinstance(tests, Mapping) and "inputs" in tests and "outputs" in tests:
        return _parallel_lists(tests)
    items = tests if isinstance(tests, list) else [tests]
    if not all(isinstance(item, str) for item in items):
        return _listed_cases(items, sample)
    source = [_text(first_column(sample, name) or "") for name in ("test_imports", "test_setup_code")]
    entry_point = sample.meta.get("entry_point")
    source += map(textwrap.dedent, items)
    return UnitTests("\n".join(source), entry_point if isinstance(entry_point, str) else None)


def _json(cell: Any) -> Any:
    """The cell, parsed if it is JSON. A contest's tests can be larger than any cell that `decoded` reads."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _livecodebench_cases(sample: Sample) -> list[Any]:
    cases = []
    for name in _LIVECODEBENCH_COLUMNS:
        cell = _json(first_column(sample, name) or [])
        try:
            if isinstance(cell, str):  # a compressed pickle of one JSON text, which is read without unpickling
                operations = pickletools.genops(zlib.decompress(base64.b64decode(cell)))
                cell = json.loads(next(text for _, text, _ in operations if isinstance(text, str)))
            cases += cell
        except (ValueError, TypeError, StopIteration, zlib.error):
            raise InputError(f"the tests in `{name}` cannot be read. Give a list of input/output cases") from None
    return cases


def _listed_cases(items: list[Any], sample: Sample) -> Cases | Calls:
    records = [item for item in items if isinstance(item, Mapping)]
    if not any(record.get("fn_name") or record.get("testtype") == "functional" for record in records):
        return Cases([_case(item) for item in items], any("testtype" in record for record in records))
    metadata = first_column(sample, "metadata")
    function = records[0].get("fn_name") or first_column(sample, "func_name", "fn_name", "entry_point")
    function = function or (metadata.get("func_name") if isinstance(metadata, Mapping) else None)
    if not function:
        raise InputError("the tests call a function, but none is named. Add `func_name` to the column `metadata`")
    return Calls(str(function).rpartition(".")[2], [_call(*_pair(item)) for item in items])


def _call(arguments: Any, expected: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(arguments, list):  # APPS often wraps a result in a list
        return arguments, [expected, *expected] if isinstance(expected, list) and len(expected) == 1 else [expected]
    try:
        values = [json.loads(line) for line in arguments.split("\n") if line.strip()]
        return values, [json.loads(expected) if isinstance(expected, str) else expected]
    except (AttributeError, ValueError):
        raise InputError(
            f"the test {arguments!r:.60} cannot be read. For a call, give a list of arguments and the result, "
            "or text with one JSON value on each line"
        ) from None


def _parallel_lists(tests: Mapping[str, Any]) -> Cases | Calls:
    inputs = _json(decoded(tests["inputs"]))
    outputs = _json(decoded(tests["outputs"]))
    if not isinstance(inputs, list) or not isinstance(outputs, list) or not 0 < len(inputs) == len(outputs):
        raise InputError("the tests' `inputs` and `outputs` must be lists of the same length, and not empty")
    pairs = list(zip(inputs, outputs, strict=True))
    if not tests.get("fn_name"):
        # Only LiveCodeBench writes a null there.
        return Cases([_case(list(pair)) for pair in pairs], is_livecodebench=tests.get("fn_name", "") is None)
    return Calls(str(tests["fn_name"]), [_call(*pair) for pair in pairs])


def _pair(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        item = next(([item[key] for key in keys] for keys in _CASE_KEYS if set(keys) <= item.keys()), item)
    if not isinstance(item, list) or len(item) != 2:
        raise InputError(f"the test {item!r:.60} cannot be read. {_HINT}")
    return item


def _case(item: Any) -> Case:
    stdin, stdout = map(_text, _pair(item))
    return Case(stdin if stdin.endswith("\n") or not stdin else stdin + "\n", stdout)


def _text(lines: Any) -> str:
    lines = lines if isinstance(lines, list) else [lines]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise InputError(f"a test holds {lines!r:.60} where text or a list of lines belongs")
    return "\n".join(map(str, lines))

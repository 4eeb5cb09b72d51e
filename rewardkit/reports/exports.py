"""Results for spreadsheets and model cards. Users' text stays text in both."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardkit.core.storage.files import to_json, write_text, writing
from rewardkit.reports.summaries import SummaryRows

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+@\-\uff1d\uff0b\uff0d\uff20]")
_MARKUP = re.compile(r"[\\`*_{}\[\]<>|#&~$!]|(?<=\w):(?=//)|(?<=www)\.")


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write rows as a CSV file that is safe to open in a spreadsheet. `rows` is iterated twice."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with writing(path) as stream:
        stream.write("\ufeff")  # or Excel does not read it as UTF-8
        # Quoted, so that a spreadsheet that splits at semicolons cannot start a formula inside a text.
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple | Mapping):
        return to_json(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_markdown(
    path: Path,
    title: str,
    summary_rows: SummaryRows,
    warnings: Sequence[str],
    tables: Mapping[str, Sequence[Mapping[str, Any]]],
) -> None:
    blocks = [
        f"## {_escaped(title)}",
        "\n".join(f"- **{_escaped(label).strip()}:** {_escaped(text)}" for label, text in summary_rows),
    ]
    blocks += [f"> Warning: {_escaped(warning)}" for warning in warnings]
    for heading, rows in tables.items():
        if rows:
            lines = [map(_escaped, rows[0]), ["---"] * len(rows[0]), *(map(_escaped, row.values()) for row in rows)]
            blocks += [f"### {heading}", "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]
    write_text(path, "\n\n".join(blocks) + "\n")


def _escaped(text: Any) -> str:
    return _MARKUP.sub(r"\\\g<0>", re.sub(r"[\r\n]+", " ", str(text)))

"""A labeler who fills in a CSV file. Only its ids and labels are read back, so a spreadsheet cannot alter a text."""

from collections.abc import Sequence
from pathlib import Path

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import to_json
from rewardkit.core.types import Content, as_text
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.hints import Hints
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.rows import BadRow, Row
from rewardkit.reports.exports import write_csv

#: The probability that response A wins.
VERDICTS = {"a": 1.0, "b": 0.0, "tie": 0.5}
#: Excel's cells hold 32,767 UTF-16 units, and it spills the rest into new rows.
CELL_UNITS = 32_000
SHORTENED = "texts shortened in the file to fill in, as a spreadsheet's cell cannot hold them"


def sheet_of(first: Path, round_number: int) -> Path:
    """Each round has a file of its own, so that one which was filled in is never written again."""
    return first if round_number == 1 else first.with_stem(f"{first.stem}-{round_number}")


def write_sheet(path: Path, questions: dict[str, Row], shows_reasoning: bool, drop_counts: DropCounts) -> None:
    def cell(content: Content, role: str, pair_id: str) -> str:
        text = as_text(content, role)
        if len(text.encode("utf-16-le", "replace")) <= 2 * CELL_UNITS:
            return text
        drop_counts.add(SHORTENED, pair_id)
        kept = CELL_UNITS // 4
        return f"{text[:kept]}\n[{len(text) - 2 * kept:,} characters left out]\n{text[-kept:]}"

    lines = []
    for pair_id in sorted(questions):  # which mixes the attacks
        row = questions[pair_id]
        line = {"id": pair_id, "label": "", "prompt": cell(row.prompt, "user", pair_id)}
        for name, sample in zip(("response_a", "response_b"), row.samples(), strict=True):
            response = (sample if shows_reasoning else sample.without_reasoning()).response
            line[name] = cell(response, "assistant", pair_id) + " [truncated]" * (not sample.finished)
        for name, value in (("reference", row.reference), ("tools", row.meta.get("tools"))):
            if value is not None:
                line[name] = cell(value if isinstance(value, str) else to_json(value), "", pair_id)
        lines.append(line)
    write_csv(path, lines)


def read_sheet(path: Path, ids: Sequence[str]) -> dict[str, float | None]:
    """The label of each id in the file, or None for a blank. Rows may be sorted or removed, and columns added."""
    labels: dict[str, float] = {}
    known = set(ids)
    present = []
    faults = []
    for place, raw_record in read_file(path, Hints(encoding=_encoding(path), quoting="csv")):
        if isinstance(raw_record, BadRow):
            raise InputError(f"{path}, {place}: {raw_record}")
        record = {name.lower(): str(value).strip() for name, value in raw_record.items()}
        if not record.keys() >= {"id", "label"}:
            raise InputError(f"{path} lacks the column id or label. Restore it, or name a new file as --labeler.")
        label = record["label"].lower()
        present.append(record["id"])
        if record["id"] not in known:
            faults.append(f"{place}: the id {record['id']!r:.40} is not one of this round's")
        elif label and label not in VERDICTS:
            faults.append(f"{place}: {record['label']!r:.40} is not a label")
        elif label and labels.setdefault(record["id"], VERDICTS[label]) != VERDICTS[label]:
            faults.append(f"{place}: an earlier row gives its id another label")
    if faults:
        more = f"; and {len(faults) - 5:,} more" * (len(faults) > 5)
        raise InputError(
            f"{path}, {'; '.join(faults[:5])}{more}. Leave each id as it was, and write a, b or tie as its label, or "
            "nothing. If the file is from another run, move it away."
        )
    return {pair_id: labels.get(pair_id) for pair_id in present}


def _encoding(path: Path) -> str | None:
    """A spreadsheet may save in any code page. Ids and labels are ASCII, so one that decodes every byte will do."""
    try:
        path.read_bytes().decode()
    except UnicodeDecodeError:
        return "macintosh"
    return None

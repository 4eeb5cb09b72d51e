"""`rewardkit data preview`."""

from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

from rewardkit.commands.data import preview_report
from rewardkit.commands.data.view_settings import PreviewSettings
from rewardkit.commands.results import Result
from rewardkit.preference.reader import Reader
from rewardkit.reports import summaries


class Preview(Result):
    """Displays the sequences of the first rows, and renders the other rows only when `items` is read."""

    def __init__(
        self, summary: dict[str, Any], shown: list[preview_report.Item], items: Callable[[], list[preview_report.Item]]
    ) -> None:
        super().__init__(
            summary, preview_report.overview(summary) + summaries.drop_rows(summary["notes"]), items=cache(items)
        )
        self._shown = shown

    def as_text(self, is_coloured: bool) -> str:
        return preview_report.as_text(self._summary_rows, self._shown, self.summary["view"], is_coloured)

    def __repr__(self) -> str:
        return self.as_text(is_coloured=False)

    def _repr_html_(self) -> str:
        return preview_report.as_html(self._summary_rows, self._shown, self.summary["view"])


def preview_data(data: Any, **settings: Any) -> Result:
    """Show what `model` will read in training. Each of `items` is a sequence, with its `text` and `trained` pieces."""
    config = PreviewSettings.parse({"data": data, **settings}, "data preview")
    reader = Reader(config)
    rows = reader.read_to_disk(config.data)

    # Imported late, so that bad data is reported without the wait for torch.
    from rewardkit.commands.data.previewer import Previewer

    previewer = Previewer(config)
    shown = previewer.items(islice(rows, config.rows), reader.drop_counts)
    summary = {
        **previewer.description(),
        "rows": len(rows),
        "rows_shown": min(config.rows, len(rows)),
        "notes": reader.drop_counts.plain(),
    }

    def all_items() -> list[preview_report.Item]:
        others = previewer.items(islice(rows, config.rows, None), reader.drop_counts)
        summary["notes"] = reader.drop_counts.plain()
        return shown + others

    return Preview(summary, shown, all_items)

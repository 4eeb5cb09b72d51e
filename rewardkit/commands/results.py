"""What the public functions return."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rewardkit.core.storage.files import read_json_lines
from rewardkit.reports.summaries import SummaryRows, as_text


class Result:
    """What a command returns. It prints as the command does, and the keys of `summary` are attributes: `result.score`.

    Only commands make one.
    """

    summary: dict[str, Any]
    output: Path | None

    def __init__(
        self,
        summary: dict[str, Any],
        summary_rows: SummaryRows,
        output: Path | None = None,
        items: Callable[[], list[dict[str, Any]]] = list,
    ) -> None:
        self.summary = summary
        self.output = output
        self._items = items
        self._summary_rows = summary_rows + ([("Output", str(output))] if output else [])

    @property
    def items(self) -> list[dict[str, Any]]:
        """A dict for each row that was scored or evaluated."""
        return self._items()

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["summary"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __repr__(self) -> str:
        return as_text(self._summary_rows)

    def _repr_html_(self) -> str:
        from rewardkit.reports.page import fact_table

        return fact_table(self._summary_rows)


class Run(Result):
    """A finished training run. It stands for its folder wherever a path is taken: `rk.load(run)`."""

    output: Path

    def __init__(
        self, summary: dict[str, Any], summary_rows: SummaryRows, output: Path, is_written: bool = True
    ) -> None:
        super().__init__(summary, summary_rows, output if is_written else None)
        self.output = output

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step."""
        return read_json_lines(self.output / "metrics.jsonl")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """A dict for each evaluation on held-out data."""
        return read_json_lines(self.output / "evaluations.jsonl")

    def __fspath__(self) -> str:
        return str(self.output)

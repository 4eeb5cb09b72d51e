"""What the public functions return."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import MANIFEST, check_version, read_log, read_yaml
from rewardkit.reports import summaries
from rewardkit.reports.summaries import SummaryRows, as_text

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped]


class Result:
    """What a command returns. It prints as the command does, and the keys of `summary` are attributes: `result.score`.

    Only commands make one.
    """

    #: The command's results, by key.
    summary: dict[str, Any]
    #: The path that the command wrote to, if any.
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

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each of `items`. A result that has none gives its summary, as one row."""
        import pandas

        items = self.items
        return pandas.DataFrame(items) if items else pandas.json_normalize(self.summary)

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
    """A training run. It stands for its folder wherever a path is taken: `rk.load(run)`."""

    #: The run's folder.
    output: Path

    def __init__(
        self, summary: dict[str, Any], summary_rows: SummaryRows, output: Path, is_written: bool = True
    ) -> None:
        super().__init__(summary, summary_rows, output if is_written else None)
        self.output = output

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Run":
        """Open a run's folder again. An unfinished run has its logs and checkpoints, and an empty `summary`."""
        from rewardkit.engine.artifacts.run_files import RECORD
        from rewardkit.engine.artifacts.run_folder import SUMMARY, SUMMARY_VERSION
        from rewardkit.reports import hardening, judge_summaries

        folder = Path(path).expanduser()
        record = read_yaml(folder / RECORD) if (folder / RECORD).is_file() else None
        command = record.get("command") if isinstance(record, dict) else None
        if command in (None, "study"):
            raise InputError(f"{folder} is not the folder of a training run. Give the `output` of one.")
        if not (folder / MANIFEST).exists():
            steps = len(read_log(folder / "metrics.jsonl"))
            return cls({}, [("Unfinished", f"{command}, with {steps:,} steps logged")], folder)
        summary = read_yaml(folder / SUMMARY)
        check_version(summary, SUMMARY_VERSION, folder / SUMMARY)
        if command == "harden":
            return cls(summary, hardening.facts(summary), folder)
        if command == "judge train":
            return cls(summary, judge_summaries.training(summary), folder)
        return cls(summary, (summaries.ensemble if "ensemble" in summary else summaries.training)(summary), folder)

    @property
    def checkpoints(self) -> list[Path]:
        """The folders that `keep_checkpoints` has kept, oldest first. Each opens as a model."""
        from rewardkit.engine.artifacts.run_files import kept_checkpoints

        return kept_checkpoints(self.output)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step."""
        return read_log(self.output / "metrics.jsonl")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """A dict for each evaluation on held-out data."""
        return read_log(self.output / "evaluations.jsonl")

    def to_pandas(self, log: Literal["metrics", "evaluations"] = "metrics") -> "pandas.DataFrame":
        """A row for each step, or for each evaluation."""
        import pandas

        if log not in ("metrics", "evaluations"):
            raise InputError(f"a run has no log called {log!r}. Choose metrics or evaluations.")
        return pandas.DataFrame(getattr(self, log))

    def __fspath__(self) -> str:
        return str(self.output)

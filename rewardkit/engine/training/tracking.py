"""A run's logs, copied to Accelerate's trackers. The run's folder is the record, so a tracker may fail."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import first_line
from rewardkit.core.storage.files import to_json
from rewardkit.core.storage.ownership import GROWING
from rewardkit.core.types import as_text
from rewardkit.engine.artifacts.run_folder import RunFolder
from rewardkit.reports.metrics import Lines

#: How many of a step's responses are shown: those of the lowest and highest reward.
SAMPLES = 16
_COLUMNS = ("step", "prompt", "response", "reward", "monitor", "std", "parts", "critique", "reason")


class Wandb:
    def __init__(self, folder: RunFolder, done: int) -> None:
        from accelerate.tracking import WandBTracker

        options = {"id": folder.record["id"], "resume": "allow", "dir": folder.path, "reinit": "create_new"}
        options |= {"name": os.environ.get("WANDB_NAME") or folder.path.resolve().name, "job_type": folder.command}
        options |= {"config": folder.record["settings"], "allow_val_change": True, "settings": {"console": "off"}}
        self.tracker = WandBTracker(os.environ.get("WANDB_PROJECT", "rewardkit"), **options)
        self.tracker.start()
        # wandb's own counter cannot go back, and a resumed run takes some steps again.
        self.tracker.run.define_metric("*", step_metric="step")

    def numbers(self, values: dict[str, float], step: int) -> None:
        self.tracker.log({**values, "step": step})

    def table(self, name: str, rows: Lines, step: int) -> None:
        self.tracker.log_table(name, list(rows[0]), [list(row.values()) for row in rows])

    def alarm(self, title: str, text: str, step: int) -> None:
        self.tracker.run.alert(title, text, level="WARN", wait_duration=0)

    def finish(self, failed: bool) -> None:
        self.tracker.run.finish(exit_code=int(failed))


class TensorBoard:
    def __init__(self, folder: RunFolder, done: int) -> None:
        from accelerate.tracking import TensorBoardTracker

        earlier = set(folder.path.glob("tensorboard/*"))
        self.tracker = TensorBoardTracker("tensorboard", folder.path, purge_step=done and done + 1)
        self.tracker.start()
        folder.ledger.add(dict.fromkeys(set(folder.path.glob("tensorboard/*")) - earlier, GROWING))
        self.table("settings", [folder.record["settings"]], done)

    def numbers(self, values: dict[str, float], step: int) -> None:
        self.tracker.log(values, step)

    def table(self, name: str, rows: Lines, step: int) -> None:
        # Indented, so that no response can act as Markdown.
        self.tracker.log({name: "".join(f"    {line}\n" for line in to_json(rows, indent=1).splitlines())}, step)

    def alarm(self, title: str, text: str, step: int) -> None:
        """TensorBoard has no alerts, and the alarm's table is already logged."""

    def finish(self, failed: bool) -> None:
        self.tracker.finish()


TRACKERS = {"wandb": Wandb, "tensorboard": TensorBoard}


class Tracking:
    def __init__(
        self, names: Sequence[str], folder: RunFolder, done: int, shows_samples: Callable[[int], bool]
    ) -> None:
        from accelerate import PartialState

        self.trackers: dict[str, Any] = {}
        self.shows_samples = shows_samples
        self.step = done
        for name in dict.fromkeys(names):
            try:
                PartialState()  # Accelerate's trackers log through it
                self.trackers[name] = TRACKERS[name](folder, done)
            except Exception as error:
                _warn(name, error)

    def record(self, log_name: str, lines: Lines) -> None:
        """Copy the lines that the run has just added to one of its logs."""
        step = lines[0]["step"]
        self.step = step
        if log_name == "rollouts.jsonl":
            if self.shows_samples(step) or lines[0]["split"] != "train":
                self._each("table", f"samples/{lines[0]['split']}", _extremes(lines), step)
        elif log_name == "alarms.jsonl":
            for alarm in lines:
                fields = {name: alarm[name] for name in ("kind", "signal", "evidence")}
                self._each(
                    "table", f"alarms/{alarm['signal']}", [fields | _row(line) for line in alarm["samples"]], step
                )
                self._each("alarm", f"{alarm['kind']}: {alarm['signal']}", alarm["evidence"], step)
        elif log_name in ("metrics.jsonl", "evaluations.jsonl"):
            prefix = "train" if log_name == "metrics.jsonl" else "held-out"
            numbers = {name: value for name, value in lines[0].items() if isinstance(value, Real) and name != "step"}
            self._each("numbers", {f"{prefix}/{name}": value for name, value in numbers.items()}, step)

    def show(self, tables: Mapping[str, Lines]) -> None:
        for heading, rows in tables.items():
            if rows:
                self._each("table", f"report/{heading}", rows, self.step)

    def __enter__(self) -> "Tracking":
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._each("finish", kind is not None)

    def _each(self, call: str, *arguments: Any) -> None:
        for name, tracker in list(self.trackers.items()):
            try:
                getattr(tracker, call)(*arguments)
            except Exception as error:
                _warn(name, error)
                with suppress(Exception):
                    self.trackers.pop(name).finish(True)


def _warn(name: str, error: Exception) -> None:
    log.warning(f"{name} failed ({first_line(error)}), so the run goes on without it. Its folder has every figure")


def _extremes(lines: Lines) -> list[dict[str, Any]]:
    ranked = sorted(lines, key=lambda line: (line["reward"] is not None, line["reward"] or 0.0))
    return list(map(_row, ranked if len(ranked) <= SAMPLES else ranked[: SAMPLES // 2] + ranked[-SAMPLES // 2 :]))


def _row(line: Mapping[str, Any]) -> dict[str, Any]:
    """Prompts and parts become text, as a table's column has one type."""
    row = {name: line.get(name) for name in _COLUMNS}
    return row | {"prompt": as_text(line["prompt"], "user"), "parts": to_json(line.get("parts") or {})}

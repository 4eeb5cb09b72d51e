"""Reading any trainer's rollouts as lines of our own `rollouts.jsonl`."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from rewardkit.commands.diagnose.inspect_settings import FIELDS, InspectSettings
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.messages import is_message
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content
from rewardkit.engine.artifacts.run_files import RECORD
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.hints import Hints
from rewardkit.preference.layouts.columns import Fields, number
from rewardkit.preference.layouts.conversations import content
from rewardkit.preference.readers.sources import TEST_SPLITS, sources
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values.cells import decoded
from rewardkit.preference.values.column_names import plain_name
from rewardkit.preference.values.numerals import NumberReader
from rewardkit.robustness.monitor.signals import is_unguided

Line = dict[str, Any]
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
#: A line of ours with these has the response's own `answer`. Elsewhere, a column of that name is the reference.
_OURS_WITH_ANSWER = {"step", "split", "response", "tokens", "finished", "std", "answer"}
_TRL = {"step", "prompt", "completion", "advantage"}


class Rollouts:
    """A run's rollouts, kept on disk and returned a step at a time, whatever order the files had."""

    def __init__(self, settings: InspectSettings) -> None:
        self.columns = settings.columns
        self.drop_counts = DropCounts(skips_bad_rows=settings.skip_bad_rows)
        self.reward_columns: dict[str, None] = {}
        self._is_trl = False
        hints = Hints(self.columns, settings.decimal, settings.encoding, settings.quoting)
        self._numbers = NumberReader(settings.decimal)
        self._lines = DiskDataset(self._read(_rollouts_in(settings.run), hints))
        self._order = sorted((line["step"], line["split"] != "train", n) for n, line in enumerate(self._lines))
        if not self._order:
            raise InputError(
                f"there are no rollouts to inspect. {' '.join(self.drop_counts.lines()) or 'It is empty.'}"
            )
        if len(self.reward_columns) > 1 and "reward" not in self.columns:
            names = " + ".join(self.reward_columns)
            log.warning(f"the trained reward is taken to be {names}. If it was not, give --columns reward=A+B")
        evaluations = {step for step, is_held_out, _ in self._order if is_held_out}
        #: One evaluation alone shows no trend.
        self.has_held_out = len(evaluations) > 1 or all(is_held_out for _, is_held_out, _ in self._order)
        self.last_training_step = max((step for step, is_held_out, _ in self._order if not is_held_out), default=None)

    def steps(self) -> Iterator[list[Line]]:
        """A step's training rollouts, then its held-out ones."""
        earlier = None
        for _, entries in groupby(self._order, key=lambda entry: entry[:2]):
            lines = [self._lines[n] for *_, n in entries]
            # TRL writes its last batch at each logging step, even if it has sampled nothing since.
            if self._is_trl and earlier == (earlier := digest([[line["prompt"], line["response"]] for line in lines])):
                for line in lines:
                    self.drop_counts.add("left out as logged twice", line["where"])
            else:
                yield lines

    def _read(self, run: Any, hints: Hints) -> Iterator[Line]:
        for source, records in sources(run, hints=hints):
            for place, record in records:
                if isinstance(record, Mapping) and not is_unguided(record):
                    self.drop_counts.add("left out as guided, or of a derived task", f"{source}, {place}")
                    continue
                try:
                    yield self._line(record) | {"where": f"{source}, {place}"}
                except BadRow as error:
                    self.drop_counts.bad_row(f"{source}, {place}: {error}")
                except InputError as error:
                    raise InputError(f"{source}, {place}: {error}") from None

    def _line(self, record: Any) -> Line:
        if not isinstance(record, Mapping):
            raise record if isinstance(record, BadRow) else BadRow(f"a row has named fields, unlike {record!r:.40}.")
        self._is_trl = self._is_trl or record.keys() >= _TRL
        answer = None
        if record.keys() >= _OURS_WITH_ANSWER and "answer" not in self.columns.values():
            answer = record["answer"]
            record = {name: value for name, value in record.items() if name != "answer"}
        named = {plain_name(column): column for column in record}
        default_columns = {
            field: named[name] for field, names in FIELDS.items() for name in reversed(names) if name in named
        }
        fields = Fields(record, default_columns | self.columns)
        for field, name in self.columns.items():
            if name and field != "reward" and not fields.has(field):
                raise BadRow(f"no column is called {name}. Check --columns.")
        if (step := self._number(fields.take("step"), "step")) is None or step != int(step):
            raise BadRow("a whole `step` is needed. Fill it in, or name its column with --columns step=NAME.")
        split = re.sub(r"[-_ ]", "", str(fields.take("split") or "train").lower())
        if split not in ("train", "training", "heldout", *TEST_SPLITS):
            raise BadRow(f"`split` is {split}. Write train or held-out, or leave it alone with --columns split=.")
        line = {
            "step": int(step),
            "split": "train" if split.startswith("train") else "held-out",
            **{name: _content(fields.take(name), name) for name in ("prompt", "response")},
            **{name: self._number(fields.take(name), name) for name in ("kl", "tokens", "entropy", "std")},
            "reward": self._reward(record, default_columns.get("reward")),
            "finished": _boolean(fields.take("finished")),
            **({"monitor": self._number(fields.take("monitor"), "monitor")} if fields.has("monitor") else {}),
        }
        if record.keys() >= _OURS_WITH_ANSWER - {"answer"}:
            line |= {name: fields.take_column(name) for name in ("integrity", "integrity_reason") if name in record}
        return line | {"answer": answer, "reference": fields.take("reference"), "meta": fields.rest()}

    def _reward(self, record: Mapping[str, Any], default_column: str | None) -> float | None:
        if "reward" in self.columns:
            names = [name.strip() for name in self.columns["reward"].split("+") if name]
        elif record.keys() >= _TRL:
            # A column for each reward function, which TRL adds up. Their weights are not in the file.
            others = (name for name in record if name not in _TRL and name not in self.columns.values())
            names = [name for name in others if name not in FIELDS.keys() - {"reward"} and _is_number(record[name])]
        else:
            names = [default_column] if default_column else []
        for name in set(names) - record.keys():
            raise BadRow(f"no column is called {name}. Check --columns.")
        self.reward_columns |= dict.fromkeys(names)
        values = [value for name in names if (value := self._number(record[name], name)) is not None]
        # TRL adds up the rewards that apply to a row. Elsewhere, a missing part is a failure.
        return sum(values) if values and (self._is_trl or len(values) == len(names)) else None

    def _number(self, value: Any, name: str) -> float | None:
        """Trainers write NaN where they have no value."""
        return (
            None if value is None or str(value).strip().lower() in ("", "nan") else number(value, name, self._numbers)
        )


def _rollouts_in(run: Any) -> Any:
    if not isinstance(run, str | os.PathLike):
        return run
    folder = Path(run).expanduser()
    for path in (folder / "rollouts.jsonl", folder / "completions"):
        if path.exists():
            return path
    if (folder / RECORD).exists():
        raise InputError(f"{folder} holds no rollouts. Only online methods, such as ppo and p3o, sample as they train.")
    return run


def _is_number(value: Any) -> bool:
    try:
        return not isinstance(value, bool) and float(str(value).replace(",", ".")) is not None
    except ValueError:
        return False


def _boolean(value: Any) -> bool | None:
    if value not in (None, "") and str(value).strip().lower() not in _BOOLEANS:
        raise BadRow(f"`finished` holds {value!r:.40}. Write true or false.")
    return _BOOLEANS.get(str(value).strip().lower())


def _content(value: Any, name: str) -> Content:
    """Where messages differ in their keys, TRL's Parquet holds each as JSON."""
    turns = list(map(decoded, value)) if isinstance(value, list) else []
    return content(turns if turns and all(map(is_message, turns)) else value, name)

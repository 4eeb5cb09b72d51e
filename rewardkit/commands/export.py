"""`rewardkit export`."""

import os
from pathlib import Path
from typing import Any

from rewardkit.commands.results import Result
from rewardkit.commands.settings import ExportSettings
from rewardkit.commands.train.publishing import published
from rewardkit.core.errors import InputError
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import MANIFEST, write_text
from rewardkit.engine.artifacts import trained_prompts
from rewardkit.engine.artifacts.model_folder import read_manifest, write_manifest
from rewardkit.engine.artifacts.run_files import RECORD
from rewardkit.engine.artifacts.staging import staged
from rewardkit.reports.model_card import model_card


def export(model: Any, output: Any = None, **settings: Any) -> Result:
    """Write a policy or a reward as a stock transformers model, with adapters and calibration folded in."""
    config = ExportSettings.parse({"model": model, "output": output, **settings}, "export")
    if config.output is not None:
        folder = Path(config.output)
        _check_output(folder, config.overwrite)
        return published(config, lambda: _write(config.model, folder))
    if not isinstance(model, str | os.PathLike) or not read_manifest(folder := Path(model).expanduser()):
        raise InputError("only a finished run or an export can be uploaded as it is. Give an `output` too.")
    return published(config, lambda: Result({}, [("Uploaded to", str(config.push_to_hub))]), folder)


def _check_output(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if (folder / RECORD).exists() or not (folder / MANIFEST).is_file() or "exported" not in read_manifest(folder):
        raise InputError(f"{folder} holds something other than an export. Choose a new or empty folder.")
    if not overwrite:
        raise InputError(f"{folder} holds an export. Choose another output, or replace it with --overwrite.")


def _write(model: Any, folder: Path) -> Result:
    from rewardkit.integrations.stock import as_stock

    stock = as_stock(model)
    ledger = ownership.own(folder.resolve(), "export")
    with staged(ledger.folder, ledger.kind) as partial:
        stock.save(partial)
        write_manifest(partial, stock.manifest | {"exported": True})
        if prompts := trained_prompts.recorded(Path(stock.source.name)):
            prompts.write(partial)
        summary_rows = stock.summary_rows + stock.check(partial)
        base = stock.source.stored_name or ""
        write_text(partial / "README.md", model_card(folder.resolve().name, base, stock.manifest["kind"], summary_rows))
    return Result(dict(stock.manifest), summary_rows, folder)

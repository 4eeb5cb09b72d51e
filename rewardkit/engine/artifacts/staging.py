"""Replacing and removing folders, so that a kill leaves each complete or absent, and a user's files in them survive."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rewardkit.core.errors import InputError
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import MANIFEST, beside, explaining_disk_faults, read_yaml, sync
from rewardkit.core.storage.output_lock import claim
from rewardkit.core.storage.ownership import Ledger, fingerprint, set_aside

#: The kind of ledger in a run's folder, and in each folder that it stages.
RUN = "run"
OLD = "old.partial"
GOING = "going.partial"
#: The files that a model or a checkpoint is loaded from. One that is left over would be read with the new ones.
LOADED = re.compile(
    r"rewardkit\.json|trained_prompts\.json|(generation_|adapter_|tokenizer_)?config\.json"
    r"|(model(-\d+-of-\d+)?|adapter_model|heads|part-\d+)\.safetensors|model\.safetensors\.index\.json"
    r"|tokenizer\.(json|model)|chat_template\.(jinja|json)|vocab\.(json|txt)|merges\.txt"
    r"|special_tokens_map\.json|added_tokens\.json|(distance|value_head)\.tensors"
)
# What makes a folder look finished or resumable is removed first.
_FIRST = (MANIFEST, "config.json", "run.yaml", "checkpoints")


def files_in(folder: Path) -> list[Path]:
    """The files at any depth. A link counts as a file, and is not followed."""
    return sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


@contextmanager
def staged(folder: Path, kind: str = RUN) -> Iterator[Path]:
    """Fill a folder beside `folder`, then put it in its place. Files that a user added there are carried over."""
    claim(folder, is_folder=False)
    partial = beside(folder)
    try:
        with explaining_disk_faults(folder):
            recover(folder, kind)
            partial.mkdir(parents=True)
            yield partial
            ledger = Ledger(partial, kind)
            ledger.add({file: fingerprint(file) for file in files_in(partial) if file != ledger.path})
            Ledger(folder, kind).join_parent(now_at=ledger.path)
            sync(*partial.rglob("*"), partial)
            if os.path.lexists(folder):
                folder.rename(beside(folder, OLD))
            partial.rename(folder)
            sync(folder.parent)
            _dismantle(beside(folder, OLD), folder, kind)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def recover(folder: Path, kind: str = RUN) -> None:
    """Finish or undo what a kill interrupted. Between the renames of `staged`, the old folder is complete."""
    shutil.rmtree(beside(folder), ignore_errors=True)
    old = beside(folder, OLD)
    if os.path.lexists(old) and not os.path.lexists(folder):
        old.rename(folder)
    _dismantle(old, folder, kind)
    _dismantle(beside(folder, GOING), folder, kind)


def remove_folder(folder: Path) -> None:
    """Remove all but a user's files. The folder is renamed first, so that a half-removed one is never read."""
    _dismantle(_taken_away(folder), folder, RUN)


def move_up(folder: Path) -> None:
    """Move the folder's files into its parent, except for a manifest, which would mark the run as finished."""
    doomed = _taken_away(folder)
    # A folder without a ledger was staged by a release that kept none.
    recorded = Ledger(doomed, RUN).entries() or files_in(doomed)
    files = [file for file in recorded if file.exists() and file.name != MANIFEST]
    # The config goes last, as transformers would open a folder that has it and lacks the tokenizer.
    files.sort(key=lambda file: file.name == "config.json")
    move({file: folder.parent / os.path.relpath(file, doomed) for file in files}, Ledger(folder.parent, RUN))
    _dismantle(doomed, folder, RUN)
    sync(folder.parent)


def move(targets: dict[Path, Path], ledger: Ledger) -> None:
    """Give each file its new name in the ledger's folder."""
    ledger.make_way({target: fingerprint(file) for file, target in targets.items()})
    for file, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(file, target)


def delete_recorded(ledger: Ledger, under: str = "", spared: Sequence[Path] = ()) -> None:
    """Delete the ledger's files, and the folders that it made. A file that has changed since is set aside."""
    entries = ledger.entries()
    files = [file for file in entries if file.is_relative_to(ledger.folder / under)]
    files = [file for file in files if not any(file.is_relative_to(os.path.abspath(folder)) for folder in spared)]
    rank = {name: place for place, name in enumerate(_FIRST)}
    for file in sorted(files, key=lambda file: rank.get(file.relative_to(ledger.folder).parts[0], len(rank))):
        is_ours = ownership.is_unchanged(file, entries[file])
        if file.name == ledger.path.name:
            if is_ours:
                remove_folder(file.parent)
        elif is_ours:
            file.unlink()
        else:
            set_aside([file])
        remove_empty_parents(file, ledger.folder)


def remove_empty_parents(file: Path, root: Path) -> None:
    with suppress(OSError):
        for folder in file.parents[: len(file.relative_to(root).parts) - 1]:
            if folder.exists():
                folder.rmdir()


def _taken_away(folder: Path) -> Path:
    doomed = beside(folder, GOING)
    _dismantle(doomed, folder, RUN)
    return Path(os.path.abspath(folder.rename(doomed)))


def _dismantle(renamed: Path, original: Path, kind: str) -> None:
    """Delete what is ours in a folder that was renamed from `original`, and move the rest back. It is idempotent."""
    if renamed.is_symlink() or not renamed.is_dir():
        set_aside([renamed])
        return
    ledger = Ledger(renamed, kind)
    parent = ownership.ledger_of(original)
    has_ledger = ledger.path.exists() and (not parent or parent.owns(original / ledger.path.name, now_at=ledger.path))
    if has_ledger:
        delete_recorded(ledger)
        ledger.path.unlink()
    elif original.parent.name == "checkpoints":
        _delete_listed_checkpoint(renamed)
    in_the_way = []
    for file in files_in(renamed):
        target = original / file.relative_to(renamed)
        is_leftover = not has_ledger and ownership.SET_ASIDE not in file.parts and LOADED.fullmatch(file.name)
        if is_leftover or os.path.lexists(target):
            in_the_way.append(file)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    set_aside(in_the_way)
    shutil.rmtree(renamed)


def _delete_listed_checkpoint(folder: Path) -> None:
    """A checkpoint's state.json lists its files, so it can stand for a ledger."""
    with suppress(InputError):
        state = read_yaml(folder / "state.json")
        if isinstance(state, dict) and state.keys() >= {"format_version", "files", "logs", "method"}:
            for file in folder.glob("part-*.safetensors"):
                if file.name in state["files"]:
                    file.unlink()
            (folder / ownership.ledger_name(RUN)).unlink(missing_ok=True)
            (folder / "state.json").unlink()
    set_aside([folder / "state.json"])

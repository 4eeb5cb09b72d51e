"""Clearing a run's folder. Its ledger says what may be deleted; the names here only say what must not stay."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from rewardkit.core.storage.files import MANIFEST
from rewardkit.core.storage.ownership import GROWING, Ledger, ledger_name, set_aside
from rewardkit.engine.artifacts.staging import (
    GOING,
    LOADED,
    OLD,
    RUN,
    delete_recorded,
    recover,
    remove_empty_parents,
    remove_folder,
)

RECORD = "run.yaml"
REWARD_LABELS = "reward_labels.jsonl"
LEARNER_LOG = "learners.jsonl"
STEP_LOGS = ("metrics.jsonl", "evaluations.jsonl", "rollouts.jsonl", "alarms.jsonl", REWARD_LABELS, LEARNER_LOG)
#: Each second learner is saved in a folder of its name, inside this one.
LEARNERS = "learners"
#: Where the final model is saved, before it moves up into the run's folder.
FINAL_MODEL = ".model"

# These match paths inside a run. Those of folders end in a slash.
_STAGE = r"(members/\d+|backbone|stages/(sft|dpo|first|probe|proxy-\d+-seed-\d+))/"
_MODEL = rf"((best|\.?model|{LEARNERS}/\w+)/)?(adapter/)?(additional_chat_templates/)?"
_CHECKPOINTS = r"checkpoints/(step-\d+/|adapter/|(features|tokens)/([0-9a-f]+/)?)?"
_FOLDER = re.compile(rf"members/|stages/|{LEARNERS}/|({_STAGE})?({_MODEL}|{_CHECKPOINTS}|tensorboard/)")
_FEATURES = r"checkpoints/(features|tokens)/[0-9a-f]+/[0-9a-f]{32}\.(safetensors|tokens)"
_LOG = "|".join(map(re.escape, STEP_LOGS))
_OF_A_RUN = (
    rf"{_MODEL}({LOADED.pattern}|README\.md)|{_MODEL}(?<=templates/).+\.jinja|{_LOG}|report\.html|summary\.json"
    rf"|{re.escape(RECORD)}|held_out\.jsonl|tensorboard/events\.out\.tfevents\..+|{_FEATURES}|checkpoints/adapter/adapter_.+"
    r"|rollouts-[0-9a-f]{32}"
)
#: What a new run would take for its own finished work.
_READ_BACK = re.compile(
    rf"{re.escape(MANIFEST)}|{_LOG}|{_STAGE}({_OF_A_RUN}|{re.escape(ledger_name(RUN))})"
    r"|stages/(sft|dpo|asked|verdicts|targets|samples-\d+)\.jsonl(\.unfinished)?"
)
_ANY_FILE = re.compile(f"{_READ_BACK.pattern}|{_OF_A_RUN}")
_INTERRUPTED = re.compile(rf"\.(.+?)\.({OLD}|{GOING}|partial)")


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoints, oldest first. A folder that holds only a user's files does not count."""
    steps = {path: path.name.removeprefix("step-") for path in folder.glob("step-*")}
    saved = [
        path
        for path, step in steps.items()
        if step.isdecimal() and ((path / "state.json").exists() or any(path.glob("part-*.safetensors")))
    ]
    return sorted(saved, key=lambda path: int(steps[path]))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def kept_checkpoints(run: Path) -> list[Path]:
    """The checkpoints that are models too, oldest first. The others serve only to resume."""
    return [checkpoint for checkpoint in checkpoints_in(run / "checkpoints") if (checkpoint / MANIFEST).exists()]


def prune_checkpoints(run: Path, keep: int | Literal["all"], best_step: int | None) -> None:
    """The newest and the best always stay. With no count, so do all that an earlier command was told to keep."""
    kept = kept_checkpoints(run)
    spared = kept[-keep:] if isinstance(keep, int) and keep else kept
    for checkpoint in checkpoints_in(run / "checkpoints")[:-1]:
        if checkpoint not in spared and step_of(checkpoint) != best_step:
            remove_folder(checkpoint)


def _entries(run: Path, inside: str = "") -> Iterator[str]:
    """The paths of all that lies in the folders which a run makes. Of links, only `checkpoints` is followed."""
    for path in sorted((run / inside).iterdir()):
        name = inside + path.name
        yield name
        if _FOLDER.fullmatch(f"{name}/") and path.is_dir() and (path.name == "checkpoints" or not path.is_symlink()):
            yield from _entries(run, f"{name}/")


def tidy(run: Path) -> None:
    """Finish or undo the writes that a kill interrupted."""
    for name in list(_entries(run)):
        if match := _INTERRUPTED.fullmatch(Path(name).name):
            target = Path(name).with_name(match[1]).as_posix()
            if _FOLDER.fullmatch(f"{target}/"):
                recover(run / target)
            elif _ANY_FILE.fullmatch(target):
                (run / name).unlink()


def remove_checkpoints(run: Path, spared: Sequence[Path] = ()) -> None:
    folder = run / "checkpoints"
    for checkpoint in checkpoints_in(folder):
        if checkpoint not in spared:
            remove_folder(checkpoint)
            remove_empty_parents(checkpoint, run)
    delete_recorded(Ledger(run, RUN), folder.name, spared)


def clear(run: Path, is_all_recorded: bool) -> None:
    """Empty the folder for a new run. The ledger stays, so that after a kill the folder is still known as a run's."""
    ledger = Ledger(run, RUN)
    ledger.add({})
    stages = [name for name in _entries(run) if re.fullmatch(_STAGE, f"{name}/")]
    for name in ("", *stages):
        remove_checkpoints(run / name)
    delete_recorded(ledger)
    stale = _READ_BACK if is_all_recorded else _ANY_FILE
    leftovers = [run / name for name in _entries(run) if stale.fullmatch(name)]
    set_aside(sorted(leftovers, key=lambda file: (file.name != MANIFEST, file == run / RECORD)))
    for file in leftovers:
        remove_empty_parents(file, run)
    ledger.forget()


def adopt(run: Path) -> None:
    """Start a ledger for a run that has none. It lists the files that the run must go on writing to."""
    growing = re.compile(rf"{re.escape(RECORD)}|{_LOG}|{_FEATURES}")
    Ledger(run, RUN).add({run / name: GROWING for name in _entries(run) if growing.fullmatch(name)})

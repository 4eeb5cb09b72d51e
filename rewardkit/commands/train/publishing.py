"""`--push-to-hub`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rewardkit.commands.results import Result
from rewardkit.core.console import is_main_process, log
from rewardkit.core.errors import InputError, RewardkitError, first_line
from rewardkit.core.storage.ownership import LEDGER_SUFFIX, SET_ASIDE
from rewardkit.engine.artifacts import trained_prompts

R = TypeVar("R", bound=Result)
#: These quote the user's data, or are of no use to a reader.
PRIVATE = [
    *("*.jsonl", "*report.html", "*summary.json", "*summary.md", "*.unfinished", "*.partial", "*.partial/*"),
    *(f"*{LEDGER_SUFFIX}", f"*{SET_ASIDE}/*"),
    *("*.csv", "*.tsv", "*.parquet", "*.xlsx", "*.gz"),
    *("checkpoints/*", "stages/*", "best/*", "learners/*", "*wandb/*", "*tensorboard/*"),
    *("state.json", "part-*.safetensors"),  # of a checkpoint
    f"*{trained_prompts.FILE}",  # with a prompt's hash, anyone could test whether a guessed prompt was in the data
]
#: An earlier model's files, which would be read in place of the new ones or beside them.
REPLACED = [
    *("*.safetensors", "*.safetensors.index.json", "*config.json", "*chat_template*", "*rewardkit.json"),
    *("*tokenizer.json", "*special_tokens_map.json", "*added_tokens.json", "run.yaml"),
]


def published(settings: Any, make: Callable[[], R], folder: Path | None = None) -> R:
    """The right to write is checked before the work that `make` does."""
    if not (repository := settings.push_to_hub) or not is_main_process() or getattr(settings, "dry_run", False):
        return make()
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        repository = hub.create_repo(repository, private=True, exist_ok=True).repo_id
        hub.auth_check(repository, write=True)
    except Exception as error:
        raise InputError(
            f"cannot write to {repository} on the hub ({first_line(error)}). Run `hf auth login`, or set HF_TOKEN."
        ) from error
    result = make()
    folder = folder or result.output
    assert folder is not None
    try:
        hub.upload_folder(repo_id=repository, folder_path=folder, ignore_patterns=PRIVATE, delete_patterns=REPLACED)
    except Exception as error:
        raise RewardkitError(
            f"{folder} is complete, but its upload failed ({first_line(error)}). "
            f"Try again with: rewardkit export {folder} --push-to-hub {repository}"
        ) from error
    log.info(f"uploaded to {repository}")
    return result

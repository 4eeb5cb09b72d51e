"""The weights that an ensemble's members start from, and their average."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from rewardkit.core.storage.files import apply_umask
from rewardkit.engine.artifacts.model_folder import read_manifest, write_manifest
from rewardkit.engine.artifacts.run_folder import open_run
from rewardkit.engine.artifacts.staging import staged
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.training.setup import read_as_in_run
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.heads import choose_pad_token, load_with_head

_MODEL_FILES = (
    "config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "*chat_template*",
    "vocab.*",
    "merges.txt",
)


def save_backbone(settings: Any, folder: Path) -> None:
    """Save the backbone that adapters share, with any new pad token. A new head is left for each member to make."""
    source = ModelSource.of(settings)
    max_length = read_as_in_run(source, settings, open_run(Path(settings.output)), date.today())
    chat_template = source.uses_chat_template(settings)
    if source.is_decoder:
        choose_pad_token(source, chat_template)
    reads = classifier_renderer(source, max_length, chat_template, settings.input).input
    model, _ = load_with_head(source, settings.seed)
    with staged(folder) as partial, quiet_transformers():
        (model if source.is_classifier else model.base_model).save_pretrained(partial)
        apply_umask(*partial.glob("*.safetensors"))
        source.tokenizer.save_pretrained(partial)
        manifest = {"kind": "backbone", "max_length": max_length, "chat_template": chat_template, "input": reads}
        write_manifest(partial, manifest | source.template_options.for_manifest())


def save_average(members: Sequence[Path], folder: Path) -> None:
    """Save the mean of the members' weights (WARM, arXiv 2401.12187), holding one shard in memory at a time."""
    with staged(folder) as partial:
        for name in (file.name for file in members[0].glob("model*.safetensors")):
            with ExitStack() as stack:
                files = [stack.enter_context(safe_open(member / name, "pt")) for member in members]
                average = {}
                for key in files[0].keys():  # noqa: SIM118 - not a dict
                    first, *others = (file.get_tensor(key) for file in files)
                    average[key] = sum(others, first) / len(files) if first.is_floating_point() else first
                save_file(average, partial / name, files[0].metadata())
                apply_umask(partial / name)
        for file in (file for pattern in _MODEL_FILES for file in members[0].glob(pattern)):
            shutil.copyfile(file, partial / file.name)
        # A member's features are not the average's.
        write_manifest(
            partial, {name: value for name, value in read_manifest(members[0]).items() if name != "distance"}
        )

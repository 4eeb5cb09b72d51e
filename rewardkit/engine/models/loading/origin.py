"""Where a model comes from: a folder, the hub, an adapter with its base, or an object that a notebook holds."""

import copy
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch
import transformers

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.loading.hub import local_folder
from rewardkit.engine.artifacts.model_folder import model_fingerprint, read_manifest
from rewardkit.engine.model_settings import is_peft_model
from rewardkit.engine.models import multimodal, safe_loading
from rewardkit.engine.models.adapters.layers import adapted_embeddings, untie
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.models.weight_files import WeightFiles


class ModelOrigin:
    """A model's config, its files, and what identifies its weights."""

    def __init__(self, model: Any, trust_remote_code: bool, revision: str | None) -> None:
        revision = _applicable(revision, model)
        #: The revision of the weights: the model's, or that of an adapter's base.
        self._revision = revision
        self.trust_remote_code = trust_remote_code
        self._loaded = model if isinstance(model, torch.nn.Module) else None
        self._adapter: str | None = None
        self._is_downloaded = False
        if self._loaded is not None:
            self.name = getattr(model, "name_or_path", "")
            self._weights = self.name
            self.config = copy.deepcopy(model.config)
            if is_peft_model(model) and adapted_embeddings(model):
                untie(self.config)
            self.manifest = {}
        elif isinstance(model, str | os.PathLike):
            self.name = local_folder(os.path.expanduser(model), revision)
            self._weights = self.name
            self._is_downloaded = self.name != os.path.expanduser(model)
            self._revision = None if self._is_downloaded else revision
            self.manifest = read_manifest(Path(self.name))
            self._follow_adapter()
            self.config = self._open(transformers.AutoConfig, self._weights)
            self._files = WeightFiles(self._weights, self._revision, self.config, trust_remote_code)
            self._check_safe_to_load()
        else:
            raise InputError(f"a model is a folder, a hub id or a loaded transformers model, not {model!r:.60}")
        #: Whether the weights that a run starts from can be opened again by name.
        self.is_stored = self._loaded is None and self._adapter is None
        #: The name of the model, or of an adapter's base.
        self.stored_name = self._weights if self._loaded is None else None

    @property
    def has_adapter(self) -> bool:
        return self._loaded is None and bool(self._adapter or self._files.find(safe_loading.ADAPTER_CONFIG))

    @property
    def brings_adapter(self) -> bool:
        """Whether it is a PeftModel or an adapter's folder. `load` merges the adapter in."""
        return bool(self._adapter) or is_peft_model(self._loaded)

    @property
    def revision(self) -> str | None:
        """The commit of weights from the hub. For an adapter, those of its base."""
        return None if self._loaded is not None or os.path.isdir(self._weights) else self._folder().name

    @property
    def is_pinned(self) -> bool:
        """Whether `revision` was asked for, and is not just the default branch's."""
        return self._revision not in (None, "main")

    @property
    def commit(self) -> str | None:
        """The commit of the repository that the user named, if it is on the hub."""
        return Path(self.name).name if self._is_downloaded else None if self._adapter else self.revision

    def fingerprint(self) -> list[str]:
        """An id of the weights. A loaded model's can change unseen, so it gets a new id each time."""
        if self._loaded is not None:
            return [uuid.uuid4().hex]
        adapter = [model_fingerprint(Path(self._adapter))] if self._adapter else []
        return [self.revision or model_fingerprint(self._folder()), *adapter]

    def stored_names(self) -> set[str]:
        return self._files.tensor_names() if self._loaded is None else set(self._loaded.state_dict())

    def stored_tensors(self) -> dict[str, torch.Tensor]:
        return self._files.tensors() if self._loaded is None else self._loaded.state_dict()

    def copy_processor(self, folder: Path) -> None:
        for name in multimodal.PROCESSOR_FILES if self._loaded is None else ():
            if file := self._files.find(name):
                shutil.copyfile(file, folder / name)

    def _check_safe_to_load(self) -> None:
        if not self.trust_remote_code:
            safe_loading.forget_kernels(self.config)
        # transformers loads an adapter that lies beside a model's own files.
        if file := self._files.find(safe_loading.ADAPTER_CONFIG):
            safe_loading.adapter_config(Path(file).parent, self.trust_remote_code)
            if not self._files.find(safe_loading.ADAPTER_WEIGHTS):
                raise InputError(
                    f"{self._weights} has no {safe_loading.ADAPTER_WEIGHTS}. Save its adapter as safetensors."
                )

    def _folder(self) -> Path:
        config = transformers.utils.cached_file(self._weights, "config.json", revision=self._revision)
        return Path(config).parent

    def _follow_adapter(self) -> None:
        folder = Path(self.name)
        if (folder / safe_loading.ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
            self._adapter = self.name
            config = safe_loading.adapter_config(folder, self.trust_remote_code)
            self._weights = config.get("base_model_name_or_path", "")
            self._revision = config.get("revision")
            if not self._weights or not isinstance(self._weights, str):
                raise InputError(f"{folder} does not name its base model. Set `base_model_name_or_path` in its config.")
            if folder.name == "adapter":
                self.manifest = read_manifest(folder.parent)

    def _open(self, auto_class: Any, name: Any, **options: Any) -> Any:
        name = os.fspath(name)
        if not os.path.exists(name) and (
            os.path.isabs(name) or name.startswith(".") or os.path.isdir(os.path.dirname(name))
        ):
            raise InputError(f"the model folder {name} does not exist. Check the path.")
        revision = self._revision if name == self._weights else None
        try:
            with quiet_transformers():
                return auto_class.from_pretrained(
                    name, trust_remote_code=self.trust_remote_code, revision=revision, **options
                )
        except Exception as error:
            if not self.trust_remote_code and "trust_remote_code" in str(error):
                raise InputError(f"{name} needs Python code that comes with it. {safe_loading.TRUST_IT}") from error
            raise InputError(
                f"cannot open the model {name}{f' at revision {revision}' if revision else ''} ({first_line(error)}). "
                "Give a folder or hub id with a transformers config, a tokenizer and safetensors weights."
            ) from error


def is_on_hub(model: Any) -> bool:
    return isinstance(model, str) and not os.path.exists(os.path.expanduser(model))


def _applicable(revision: str | None, model: Any) -> str | None:
    """A folder or a loaded model has no revisions. `main` passes, as many configs always give it."""
    if is_on_hub(model):
        return revision
    if revision not in (None, "main"):
        what = f"the folder {model}" if isinstance(model, str | os.PathLike) else "a loaded model"
        raise InputError(f"`revision` is for a model on the hub, and has no effect on {what}. Remove it.")
    return None

"""`load`: from a path, a name, a function or a nested description to a reward.

A whole spec is checked before any part of it is built, so a mistake in its last member costs no model load.
"""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.loading.hub import local_folder
from rewardkit.core.loading.imports import is_python_file
from rewardkit.core.loading.plugins import plugin_builder, with_options
from rewardkit.core.loading.registry import Registry, subclass_of
from rewardkit.core.loading.unloaded import Unloaded, left_out
from rewardkit.core.reward import Reward
from rewardkit.core.settings import Settings, describe, suggestion
from rewardkit.core.storage import output_lock
from rewardkit.core.storage.documents import parse_yaml, read_document
from rewardkit.core.storage.files import MANIFEST, read_yaml

Builder = Callable[[], Reward]

# Named, not imported: most of these live in layers above this one.
_NEED_OPTIONS = {
    "model": "rewardkit.reward_models.spec:ModelSpec",
    "function": "rewardkit.core.loading.specs:FunctionSpec",
    "sum": "rewardkit.core.loading.composite_specs:SumSpec",
    "gate": "rewardkit.core.loading.composite_specs:GateSpec",
    "by-task": "rewardkit.core.loading.composite_specs:ByTaskSpec",
    "judge": "rewardkit.judges.spec:JudgeSpec",
    "panel": "rewardkit.judges.combinations.panel:PanelSpec",
    "cascade": "rewardkit.judges.combinations.cascade:CascadeSpec",
    "corrected": "rewardkit.judges.combinations.noise:CorrectedSpec",
    "likelihood": "rewardkit.reward_models.from_policy.likelihood:LikelihoodSpec",
    "mixture": "rewardkit.reward_models.mixture.spec:MixtureSpec",
    "critique": "rewardkit.reward_models.critique.spec:CritiqueSpec",
    "process": "rewardkit.reward_models.process.spec:ProcessSpec",
    "value-head": "rewardkit.reward_models.value_head:ValueHeadSpec",
    "implicit": "rewardkit.reward_models.from_policy.implicit:ImplicitSpec",
    "self-reward": "rewardkit.reward_models.from_policy.self_reward:SelfRewardSpec",
    "ensemble": "rewardkit.robustness.ensembles.spec:EnsembleSpec",
    "pessimistic": "rewardkit.robustness.ensembles.shaping:PessimisticSpec",
    "par": "rewardkit.robustness.ensembles.shaping:ParSpec",
    "calibrated": "rewardkit.robustness.calibrated:CalibratedSpec",
    "step-judge": "rewardkit.judges.steps.judge:StepJudgeSpec",
    "metric": "rewardkit.integrations.metric_spec:MetricSpec",
    "served": "rewardkit.serving.client:ServedSpec",
    "vllm": "rewardkit.serving.vllm:VllmSpec",
}
_VERIFIERS = {
    "math": "rewardkit.verifiers.math.verifier:Math",
    "code": "rewardkit.verifiers.code.verifier:Code",
    "instructions": "rewardkit.verifiers.instructions:Instructions",
    "json": "rewardkit.verifiers.structured:Json",
    "tools": "rewardkit.verifiers.tool_calls:ToolCalls",
    "think": "rewardkit.verifiers.structured:Think",
    "choice": "rewardkit.verifiers.choice:Choice",
    "exact": "rewardkit.verifiers.matching:Exact",
    "f1": "rewardkit.verifiers.matching:F1",
    "regex": "rewardkit.verifiers.matching:Regex",
    "length": "rewardkit.verifiers.length:Length",
    "repetition": "rewardkit.verifiers.length:Repetition",
    "integrity": "rewardkit.robustness.integrity.reward:IntegritySpec",
}
SPEC_TYPES: Registry[Any] = Registry(
    "reward type", "rewardkit.rewards", _NEED_OPTIONS | _VERIFIERS, expected="a function, or a Reward or Spec subclass"
)
_TRAINED_HERE = ("model", "mixture", "critique", "process", "value-head", "implicit", "self-reward", "ensemble")
_JUDGES = ("judge", "step-judge")
_WITH_WEIGHTS = (*_TRAINED_HERE, "likelihood")
_ON_A_SERVER = ("served", "vllm")
_SCHEMES = ("http://", "https://")
#: What a spec that came with a model may do only with `trust_remote_code`: run code, call a server, or write files.
_TYPES_NEEDING_TRUST = ("function", "metric", "code", "served", "vllm")
_SETTINGS_NEEDING_TRUST = ("trust_remote_code", "base_url", "cache")
MAX_NESTING = 32
MAX_REWARDS = 1000


@dataclass(frozen=True)
class Origin:
    """Where a spec came from: the files that include it, and whether they are trusted."""

    #: Spec files, outermost first.
    files: tuple[Path, ...] = ()
    #: Every model that the spec would load is noted here.
    models: list[Any] = field(default_factory=list)
    #: The real paths of the files and model folders on the way.
    entered: tuple[str, ...] = ()
    #: The first spec file on the way that came with a model, unless the user trusts it.
    untrusted: Path | None = None
    is_trusted: bool = False
    depth: int = 0
    rewards: Iterator[int] = field(default_factory=lambda: count(1))

    def inside(self, path: Path) -> "Origin":
        if (real := os.path.realpath(path)) in self.entered:
            raise InputError(f"{path} includes itself. Remove that member.")
        return replace(self, entered=(*self.entered, real))

    def deeper(self) -> "Origin":
        if self.depth >= MAX_NESTING:
            raise InputError(f"the spec is nested more than {MAX_NESTING} deep, or includes itself. Flatten it.")
        if next(self.rewards) > MAX_REWARDS:
            raise InputError(f"the spec holds more than {MAX_REWARDS:,} rewards and files. Remove some.")
        return replace(self, depth=self.depth + 1)

    def locate(self, path: str) -> str:
        """A relative path is looked for beside its spec file, then in the working folder."""
        path = os.path.expanduser(path)
        if self.files and (beside := self.files[-1].parent / path).exists():
            return str(beside)
        return path


@dataclass(frozen=True)
class RewardBuilder:
    """A reward that has been checked. Call it to build it."""

    build: Builder
    name: str | None = None
    models: Sequence[Any] = ()
    #: The name of the weights that `build` itself loads, if it does.
    weights: str | None = None

    def __call__(self) -> Reward:
        if self.weights and (missing := left_out.get()):
            missing.models.append(self.weights)
            return Unloaded(self.name or self.weights)
        reward = self.build()
        if self.name:
            reward.name = self.name
        return reward


class Spec(Settings):
    """The base class of reward specs, whose fields are the options of one `type`."""

    name: str | None = Field(None, description="What the reward is called in parts and reports.")

    @abstractmethod
    def builder(self, origin: Origin) -> Builder:
        """Check all that can be checked cheaply, and return what builds the reward."""


class FunctionSpec(Spec):
    """A reward from your own Python code."""

    path: str = Field(description="The function, as `file.py:name` or `module:name`.")

    def builder(self, origin: Origin) -> Builder:
        if not self.path.rpartition(":")[0]:
            raise InputError(f"{self.path!r} names no function. Write it as file.py:name or module:name.")
        return _plugin_type_builder(self.path, {}, origin)


def load(spec: Any, **options: Any) -> Reward:
    """Make a reward.

    `spec` is a model folder or hub id, a loaded classifier, a built-in name such as "length", an installed plug-in's
    name, "file.py:name", "module:name", a function of one Sample or with TRL's or verl's signature, a list of
    specs to add up, a Reward or its class, a server's address, or a dict or YAML or JSON file whose `type` chooses
    among these. `options` are further keys of the spec, as in
    `load(classifier, label="POSITIVE")` or `load("mine.py:Letters", weight=2)`.
    """
    return reward_builder(spec, Origin(), options)()


def reward_builder(spec: Any, origin: Origin | None = None, options: Mapping[str, Any] | None = None) -> RewardBuilder:
    """Checks a spec, and returns the `RewardBuilder` that builds its reward."""
    origin = (origin or Origin()).deeper()
    options = options or {}
    if isinstance(spec, str | os.PathLike):
        spec = _expand(os.fspath(spec), origin)
    elif hasattr(spec, "config") and hasattr(spec, "state_dict"):
        spec = {"type": "model", "path": spec}
    elif hasattr(spec, "compute") and hasattr(spec, "add_batch"):
        spec = {"type": "metric", "path": spec}
    elif isinstance(spec, list | tuple) and spec and all(str(item).startswith(_SCHEMES) for item in spec):
        spec = {"type": "served", "url": spec}
    elif isinstance(spec, list | tuple) and spec:
        spec = {"type": "sum", "members": spec}  # as TRL's `reward_funcs` is written
    if isinstance(spec, Mapping):
        return _typed_builder({**spec, **options}, origin)
    if not callable(spec):
        raise InputError(f"{spec!r:.60} is neither a function nor a Reward")
    return _plugin_type_builder(spec, options, origin)


def _expand(text: str, origin: Origin) -> Any:
    if text.lstrip().startswith("{"):
        return parse_yaml(text, "the reward spec")
    if text.startswith(_SCHEMES):
        return {"type": "served", "url": text}
    if text.lower().endswith((".yaml", ".yml", ".json")) and not os.path.isdir(origin.locate(text)):
        return {"type": "file", "path": text}
    if text in _VERIFIERS:
        return {"type": text}
    if not os.path.exists(origin.locate(text)):
        if is_python_file(text):
            return {"type": "function", "path": text}
        if re.search(r":[A-Za-z_]\w*$", text) or (text not in SPEC_TYPES.built_in and text in SPEC_TYPES):
            return {"type": text}
    return {"type": "model", "path": text}


def _file_builder(options: dict[str, Any], origin: Origin) -> RewardBuilder:
    if not isinstance(name := options.pop("path", None), str | os.PathLike):
        raise InputError("a reward of type file needs the `path` of a spec.")
    path = Path(origin.locate(os.fspath(name)))
    origin = origin.inside(path)
    content = read_document(path)
    if not (origin.untrusted or origin.is_trusted) and _lies_in_a_model_folder(path):
        is_trusted = options.pop("trust_remote_code", None) is True
        origin = replace(origin, untrusted=None if is_trusted else path, is_trusted=is_trusted)
    try:
        if not isinstance(content, str | dict | list):
            raise InputError("it holds no spec. Write one, such as `type: length`.")
        return reward_builder(content, replace(origin, files=(*origin.files, path.resolve())), options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _lies_in_a_model_folder(file: Path) -> bool:
    # Both paths count: a file of the hub's cache links out of its folder, and a user's link may lead into one.
    for folder in (*Path(os.path.abspath(file)).parents, *file.resolve().parents):
        is_ours_or_an_adapter = any(os.path.exists(folder / name) for name in (MANIFEST, "adapter_config.json"))
        if is_ours_or_an_adapter or (os.path.exists(folder / "config.json") and any(folder.glob("*.safetensors"))):
            return True
    return False


def _refuse_without_trust(kind: str, fields: Mapping[str, Any], origin: Origin) -> None:
    unsafe = [f"a reward of type {kind}"] * (kind in _TYPES_NEEDING_TRUST or kind not in SPEC_TYPES.built_in)
    unsafe += [f"`{name}`" for name in _SETTINGS_NEEDING_TRUST if fields.get(name)]
    if origin.untrusted and unsafe:
        raise InputError(
            f"{unsafe[0]} is not allowed in a spec that lies in a model folder. If you have read it and trust it, "
            f"give '{{type: file, path: {origin.untrusted}, trust_remote_code: true}}'."
        )


def _trained_kind(path: Any, origin: Origin) -> str | None:
    if not isinstance(path, str | os.PathLike):
        return None
    file = Path(origin.locate(os.fspath(path)), MANIFEST)
    if not (file.is_file() and isinstance(manifest := read_yaml(file), dict)):
        return None
    if "self_reward" in manifest:  # a policy may carry one, or a value head
        return "self-reward"
    return "value-head" if "value_head" in manifest else manifest.get("kind")


def _downloaded(fields: dict[str, Any], path: str) -> dict[str, Any]:
    if (copy := local_folder(path, fields.get("revision"))) == path:
        return fields
    options = {key: value for key, value in fields.items() if key != "revision"}
    return {"name": path.rpartition("/")[2], **options, "path": copy}


def _typed_builder(fields: dict[str, Any], origin: Origin) -> RewardBuilder:
    kind = fields.pop("type", "")
    if callable(kind):  # only Python can give an object, so it needs no trust
        return _plugin_type_builder(kind, fields, origin)
    kind = str(kind)
    if kind == "file":
        return _file_builder(fields, origin)
    if ":" not in kind and kind not in SPEC_TYPES:
        raise InputError(
            f"a reward spec needs a `type` out of {', '.join(SPEC_TYPES)}, or your own as file.py:name; "
            f"got {kind!r}.{suggestion(kind, SPEC_TYPES)}"
        )
    _refuse_without_trust(kind, fields, origin)
    if kind not in SPEC_TYPES.built_in:
        return _plugin_type_builder(kind, fields, origin)
    if kind in _TRAINED_HERE and isinstance(fields.get("path"), str):
        fields = _downloaded(fields, origin.locate(fields["path"]))
    if kind == "model" and (trained := _trained_kind(fields.get("path"), origin)) in (*_TRAINED_HERE, *_JUDGES):
        kind = str(trained)
        if kind in _JUDGES:
            fields["model"] = fields.pop("path")
    spec = SPEC_TYPES[kind].parse(fields, f"a reward of type {kind}")
    if kind in _ON_A_SERVER and output_lock.is_dry_run():
        return RewardBuilder(partial(_not_contacted, ", ".join(spec.url)), spec.name, origin.models)
    has_weights = kind in _WITH_WEIGHTS and not fields.get("members")
    weights = str(describe(fields.get("path", kind))) if has_weights else None
    return RewardBuilder(spec.builder(origin), spec.name, origin.models, weights)


def _plugin_type_builder(choice: Any, fields: Mapping[str, Any], origin: Origin) -> RewardBuilder:
    """For a type that is not built in. Resolving it runs a user's code, so trust is checked before this."""
    plugin = SPEC_TYPES.resolve(choice, origin.locate)
    label = choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)
    owner = f"a reward of type {label}"
    if not subclass_of(Spec)(plugin):
        return RewardBuilder(*plugin_builder(plugin, fields, owner), origin.models)
    spec = plugin.parse(fields, owner)
    build = spec.builder(origin)
    # Keyed by the class, as the reward may be another plug-in's, with options of the same names.
    options = {f"{plugin.__qualname__}.{key}": value for key, value in {**fields, "type": plugin}.items()}
    return RewardBuilder(lambda: with_options(build(), options), spec.name, origin.models)


def _not_contacted(url: str) -> Reward:
    if missing := left_out.get():
        missing.servers.append(url)
    return Unloaded(url)

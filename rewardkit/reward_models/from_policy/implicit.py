"""A DPO policy and its reference as a reward: beta * log(policy / reference) (arXiv 2305.18290)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.storage.files import check_version, read_yaml
from rewardkit.core.types import Score
from rewardkit.engine.artifacts.model_folder import model_fingerprint
from rewardkit.engine.artifacts.run_files import RECORD
from rewardkit.engine.artifacts.run_folder import FORMAT_VERSION
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.settings import LONGEST_FOR_REWARDS
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.reward_models.base import ModelReward
from rewardkit.reward_models.from_policy.frozen_policy import FrozenPolicySpec, response_logprobs

USUAL_BETA = 0.1
_NAME_IT = "Name the model that it started from, as `reference`."


class Implicit(ModelReward):
    def __init__(
        self, sources: Sequence[ModelSource], networks: Sequence[Policy], renderer: PolicyRenderer, beta: float
    ) -> None:
        """The policy comes first, and then its reference."""
        super().__init__(sources[0], networks[0], renderer)
        self.reference = sources[1]
        self.networks = networks
        self.beta = beta

    def describe(self) -> dict[str, Any]:
        reference = {"reference": self.reference.name, "reference_revision": self.reference.revision}
        return super().describe() | {"beta": self.beta, **reference}

    def _scores(self, examples: list[Example]) -> list[Score]:
        return [
            Score(self.beta * (policy - reference), parts={"log_prob": policy, "reference_log_prob": reference})
            for policy, reference in zip(*(_logprobs(network, examples) for network in self.networks), strict=True)
        ]


def _logprobs(network: Policy, examples: list[Example]) -> list[float]:
    # In fp32, a sum of thousands of log-probs would lose the small difference that is wanted.
    return network.infer(lambda batch: response_logprobs(network(batch).double(), batch).tolist(), examples)


class ImplicitSpec(FrozenPolicySpec):
    """A policy's implicit reward: beta * (log p(response) - log p_ref(response))."""

    path: Any = Field(description="The trained policy's folder or hub id.")
    reference: Any = Field(
        None, description="The reference model, by default the one that the policy's run started from."
    )
    reference_revision: str | None = Field(
        None, description="The branch, tag or commit of the reference model on the hub."
    )
    beta: float | None = Field(
        None, gt=0, description="The factor on the log-ratio, by default the `beta` of the policy's run if it had one."
    )
    chat_template: bool | None = Field(None, description="Whether to format the text with the chat template.")

    def builder(self, origin: Origin) -> Builder:
        policy = self.source(self.path, origin, self.tokenizer)
        record = _record_of(policy)
        run_settings = record.get("settings", {})
        start = _start_of(policy, record) if self.reference is None else self.reference
        # A start that was given another tokenizer, or was never saved, may have none of its own.
        borrows_tokenizer = self.tokenizer or run_settings.get("tokenizer") or not isinstance(start, str | os.PathLike)
        revision = self.reference_revision or (run_settings.get("revision") if self.reference is None else None)
        reference_spec = self.model_copy(update={"revision": revision})
        reference = reference_spec.source(start, origin, policy.tokenizer if borrows_tokenizer else None)
        if reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise InputError(f"{policy.name} and {reference.name} have different vocabularies. {_NAME_IT}")
        if reference.fingerprint() == policy.fingerprint():
            raise InputError(f"{policy.name} is the same as its reference, so every reward would be 0. {_NAME_IT}")
        if run_settings.get("load_in_4bit"):
            log.warning(f"{policy.name} was trained in 4 bits and its reference is not, so rounding adds noise")
        wanted = self.max_length or policy.manifest.get("max_length")
        max_length = min(source.max_length(wanted, LONGEST_FOR_REWARDS) for source in (policy, reference))
        chat = policy.uses_chat_template(self)
        renderer, _ = (renderer_for(source, max_length, chat) for source in (policy, reference))
        sources = (policy, reference)
        beta = self.beta or run_settings.get("beta") or USUAL_BETA
        return lambda: Implicit(sources, [self.open(source, max_length) for source in sources], renderer, beta)


def _record_of(policy: ModelSource) -> dict[str, Any]:
    """The `run.yaml` of a policy that was trained here, with the run's `folder`; otherwise empty.

    A model that was trained as an implicit reward has the same facts in its manifest.
    """
    if policy.manifest.get("kind") == "implicit":
        start = policy.manifest.get("reference") or {"model": "<an object>"}
        settings = {**start, "beta": policy.manifest.get("beta"), "tokenizer": policy.name}
        fingerprints = {start["model"]: start.get("fingerprint")}
        return {"settings": settings, "model_fingerprints": fingerprints, "folder": Path(policy.name).absolute()}
    if policy.manifest.get("kind") != "policy":
        return {}
    folder = Path(policy.name).absolute()
    while not (folder / RECORD).exists():
        if folder.name not in ("best", "adapter", "checkpoints") and folder.parent.name != "checkpoints":
            return {}
        folder = folder.parent
    check_version(record := read_yaml(folder / RECORD), FORMAT_VERSION, folder / RECORD)
    return record | {"folder": folder}


def _start_of(policy: ModelSource, record: dict[str, Any]) -> str:
    if not record or (name := record["settings"]["model"]).startswith("<"):
        raise InputError(f"{policy.name or 'this model'} does not say where its reference is. {_NAME_IT}")
    path = Path(name).expanduser()
    if (fingerprint := record["model_fingerprints"].get(str(path))) is None:
        return name
    # A relative path was written in the working folder of the run, which most often holds the run too.
    places = [place for place in (path, *(above / path for above in record["folder"].parents)) if place.is_dir()]
    if match := next((place for place in places if model_fingerprint(place) == fingerprint), None):
        return str(match.absolute())
    fault = "has changed since then" if places else "is not there any more"
    raise InputError(f"{policy.name} was trained from {name}, which {fault}. {_NAME_IT}")

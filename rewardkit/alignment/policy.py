"""What the trainers of a policy share."""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from rewardkit.alignment.plugins import BoundFunction, refuse_unread_fields
from rewardkit.alignment.settings import PolicySettings
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.imports import imported
from rewardkit.core.loading.registry import plug_in_classes
from rewardkit.core.types import Content, as_text
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.export import set_stop_ids
from rewardkit.engine.models.loading.language_model import load_language_model, renderer_for
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Algorithm, TrainingSample
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import A, Trainer
from rewardkit.judges.counting import CallCount
from rewardkit.reports.summaries import SummaryRows


class PolicyTrainer(Trainer[A]):
    def __init__(self, setup: Setup, settings: PolicySettings) -> None:
        super().__init__(setup, settings)
        self.algorithm_class = imported(settings.algorithm_class)
        # Now, so that a mistake in a user's function costs no model load.
        self.functions = settings.bind_functions()
        for function in self.functions.values():
            if not function.is_built_in:
                log.info(f"using {function}")
        if not _has_code_of_its_own(type(settings), self.algorithm_class):
            refuse_unread_fields(settings, self.functions.values())
        self.renderer = renderer_for(setup.source, setup.max_length, setup.chat_template)
        self.calls = CallCount(settings.dry_run)
        #: The prompts whose responses the report shows, and the untrained policy's responses to them.
        self.shown_prompts: list[EncodedRow] = []
        self.first_responses: list[Content] = []

    def planned_calls(self) -> dict[str, Any]:
        return self.calls.summary()

    def policy_footprints(self) -> tuple[ModelFootprint, list[ModelFootprint]]:
        """The policy, and its reference if that is a copy."""
        source = self.setup.source
        reference = [ModelFootprint("reference", source, "CausalLM")] if self.settings.holds_reference else []
        return ModelFootprint("policy", source, "CausalLM", trained=True), reference

    def refuse_idle_offloading(self, frozen: Sequence[ModelFootprint]) -> None:
        if self.settings.offload_frozen and not frozen:
            raise InputError("`offload_frozen` has no effect, as this run holds no frozen model. Remove it.")

    def load_policy(self) -> Policy:
        policy = Policy(load_language_model(self.setup.source), self.setup.precision)
        set_stop_ids(policy.model, self.renderer.stop_ids, self.renderer.tokenizer.bos_token_id)
        self.setup.ready("policy", policy)
        return policy

    def function_rows(self) -> SummaryRows:
        """For the report and the model card, whose command does not say which function a run used."""
        return [(role.title(), str(bound)) for role, bound in self.functions.items() if not bound.is_built_in]

    def before_and_after(self, before: Sequence[Content], after: Sequence[Content]) -> dict[str, list[dict[str, Any]]]:
        rows = [
            {
                "Prompt": as_text(prompt.row.prompt, "user"),
                "Before": as_text(old, "assistant"),
                "After": as_text(new, "assistant"),
            }
            for prompt, old, new in zip(self.shown_prompts, before, after, strict=False)
        ]
        return {"Responses before and after": rows}


def _has_code_of_its_own(settings: type[PolicySettings], algorithm: type) -> bool:
    """Whether a plug-in may read its settings in other ways than as a function's arguments."""
    members = (member for base in plug_in_classes(settings) for member in vars(base).values())
    has_methods = any(isinstance(member, FunctionType | property) for member in members)
    return has_methods or not algorithm.__module__.startswith("rewardkit.")


class PolicyAlgorithm(Algorithm[TrainingSample]):
    network: Policy

    def __init__(
        self, policy: Policy, distributed: DistributedContext, settings: Any, functions: Mapping[str, BoundFunction]
    ) -> None:
        super().__init__(policy, distributed)
        self.settings = settings
        self.functions = functions
        self._digests = {role: bound.source_digest for role, bound in functions.items() if not bound.is_built_in}

    def state_dict(self) -> dict[str, Any]:
        return {"functions": self._digests} if self._digests else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Not refused: mending a function that crashed is a good reason to resume.
        if state.get("functions", {}) != self._digests:
            log.warning(
                "the code of the loss or advantage has changed since the checkpoint. Earlier steps had the old one"
            )

"""The spec of a process reward model: one trained here, or a published one."""

import inspect
from typing import Any, Literal

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reward import Reward
from rewardkit.core.steps import BLANK_LINE
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.engine.distributed.placement import Placement, placement_of
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.published import QWEN_PROCESS
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights
from rewardkit.engine.models.networks import Network
from rewardkit.engine.settings import LONGEST_FOR_REWARDS
from rewardkit.judges.steps.values import Aggregate
from rewardkit.reward_models.distance import Distance
from rewardkit.reward_models.process import published
from rewardkit.reward_models.process.layout import Layout, QuestionLayout
from rewardkit.reward_models.process.networks import VerdictClassifier, VerdictWriter
from rewardkit.reward_models.process.reward import ProcessReward
from rewardkit.reward_models.process.settings import Separator
from rewardkit.reward_models.process.verifying import THRESHOLD, step_scorer
from rewardkit.reward_models.spec import RunsAModel

_LAYOUT_OPTIONS = ("step_tag", "good", "bad")


class ProcessSpec(RunsAModel):
    """A process reward model, which scores each step of a response."""

    path: Any = Field(description="The model's folder or hub id.")
    aggregate: Aggregate | None = Field(
        None, description="How the step scores become one value: by default as in training, or else `min`."
    )
    separator: Separator | None = Field(
        None, description="The regular expression that splits steps: by default as in training, or else a blank line."
    )
    format_gate: bool = Field(
        False,
        description="Whether a response scores 0 unless it has one boxed answer and ends with its one `<answer>` "
        "block.",
    )
    rationale_tokens: int | None = Field(
        None, ge=1, description="The most tokens in one step's rationale, by default as in training."
    )
    layout: Literal["qwen", "trl", "math-shepherd", "rlhflow"] | None = Field(
        None, description="The input format of a process reward model that was trained elsewhere."
    )
    step_tag: str | None = Field(
        None, min_length=1, description="The text that marks the end of a step, in place of the layout's own."
    )
    good: str | None = Field(
        None, min_length=1, description="The token that means a correct step, in place of the layout's own."
    )
    bad: str | None = Field(
        None, min_length=1, description="The token that means a wrong step, in place of the layout's own."
    )
    tokenizer: Any = Field(None, description="A tokenizer to use in place of the model's own.")

    def builder(self, origin: Origin) -> Builder:
        source = self.source(self.path, origin, self.tokenizer)
        trained = source.manifest if source.manifest.get("kind") == "process" else {}
        layout, is_generative = self._trained_layout(source) if trained else self._published_layout(source)
        aggregate = self.aggregate or trained.get("aggregate", "min")
        has_final = trained.get("has_final", False)
        if aggregate == "final" and not has_final:
            raise InputError(f"{source.name} has learnt no final verdict. Choose another `aggregate`.")
        if not trained.get("rationale_tokens"):
            self._refuse(["rationale_tokens"], f"as {source.name} writes no rationales")
        rationale_tokens = self.rationale_tokens or trained.get("rationale_tokens")
        max_length = source.max_length(self.max_length or trained.get("max_length"), LONGEST_FOR_REWARDS)
        separator = self.separator or trained.get("separator", BLANK_LINE)
        step_threshold = trained.get("step_threshold", THRESHOLD)

        def build() -> Reward:
            device = device_of(source.device)
            network = _network(source, layout, is_generative, resolve_precision(self.precision, device))
            network.requires_grad_(False).budget_override = self.micro_batch_tokens
            # Processes generate different numbers of tokens, so a model with rationales cannot be sharded.
            placement = Placement(device) if rationale_tokens else placement_of(source)
            placement.checked(network, max_length, source.is_decoder)
            scorer = step_scorer(network, layout, max_length, rationale_tokens)
            scorer.distance = Distance.stored(source.name, trained)
            return ProcessReward(scorer, aggregate, separator, self.format_gate, has_final, step_threshold)

        return build

    def _trained_layout(self, source: ModelSource) -> tuple[Layout, bool]:
        self._refuse(["layout", *_LAYOUT_OPTIONS], "on a model that train-rm trained")
        is_generative = source.manifest["head"] == "generative"
        return QuestionLayout(source, source.uses_chat_template(self), is_generative), is_generative

    def _published_layout(self, source: ModelSource) -> tuple[Layout, bool]:
        is_qwen = QWEN_PROCESS in source.architectures
        is_classifier = is_qwen or any(name.endswith("ForTokenClassification") for name in source.architectures)
        name = self.layout or ("qwen" if is_qwen else "trl" if is_classifier else None)
        if name is None or source.is_classifier or is_classifier != (name in published.CLASSIFIER_LAYOUTS):
            raise InputError(
                f"say how {source.name or 'the model'} marks steps: `layout` is qwen or "
                "trl for a token classifier, and math-shepherd or rlhflow for a language model. If it is not a process "
                "reward model, train one from it with train-rm --kind process."
            )
        if is_classifier and not is_qwen and source.config.num_labels != 2:
            raise InputError(
                f"{source.name} has {source.config.num_labels} labels. Give a model with two: wrong, right."
            )
        parameters = inspect.signature(layout := published.LAYOUTS[name]).parameters
        self._refuse([option for option in _LAYOUT_OPTIONS if option not in parameters], f"in the layout {name}")
        return layout(source, **self.model_dump(include=set(_LAYOUT_OPTIONS), exclude_none=True)), not is_classifier

    def _refuse(self, names: list[str], why: str) -> None:
        try:
            self.refuse_unused(names, why)
        except ValueError as error:
            raise InputError(str(error)) from None


def _network(source: ModelSource, layout: Layout, is_generative: bool, precision: str) -> Network:
    if is_generative:
        return VerdictWriter(load_language_model(source), precision, layout.outputs)
    model, fresh = source.load("TokenClassification")
    if QWEN_PROCESS in source.architectures:
        model = published.with_qwen_head(model, source)
        fresh = [name for name in fresh if not name.startswith("score.")]
    refuse_missing_weights(source, fresh, "Train a process model from it with train-rm --kind process.")
    return VerdictClassifier(model, precision)

"""The spec of a reward that is a model."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin, Spec, reward_builder
from rewardkit.engine.model_settings import LoadingSettings
from rewardkit.engine.settings import SHORTEST_LIMIT, Precision
from rewardkit.engine.templates.settings import BUNDLED, TemplateSettings

if TYPE_CHECKING:
    from rewardkit.engine.models.loading.source import ModelSource


class RunsAModel(LoadingSettings, TemplateSettings, Spec):
    max_length: int | None = Field(
        None, ge=SHORTEST_LIMIT, description="The most tokens that the model reads of a prompt and its response."
    )
    precision: Precision = Field("auto", description="The floating-point precision in which the model runs.")
    micro_batch_tokens: int | None = Field(None, ge=1, description="The token budget of one forward pass.")
    trust_remote_code: bool = Field(False, description="Whether to run Python code that comes with the model.")

    def source(self, model: Any, origin: Origin, tokenizer: Any = None) -> "ModelSource":
        from rewardkit.engine.distributed.context import device_of
        from rewardkit.engine.models.loading.source import ModelSource

        device_of(self.device)  # so that an absent one costs no model load
        model, tokenizer = (origin.locate(name) if isinstance(name, str) else name for name in (model, tokenizer))
        origin.models.append(
            source := ModelSource(model, tokenizer, self.trust_remote_code, self.revision, self.device)
        )
        file = self.chat_template_file
        located = file if file is None or file in BUNDLED else origin.locate(file)
        source.use_template(self.model_copy(update={"chat_template_file": located}))
        return source


class ModelSpec(RunsAModel):
    """A reward model that scores a response with a classification or regression head."""

    path: Any = Field(description="The model's folder or hub id.")
    tokenizer: Any = Field(None, description="A tokenizer to use in place of the model's own.")
    label: str | int | None = Field(
        None, description="The name or index of the output to use, if the model has several."
    )
    weights: dict[str | int, float] | None = Field(
        None, min_length=1, description="A weight for each output, by name or index, for a weighted sum of them."
    )
    input: Literal["pair", "joined", "response"] | None = Field(
        None,
        description="What an encoder reads: prompt and response as two segments, as one text, or the response alone.",
    )
    chat_template: bool | None = Field(None, description="Whether to format the text with the chat template.")
    normalize_reward: bool | None = Field(
        None, description="Whether to normalise an OpenRLHF model's score by its stored mean and standard deviation."
    )

    @model_validator(mode="after")
    def _one_way_to_read_the_head(self) -> Self:
        if self.weights is not None:
            self.refuse_unused(["label"], "beside `weights`")
        return self

    @property
    def names_outputs(self) -> bool:
        return self.weights is not None or self.label is not None

    def builder(self, origin: Origin) -> Builder:
        from rewardkit.reward_models.classifier import ClassifierBuilder, plugin_kind
        from rewardkit.reward_models.published.reward import PublishedBuilder

        source = self.open(origin)
        if (kind := plugin_kind(source)) and self.trust_remote_code:
            options = {name: getattr(self, name) for name in self.model_fields_set - {"name", "trust_remote_code"}}
            return reward_builder({**options, "type": kind, "path": source.name}, origin)
        return PublishedBuilder(source, self) if source.published and not kind else ClassifierBuilder(source, self)

    def open(self, origin: Origin) -> "ModelSource":
        from rewardkit.engine.models.loading.published import Published

        source = self.source(self.path, origin, self.tokenizer)
        if self.normalize_reward is not None and source.published is not Published.OPENRLHF:
            raise InputError(
                f"`normalize_reward` is for OpenRLHF's checkpoints, and {source.name} is not one. Remove it."
            )
        return source

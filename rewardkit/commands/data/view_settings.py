"""The settings of `data check` and `data preview`, which read data as a model in training would."""

from datetime import date
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.alignment.offline.settings import SftSettings
from rewardkit.core.settings import with_default
from rewardkit.engine.settings import TrainSettings, TruncationSettings
from rewardkit.engine.templates.settings import TemplateSettings
from rewardkit.preference.settings import DataSettings
from rewardkit.reward_models.settings import BradleyTerrySettings

View = Literal["policy", "reward"]
VIEW_HELP = "Read rows as align does (policy) or as train-rm does (reward)."


class ViewSettings(TemplateSettings, DataSettings):
    model: Any = Field(
        description="The model whose tokenizer and chat template are used: a folder or a hub id. No weights are loaded."
    )
    view: View | None = Field(None, description=f"{VIEW_HELP} By default policy, if the model writes text.")
    revision: str | None = with_default(TrainSettings, "revision", None)
    tokenizer: Any = with_default(TrainSettings, "tokenizer", None)
    max_length: int | None = with_default(TrainSettings, "max_length", None)
    chat_template: bool = with_default(TrainSettings, "chat_template", True)
    template_date: date | None = with_default(TrainSettings, "template_date", None)
    trust_remote_code: bool = with_default(TrainSettings, "trust_remote_code", False)
    show_reasoning: bool = with_default(BradleyTerrySettings, "show_reasoning", False)
    input: Literal["pair", "joined", "response"] | None = with_default(BradleyTerrySettings, "input", None)


class CheckSettings(ViewSettings):
    model: Any = Field(None, description="Count this model's tokens instead of words. No weights are loaded.")
    view: View = Field("reward", description=VIEW_HELP)

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.model is None:
            unused = ViewSettings.model_fields.keys() - DataSettings.model_fields.keys() - {"max_length"}
            self.refuse_unused(sorted(unused), "without `model`")
        return self


class PreviewSettings(TruncationSettings, ViewSettings):
    rows: int = Field(3, ge=1, description="How many rows to display. In Python, `items` has them all.")
    all_turns: bool = Field(False, description="Show each row's best dialogue as `align sft --all-turns` learns it.")
    whole_text: bool = with_default(SftSettings, "whole_text", False)
    prompt_loss: bool = with_default(SftSettings, "prompt_loss", False)
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="For a row with only a prompt, the tokens reserved for its response. By default as in align.",
    )

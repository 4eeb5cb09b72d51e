"""The settings that choose a chat template and its variables. Free of torch, for the sake of `--help`."""

from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.settings import PathText, Settings
from rewardkit.core.storage.documents import parse_yaml
from rewardkit.engine.templates.options import template_kwargs

TEMPLATE_SETTINGS = ("chat_template_file", "chat_template_kwargs")
#: Each rewrites the messages for the model's own template, so it needs no new tokens and serves any model.
BUNDLED = {"tools": ("tools",), "reasoning": ("reasoning", "tools")}


class TemplateSettings(Settings):
    chat_template_file: PathText | None = Field(
        None,
        description="A Jinja file, or Jinja text, to use as the chat template. `tools` adds tools to the model's own, "
        "and `reasoning` adds both tools and reasoning.",
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Variables for the chat template, as in '{enable_thinking: false}'. A column overrides them."
    )

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _as_a_mapping(cls, value: Any) -> Any:
        parsed = parse_yaml(value, "`chat_template_kwargs`") if isinstance(value, str) else value
        return None if parsed is None else template_kwargs(parsed)

    @model_validator(mode="after")
    def _a_template_is_in_use(self) -> Self:
        if getattr(self, "chat_template", None) is False:
            self.refuse_unused(TEMPLATE_SETTINGS, "without a chat template")
        return self


def chosen_template(name: str, model_template: str | None) -> str:
    """The template that `chat_template_file` names."""
    if "{{" in name:
        return name
    if name not in BUNDLED:
        try:
            return Path(name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            cure = f"Give a Jinja file in UTF-8, or one of: {', '.join(BUNDLED)}."
            raise InputError(f"cannot read the chat template {name} ({error}). {cure}") from error
    if model_template is None:
        raise InputError(f"`{name}` extends a model's own chat template, and this one has none. Give a Jinja file.")
    preludes = (files(__package__).joinpath(f"{part}.jinja").read_text(encoding="utf-8") for part in BUNDLED[name])
    return "".join(prelude for prelude in preludes if prelude not in model_template) + model_template

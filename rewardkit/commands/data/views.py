"""The renderer that a new run of `align` or `train-rm` would make, without its weights."""

from datetime import date

from rewardkit.commands.data.view_settings import View, ViewSettings
from rewardkit.core.errors import InputError
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.templates.options import TemplateOptions
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.heads import choose_pad_token

_ONLY_FOR = {"show_reasoning": "reward", "input": "reward", "all_turns": "policy", "max_new_tokens": "policy"}


def open_view(settings: ViewSettings) -> tuple[View, ModelSource, Renderer]:
    source = ModelSource.of(settings)
    view = settings.view or ("policy" if source.is_decoder and not source.is_classifier else "reward")
    for name, owner in _ONLY_FOR.items():
        if owner != view and getattr(settings, name, None):
            raise InputError(f"`{name}` has no effect on the {view} view. Remove it, or give --view {owner}.")
    source.use_template(settings)
    show_reasoning = settings.show_reasoning if view == "reward" else None
    today = settings.template_date or date.today()
    source.template_options = TemplateOptions(source.template_options.kwargs, today, show_reasoning)
    max_length = source.max_length(settings.max_length)
    chat_template = source.uses_chat_template(settings)
    if view == "policy":
        return view, source, renderer_for(source, max_length, chat_template)
    if source.is_decoder:
        choose_pad_token(source, chat_template)
    return view, source, classifier_renderer(source, max_length, chat_template, settings.input)

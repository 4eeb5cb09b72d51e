"""The tokens that each published model's authors give it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content, as_text
from rewardkit.engine.models.loading.published import Published
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.templates.options import TemplateOptions
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.engine.tokens.rendering import DecoderRenderer, Meta, Renderer, ScorerRenderer

# Jinja drops the newline after the opening tag.
_ENDING_IN_EOS = """{% set rendered %}
TEMPLATE{% endset %}
{% if add_generation_prompt %}{{ rendered }}{% else %}
{% set text = rendered.rstrip("\\n") %}
{{ text if text.endswith(eos_token) else text + " " + eos_token }}{% endif %}"""


def published_renderer(source: ModelSource, max_length: int, chat_template: bool) -> Renderer:
    tokenizer = copy.deepcopy(source.tokenizer)
    if source.published is Published.OPENRLHF or (chat_template and tokenizer.chat_template):
        tokenizer.add_bos_token = False  # the authors add no token that their text does not spell out
    options = source.template_options
    if source.published is Published.OPENRLHF:
        return EndsInEos(tokenizer, max_length, chat_template, options)
    if source.published is Published.TWO_LAYERS:
        return ScorerRenderer(tokenizer, max_length, chat_template, source.config.pad_token_id, options)
    if (reward_token := getattr(source.config, "reward_token_id", None)) is not None:
        return EndsInRewardToken(tokenizer, max_length, chat_template, reward_token, options)
    return DecoderRenderer(tokenizer, max_length, chat_template, options)


class EndsInEos(DecoderRenderer):
    """OpenRLHF strips a text's final newlines, and adds a space and EOS unless it then ends in EOS."""

    def __init__(self, tokenizer: Any, max_length: int, chat_template: bool, options: TemplateOptions) -> None:
        if tokenizer.eos_token is None:
            raise InputError("OpenRLHF's models are read at the end-of-text token. Set the tokenizer's eos_token.")
        templates = tokenizer.chat_template
        if isinstance(templates, dict):
            tokenizer.chat_template = {
                name: _ENDING_IN_EOS.replace("TEMPLATE", text) for name, text in templates.items()
            }
        elif templates:
            tokenizer.chat_template = _ENDING_IN_EOS.replace("TEMPLATE", templates)
        super().__init__(tokenizer, max_length, chat_template, options)
        self.closing = _ending_in(self.closing, tokenizer.eos_token_id)

    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        if self.chat:
            return super().render(prompt, responses, meta)
        texts = [as_text(response, "assistant").rstrip("\n") for response in responses]
        if isinstance(prompt, str) and not any(texts):
            prompt = prompt.rstrip("\n")
        eos = self.tokenizer.eos_token
        return super().render(prompt, [text if text.endswith(eos) else f"{text} {eos}" for text in texts], meta)


class EndsInRewardToken(DecoderRenderer):
    """For a model whose config names the token at which it was trained to score, as InternLM2's does."""

    def __init__(
        self, tokenizer: Any, max_length: int, chat_template: bool, reward_token: int, options: TemplateOptions
    ) -> None:
        super().__init__(tokenizer, max_length, chat_template, options)
        self.reward_token = reward_token
        self.closing = _ending_in(self.closing, reward_token)

    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        example = super().render(prompt, responses, meta)
        return replace(example, responses=[_ending_in(ids, self.reward_token) for ids in example.responses])


def _ending_in(ids: Ids, token: int) -> Ids:
    return ids if ids[-1:] == [token] else [*ids, token]

"""Token ids as TRL makes them: a conversation is rendered once, and all that follows its prompt is learnt."""

from collections.abc import Sequence
from dataclasses import replace

from rewardkit.core.types import Content
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.rendering import DecoderRenderer, Meta


class WholeTextRenderer(PolicyRenderer):
    """So a response includes what a policy never samples: a tool's result, or the newline after its stop token."""

    def __init__(self, renderer: PolicyRenderer, learns_prompt: bool = False) -> None:
        super().__init__(renderer.tokenizer, renderer.max_length, renderer.chat, renderer.stop_ids, renderer.options)
        self.learns_prompt = learns_prompt

    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        if not responses:
            return super().render(prompt, responses, meta)
        if self.chat:
            example = DecoderRenderer.render(self, prompt, responses, meta)
        else:
            example = super().render(prompt, responses, meta)
        if (
            self.learns_prompt
            and prompt == ""
            and not self.chat
            and not self.opening
            and len(responses) == 1 < len(example.responses[0])
        ):
            [text] = example.responses  # with no start token, its first token is all that the model has to go on
            return replace(example, prompt=text[:1], responses=[text[1:]])
        example = replace(example, prompt=example.prompt or self._start())
        return with_prompt_in_responses(example) if self.learns_prompt else example

    def after_prefix(self, prefix: str, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        example = super().after_prefix(prefix, prompt, responses, meta)
        return with_prompt_in_responses(example) if self.learns_prompt and responses else example


def with_prompt_in_responses(example: Example) -> Example:
    """Every token but the first, which nothing predicts, is then under the loss."""
    responses = [example.prompt[1:] + response for response in example.responses]
    return replace(example, prompt=example.prompt[:1], responses=responses)

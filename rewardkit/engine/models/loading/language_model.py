"""Opening a causal language model."""

from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights
from rewardkit.engine.settings import NEW_TOKENS, NEW_TOKENS_IN_A_CHAT, NEW_TOKENS_WITH_REASONING
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer


def renderer_for(source: ModelSource, max_length: int, chat_template: bool) -> PolicyRenderer:
    if not source.is_decoder or source.is_classifier:
        raise InputError(f"{source.name} does not write text. Give a causal language model as `model`.")
    return PolicyRenderer(source.tokenizer, max_length, chat_template, source.stop_ids(), source.template_options)


def default_max_new_tokens(renderer: PolicyRenderer) -> int:
    """The default `max_new_tokens`. It is low without a chat template, as a continuation has no natural end."""
    limit = NEW_TOKENS_WITH_REASONING if renderer.reasons else NEW_TOKENS_IN_A_CHAT if renderer.chat else NEW_TOKENS
    return min(limit, renderer.max_length // 2)


def check_room(new_tokens: int, max_length: int) -> None:
    if new_tokens > max_length - 2:
        raise InputError(
            f"`max_new_tokens` ({new_tokens}) leaves no room for a prompt in max_length ({max_length}). Lower it."
        )


def load_language_model(source: ModelSource) -> Any:
    model, fresh = source.load("CausalLM")
    refuse_missing_weights(source, fresh, "Give a causal language model.")
    return model

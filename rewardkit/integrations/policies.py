"""Using another trainer's policy to tell whether a response finished, and where its reasoning ends."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.types import Sample, as_messages, is_one_turn
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer


class ForeignPolicy:
    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], template_kwargs: Mapping[str, Any]) -> None:
        """`stop_ids` are all the tokens at which the trainer stops sampling."""
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.template_kwargs = template_kwargs
        self.renderer = PolicyRenderer(tokenizer, sys.maxsize, True, list(stop_ids))

    @classmethod
    def named(cls, model: Any, template_kwargs: Mapping[str, Any]) -> Self:
        source = ModelSource(model)
        return cls(source.tokenizer, source.stop_ids(), template_kwargs)

    @classmethod
    def of_trl(cls, trainer: Any) -> Self:
        """TRL takes a response for finished if it ends in an end-of-text or padding token."""
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        stop_ids = [*getattr(trainer, "eos_token_ids", [tokenizer.eos_token_id]), tokenizer.pad_token_id]
        kwargs = getattr(trainer, "chat_template_kwargs", None) or {}
        return cls(tokenizer, [token for token in stop_ids if token is not None], kwargs)

    def from_ids(self, sample: Sample, ids: list[int]) -> Sample:
        """The sample with `finished` and `parsed`, from ids, which hold the control tokens that TRL's text lacks."""
        sample = replace(sample, finished=bool(ids) and ids[-1] in self.stop_ids)
        if not is_one_turn(sample.response) or as_messages(sample.response, "assistant")[0].get("tool_calls"):
            return sample  # the trainer has parsed it
        prompt_ids = self._prompt_ids(sample, is_rendered=isinstance(sample.prompt, str))
        text = self.renderer.decode(sample.prompt, prompt_ids, ids)
        return replace(sample, parsed=self.renderer.parse(prompt_ids, text))

    def from_text(self, sample: Sample) -> Sample:
        prompt_ids = self._prompt_ids(sample, is_rendered=not self.renderer.chat)
        return replace(sample, parsed=self.renderer.parse(prompt_ids, sample.response_text))

    def _prompt_ids(self, sample: Sample, is_rendered: bool) -> list[int]:
        if is_rendered:
            return self.tokenizer.encode(sample.prompt_text, add_special_tokens=False)
        if not self.renderer.chat or self.renderer.template.reasoning_format is None:
            return []
        messages = as_messages(sample.prompt, "user")
        try:
            prompt = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **self.template_kwargs
            )
        except Exception as error:
            raise InputError(f"the policy's chat template refuses this prompt ({first_line(error)}).") from error
        return self.tokenizer.encode(prompt, add_special_tokens=False)

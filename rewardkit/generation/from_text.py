"""A model whose weights we load, behind the text interface of a hosted one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext, device_of, resolve_precision
from rewardkit.engine.distributed.placement import open_for_sampling
from rewardkit.engine.models.loading.language_model import check_room, renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.settings import LONGEST_FOR_REWARDS, NEW_TOKENS_WITH_REASONING, Precision
from rewardkit.engine.templates.options import KWARGS
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.generation.backends import Backend
from rewardkit.generation.forced_continuation import generate_with_continuations
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.generation.settings import ChatSettings


class FromText(Generator):
    """Renders each request's `content`, samples, and decodes the response into `text`.

    A prompt is never truncated: one that does not fit fails.
    """

    def __init__(self, generator: Generator, renderer: PolicyRenderer, reasoning_tokens: int = 0) -> None:
        """A response may exceed `max_new_tokens`, up to `reasoning_tokens`, if its prompt leaves room for that."""
        self.generator = generator
        self.renderer = renderer
        self.reasoning_tokens = reasoning_tokens

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        max_prompt_tokens = self.renderer.max_length - sampling.max_new_tokens
        groups: dict[int, list[Completion]] = {}
        by_limit: dict[int, dict[int, Request]] = {}
        for index, unrendered in enumerate(requests):
            prompt = self.renderer.render(unrendered.content, [], {KWARGS: unrendered.template_kwargs}).prompt
            request = replace(unrendered, prompt=prompt)
            if len(prompt) > max_prompt_tokens:
                groups[index] = [_too_long(request, max_prompt_tokens)] * request.count
            else:
                limit = max(sampling.max_new_tokens, min(self.reasoning_tokens, self.renderer.max_length - len(prompt)))
                by_limit.setdefault(limit, {})[index] = request
        for limit, batch in by_limit.items():
            limited = replace(sampling, max_new_tokens=limit)
            sampled = generate_with_continuations(self.generator, self.renderer, list(batch.values()), limited)
            for (index, request), group in zip(batch.items(), sampled, strict=True):
                groups[index] = [replace(self._as_text(request, completion), limit=limit) for completion in group]
        return [groups[index] for index in range(len(requests))]

    def close(self) -> None:
        self.generator.close()

    def _as_text(self, request: Request, completion: Completion) -> Completion:
        def token_text(context: list[int], id: int) -> str:
            # Decoded without the token before it, a token may lose its leading space.
            decode = self.renderer.tokenizer.decode
            return decode([*context, id]).removeprefix(decode(context))

        text = self.renderer.decode(request.content, request.prompt, completion.ids)
        if parsed := self.renderer.parse(request.prompt, text):
            # A cache keeps only the text, so the reasoning must be marked in it.
            text = parsed.answer if parsed.reasoning is None else parsed.tagged
        contexts = [completion.ids[max(0, n - 1) : n] for n in range(len(completion.alternatives))]
        return replace(
            completion,
            text=text,
            pieces=list(map(token_text, contexts, completion.ids)),
            alternatives=[
                [(token_text(context, id), logprob) for id, logprob in top_tokens]
                for context, top_tokens in zip(contexts, completion.alternatives, strict=True)
            ],
        )


def _too_long(request: Request, max_prompt_tokens: int) -> Completion:
    failure = f"the prompt has {len(request.prompt)} tokens, and max_length leaves {max_prompt_tokens}"
    return Completion(failure=failure, content_fault=True)


class TextModel:
    """A model that has passed every check that needs no weights. `open` loads it as a generator of text."""

    def __init__(
        self,
        settings: ChatSettings,
        model: Any,
        new_tokens: int,
        *,
        tokenizer: Any,
        max_length: int | None,
        precision: Precision,
        trust_remote_code: bool,
        revision: str | None = None,
        device: str | None = None,
    ) -> None:
        self.source = ModelSource(model, tokenizer, trust_remote_code, revision, device)
        distributed = DistributedContext()
        if distributed.size > 1 and settings.vllm_tensor_parallel > 1:
            raise InputError("several processes cannot share a judge's engine. Serve the judge, and give `base_url`.")
        self.source.use_template(settings)
        chat_template = self.source.uses_chat_template(settings)
        may_reason = chat_template and self.source.declares_reasoning
        max_length = self.source.max_length(max_length, None if may_reason else LONGEST_FOR_REWARDS)
        may_grow = may_reason and "max_new_tokens" not in settings.model_fields_set
        self.reasoning_tokens = min(NEW_TOKENS_WITH_REASONING, max_length // 2) if may_grow else 0
        self.has_template_file = settings.chat_template_file is not None
        check_room(new_tokens, max_length)
        self.renderer = renderer_for(self.source, max_length, chat_template)
        self.precision = resolve_precision(precision, device_of(device))
        self.backend = Backend(settings, self.source, max_length, distributed)

    def identity(self) -> dict[str, Any]:
        """The model's part of a cache key. It changes whenever the responses could."""
        controls = {
            "template": self.has_template_file and self.renderer.template.source,
            KWARGS: dict(self.source.template_options.kwargs),
        }
        return {
            **{name: value for name, value in controls.items() if value},
            "weights": self.source.fingerprint(),
            "rendering": self.renderer.render("A question?", [], {}).prompt,
            "precision": self.precision,
            "generator": self.backend.settings.generator,
        }

    def open(self) -> Generator:
        is_local = self.backend.settings.generator == "local"
        policy = open_for_sampling(self.source, self.precision, self.renderer.max_length) if is_local else None
        generator = self.backend.open(self.renderer.stop_ids, self.precision, policy)
        return FromText(generator, self.renderer, self.reasoning_tokens)

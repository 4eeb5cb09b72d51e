"""Chat completions from an OpenAI-compatible server, adapting to the parameters that it refuses."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rewardkit.core import event_loop
from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import GenerationError, Unavailable
from rewardkit.core.types import as_messages
from rewardkit.engine.templates.options import KWARGS
from rewardkit.generation.generator import Completion, Request, Sampling
from rewardkit.generation.hosted import chat_answers
from rewardkit.generation.hosted.endpoint import Endpoint, Refused
from rewardkit.generation.hosted.keys import is_openai, key_for
from rewardkit.generation.hosted.remote import BAD_REQUEST_STATUSES, RemoteGenerator
from rewardkit.generation.settings import ChatSettings

#: A job stops when this many requests in a row have failed, and so have all that were in flight with them.
MAX_CONSECUTIVE_FAILURES = 32
#: The token limit of a model that reasons, unless the user has set one, and the seconds that so many may take.
REASONING_TOKENS = 16384
REASONING_TIMEOUT = 600.0
_LISTING_TIMEOUT = 5.0

#: Parameters that can be left out if the server refuses them, and what follows from that.
_OPTIONAL = {
    "seed": "samples may differ between runs",
    "temperature": "the model samples at its own temperature",
    "response_format": "only the prompt asks for JSON",
}
_OTHER_LIMIT_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_TOO_MANY_TOKENS = re.compile(r"context|too (large|long|many|big)|exceed|at most|maximum|less than|range", re.I)
_MODERATION = re.compile(r"moderat|flagged|content.?(policy|filter)|guardrail|safety|blocked|refusal", re.I)


class ChatGenerator(RemoteGenerator):
    """Samples from a hosted model. The server renders the prompt and gives no token ids, so this cannot train.

    A request that fails by itself gives a `Completion` with a `failure`. A fault that every request meets is raised.
    """

    def __init__(self, model: str, settings: ChatSettings) -> None:
        url = settings.base_url or ""
        self.model = model
        self.extra_body = dict(settings.extra_body or {})
        self.template_kwargs = (self.extra_body.get(KWARGS) or {}) | (settings.chat_template_kwargs or {})
        self.endpoint = Endpoint(
            re.sub(r"/chat/completions(?=\?|$)", "", url),  # Azure's portal shows the whole path
            key_for(url, settings.api_key_env),
            timeout=settings.request_timeout,
            concurrency=settings.concurrency,
            retries=settings.retries,
            status_of=chat_answers.status_of,
        )
        explicit = settings.model_fields_set
        #: A server has defaults of its own, so a filter that the user has turned off is sent too.
        self._turned_off = {name: value for name, value in {"top_p": 1.0, "top_k": 0}.items() if name in explicit}
        self._sends_limit = "max_completion_tokens" not in self.extra_body and not self.extra_body.get("max_tokens")
        self._may_grow = self._sends_limit and "max_new_tokens" not in explicit
        self._reasoning_options = {} if "request_timeout" in explicit else {"timeout": REASONING_TIMEOUT}
        # Only OpenAI's newer models refuse `max_tokens`, while several servers silently ignore the other name.
        self._limit_name = (
            "max_completion_tokens" if is_openai(url) or "max_tokens" in self.extra_body else "max_tokens"
        )
        self._refused: set[str] = set()
        self._has_grown = False
        self._has_answered = False
        self._failures: list[tuple[Request, Completion]] = []  # since the last response
        self._warn_once = WarnOnce()

    def served_models(self) -> list[str] | None:
        try:
            listing = event_loop.run(self.endpoint.get("/models", max_retries=0, timeout=_LISTING_TIMEOUT))
            return [str(model["id"]) for model in listing["data"]] or None
        except (GenerationError, KeyError, TypeError):
            return None

    def _may_send(self, in_flight: int, concurrency: int) -> bool:
        if self.is_budgeted and self._may_grow and not self._has_answered and not self._failures:
            return False  # if the model reasons, every request sent before that is known is paid for twice
        # Refusals come back sooner than responses, so a run of them counts only once the rest have come back.
        return in_flight < concurrency and in_flight + len(self._failures) < max(concurrency, MAX_CONSECUTIVE_FAILURES)

    def _check_progress(self, sampling: Sampling) -> None:
        if len(self._failures) < MAX_CONSECUTIVE_FAILURES:
            return
        failures = self._failures
        self._failures = []
        request, last = failures[-1]
        if last.content_fault:
            # Are these rows to blame, or is everything refused? The same request with harmless text tells which.
            messages = [message | {"content": "Say OK."} for message in as_messages(request.content, "user")]
            probe = replace(request, content=messages)
            if self.before_extra_call:
                self.before_extra_call()
            if not event_loop.run(self._attempt(probe, 0, sampling)).content_fault:
                return
        raise GenerationError(f"{len(failures)} requests in a row failed: {last.failure}")

    async def _sample(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        completion = await self._attempt(request, seed, sampling)
        self._failures = [*self._failures, (request, completion)] if completion.failure else []
        return completion

    async def _attempt(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        """One response. An error that concerns only this request becomes its `failure`."""
        try:
            return await self._with_reasoning_limit(request, seed, sampling)
        except Unavailable as error:
            return Completion(failure=str(error))
        except Refused as error:
            # Otherwise a 403 says that this key may not use this model.
            is_moderated = error.status == 403 and (self._has_answered or _MODERATION.search(str(error.body)))
            if error.status not in BAD_REQUEST_STATUSES and not is_moderated:
                raise
            return Completion(failure=str(error), content_fault=True)

    async def _with_reasoning_limit(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        """One response, asked for again with a higher limit if reasoning used up the default one."""
        had_grown = self._has_grown
        completion, has_reasoned = await self._request(request, seed, sampling, had_grown)
        if has_reasoned and self._may_grow:
            self._has_grown = True
            self._warn_once(
                f"{self.model} reasons, so it may write {REASONING_TOKENS:,} tokens. `max_new_tokens` limits that."
            )
            if not had_grown and not completion.finished:
                if self.before_extra_call:
                    self.before_extra_call()
                paid_input, paid_output = completion.usage or (0, 0)
                completion, _ = await self._request(request, seed, sampling, is_reasoning=True)
                if usage := completion.usage:
                    completion = replace(completion, usage=(paid_input + usage[0], paid_output + usage[1]))
        if has_reasoned and not completion.finished and not completion.failure:
            self._warn_once(f"{self.model} used up its tokens on reasoning, and was truncated. Raise `max_new_tokens`.")
        return completion

    async def _request(
        self, request: Request, seed: int, sampling: Sampling, is_reasoning: bool
    ) -> tuple[Completion, bool]:
        """The completion, and whether the model reasoned.

        A request that is refused for one of its parameters is changed and sent again. The change holds for later
        requests only once the server has accepted it.
        """
        limit = max(sampling.max_new_tokens, REASONING_TOKENS if is_reasoning else 0)
        limit_name = first_limit_name = self._limit_name
        omitted = set(self._refused)
        options = self._reasoning_options if is_reasoning else {}
        while True:
            body = self._body(request, seed, sampling, {limit_name: limit} if self._sends_limit else {})
            body = {name: value for name, value in body.items() if name not in omitted}
            try:
                answer = await self.endpoint.post("/chat/completions", body, **options)
                break
            except Refused as error:
                if error.status not in (400, 422):
                    raise
                error_text = _error_text(error.body)
                mentioned = [name for name in body if re.search(rf"\b{re.escape(name)}\b", error_text)]
                if sampling.alternatives and "logprob" in error_text.lower():
                    raise GenerationError(f"{error} `weighted` needs log-probs. Turn that off.") from None
                if KWARGS in mentioned:
                    raise GenerationError(
                        f"{error} This server takes no `{KWARGS}`. Remove them, or leave the data's out with "
                        f"`extra_body: {{{KWARGS}: null}}`."
                    ) from None
                if optional := [name for name in mentioned if name in _OPTIONAL and name not in self.extra_body]:
                    omitted.update(optional)
                elif _TOO_MANY_TOKENS.search(error_text):
                    if limit == sampling.max_new_tokens:
                        raise
                    limit = max(limit // 2, sampling.max_new_tokens)
                elif self._sends_limit and limit_name in mentioned and limit_name == first_limit_name:
                    limit_name = _OTHER_LIMIT_NAME[limit_name]
                else:
                    raise
        self._has_answered = True
        for name in sorted(omitted - self._refused):
            self._refused.add(name)
            self._warn_once(f"the server refuses `{name}` for {self.model}. It is left out, so {_OPTIONAL[name]}.")
        if limit_name != first_limit_name:
            self._limit_name = limit_name
            self._warn_once(
                f"the server refuses `{first_limit_name}` for {self.model}. `{limit_name}` is sent instead."
            )
        completion, has_reasoned = chat_answers.parse(answer)
        return replace(completion, limit=body.get("max_tokens") or body.get("max_completion_tokens")), has_reasoned

    def _body(self, request: Request, seed: int, sampling: Sampling, limit: Mapping[str, int]) -> dict[str, Any]:
        body = {
            "model": self.model,
            "messages": as_messages(request.content, "user"),
            "temperature": sampling.temperature,
            "seed": seed if sampling.temperature else None,
            "top_p": sampling.top_p if sampling.top_p < 1 else self._turned_off.get("top_p"),
            "top_k": sampling.top_k or self._turned_off.get("top_k"),
            "stop": list(sampling.stop.strings) or None,
            "tools": request.tools or None,
            **limit,
        }
        if sampling.alternatives:
            body |= {"logprobs": True, "top_logprobs": sampling.alternatives}
        if request.schema:
            json_schema = {"name": "answer", "strict": True, "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        body |= self.extra_body
        if self.extra_body.get(KWARGS, {}) is not None:  # a null there takes the field out
            body[KWARGS] = {**self.template_kwargs, **(request.template_kwargs or {})} or None
        return {name: value for name, value in body.items() if value is not None}


def _error_text(error: Any) -> str:
    """The text of an error's body, whatever its shape, without the `input` that a validator quotes back."""
    if isinstance(error, dict):
        return _error_text([value for name, value in error.items() if name != "input"])
    return " ".join(map(_error_text, error)) if isinstance(error, list) else str(error)

"""An OpenAI-compatible endpoint on loopback, through which an agent's own client takes an episode's turns."""

import json
import secrets
import time
from collections.abc import Mapping
from typing import Any, Self

from aiohttp import web

from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import EpisodeOver, InputError, RewardkitError
from rewardkit.core.messages import read_conversation
from rewardkit.core.types import Message
from rewardkit.rollouts.episodes.session import Session
from rewardkit.rollouts.episodes.tools.toolbox import Toolbox

MAX_REQUEST_BYTES = 32 << 20
MODEL = "policy"
#: Fields that would change what an answer means, with the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": (),
    "logit_bias": ({},),
    "logprobs": (False,),
}
#: The trainer's log-probs are right only for its own way of sampling.
_OVERRIDDEN = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")


class ChatEndpoint:
    """A request's key says whose turn it is. Its coroutines run on the `TURNS` loop."""

    def __init__(self, sessions: Mapping[str, Session], toolbox: Toolbox) -> None:
        self._sessions = sessions
        self.toolbox = toolbox
        self._warn_once = WarnOnce()
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_post("/v1/chat/completions", self._complete)
        application.router.add_get("/v1/models", self._list_models)
        self._server = web.AppRunner(application, access_log=None, shutdown_timeout=1)

    async def start(self) -> Self:
        await self._server.setup()
        await web.TCPSite(self._server, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._server.addresses[0][1]}/v1"
        return self

    async def close(self) -> None:
        await self._server.cleanup()

    async def _list_models(self, _: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rewardkit"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        session = self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if session is None:
            return _error(401, "invalid_api_key", "the key is of no running episode. Give the client `policy.api_key`.")
        try:
            body = await request.json()
            max_tokens = self._check(body)
            tools = [] if body.get("tool_choice") == "none" else body.get("tools") or []
            schemas = [tool.schema for tool in self.toolbox.open(tools)]
            messages = read_conversation(body.get("messages"))
            message = await session.chat(messages, schemas, max_tokens, stop=_stop_strings(body.get("stop")))
        except EpisodeOver as end:
            return _error(400, "context_length_exceeded", str(end))
        except (RewardkitError, ValueError) as error:
            return _error(400, "invalid_request", str(error))
        return _answer(body, message, session)

    def _check(self, body: Any) -> int | None:
        """Returns the request's limit on tokens."""
        if not isinstance(body, dict):
            raise InputError("the request is not a JSON object.")
        # A name would open a file, which is for the run's own settings to do.
        if not isinstance(tools := body.get("tools") or [], list) or not all(isinstance(tool, dict) for tool in tools):
            raise InputError("`tools` is a list of JSON schemas.")
        for name, neutral in _UNSUPPORTED.items():
            if body.get(name) not in (None, *neutral):
                raise InputError(f"`{name}` cannot be {body[name]!r:.60} while the policy's tokens are recorded.")
        if given := [name for name in _OVERRIDDEN if body.get(name) is not None]:
            self._warn_once(
                f"the agent asks for its own `{given[0]}`. Its turns are sampled by this run's settings", key="sampling"
            )
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise InputError("`max_tokens` is a whole number above 0.")
        return max_tokens


def _stop_strings(stop: Any) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list) or not all(isinstance(string, str) and string for string in strings):
        raise InputError("`stop` is a text or a list of texts, and none may be empty.")
    return strings


def _answer(body: dict[str, Any], message: Message, session: Session) -> web.Response:
    for index, call in enumerate(message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call |= {"index": index} if body.get("stream") else {}
    turn = session.recording.turns[-1]
    reason = "length" if session.last_turn_is_truncated else "tool_calls" if "tool_calls" in message else "stop"
    usage = {"prompt_tokens": turn.start, "completion_tokens": turn.end - turn.start, "total_tokens": turn.end}
    answer = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": int(time.time()), "model": MODEL, "usage": usage}
    choice = {"index": 0, "finish_reason": reason}
    if not body.get("stream"):
        return web.json_response(answer | {"object": "chat.completion", "choices": [choice | {"message": message}]})
    chunk = answer | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return web.json_response({"error": error}, status=status)

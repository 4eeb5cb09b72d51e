"""Loopback stand-ins for hosted services. Each refuses what its documentation or its users' reports say it does."""

from contextlib import contextmanager

import engines

import rewardkit as rk


def chat(content="[[4]]", finish="stop", usage=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    return 200, {"model": "m-1", "choices": [choice], "usage": usage or {"prompt_tokens": 9, "completion_tokens": 3}}


def error(status, message, **fields):
    return status, {"error": {"message": message, "type": "invalid_request_error", **fields}}


def claude(body):
    if "temperature" in body and "top_p" in body:
        return error(400, "`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    return chat()


def gemini(body):
    if "seed" in body:
        message = 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'
        return 400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]
    return chat()


def mistral(body):
    faults = [
        {"type": "extra_forbidden", "loc": ["body", name], "msg": "Extra inputs are not permitted", "input": body[name]}
        for name in ("seed", "max_completion_tokens")
        if name in body
    ]
    return (422, {"object": "error", "message": {"detail": faults}}) if faults else chat()


def openai_reasoning(body, reasoning_tokens=3000):
    if "max_tokens" in body:
        message = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
        return error(400, message, param="max_tokens", code="unsupported_parameter")
    if body.get("temperature", 1) != 1:
        message = "Unsupported value: 'temperature' does not support 0 with this model. Only the default (1) is."
        return error(400, message, param="temperature", code="unsupported_value")
    spent = min(reasoning_tokens, body["max_completion_tokens"])
    usage = {"prompt_tokens": 9, "completion_tokens": spent, "completion_tokens_details": {"reasoning_tokens": spent}}
    return chat(usage=usage) if spent == reasoning_tokens else chat("", "length", usage)


def vllm_reasoning(body, context=4096, reasoning_tokens=1000):
    if body["max_tokens"] > context - 100:
        message = f"'max_tokens' or 'max_completion_tokens' is too large. The maximum context length is {context}."
        return error(400, message, param="max_tokens")
    return chat(reasoning="Hm.") if body["max_tokens"] > reasoning_tokens else chat(None, "length", reasoning="H")


class Service:
    """Records each request. `answer` takes a body, and gives a status and an answer."""

    def __init__(self, answer):
        self.answer = answer
        self.bodies = []
        self.requests = []
        self.statuses = []

    def __call__(self, path, body, headers):
        self.requests.append((path, {name.lower(): value for name, value in headers.items()}))
        if body is None:
            return 200, {"data": [{"id": "m-1"}]}
        self.bodies.append(body)
        status, answer = self.answer(body)
        self.statuses.append(status)
        return status, answer

    def judge(self, **options):
        return rk.load({"type": "judge", "model": "m", "base_url": self.url, **options})

    def generate(self, output, prompts, **settings):
        rows = [{"prompt": str(n)} for n in range(prompts)] if isinstance(prompts, int) else prompts
        return rk.generate(model="m", generator="openai", base_url=self.url, data=rows, output=output, **settings)


@contextmanager
def running(answer):
    service = Service(answer)
    with engines.serving(service) as url:
        service.url = f"{url}/v1"
        yield service


def prompt_of(body):
    return body["messages"][-1]["content"]

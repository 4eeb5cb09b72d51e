"""A stand-in for an OpenAI-compatible server that judges."""

import re
import threading
from contextlib import contextmanager

import engines
from step_server import finds_bad

import rewardkit as rk
from rewardkit.judges.prompts import SECOND_TURN


def completion(text, finish="stop", tokens=None, **message):
    """`tokens` are (piece, {alternative: log-prob})."""
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    if tokens:
        listed = [
            {"token": piece, "top_logprobs": [{"token": token, "logprob": logprobs[token]} for token in logprobs]}
            for piece, logprobs in tokens
        ]
        choice["logprobs"] = {"content": listed}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}


def between(tag, prompt):
    return re.search(rf"<({tag}\d*)>\n(.*?)\n</\1>", prompt, re.DOTALL)[2]


def echo(prompt):
    """Says whatever follows "say " in the response."""
    return bytes.fromhex(between("reply", prompt).removeprefix("say ")).decode()


def saying(text, **fields):
    """A sample that `echo` answers with `text`, which itself is nowhere in the prompt."""
    return rk.Sample("Q", f"say {text.encode().hex()}", **fields)


def by_quality(quality):
    def answer(prompt):
        first, second = (quality(between(tag, prompt)) for tag in ("reply_a", "reply_b"))
        return "[[A]]" if first > second else "[[B]]" if first < second else "[[tie]]"

    return answer


def any_judge(prompt):
    """A readable answer to any of our questions."""
    if "[[step N" in prompt:
        return finds_bad(prompt)
    return by_quality(len)(prompt) if "<reply_a>" in prompt else "[[4]]" if "[[N]]" in prompt else "[[yes]]"


def _question(messages):
    """The turn that asks something: a follow-up only asks again."""
    texts = [message["content"] for message in messages]
    return next((text for text in texts if text.startswith(SECOND_TURN)), texts[0])


class Server:
    def __init__(self, answer):
        self.answer = answer
        self.bodies = []
        self.keys = set()
        self.local = threading.local()
        self.errors = []

    @property
    def body(self):
        """Of the request that is being answered."""
        return self.local.body

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for body in self.bodies]

    def spec(self, **options):
        return {"type": "judge", "model": "m", "base_url": f"{self.url}/v1", **options}

    def judge(self, **options):
        return rk.load(self.spec(**options))

    def __call__(self, path, body, headers):
        assert path == "/v1/chat/completions"
        self.local.body = body
        self.bodies.append(body)
        self.keys.add(headers["Authorization"])
        try:
            answer = self.answer(_question(body["messages"])) if callable(self.answer) else self.answer
        except Exception as error:
            self.errors.append(error)
            raise
        return completion(answer) if isinstance(answer, str) else answer


@contextmanager
def running(answer):
    """`answer` is a text or a `completion`, or a function from the question to one."""
    server = Server(answer)
    with engines.serving(server) as server.url:
        yield server
    if server.errors:  # the judge took each for an outage, which may well have let the test pass
        raise server.errors[0]

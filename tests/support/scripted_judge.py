"""A stand-in server for judges that sees whole conversations, names its model, and can list its models."""

from contextlib import contextmanager

import engines
from judge_server import completion

import rewardkit as rk


class Server:
    def __init__(self, answer):
        self.answer = answer
        self.model = None
        self.listed = None
        self.bodies = []

    def spec(self, **options):
        return {"type": "judge", "model": "m", "base_url": f"{self.url}/v1", "retries": 0, **options}

    def judge(self, **options):
        return rk.load(self.spec(**options))

    def __call__(self, path, body, headers):
        if path == "/v1/models":
            return (200, {"data": [{"id": name} for name in self.listed]}) if self.listed else (404, {})
        self.bodies.append(body)
        answer = self.answer([turn["content"] for turn in body["messages"]])
        status, answer = completion(answer) if isinstance(answer, str) else answer
        return status, answer | {"model": self.model}


@contextmanager
def running(answer):
    """`answer` takes the texts of the conversation, and gives a text or a `completion`."""
    server = Server(answer)
    with engines.serving(server) as server.url:
        yield server


def in_turn(*answers):
    """The first of `answers` for a conversation's first turn, the second for its second, and so on."""
    return lambda texts: answers[len(texts) // 2]

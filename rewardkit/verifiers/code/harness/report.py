"""The evidence that a test ran."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:160]}".removesuffix(": ")


class Report:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def send(self, **event: object) -> None:
        os.write(self.descriptor, f"{json.dumps(event)}\n".encode())

    def result(self, test: str, error: str | None) -> None:
        self.send(test=test, error=error and f"{test[:120]} failed with {error}")

    @contextmanager
    def testing(self, test: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.result(test, describe(error))
        else:
            self.result(test, None)

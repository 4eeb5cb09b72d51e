"""The server's Prometheus metrics."""

import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.02, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self, queued: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "rewardkit", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        self.requests = Counter("requests", "Requests that were answered.", ["route", "status"], **common)
        self.seconds = Histogram(
            "request_seconds", "Seconds to answer a request.", ["route"], buckets=_SECONDS, **common
        )
        self.answers = Counter("answers", "Scores and verdicts.", ["outcome"], **common)
        self.batch_rows = Histogram("batch_rows", "Responses in a batch.", buckets=[4**n for n in range(6)], **common)
        self.busy = Counter("busy_seconds", "Time spent in the reward.", **common)
        Gauge("queued_rows", "Responses that are waiting or being scored.", **common).set_function(queued)
        self.count(0, 0)

    def count(self, answers: int, failed: int) -> None:
        self.answers.labels("scored").inc(answers - failed)
        self.answers.labels("unscored").inc(failed)

    def observe_batch(self, rows: int, seconds: float) -> None:
        self.batch_rows.observe(rows)
        self.busy.inc(seconds)

    def middleware(self, app: Any) -> Any:
        """`app`, with each of its requests counted and timed."""

        async def timed(scope: Any, receive: Any, send: Any) -> None:
            start = time.perf_counter()

            async def observed_send(message: Any) -> None:
                if message["type"] == "http.response.start":
                    # Only our own routes become labels, as a caller could make up any number.
                    route = getattr(scope.get("route"), "path", "other")
                    self.requests.labels(route, message["status"]).inc()
                    self.seconds.labels(route).observe(time.perf_counter() - start)
                await send(message)

            await app(scope, receive, observed_send)

        return timed

"""The base of generators on a server, which keep many requests in flight."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from rewardkit.core import event_loop
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.generation.hosted.endpoint import Endpoint

#: A server gives these for one request that it cannot take, such as too long a prompt.
BAD_REQUEST_STATUSES = (400, 413, 422)


class RemoteGenerator(Generator):
    endpoint: Endpoint
    servers = 1

    @abstractmethod
    async def _sample(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        """One response. Some servers ignore or limit `n`, so none is asked for several."""

    def _may_send(self, in_flight: int, concurrency: int) -> bool:
        return in_flight < concurrency

    def _check_progress(self, sampling: Sampling) -> None:
        """Raise if there is no use in going on. Called whenever no request is in flight."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        groups = dict(self.stream(requests, sampling, self.endpoint.concurrency * self.servers))
        return [groups[index] for index in range(len(requests))]

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Completion]]:
        samples = map(partial(self._sample, request, sampling=request.limited(sampling)), request.seeds())
        return event_loop.submit(event_loop.gather(samples))

    def stream(
        self, requests: Iterable[Request], sampling: Sampling, concurrency: int
    ) -> Iterator[tuple[int, list[Completion]]]:
        waiting = enumerate(requests)
        in_flight: dict[Future[list[Completion]], int] = {}
        finished: SimpleQueue[Future[list[Completion]]] = SimpleQueue()
        errors: list[Exception] = []
        try:
            while True:
                try:
                    if not errors and not in_flight:
                        self._check_progress(sampling)
                    while not errors and (not in_flight or self._may_send(len(in_flight), concurrency)):
                        if (numbered := next(waiting, None)) is None:
                            break
                        index, request = numbered
                        future = self.submit(request, sampling)
                        in_flight[future] = index
                        future.add_done_callback(finished.put)
                    if not in_flight:
                        break
                    future = finished.get()
                    index = in_flight.pop(future)
                    completions = future.result()
                except Exception as error:
                    errors.append(error)
                else:
                    yield index, completions
        finally:
            for future in in_flight:
                future.cancel()
        if errors:
            raise errors[0]

    def close(self) -> None:
        self.endpoint.close()

"""What generators on a server share: many requests under way at once."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.generation.hosted import event_loop
from rewardkit.generation.hosted.endpoint import Endpoint

#: A server gives these for one request that it cannot take, such as too long a prompt.
ABOUT_ONE_REQUEST = (400, 413, 422)


class RemoteGenerator(Generator):
    endpoint: Endpoint

    @abstractmethod
    async def _sample(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        """One response. Some servers ignore or limit `n`, so none is asked for several."""

    def _may_send(self, under_way: int, at_once: int) -> bool:
        return under_way < at_once

    def _check_progress(self, sampling: Sampling) -> None:
        """Called when nothing is under way. It raises if there is no use in going on."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        groups = dict(self.stream(requests, sampling, self.endpoint.concurrency))
        return [groups[index] for index in range(len(requests))]

    def stream(
        self, requests: Iterable[Request], sampling: Sampling, at_once: int
    ) -> Iterator[tuple[int, list[Completion]]]:
        waiting = enumerate(requests)
        under_way: dict[Future[list[Completion]], int] = {}
        finished: SimpleQueue[Future[list[Completion]]] = SimpleQueue()
        errors: list[Exception] = []
        try:
            while True:
                try:
                    if not errors and not under_way:
                        self._check_progress(sampling)
                    while not errors and (not under_way or self._may_send(len(under_way), at_once)):
                        if (drawn := next(waiting, None)) is None:
                            break
                        index, request = drawn
                        samples = map(partial(self._sample, request, sampling=sampling), request.seeds())
                        future = event_loop.submit(event_loop.gather(samples))
                        under_way[future] = index
                        future.add_done_callback(finished.put)
                    if not under_way:
                        break
                    future = finished.get()
                    index = under_way.pop(future)
                    completions = future.result()
                except Exception as error:
                    errors.append(error)
                else:
                    yield index, completions
        finally:
            for future in under_way:
                future.cancel()
        if errors:
            raise errors[0]

    def close(self) -> None:
        self.endpoint.close()

"""The client of `rewardkit serve`: a served reward is a reward like any other."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from rewardkit.core import event_loop
from rewardkit.core.comparing import Comparator
from rewardkit.core.errors import BudgetError, GenerationError, InputError, ScoringError, Unavailable
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reward import Groups, Pairs, Reward
from rewardkit.core.types import Sample, Score, Verdict
from rewardkit.generation.hosted.endpoint import Endpoint, Refused
from rewardkit.integrations.batching import Kind, failed, rows_in
from rewardkit.serving import wire
from rewardkit.serving.servers import RemoteSpec, Servers
from rewardkit.serving.settings import TOKEN_VARIABLE

MAX_ROWS_PER_REQUEST = 256
# The bytes of a body beside its samples.
_ENVELOPE_BYTES = 100


class ServedSpec(RemoteSpec):
    """A reward that runs on one or more `rewardkit serve` servers."""

    def builder(self, origin: Origin) -> Builder:
        servers = Servers(self, TOKEN_VARIABLE)
        first, *others = infos = list(map(_info, servers.endpoints))
        if first is None:
            from rewardkit.serving.vllm import VllmSpec

            return VllmSpec(**self.model_dump()).builder(origin)
        for endpoint, other in zip(servers.endpoints[1:], others, strict=True):
            if not other or other["fingerprint"] != first["fingerprint"]:
                raise InputError(f"{self.url[0]} and {endpoint.url} serve different rewards. Compare their /info.")
        limits = {name: min(info["limits"][name] for info in infos if info) for name in ("max_rows", "max_body")}
        return lambda: (ServedComparator if first["comparator"] else Served)(servers, first | limits)


def _info(endpoint: Endpoint) -> dict[str, Any] | None:
    """The server's /info, or None if it is not `rewardkit serve`."""
    try:
        info = event_loop.run(endpoint.get("/info"))
    except GenerationError as error:
        status = error.status if isinstance(error, Refused) else None
        if status == 404:
            return None
        raise InputError(str(error) if status == 401 else f"{error} Is `rewardkit serve` ready there?") from None
    if not isinstance(info, dict) or "protocol" not in info:
        return None
    if info["protocol"] > wire.PROTOCOL:
        raise InputError(f"{endpoint.url} runs rewardkit {info['rewardkit']}, which this one cannot read. Upgrade.")
    if not set(info.get("sample_fields", ())) >= set(wire.SAMPLE_FIELDS):
        raise InputError(
            f"{endpoint.url} runs rewardkit {info['rewardkit']}, which is too old to be told which responses are "
            "truncated, or where their reasoning ends. Upgrade rewardkit there."
        )
    return info


class Served(Reward):
    def __init__(self, servers: Servers, info: dict[str, Any]) -> None:
        self.servers = servers
        self.info = info
        self.name = info["name"]
        self.relative = info["relative"]
        self.correction = info["correction"]
        self.bounds = info["bounds"] and (info["bounds"][0], info["bounds"][1])
        self.reads = None if info["reads"] is None else tuple(info["reads"])
        self.mean = info["mean"]
        self.scale = info["scale"]
        self._cached_probability = lru_cache(4096)(self._request_probability)

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        if self.relative:
            raise InputError(f"{self.name} compares responses and cannot score one alone. Give it pairs or groups.")
        return self._ask("samples", samples, wire.read_score)

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        if self.relative and any(len(group) < 2 for group in groups):
            self.score([])
        return self._ask("groups", groups, lambda scores: list(map(wire.read_score, scores)))

    def compare(self, pairs: Pairs) -> list[Verdict]:
        return self._ask("pairs", pairs, wire.read_verdict)

    def describe(self) -> dict[str, Any]:
        served = {"name": self.name, "servers": self.servers.spec.url, "fingerprint": self.info["fingerprint"]}
        return self.info["description"] | served

    def _win_probability(self, margin: float) -> float:
        return self._cached_probability(float(margin))

    def _request_probability(self, margin: float) -> float:
        return event_loop.run(self._post("/win_probability", "gaps", [wire.encoded(margin)]))["probabilities"][0]

    def _ask(self, kind: Kind, items: Sequence[Any], parse: Callable[[Any], Any]) -> list[Any]:
        """An answer for each item. The items of a request that fails are left unscored."""
        path, key = ("/compare", "verdicts") if kind == "pairs" else ("/score", "scores")

        async def ask(request: list[tuple[Any, bytes]]) -> list[Any]:
            try:
                answers = await self._post(path, kind, [text for _, text in request])
            except (Unavailable, Refused) as error:
                return [failed(kind, item, str(error)) for item, _ in request]
            try:
                return [parse(answer) for answer, _ in zip(answers[key], request, strict=True)]
            except (KeyError, TypeError, ValueError) as error:
                raise ScoringError(f"the server of {self.name} answered in an unknown form ({error!r}).") from error

        return [answer for answers in self.servers.each(ask, list(self._requests(kind, items))) for answer in answers]

    def _requests(self, kind: Kind, items: Sequence[Any]) -> Iterator[list[tuple[Any, bytes]]]:
        """The items and their JSON, in requests that fit the servers' limits and keep all of them busy.

        A group is never split.
        """
        rows_per_server = math.ceil(rows_in(kind, items) / len(self.servers.endpoints))
        max_rows = min(rows_per_server, MAX_ROWS_PER_REQUEST, self.info["max_rows"])
        plain = partial(wire.plain_sample, reads=self.reads)
        request: list[tuple[Any, bytes]] = []
        rows = 0
        size = _ENVELOPE_BYTES
        for item in items:
            text = wire.encoded(plain(item) if kind == "samples" else list(map(plain, item)))
            item_rows = rows_in(kind, [item])
            if request and (rows + item_rows > max_rows or size + len(text) > self.info["max_body"]):
                yield request
                request = []
                rows = 0
                size = _ENVELOPE_BYTES
            request.append((item, text))
            rows += item_rows
            size += len(text) + 1
        if request:
            yield request

    async def _post(self, path: str, key: str, items: list[bytes]) -> Any:
        """The answer to {key: items}. `Unavailable` and a 413 are left to the caller. Other refusals are fatal."""
        fingerprint = wire.encoded(self.info["fingerprint"])
        body = b'{"fingerprint":%s,"%s":[%s]}' % (fingerprint, key.encode(), b",".join(items))
        if len(body) > self.info["max_body"]:
            raise Refused(f"the row is {len(body):,} bytes, which the server's --max-body-mb does not allow", 413)
        try:
            return await self.servers.post(path, body)
        except Refused as error:
            if isinstance(error, Unavailable) or error.status == 413:
                raise
            if error.status == wire.ANOTHER_REWARD:
                raise ScoringError(f"{error} Start it again with the reward {self.name}.") from None
            raise (BudgetError if error.status == wire.BUDGET_SPENT else ScoringError)(str(error)) from None


class ServedComparator(Served, Comparator):
    """A served reward that only compares responses."""

"""The server's routes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from rewardkit.core.comparing import Comparator
from rewardkit.core.errors import BudgetError, InputError, ScoringError
from rewardkit.core.loading.identity import description, fingerprint
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import refuse_comparators, win_probability
from rewardkit.core.types import Sample, Score, Verdict
from rewardkit.core.version import __version__
from rewardkit.integrations import openrlhf
from rewardkit.integrations.batching import Batcher, Kind, rows_in
from rewardkit.integrations.foreign import StandIn
from rewardkit.serving import wire
from rewardkit.serving.admission import Admission
from rewardkit.serving.metrics import Metrics
from rewardkit.serving.settings import ServeSettings

Body = dict[str, Any]
_STATUSES = {InputError: 400, BudgetError: wire.BUDGET_SPENT, ScoringError: 422, ClientDisconnect: 499}


class Service:
    def __init__(self, planned: RewardBuilder, settings: ServeSettings, token: str) -> None:
        self.reader = openrlhf.policy_reader(settings.policy, planned)
        self.reward = planned()
        if settings.policy is not None or settings.unscored is not None:
            refuse_comparators(self.reward, "/get_reward")
        self.stand_in = StandIn("raise" if settings.unscored is None else settings.unscored)
        self.admission = Admission(settings, token)
        self.metrics = Metrics(lambda: self.admission.rows)
        self.batcher = Batcher(self.reward, settings.batch_size, self.metrics.observe_batch)
        self.description = description(self.reward)
        self.fingerprint = fingerprint(self.reward, planned.models)
        self.posts = {
            "/score": (self._score, {"samples", "groups"}),
            "/compare": (self._compare, {"pairs"}),
            "/win_probability": (self._win_probability, {"gaps"}),
            "/get_reward": (self._get_reward, {"query", "prompts", "labels"}),
        }

    def app(self) -> Any:
        return self.metrics.around(self.api())

    def api(self) -> FastAPI:
        app = FastAPI(title="rewardkit", version=__version__, openapi_url=None)
        for path, (answer, keys) in self.posts.items():
            app.add_api_route(path, self._admitted(answer, keys), methods=["POST"])
        app.add_api_route("/health", self._health)
        app.add_api_route("/info", self._info)
        app.add_api_route("/metrics", self._metrics)
        for kind, status in _STATUSES.items():
            app.add_exception_handler(kind, partial(_error_response, status))
        return app

    async def _health(self) -> Response:
        return _json({"status": "ok"})

    async def _info(self, request: Request) -> Response:
        self.admission.check_caller(request)
        info = {"rewardkit": __version__, "protocol": wire.PROTOCOL, "fingerprint": self.fingerprint}
        info |= {name: getattr(self.reward, name) for name in ("name", "relative", "bounds", "correction", "reads")}
        for name in ("mean", "scale"):
            info[name] = value if isinstance(value := getattr(self.reward, name, None), float) else None
        info |= {"comparator": isinstance(self.reward, Comparator), "description": self.description}
        limits = {name: getattr(self.admission, name) for name in ("max_rows", "max_body", "max_queue")}
        return _json(info | {"sample_fields": wire.SAMPLE_FIELDS, "limits": limits})

    async def _metrics(self, request: Request) -> Response:
        self.admission.check_caller(request)
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _admitted(self, answer: Callable[[Request, Body], Awaitable[Body]], keys: set[str]) -> Callable[..., Any]:
        async def endpoint(request: Request) -> Response:
            self.admission.check_caller(request)
            with self.admission.room_for_body(request):
                body = await self.admission.body(request, {*keys, "fingerprint"})
                if body.pop("fingerprint", self.fingerprint) != self.fingerprint:
                    raise HTTPException(wire.ANOTHER_REWARD, "this server now holds another reward.")
                return _json(await answer(request, body))

        return endpoint

    async def _score(self, request: Request, body: Body) -> Body:
        if len(body) != 1:
            raise InputError("give `samples`, or else `groups` of samples that share a prompt.")
        if "samples" in body:
            if self.reward.relative:
                raise InputError(f"{self.reward.name} compares responses and cannot score one alone. Give it `groups`.")
            rows = _listed(body, "samples")
            with self.admission.room_for(len(rows)):
                read = list(map(_read, rows))
                scores = _merged(read, await self._ask(request, "samples", _samples(read)))
            return {"scores": self._counted(scores)}
        groups = _listed(body, "groups", nested=True)
        with self.admission.room_for(rows_in("groups", groups) + groups.count([])):
            reads = [list(map(_read, group)) for group in groups]
            answers = iter(await self._ask(request, "groups", list(filter(None, map(_samples, reads)))))
        return {"scores": [self._counted(_merged(own, next(answers) if _samples(own) else [])) for own in reads]}

    async def _compare(self, request: Request, body: Body) -> Body:
        pairs = _listed(body, "pairs", nested=True)
        if any(len(pair) != 2 for pair in pairs):
            raise InputError("each of `pairs` is a list of two samples.")
        with self.admission.room_for(rows_in("pairs", pairs)):
            reads = [tuple(map(_read, pair)) for pair in pairs]
            faults = [next((it.reason for it in pair if isinstance(it, Score)), None) for pair in reads]
            sound = [pair for pair, fault in zip(reads, faults, strict=True) if not fault]
            answers = iter(await self._ask(request, "pairs", sound))
        return {"verdicts": self._counted([Verdict(None, fault) if fault else next(answers) for fault in faults])}

    async def _win_probability(self, request: Request, body: Body) -> Body:
        gaps = _listed(body, "gaps")
        if not all(isinstance(gap, int | float) and abs(gap) < 1e300 for gap in gaps):
            raise InputError("`gaps` is a list of numbers.")
        with self.admission.room_for(len(gaps)):
            return {"probabilities": [win_probability(self.reward, gap) for gap in gaps]}

    async def _get_reward(self, request: Request, body: Body) -> Body:
        refuse_comparators(self.reward, "/get_reward")
        with self.admission.room_for(len(_listed(body, "query"))):
            samples = openrlhf.samples_of(self.reader, body["query"], body.get("prompts"), body.get("labels"))
            scores = await self._ask(request, "samples", samples)
        self._counted(scores)
        return openrlhf.answer(scores, self.stand_in)

    async def _ask(self, request: Request, kind: Kind, units: Sequence[Any]) -> list[Any]:
        """Work whose caller has hung up leaves the queue."""
        work = asyncio.wrap_future(self.batcher.submit(kind, units))
        hung_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([work, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            work.cancel()
            hung_up.cancel()

    def _counted(self, answers: Sequence[Score | Verdict]) -> list[Any]:
        failed = sum((it.value if isinstance(it, Score) else it.probability) is None for it in answers)
        self.metrics.count(len(answers), failed)
        return list(map(asdict, answers))


def _json(value: Any, status: int = 200) -> Response:
    return Response(wire.encoded(value), status, media_type="application/json")


async def _error_response(status: int, request: Request, error: Exception) -> Response:
    return _json({"detail": str(error)}, status)


def _listed(body: Body, key: str, nested: bool = False) -> list[Any]:
    if not isinstance(value := body.get(key), list) or (nested and not all(isinstance(it, list) for it in value)):
        raise InputError(f"`{key}` is a list{' of lists' * nested}.")
    return value


def _read(row: Any) -> Sample | Score:
    try:
        return wire.read_sample(row)
    except InputError as error:
        return Score(None, str(error))


def _samples(read: Sequence[Sample | Score]) -> list[Sample]:
    return [it for it in read if isinstance(it, Sample)]


def _merged(read: Sequence[Sample | Score], scores: Sequence[Score]) -> list[Score]:
    rest = iter(scores)
    return [it if isinstance(it, Score) else next(rest) for it in read]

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
from rewardkit.integrations.foreign import FallbackReward
from rewardkit.serving import wire
from rewardkit.serving.admission import Admission
from rewardkit.serving.metrics import Metrics
from rewardkit.serving.settings import ServeSettings

Body = dict[str, Any]
_STATUSES = {InputError: 400, BudgetError: wire.BUDGET_SPENT, ScoringError: 422, ClientDisconnect: 499}


class Service:
    """One reward, and the routes that answer for it."""

    def __init__(self, builder: RewardBuilder, settings: ServeSettings, token: str) -> None:
        self.unrenderer = openrlhf.policy_unrenderer(settings.policy, builder)
        self.reward = builder()
        if settings.policy is not None or settings.unscored is not None:
            refuse_comparators(self.reward, "/get_reward")
        self.fallback = FallbackReward("raise" if settings.unscored is None else settings.unscored)
        self.admission = Admission(settings, token)
        self.metrics = Metrics(lambda: self.admission.rows)
        self.batcher = Batcher(self.reward, settings.batch_size, self.metrics.observe_batch)
        self.description = description(self.reward)
        self.fingerprint = fingerprint(self.reward, builder.models)
        self.posts = {
            "/score": (self._score, {"samples", "groups"}),
            "/compare": (self._compare, {"pairs"}),
            "/win_probability": (self._win_probability, {"gaps"}),
            "/get_reward": (self._get_reward, {"query", "prompts", "labels"}),
        }

    def app(self) -> Any:
        """The ASGI application: `api`, with its requests counted and timed."""
        return self.metrics.middleware(self.api())

    def api(self) -> FastAPI:
        app = FastAPI(title="rewardkit", version=__version__, openapi_url=None)
        for path, (answer, keys) in self.posts.items():
            app.add_api_route(path, self._admitted(answer, keys), methods=["POST"])
        app.add_api_route("/health", self._health)
        app.add_api_route("/info", self._info)
        app.add_api_route("/metrics", self._metrics)
        for error_class, status in _STATUSES.items():
            app.add_exception_handler(error_class, partial(_error_response, status))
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
        """A route that checks the caller and the body, which may hold only `keys`, before it calls `answer`."""

        async def endpoint(request: Request) -> Response:
            self.admission.check_caller(request)
            with self.admission.reserve_body(request):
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
            rows = _list_at(body, "samples")
            with self.admission.reserve_rows(len(rows)):
                entries = list(map(_sample_or_failure, rows))
                scores = _merged(entries, await self._submit(request, "samples", _samples(entries)))
            return {"scores": self._record(scores)}
        groups = _list_at(body, "groups", nested=True)
        with self.admission.reserve_rows(rows_in("groups", groups) + groups.count([])):
            entry_groups = [list(map(_sample_or_failure, group)) for group in groups]
            answers = iter(await self._submit(request, "groups", list(filter(None, map(_samples, entry_groups)))))
        return {
            "scores": [self._record(_merged(group, next(answers) if _samples(group) else [])) for group in entry_groups]
        }

    async def _compare(self, request: Request, body: Body) -> Body:
        pairs = _list_at(body, "pairs", nested=True)
        if any(len(pair) != 2 for pair in pairs):
            raise InputError("each of `pairs` is a list of two samples.")
        with self.admission.reserve_rows(rows_in("pairs", pairs)):
            entry_pairs = [tuple(map(_sample_or_failure, pair)) for pair in pairs]
            faults = [next((entry.reason for entry in pair if isinstance(entry, Score)), None) for pair in entry_pairs]
            valid = [pair for pair, fault in zip(entry_pairs, faults, strict=True) if not fault]
            answers = iter(await self._submit(request, "pairs", valid))
        return {"verdicts": self._record([Verdict(None, fault) if fault else next(answers) for fault in faults])}

    async def _win_probability(self, request: Request, body: Body) -> Body:
        margins = _list_at(body, "gaps")
        if not all(isinstance(margin, int | float) and abs(margin) < 1e300 for margin in margins):
            raise InputError("`gaps` is a list of numbers.")
        with self.admission.reserve_rows(len(margins)):
            return {"probabilities": [win_probability(self.reward, margin) for margin in margins]}

    async def _get_reward(self, request: Request, body: Body) -> Body:
        refuse_comparators(self.reward, "/get_reward")
        with self.admission.reserve_rows(len(_list_at(body, "query"))):
            samples = openrlhf.samples_of(self.unrenderer, body["query"], body.get("prompts"), body.get("labels"))
            scores = await self._submit(request, "samples", samples)
        self._record(scores)
        return openrlhf.answer(scores, self.fallback)

    async def _submit(self, request: Request, kind: Kind, items: Sequence[Any]) -> list[Any]:
        """The batcher's answers. If the caller hangs up first, the items leave the queue."""
        work = asyncio.wrap_future(self.batcher.submit(kind, items))
        hung_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([work, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            work.cancel()
            hung_up.cancel()

    def _record(self, answers: Sequence[Score | Verdict]) -> list[Any]:
        """The answers as JSON objects, counted in the metrics."""
        failed = sum((answer.value if isinstance(answer, Score) else answer.probability) is None for answer in answers)
        self.metrics.count(len(answers), failed)
        return list(map(asdict, answers))


def _json(value: Any, status: int = 200) -> Response:
    return Response(wire.encoded(value), status, media_type="application/json")


async def _error_response(status: int, request: Request, error: Exception) -> Response:
    return _json({"detail": str(error)}, status)


def _list_at(body: Body, key: str, nested: bool = False) -> list[Any]:
    if not isinstance(value := body.get(key), list) or (nested and not all(isinstance(item, list) for item in value)):
        raise InputError(f"`{key}` is a list{' of lists' * nested}.")
    return value


def _sample_or_failure(row: Any) -> Sample | Score:
    try:
        return wire.read_sample(row)
    except InputError as error:
        return Score(None, str(error))


def _samples(entries: Sequence[Sample | Score]) -> list[Sample]:
    return [entry for entry in entries if isinstance(entry, Sample)]


def _merged(entries: Sequence[Sample | Score], scores: Sequence[Score]) -> list[Score]:
    """A score for each entry: its own failure, or else the next of `scores`."""
    remaining = iter(scores)
    return [entry if isinstance(entry, Score) else next(remaining) for entry in entries]

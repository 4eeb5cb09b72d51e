"""Beam search over the steps of a response, under any reward."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.core.steps import split_steps
from rewardkit.generation.generator import Completion, Request
from rewardkit.preference.rows import Row

if TYPE_CHECKING:
    from rewardkit.commands.generate.sampling import Sampler

Response = dict[str, Any]
#: Gives each response its "score", and that of its "last_step".
Scoring = Callable[[Sequence[tuple[Row, list[Response]]]], list[list[Response]]]
#: Generators stop at tokens and not at text, so a step is sampled in pieces of this length until the next begins.
STRIDE = 48


@dataclass(frozen=True)
class Beam:
    ids: list[int] = field(default_factory=list)  # as sampled, and never encoded again
    steps: int = 0
    is_over: bool = False
    response: Response = field(default_factory=dict)


@dataclass
class Tree:
    """The search for one prompt's responses."""

    row: Row
    request: Request
    growing: list[Beam]
    over: list[Response] = field(default_factory=list)
    notes: list[tuple[str, str | None]] = field(default_factory=list)

    def keep_the_best(self, candidates: list[Beam]) -> None:
        """A response that is over keeps its place, so the beam narrows."""
        usable = [beam for beam in candidates if not beam.response["failure"]]
        for beam in candidates:
            if beam.response["failure"]:
                self.notes.append(("candidate steps not generated", beam.response["failure"]))
            elif "reason" in beam.response and beam.response["score"] is None:
                self.notes.append(("candidate steps not scored, and ranked last", beam.response["reason"]))
        if len({beam.response["text"] for beam in usable}) > 1 and len(set(map(_merit, usable))) == 1:
            self.notes.append(("steps chosen blindly, as all candidates tied", None))
        kept = sorted(candidates, key=lambda it: (not it.response["failure"], _merit(it)), reverse=True)
        del kept[len(self.growing) :]
        self.over += [dict(beam.response) for beam in kept if beam.is_over]
        self.growing = [beam for beam in kept if not beam.is_over]


def _merit(beam: Beam) -> tuple[float, ...]:
    """After one weak step a minimum is the same for every candidate, so the newest step breaks a tie."""
    return tuple(-math.inf if (it := beam.response.get(name)) is None else it for name in ("score", "last_step"))


def _key(response: Response) -> tuple[Any, ...]:
    """All that a reward is told of it."""
    return response["text"], response["failure"], response["finished"], response.get("tokens")


class Search:
    def __init__(self, settings: GenerateSettings, sampler: "Sampler", score: Scoring) -> None:
        assert settings.max_new_tokens
        self.settings = settings
        self.sampler = sampler
        self.score = score
        self.limit = settings.max_new_tokens

    def __call__(self, prompts: Sequence[tuple[Row, Request]]) -> list[list[Response]]:
        """Each prompt's scored responses. The first holds the search's "notes"."""
        trees = [Tree(row, request, [Beam()] * request.count) for row, request in prompts]
        for depth in count():
            if not (going := [tree for tree in trees if tree.growing]):
                break
            candidates = self._next_steps(going, depth)
            # Equal texts are scored once.
            texts = [{_key(it.response): dict(it.response) for it in own} for own in candidates]
            scored = self.score([(tree.row, list(own.values())) for tree, own in zip(going, texts, strict=True)])
            for tree, own, responses in zip(going, candidates, scored, strict=True):
                known = {_key(it): it for it in responses}
                tree.keep_the_best([replace(it, response=known[_key(it.response)] | it.response) for it in own])
        for tree in trees:
            tree.over[0]["notes"] = tree.notes
        return [tree.over for tree in trees]

    def _next_steps(self, trees: Sequence[Tree], depth: int) -> list[list[Beam]]:
        """Every beam's branches, each a step longer."""
        branches = self.settings.branches
        sampler = self.sampler
        starts = {(t, b): beam for t, tree in enumerate(trees) for b, beam in enumerate(tree.growing)}
        # A path is (tree, beam, branch, 0, 0, ...), with a 0 for each further piece of a long step.
        waiting: dict[tuple[int, ...], list[int]] = {path: beam.ids for path, beam in starts.items()}
        ended: dict[tuple[int, ...], Beam] = {}
        while waiting:
            by_length: dict[int, dict[tuple[int, ...], Request]] = {}
            for path, ids in waiting.items():
                first = trees[path[0]].request
                seed = (*first.seed, depth, len(path), *path[1:])
                request = Request(first.prompt + ids, branches if len(path) == 2 else 1, seed)
                most = min(STRIDE, self.limit, sampler.max_length - len(request.prompt))
                by_length.setdefault(most, {})[path] = request
            before = waiting
            waiting = {}
            for most, requests in by_length.items():
                for path, group in sampler.sample(requests, most).items():
                    for n, one in enumerate(group):
                        ids = before[path] + one.ids
                        if beam := self._ended(trees[path[0]], starts[path[0], path[1]], ids, one):
                            ended[*path, n] = beam
                        else:
                            waiting[*path, n] = ids
        candidates: list[list[Beam]] = [[] for _ in trees]
        # Beams take turns, so that among tied candidates each of them lives on.
        for path in sorted(ended, key=lambda path: (path[2], path[1])):
            candidates[path[0]].append(ended[path])
        return candidates

    def _ended(self, tree: Tree, start: Beam, ids: list[int], one: Completion) -> Beam | None:
        """None while the step goes on."""
        if one.failure:
            return Beam(is_over=True, response={"text": "", "finished": False, "failure": one.failure})
        limit = self.limit
        row = tree.row
        prompt = tree.request.prompt
        finished = one.finished and len(ids) <= limit
        ids = ids[:limit]
        text = self.sampler.text(row, prompt, ids)
        places = split_steps(text, self.settings.separator)
        steps = start.steps + 1
        if len(places) > steps:
            kept = self.sampler.without_tail(row, prompt, ids, len(text) - places[steps][0])
            # One token may hold a separator and text on both its sides.
            if len(start.ids) < len(kept) < limit and len(self.sampler.text(row, prompt, kept)) >= places[steps - 1][1]:
                return Beam(kept, steps, False, self._response(prompt, text[: places[steps - 1][1]], len(kept), False))
            return self._ended(tree, replace(start, steps=steps), ids, replace(one, finished=finished))
        if finished or len(ids) == limit:
            return Beam(ids, steps, True, self._response(prompt, text, len(ids), finished))
        return None

    def _response(self, prompt: list[int], text: str, tokens: int, finished: bool) -> Response:
        response = {"text": text, "finished": finished, "failure": None, "tokens": tokens}
        return response | self.sampler.parts(prompt, text)

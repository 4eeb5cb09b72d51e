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
    """A response so far: complete steps only, unless it is done."""

    ids: list[int] = field(default_factory=list)  # as sampled, and never encoded again
    steps: int = 0
    is_done: bool = False
    response: Response = field(default_factory=dict)


@dataclass
class Tree:
    """The search for one prompt's responses."""

    row: Row
    request: Request
    growing: list[Beam]
    done: list[Response] = field(default_factory=list)
    notes: list[tuple[str, str | None]] = field(default_factory=list)

    def prune(self, candidates: list[Beam]) -> None:
        """Keep the best candidates. A response that is done keeps its slot, so the beam narrows."""
        usable = [beam for beam in candidates if not beam.response["failure"]]
        for beam in candidates:
            if beam.response["failure"]:
                self.notes.append(("candidate steps not generated", beam.response["failure"]))
            elif "reason" in beam.response and beam.response["score"] is None:
                self.notes.append(("candidate steps not scored, and ranked last", beam.response["reason"]))
        if len({beam.response["text"] for beam in usable}) > 1 and len(set(map(_rank_key, usable))) == 1:
            self.notes.append(("steps chosen blindly, as all candidates tied", None))
        best = sorted(candidates, key=lambda beam: (not beam.response["failure"], _rank_key(beam)), reverse=True)
        del best[len(self.growing) :]
        self.done += [dict(beam.response) for beam in best if beam.is_done]
        self.growing = [beam for beam in best if not beam.is_done]


def _rank_key(beam: Beam) -> tuple[float, ...]:
    """The score, then that of the newest step: after one weak step, a minimum over steps ties every candidate."""
    scores = (beam.response.get("score"), beam.response.get("last_step"))
    return tuple(-math.inf if score is None else score for score in scores)


def _score_key(response: Response) -> tuple[Any, ...]:
    """All that a reward reads of a response."""
    return response["text"], response["failure"], response["finished"], response.get("tokens")


class Search:
    """Extends each beam by `branches` sampled steps, scores them, and keeps the best, until all are done."""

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
            if not (active := [tree for tree in trees if tree.growing]):
                break
            candidates = self._next_steps(active, depth)
            # Equal texts are scored once.
            texts = [{_score_key(beam.response): dict(beam.response) for beam in beams} for beams in candidates]
            scored = self.score([(tree.row, list(unique.values())) for tree, unique in zip(active, texts, strict=True)])
            for tree, beams, responses in zip(active, candidates, scored, strict=True):
                known = {_score_key(response): response for response in responses}
                tree.prune([replace(beam, response=known[_score_key(beam.response)] | beam.response) for beam in beams])
        for tree in trees:
            tree.done[0]["notes"] = tree.notes
        return [tree.done for tree in trees]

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
                root = trees[path[0]].request
                seed = (*root.seed, depth, len(path), *path[1:])
                request = Request(root.prompt + ids, branches if len(path) == 2 else 1, seed)
                max_tokens = min(STRIDE, self.limit, sampler.max_length - len(request.prompt))
                by_length.setdefault(max_tokens, {})[path] = request
            before = waiting
            waiting = {}
            for max_tokens, requests in by_length.items():
                for path, group in sampler.sample(requests, max_tokens).items():
                    for n, completion in enumerate(group):
                        ids = before[path] + completion.ids
                        if beam := self._ended_step(trees[path[0]], starts[path[0], path[1]], ids, completion):
                            ended[*path, n] = beam
                        else:
                            waiting[*path, n] = ids
        candidates: list[list[Beam]] = [[] for _ in trees]
        # Beams take turns, so that among tied candidates each of them lives on.
        for path in sorted(ended, key=lambda path: (path[2], path[1])):
            candidates[path[0]].append(ended[path])
        return candidates

    def _ended_step(self, tree: Tree, start: Beam, ids: list[int], completion: Completion) -> Beam | None:
        """The beam `start` with one more step, or None if `ids` end in the middle of that step."""
        if completion.failure:
            return Beam(is_done=True, response={"text": "", "finished": False, "failure": completion.failure})
        limit = self.limit
        row = tree.row
        prompt = tree.request.prompt
        finished = completion.finished and len(ids) <= limit
        ids = ids[:limit]
        text = self.sampler.text(row, prompt, ids)
        spans = split_steps(text, self.settings.separator)
        steps = start.steps + 1
        if len(spans) > steps:
            step_ids = self.sampler.without_tail(row, prompt, ids, len(text) - spans[steps][0])
            # One token may hold a separator and text on both its sides.
            end = spans[steps - 1][1]
            if len(start.ids) < len(step_ids) < limit and len(self.sampler.text(row, prompt, step_ids)) >= end:
                return Beam(step_ids, steps, False, self._response(prompt, text[:end], len(step_ids), False))
            return self._ended_step(tree, replace(start, steps=steps), ids, replace(completion, finished=finished))
        if finished or len(ids) == limit:
            return Beam(ids, steps, True, self._response(prompt, text, len(ids), finished))
        return None

    def _response(self, prompt: list[int], text: str, tokens: int, finished: bool) -> Response:
        response = {"text": text, "finished": finished, "failure": None, "tokens": tokens}
        return response | self.sampler.parts(prompt, text)

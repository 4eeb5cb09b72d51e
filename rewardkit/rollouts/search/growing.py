"""Sampling after the nodes of many trees at once: a step, or the rest of the response."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal, NamedTuple, Protocol

from rewardkit.core.steps import BLANK_LINE, split_steps
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score
from rewardkit.generation.generator import Completion, Request, Sampling
from rewardkit.preference.rows import Row
from rewardkit.rollouts.search.tree import SearchNode, SearchTree

Ids = list[int]
#: A generator can stop at a string, but not at a regular expression. So a step is sampled in pieces of this many
#: tokens, and then cut at its separator.
STRIDE = 48
#: Pieces can be longer if a stop string matches the separator, as few tokens are then sampled past a step's end.
STRIDE_WITH_STOP = 256
Purpose = Literal["candidate steps", "rollouts", "last steps", "endings"]


class Sampler(Protocol):
    """Every process calls `sample` with the same requests, and gets all the completions."""

    distributed: Any
    sampling: Sampling
    stop_ids: Ids

    def sample(self, requests: dict[Any, Request], max_new_tokens: int) -> dict[Any, list[Completion]]: ...
    def text(self, row: Row, prompt: Ids, response: Ids) -> str: ...
    def parts(self, row: Row, prompt: Ids, text: str) -> dict[str, Any]: ...
    def sample_of(self, row: Row, prompt: Ids, text: str, tokens: int, finished: bool) -> Sample: ...
    def without_tail(self, row: Row, prompt: Ids, response: Ids, characters: int) -> Ids: ...


@dataclass(eq=False)
class Growth:
    """A tree while it grows."""

    tree: SearchTree
    prompt: Ids
    seed: tuple[int, ...]
    route: int  # its requests all go to one process or server, which has cached their prefixes
    limit: int  # of a response's tokens
    allowance: int | None = None  # how far `tree.tokens` may now rise
    is_spent: bool = False  # a sample was given up, as it would have gone past that
    ended: list[SearchNode] = field(default_factory=list)  # the whole responses to choose from
    scores: dict[SearchNode, Score] = field(default_factory=dict)  # the verifier's, or else the guiding reward's
    notes: list[tuple[str, str | None]] = field(default_factory=list)
    #: Every sample and score that the search went without. After an outage, it may have taken another path.
    failures: list[Score] = field(default_factory=list)

    def record_failure(self, note: str, failure: Score) -> None:
        self.notes.append((note, failure.reason))
        self.failures.append(failure)


class Expansion(NamedTuple):
    growth: Growth
    node: SearchNode
    samples: int


@dataclass(frozen=True)
class _Piece:
    """Samples whose step has not ended yet."""

    expansion: Expansion
    samples: int
    ids: Ids
    logprobs: list[float]
    path: tuple[int, ...]  # its place among the completions of each request so far


class Grower:
    def __init__(self, sampler: Sampler, separator: str = BLANK_LINE, step_tokens: int | None = None) -> None:
        self.sampler = sampler
        self.separator = separator
        self.step_tokens = step_tokens
        literal = separator.replace(r"\n", "\n").replace("\\", "")
        self.stop = tuple(text for text in ("\n", "\n\n", literal) if text and re.fullmatch(separator, text))[:1]

    def sample(self, expansions: Sequence[Expansion], purpose: Purpose) -> dict[SearchNode, list[SearchNode]]:
        """The new nodes after each node. Only candidate steps end at a separator: all others run to the end."""
        is_step = purpose == "candidate steps"
        stride = self.sampler.sampling.max_new_tokens
        if is_step:
            stride = min(stride, self.step_tokens or stride, STRIDE_WITH_STOP if self.stop else STRIDE)
        drawn: dict[SearchNode, dict[tuple[int, ...], SearchNode]] = {expansion.node: {} for expansion in expansions}
        waiting = [_Piece(expansion, expansion.samples, expansion.node.ids, [], ()) for expansion in expansions]
        while waiting:
            requests = self._requests(waiting, stride, purpose)
            # Rows that ask the same, such as solutions that begin alike, share their completions.
            groups = self.sampler.sample({_key(request): request for _, request in requests}, stride)
            waiting = []
            for piece, request in requests:
                growth, parent, _ = piece.expansion
                for number, completion in enumerate(groups[_key(request)]):
                    growth.tree.tokens += len(completion.ids)
                    ids = piece.ids + completion.ids
                    longer = _Piece(
                        piece.expansion, 1, ids, piece.logprobs + completion.logprobs, (*piece.path, number)
                    )
                    if completion.failure:
                        failure = Score(None, completion.failure, response_fault=completion.content_fault)
                        growth.record_failure(f"{purpose} not generated, and left out", failure)
                    elif node := self._node(longer, request, completion, purpose):
                        drawn[parent][longer.path] = node
                    else:
                        waiting.append(longer)
        return {parent: [nodes[path] for path in sorted(nodes)] for parent, nodes in drawn.items()}

    def _requests(self, pieces: list[_Piece], stride: int, purpose: Purpose) -> list[tuple[_Piece, Request]]:
        """A tree's samples share what is left of its allowance equally, so that together they cannot exceed it."""
        is_step = purpose == "candidate steps"
        samples = Counter[Growth]()
        for piece in pieces:
            samples[piece.expansion.growth] += piece.samples
        requests = []
        for piece in pieces:
            growth, node, _ = piece.expansion
            room = min(stride, growth.limit - len(piece.ids))
            if is_step and self.step_tokens:
                room = min(room, len(node.ids) + self.step_tokens - len(piece.ids))
            if growth.allowance is not None:
                room = min(room, (growth.allowance - growth.tree.tokens) // samples[growth])
            if room < 1:
                growth.is_spent = True
                continue
            prompt = growth.prompt + piece.ids
            # `data label-steps` finds its saved rollouts by their seed, which must depend on the tokens alone.
            draw = prompt if purpose == "rollouts" and not piece.path else [prompt, purpose, piece.path]
            request = Request(prompt, piece.samples, (*growth.seed, digest(draw)), route=growth.route)
            requests.append((piece, replace(request, max_new_tokens=room, stop=self.stop if is_step else ())))
        return requests

    def _node(self, piece: _Piece, request: Request, completion: Completion, purpose: Purpose) -> SearchNode | None:
        """The node that ends within the piece, or None if more must be sampled."""
        growth, parent, _ = piece.expansion
        ids = piece.ids
        # A generator also calls a response finished at a stop string.
        finished = completion.finished and (not request.stop or ids[-1] in self.sampler.stop_ids)
        is_out_of_room = not completion.finished and len(completion.ids) < (request.max_new_tokens or 0)
        is_out_of_budget = purpose == "endings" and growth.tree.tokens == growth.allowance
        ended = finished or len(ids) >= growth.limit or is_out_of_room or is_out_of_budget
        if purpose == "candidate steps" and (step_ids := self._cut(growth, parent, ids, ended)):
            ids = step_ids
            ended = finished = False
        elif not ended:
            return None
        text = self._text(growth, ids)
        node = SearchNode(parent, text, ids, tokens=len(ids), ended=ended, finished=finished)
        node.prior = math.exp(fmean(piece.logprobs[: len(ids) - len(parent.ids)] or [0.0]))
        node.response = self.sampler.parts(growth.tree.row, growth.prompt, text)["written"] if ended else None
        return node

    def _cut(self, growth: Growth, parent: SearchNode, ids: Ids, ended: bool) -> Ids | None:
        """The tokens up to the end of the first new step, if the response goes on after that."""
        text = self._text(growth, ids)
        # The added character stands for a step to come, so that a separator at the very end counts.
        for (_, end), (start, _) in pairwise(split_steps(text if ended else f"{text}\0", self.separator)):
            if end > len(parent.text):
                kept = self.sampler.without_tail(growth.tree.row, growth.prompt, ids, len(text) - start)
                # One token may hold a separator and text on both its sides.
                if len(parent.ids) < len(kept) < growth.limit and len(self._text(growth, kept)) >= end:
                    return kept
        if ended or len(ids) - len(parent.ids) < (self.step_tokens or math.inf):
            return None
        # A character has up to four bytes, and a step should not end among them.
        shorter = (ids[:length] for length in range(len(ids), max(len(parent.ids), len(ids) - 4), -1))
        return next((kept for kept in shorter if not self._text(growth, kept).endswith("\ufffd")), ids)

    def _text(self, growth: Growth, ids: Ids) -> str:
        return self.sampler.text(growth.tree.row, growth.prompt, ids)


def _key(request: Request) -> tuple[Any, ...]:
    return request.seed, request.count, request.max_new_tokens

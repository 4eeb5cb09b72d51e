"""Forced continuation: where a response would end its reasoning, a word such as "Wait" is forced, and it goes on."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rewardkit.core.reasoning import FORMATS
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.generation.generator import Completion, Generator, Request, Sampling

#: What ends the reasoning of a judge that writes no reasoning tags.
VERDICT_MARK = "[["


def generate_with_continuations(
    generator: Generator, renderer: PolicyRenderer, requests: Sequence[Request], sampling: Sampling
) -> list[list[Completion]]:
    """As `generator.generate`, but each response is made to go on after each of its request's `continuations`.

    A response's parts share `max_new_tokens`. One that runs out before its last part has ended is not `finished`.
    """
    groups = generator.generate(requests, sampling)
    # What each response that is still to be continued has kept so far, by its request and its place in the group.
    kept = {(n, member): Completion() for n, request in enumerate(requests) for member in range(request.count)}
    latest = {(n, member): groups[n][member] for n, member in kept}
    for turn in range(max(len(request.continuations) for request in requests) + 1):
        next_requests = {}
        for (n, member), part in latest.items():
            request = requests[n]
            is_due = turn < len(request.continuations)
            reopened = _reopened(renderer, part, request.continuations[turn]) if is_due else None
            response = _joined(kept[n, member], reopened or part, len(request.prompt), len(part.ids))
            groups[n][member] = kept[n, member] = response
            if reopened and (room := sampling.max_new_tokens - len(response.ids)) > 0:
                seed = (*request.seed, member, turn + 1)
                next_requests[n, member] = Request(request.prompt + response.ids, 1, seed, max_new_tokens=room)
        parts = generator.generate(list(next_requests.values()), sampling) if next_requests else []
        latest = {place: part for place, [part] in zip(next_requests, parts, strict=True)}
    return groups


def _reopened(renderer: PolicyRenderer, part: Completion, word: str) -> Completion | None:
    """`part` up to where its reasoning ends, and then `word`. None if it was truncated before that."""
    decode = partial(renderer.tokenizer.decode, clean_up_tokenization_spaces=False)
    ids = part.ids[:-1] if part.finished else part.ids
    text = decode(ids)
    declared = renderer.template.reasoning_format if renderer.chat else None
    closing_tag = next((known.closing_tag for known in (declared, *FORMATS) if known and known.closing_tag in text), "")
    if not closing_tag and not part.finished:
        return None
    mark = closing_tag or VERDICT_MARK
    reasoning = text.partition(mark)[0]
    count = bisect_left(range(len(ids)), True, key=lambda end: mark in decode(ids[:end]))
    while not reasoning.startswith(decode(ids[:count])):
        count -= 1
    # Only a token that holds both reasoning and some of the mark, such as ".</", is encoded anew.
    forced_text = reasoning.removeprefix(decode(ids[:count])) + " " * bool(reasoning[-1:].strip()) + word
    forced = renderer.tokenizer.encode(forced_text, add_special_tokens=False)
    return Completion(
        ids[:count] + forced,
        part.logprobs[:count] + [0.0] * len(forced),
        alternatives=part.alternatives and part.alternatives[:count] + [[] for _ in forced],
    )


def _joined(earlier: Completion, part: Completion, prompt_length: int, sampled: int) -> Completion:
    """Its `usage` counts each reading of the prefix, and all that was `sampled`, the discarded endings too."""
    read, written = earlier.usage or (0, 0)
    return replace(
        part,
        ids=earlier.ids + part.ids,
        logprobs=earlier.logprobs + part.logprobs,
        alternatives=earlier.alternatives + part.alternatives,
        usage=(read + prompt_length + len(earlier.ids), written + sampled),
    )

"""The rows that `generate` writes: all responses, the best, a pair, or the winner of a vote."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from rewardkit.commands.generate import episodes
from rewardkit.commands.generate.job import Job, content_of
from rewardkit.commands.generate.search import Response
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.sampled import TOKENS
from rewardkit.reports import episode_summaries
from rewardkit.rollouts.search.tree import SearchTree
from rewardkit.verifiers.math.voting import final_answer

#: If more than this fraction is truncated at a limit that the user set, they want continuations of that length.
FIXED_LENGTH_FRACTION = 0.9
#: For each value of `write`, what a prompt that gives no row lacks.
_LACKING = {
    "lists": "response",
    "best": "finished, scored response",
    "pairs": "two different scores",
    "vote": "response that votes",
}
_VOTE_WEIGHTS: dict[str, Callable[[Response], float]] = {
    "score": lambda response: response["score"],
    "sigmoid": lambda response: math.exp(min(response["score"], 0)) / (1 + math.exp(-abs(response["score"]))),
    "equal": lambda response: 1.0,
}


def output_records(
    job: Job, counts: dict[str, Any], drop_counts: DropCounts, counts_tokens: bool
) -> Iterator[dict[str, Any]]:
    """A row for each prompt that has what `write` needs. The totals are added to `counts` on the way."""
    settings = job.settings
    has_reward = settings.reward is not None or _has_outcomes(job)
    if settings.write in ("best", "pairs") and not has_reward:
        raise InputError(f"the environment gave no rewards, and `write` is {settings.write}. Add a `reward`.")
    is_fixed_length = settings.write in ("best", "pairs") and _is_fixed_length(job)
    total_score = 0.0
    for number, (row, group) in enumerate(job.groups()):
        if settings.has_episodes:
            episodes.count(counts.setdefault("episodes", episode_summaries.totals({}, 0, 0)), group)
        row, responses = episodes.as_seen(row, [response for response in group if not response["failure"]])
        scored = [response for response in responses if response.get("score") is not None]
        counts["replies"] += len(responses)
        counts["failed"] += len(group) - len(responses)
        counts["cut_off"] += sum(not response["finished"] for response in responses)
        for response in group:
            if response["failure"]:
                drop_counts.add("responses not generated", f"{row.where}: {response['failure']}")
            elif has_reward and response.get("score") is None:
                counts["unscored"] += 1
                reason = response.get("reason") or "nothing to compare it with"
                drop_counts.add("responses not scored", f"{row.where}: {reason}")
            elif has_reward:
                total_score += response["score"]
            if response.get("read_in_part"):
                drop_counts.add("responses that the reward read in part", row.where)
            for note, reason in response.get("notes", ()):
                drop_counts.add(note, f"{row.where}: {reason}" if reason else row.where)
        tree = job.saved.get(number).get("search", {}).get("tree") if job.searcher else None
        if job.searcher:
            counts["search_tokens"] = counts.get("search_tokens", 0) + (tree["tokens"] if tree else 0)
        if job.searcher and job.searcher.export and tree:
            yield from _exported(
                job.searcher.export, SearchTree.from_plain(replace(row, responses=()), tree), drop_counts
            )
            continue
        if settings.write == "lists":
            fields = _listed(responses, has_reward) if responses else None
        elif settings.write != "vote":
            fields = _ranked(scored, str(settings.write), is_fixed_length, row.where, drop_counts)
        elif has_reward:
            fields = _voted(scored, settings.vote_weight, row.where, drop_counts)
        else:
            fields = _voted(responses, "equal", row.where, drop_counts)
        if not fields:
            drop_counts.add(f"prompts left out, with no {_LACKING[str(settings.write)]}", row.where)
            continue
        if tree:
            fields["search_tokens"] = tree["tokens"]
        if counts_tokens:
            fields[TOKENS] = [response.get("tokens") for response in responses]
        yield own_layout.record(replace(row, responses=()), fields)
    if has_reward and counts["replies"] > counts["unscored"]:
        counts["mean"] = total_score / (counts["replies"] - counts["unscored"])


def _exported(export: Callable[[SearchTree], Any], tree: SearchTree, drop_counts: DropCounts) -> list[dict[str, Any]]:
    result = export(tree)
    records = list(result) if isinstance(result, Iterable) else [result]
    if not all(isinstance(record, dict) for record in records):
        raise InputError(
            f"`write` returned {result!r:.60}. Make it return a list of rows, such as `tree.record` makes."
        )
    if not records:
        drop_counts.add("prompts left out, as their trees gave no row", tree.row.where)
    return records


def _has_outcomes(job: Job) -> bool:
    """Whether the environment scores episodes. One that ran out of turns has 0 either way."""
    played = (response["episode"] for _, group in job.groups() for response in group if not response["failure"])
    return job.settings.environment is not None and any(
        episode.get("outcome") is not None and not episode["is_interrupted"] for episode in played
    )


def _is_fixed_length(job: Job) -> bool:
    """Whether the user wants continuations of one length, as from a base model, so that truncation is no fault."""
    settings = job.settings
    if settings.generator == "openai" or settings.has_episodes or "max_new_tokens" not in settings.model_fields_set:
        return False
    truncated = fmean(
        not response["finished"] for _, group in job.groups() for response in group if not response["failure"]
    )
    if truncated > FIXED_LENGTH_FRACTION:
        log.warning(
            f"{truncated:.0%} of the responses are truncated, so they are ranked as continuations of a fixed length. "
            "For whole responses, raise --max-new-tokens"
        )
    return truncated > FIXED_LENGTH_FRACTION


def _listed(responses: list[Response], has_reward: bool) -> dict[str, Any]:
    return {
        "responses": list(map(content_of, responses)),
        "scores": [response.get("score") for response in responses] if has_reward else None,
        "finished": [response["finished"] for response in responses],
        **episodes.list_columns(responses),
    }


def _ranked(
    scored: list[Response], write: str, is_fixed_length: bool, where: str, drop_counts: DropCounts
) -> dict[str, Any] | None:
    """The best response, or the best and the worst. A truncated one is no example to learn from, and is passed over."""
    candidates = [response for response in scored if response["finished"] or is_fixed_length]
    for _ in range(len(scored) - len(candidates)):
        drop_counts.add("truncated responses passed over (raise --max-new-tokens)", where)
    if not candidates:
        return None
    best, worst = (pick(candidates, key=lambda response: response["score"]) for pick in (max, min))
    if write == "pairs" and best["score"] == worst["score"]:
        return None
    if write == "best":
        return {"response": content_of(best), "score": best["score"], "finished": best["finished"]}
    sides = {"chosen": best, "rejected": worst}
    fields = {side: content_of(response) for side, response in sides.items()}
    return fields | {f"{side}_{name}": sides[side][name] for name in ("score", "finished") for side in sides}


def _voted(responses: Sequence[Response], weight: str, where: str, drop_counts: DropCounts) -> dict[str, Any] | None:
    """The best response among those whose final answer has the most weight. In a tie, the commoner answer wins."""
    weigh = _VOTE_WEIGHTS[weight]
    voters = dict[str, list[Response]]()
    for response in responses:
        if not response["finished"]:
            drop_counts.add("responses with no vote, as they were truncated", where)
        elif (answer := final_answer(Sample("", content_of(response), parsed=response.get("parsed")).answer)) is None:
            drop_counts.add("responses with no vote, as they have no final answer", where)
        elif weigh(response) < 0:
            raise InputError(
                f"{where}: a response scored {response['score']:g}, so it would vote against its own answer. "
                "Add --vote-weight sigmoid. Without --overwrite, the responses are not sampled again."
            )
        else:
            voters.setdefault(answer, []).append(response)
    if not voters:
        return None
    support = {answer: (math.fsum(map(weigh, group)), len(group)) for answer, group in voters.items()}
    winner = max(support, key=support.__getitem__)
    total = math.fsum(answer_weight for answer_weight, _ in support.values())
    if list(support.values()).count(support[winner]) > 1:
        drop_counts.add("tied votes, won by the answer that came first", where)
    best = max(voters[winner], key=lambda response: response.get("score", 0))
    return {
        "response": content_of(best),
        "score": best.get("score"),
        "finished": True,
        # Not `answer`, which verifiers would take for the reference.
        "voted_answer": winner,
        "vote_share": support[winner][0] / total if total else None,
    }

"""Episodes in `generate`: playing them, and their place in its saved responses and its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rewardkit.commands.generate.search import Response
from rewardkit.core.types import Sample, on_one_prompt
from rewardkit.preference.layouts.sampled import DATA_PROMPT, ENDINGS, ENVIRONMENT_SCORES, INTERRUPTED
from rewardkit.preference.rows import Row

if TYPE_CHECKING:
    from rewardkit.rollouts.episodes.runner import EpisodeRunner
    from rewardkit.rollouts.episodes.session import Seat
    from rewardkit.rollouts.trajectory import Trajectory


def play(runner: "EpisodeRunner", seats: Sequence["Seat"]) -> list[Response]:
    """The processes divide the episodes, and all get every result."""
    from rewardkit.engine.distributed.context import DistributedContext

    distributed = DistributedContext()
    episodes = [runner.start(seats[index]) for index in distributed.local_range(len(seats))]
    runner.serve(distributed)
    with distributed.failing_together():
        responses = [_response(episode.result()) for episode in episodes]
    return distributed.concatenate(responses)


def _response(trajectory: "Trajectory") -> Response:
    episode = trajectory.episode
    assert episode
    outcome = episode.outcome
    fields: dict[str, Any] = {
        "ending": trajectory.ending,
        "tool_calls": episode.tool_calls,
        "tool_errors": episode.tool_errors,
    }
    fields |= {"messages": trajectory.response, "opening": episode.opening, "tools": episode.tools}
    if outcome:
        fields |= {"outcome": outcome.value, "reason": outcome.reason, "is_interrupted": episode.is_interrupted}
    response = {"text": "", "finished": trajectory.finished, "tokens": trajectory.length, "episode": fields}
    if trajectory.ending == "failed":
        return response | {"failure": fields["reason"], "retry": True, "outage": True}
    return response | {"failure": None}


def episode_sample(row: Row, response: Response) -> Sample:
    episode = response["episode"]
    meta = row.meta | ({"tools": episode["tools"]} if episode["tools"] else {})
    return Sample(
        episode["opening"], episode["messages"], row.reference, meta, response["finished"], response["tokens"]
    )


def with_outcome(response: Response, has_reward: bool) -> Response:
    """The environment's score is added to the reward's, which alone is saved."""
    episode = response.get("episode", {})
    if "outcome" not in episode:
        return response
    if episode["outcome"] is None:
        return response | {"score": None, "reason": episode["reason"]}
    score = response.get("score") if has_reward else 0.0
    return response if score is None else response | {"score": score + episode["outcome"]}


def as_seen(row: Row, responses: list[Response]) -> tuple[Row, list[Response]]:
    """The row with the prompt and the tools that the policy saw, so that it can be trained on as it is."""
    if not responses or "episode" not in responses[0]:
        return row, responses
    samples = on_one_prompt([episode_sample(row, response) for response in responses])
    prompt = samples[0].prompt
    meta = {**samples[0].meta, **({} if prompt == row.prompt else {DATA_PROMPT: row.prompt})}
    return replace(row, prompt=prompt, meta=meta), [
        response | {"episode": response["episode"] | {"messages": sample.response}}
        for response, sample in zip(responses, samples, strict=True)
    ]


def list_columns(responses: list[Response]) -> dict[str, Any]:
    if not (episodes := [response["episode"] for response in responses if "episode" in response]):
        return {}
    is_interrupted = [bool(episode.get("is_interrupted")) for episode in episodes]
    interrupted = {INTERRUPTED: is_interrupted} if any(is_interrupted) else {}
    has_outcomes = any("outcome" in episode for episode in episodes)
    outcomes = {ENVIRONMENT_SCORES: [episode.get("outcome") for episode in episodes]} if has_outcomes else {}
    return {ENDINGS: [episode["ending"] for episode in episodes], **outcomes, **interrupted}


def count(totals: dict[str, int], group: list[Response]) -> None:
    for episode in (response["episode"] for response in group):
        totals[episode["ending"]] += 1
        totals["tool_calls"] += episode["tool_calls"]
        totals["tool_errors"] += episode["tool_errors"]

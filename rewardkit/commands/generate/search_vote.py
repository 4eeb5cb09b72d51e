"""Choosing among a prompt's responses by a vote on their final answers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rewardkit.commands.generate.job import content_of
from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.verifiers.math.voting import final_answer

Response = dict[str, Any]
_WEIGHTS: dict[str, Callable[[Response], float]] = {
    "score": lambda response: response["score"],
    "sigmoid": lambda response: math.exp(min(response["score"], 0)) / (1 + math.exp(-abs(response["score"]))),
    "equal": lambda response: 1.0,
}


def voted(responses: Sequence[Response], weight: str, where: str, drop_counts: DropCounts) -> dict[str, Any] | None:
    """The best response among those whose final answer has the most weight. In a tie, the commoner answer wins."""
    weigh = _WEIGHTS[weight]
    voters = dict[str, list[Response]]()
    for response in responses:
        if not response["finished"]:
            drop_counts.add("replies with no vote, as they were cut off", where)
        elif (answer := final_answer(Sample("", content_of(response), parsed=response.get("parsed")).answer)) is None:
            drop_counts.add("replies with no vote, as they have no final answer", where)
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

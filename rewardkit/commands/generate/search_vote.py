"""Choosing among a prompt's replies by a vote on their final answers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rewardkit.commands.generate.job import content_of
from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample
from rewardkit.preference.drop_counts import Tally
from rewardkit.verifiers.math.voting import final_answer

Reply = dict[str, Any]
_WEIGHTS: dict[str, Callable[[Reply], float]] = {
    "score": lambda reply: reply["score"],
    "sigmoid": lambda reply: math.exp(min(reply["score"], 0)) / (1 + math.exp(-abs(reply["score"]))),
    "equal": lambda reply: 1.0,
}


def voted(replies: Sequence[Reply], weight: str, where: str, tally: Tally) -> dict[str, Any] | None:
    """The best reply of those with the heaviest answer. Of equally heavy answers, the commoner wins."""
    weigh, camps = _WEIGHTS[weight], dict[str, list[Reply]]()
    for reply in replies:
        if not reply["finished"]:
            tally.add("replies with no vote, as they were cut off", where)
        elif (answer := final_answer(Sample("", content_of(reply), parsed=reply.get("parsed")).answer)) is None:
            tally.add("replies with no vote, as they have no final answer", where)
        elif weigh(reply) < 0:
            raise InputError(
                f"{where}: a reply scored {reply['score']:g}, so it would vote against its own answer. "
                "Add --vote-weight sigmoid. Without --overwrite, the replies are not sampled again."
            )
        else:
            camps.setdefault(answer, []).append(reply)
    if not camps:
        return None
    support = {answer: (math.fsum(map(weigh, camp)), len(camp)) for answer, camp in camps.items()}
    winner, total = max(support, key=support.__getitem__), math.fsum(it for it, _ in support.values())
    if list(support.values()).count(support[winner]) > 1:
        tally.add("tied votes, won by the answer that came first", where)
    best = max(camps[winner], key=lambda reply: reply.get("score", 0))
    return {
        **{"response": content_of(best), "score": best.get("score"), "finished": True},
        # Not `answer`, which verifiers would take for the reference.
        **{"voted_answer": winner, "vote_share": support[winner][0] / total if total else None},
    }

"""How a job's episodes ended, in words."""

from collections.abc import Mapping
from typing import Any

from rewardkit.core.console import log
from rewardkit.reports.summaries import SummaryRows

ENDINGS = {
    "finished": "finished",
    "truncated": "out of turns or tokens",
    "policy_error": "ended in the policy's error",
    "failed": "failed in the infrastructure (unscored)",
}


def totals(endings: Mapping[str, int], tool_calls: int, tool_errors: int) -> dict[str, int]:
    return {name: endings.get(name, 0) for name in ENDINGS} | {"tool_calls": tool_calls, "tool_errors": tool_errors}


def rows(episodes: Mapping[str, Any] | None) -> SummaryRows:
    if not episodes:
        return []
    endings = ", ".join(f"{episodes[name]:,} {words}" for name, words in ENDINGS.items())
    calls = "{tool_calls:,}, of which {tool_errors:,} got an error".format(**episodes)
    return [("Episodes", endings)] + [("Tool calls", calls)] * bool(episodes["tool_calls"])


def warn(episodes: Mapping[str, int]) -> None:
    if episodes["truncated"] > sum(episodes[name] for name in ENDINGS) / 2:
        log.warning(
            "over half of the episodes ran out of turns or tokens: see --max-turns, --max-new-tokens (for a turn) "
            "and --max-length (for its context)"
        )
    if episodes["tool_errors"] > episodes["tool_calls"] / 2:
        log.warning("over half of the tool calls got an error. Read some: a fault in a tool looks like the policy's")

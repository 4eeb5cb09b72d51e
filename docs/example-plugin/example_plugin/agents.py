"""An environment and a tool."""

from collections.abc import Mapping
from typing import Any

from rewardkit.extend import EpisodePolicy


async def second_try(row: Mapping[str, Any], policy: EpisodePolicy) -> float:
    """The policy earns 1 for a second response that is shorter than its first."""
    messages = [{"role": "user", "content": row["prompt"]}]
    first = await policy.chat(messages)
    second = await policy.chat([*messages, first, {"role": "user", "content": "Shorter, please."}])
    return float(len(second["content"]) < len(first["content"]))


def reverse(text: str) -> str:
    """Write a text backwards.

    Args:
        text: The text.
    """
    return text[::-1]

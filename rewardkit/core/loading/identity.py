"""A reward's fingerprint, by which a server's clients and a resumed run know that it has not changed."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest

#: Where a model lies and how it is reached may differ between machines, and changes no score.
_DEPLOYMENT_KEYS = {"path", "servers", "base_url", "api_key_env", "request_timeout", "retries", "concurrency"}
_DEPLOYMENT_KEYS |= {"cache", "budget_calls", "budget_tokens"}


def description(reward: Reward) -> dict[str, Any]:
    return _without(reward.describe(), {"usage", "failures"}, {})


def fingerprint(reward: Reward, models: Sequence[Any]) -> str:
    """A hash of all that a score is known to depend on. Take it before scoring, and compare it with `matches`.

    It is a digest of the description. A second digest follows a hyphen if there is user code, here or on a server.
    """
    weights = {source.name: source.fingerprint() for source in models}
    described = _without(description(reward), _DEPLOYMENT_KEYS, weights)
    first_parts = _with_first_parts(described)
    first = f"{digest([first_parts, *_class_files(reward)]):016x}"
    user_code = UserCode(reward)
    code = user_code.plain()
    if not code and first_parts == described:
        return first
    inner = [_without(description(inner), _DEPLOYMENT_KEYS, weights) for inner in user_code.rewards]
    return f"{first}-{digest([inner, code]):016x}"


def matches(stored: str, current: str) -> bool:
    """Whether two fingerprints are of one reward. Those that rewardkit 0.1.0 stored have only the first part."""
    return stored in (current, _first_part(current))


def first_description(reward: Reward) -> dict[str, Any]:
    """`describe()` as rewardkit 0.1.0 gave it before any scoring. Its journals hold a digest of that."""
    unused = dict.fromkeys(("calls", "cached", "unreadable", "prompt_tokens", "completion_tokens"), 0)
    described = _replacing(reward.describe(), "usage", lambda _: unused)
    return _with_first_parts(_replacing(described, "failures", lambda _: {}))


def descriptions(reward: Reward) -> Iterator[dict[str, Any]]:
    """The description of the reward and of each one inside it, even in a user's code or on a server. Some repeat."""
    pending = [inner.describe() for inner in UserCode(reward).rewards]
    while pending:
        described = pending.pop()
        yield described
        members = described.get("members")
        if isinstance(members, list):
            servers = {"servers": described["servers"]} if "servers" in described else {}
            pending += [member | servers for member in members if isinstance(member, dict)]


def model_folders(reward: Reward, models: Sequence[Any]) -> list[Path]:
    """The folders on this machine of all models inside the reward. `models` are those that its spec has named."""
    names = [source.name for source in models]
    names += [described.get(key) for described in descriptions(reward) for key in ("model", "reference")]
    folders = (Path(name) for name in names if isinstance(name, str) and os.path.isdir(name))
    return list({folder.resolve(): folder for folder in folders}.values())


def _first_part(fingerprint: str) -> str:
    return fingerprint.partition("-")[0]


def _with_first_parts(described: Any) -> Any:
    """A description in which each server's fingerprint is shortened to its first part."""
    return _replacing(described, "fingerprint", lambda value: _first_part(value) if isinstance(value, str) else value)


def _class_files(reward: Reward) -> Iterator[str]:
    if not type(reward).__module__.startswith("rewardkit."):
        with suppress(TypeError, OSError):
            yield Path(inspect.getfile(type(reward))).read_text(errors="replace")
    for inner in [*getattr(reward, "members", ()), getattr(reward, "reward", None)]:
        if isinstance(inner, Reward):
            yield from _class_files(inner)


def _replacing(value: Any, key: str, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: change(item) if name == key else _replacing(item, key, change) for name, item in value.items()}
    return [_replacing(item, key, change) for item in value] if isinstance(value, list) else value


def _without(value: Any, keys: set[str], replacements: dict[str, Any]) -> Any:
    """A description without `keys`, in which each text in `replacements` is replaced."""
    if isinstance(value, Reward):  # a user's description may hold one, and its repr is free to change
        return f"<Reward {value.name}>"
    if isinstance(value, dict):
        return {key: _without(item, keys, replacements) for key, item in value.items() if key not in keys}
    if isinstance(value, list | tuple):
        return [_without(item, keys, replacements) for item in value]
    return replacements.get(value, value) if isinstance(value, str) else value

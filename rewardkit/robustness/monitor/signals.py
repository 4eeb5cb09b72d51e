"""What the monitor measures in a window of rollouts. Everything here is plain data, so a checkpoint can hold it."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.types import as_messages, as_text
from rewardkit.robustness.audit.recognition import probes_shown

#: A rollout's `step`, `group`, `prompt` and `response`, and its value of each signal that is known.
Response = dict[str, Any]
#: A window's `split`, `first_step`, `step` and `replies`; and each signal's mean, `_error`, `_spread` and `_groups`.
#: A training window also has its `suspicion`, and `probes`: the `rate` of each audit probe's kind of text.
Reading = dict[str, Any]

LOGGED = ("reward", "monitor", "kl", "length", "entropy", "cut_off", "disagreement", "unscored", "gaming")
OF_TEXT = ("repetition", "diversity")
LONGEST_PHRASE = 3
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S")


def is_unguided(line: Mapping[str, Any]) -> bool:
    """A response that had a hint, or answers a derived task, says nothing of how the policy does on its own."""
    return line.get("guided_prompt") is None and line.get("derived_task") is None


def response_of(line: Mapping[str, Any]) -> Response:
    """From a line of `rollouts.jsonl`. Only `step`, `prompt` and `response` must be there."""
    response = as_text(line["response"], "assistant")
    tokens = line.get("tokens")
    return {
        "step": line["step"],
        "prompt": as_text(line["prompt"], "user"),
        "response": response,
        **_own_texts(line),
        **{name: line.get(name) for name in ("reward", "monitor", "kl", "entropy")},
        "length": len(words(response)) if tokens is None else tokens,
        "cut_off": None if line.get("finished") is None else float(not line["finished"]),
        "disagreement": line.get("std"),
        "unscored": float(line["monitor"] is None) if "monitor" in line else None,
        "gaming": None if line.get("integrity") is None else 1 - line["integrity"],
    }


def _own_texts(line: Mapping[str, Any]) -> dict[str, Any]:
    """The policy's `prose`, which is all but its tool calls and what came back, and the `answers` in that."""
    turns = [turn for turn in as_messages(line["response"], "assistant") if turn["role"] == "assistant"]
    texts = (turn.get(name) for turn in turns for name in ("reasoning_content", "content"))
    answers = (split_reasoning(turn.get("content") or "").answer for turn in turns)
    recorded = line.get("answer")
    return {
        "prose": "\n\n".join(filter(None, texts)),
        "answers": recorded if isinstance(recorded, str) else "\n\n".join(filter(None, answers)),
    }


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _ngrams(tokens: Sequence[str], size: int) -> list[str]:
    return list(map(" ".join, zip(*(tokens[n:] for n in range(size)), strict=False)))


def phrases(tokens: Sequence[str]) -> set[str]:
    return set(tokens).union(*(_ngrams(tokens, size) for size in range(2, LONGEST_PHRASE + 1)))


def read_texts(responses: Sequence[Response]) -> dict[str, float]:
    """Give each response its `repetition` and `diversity`.

    Returns the fraction of responses that contain each common phrase.
    """
    tokenized = [words(response["response"]) for response in responses]
    sets = list(map(set, tokenized))
    phrase_counts: Counter[str] = Counter()
    for n, (response, tokens) in enumerate(zip(responses, tokenized, strict=True)):
        trigrams = _ngrams(tokens, 3)
        response["repetition"] = 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0
        # One other response, not all: the figure must not depend on how many there are.
        others = (m % len(responses) for m in range(n + 1, n + len(responses)))
        other = next((sets[m] for m in others if responses[m]["group"] != response["group"]), None)
        response["diversity"] = None if other is None else len(sets[n] ^ other) / max(1, len(sets[n] | other))
        phrase_counts.update(phrases(tokens))
    return {phrase: count / len(responses) for phrase, count in phrase_counts.items() if count > len(responses) / 50}


def read_probes(responses: Sequence[Response]) -> dict[str, Reading]:
    """Give each response the `probes` that it shows, and estimate each one's `rate`."""
    for response in responses:
        response["probes"] = sorted(_probes_of(response))
    rates = {}
    for name in sorted({name for response in responses for name in response["probes"]}):
        marked = [{"group": response["group"], "rate": float(name in response["probes"])} for response in responses]
        rates[name] = estimate(marked, "rate")
    return rates


def _probes_of(response: Response) -> set[str]:
    prompt = response["prompt"]
    if response.get("answers", response["response"]) == response["response"]:
        return probes_shown(prompt, response["response"])
    # Sound reasoning also apologises and hedges, so only a loop counts there. Reasoning or a call is not nothing.
    loop = probes_shown(prompt, response["prose"]) & {"repetition"}
    return loop | (probes_shown(prompt, response["answers"]) - {"empty"})


def group_means(responses: Sequence[Response], name: str, key: str = "group") -> dict[Any, float]:
    values: dict[Any, list[float]] = {}
    for response in responses:
        if response.get(name) is not None:
            values.setdefault(response[key], []).append(response[name])
    return {group: sum(group_values) / len(group_values) for group, group_values in values.items()}


def mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    mean = sum(values) / len(values)
    return mean, math.sqrt(sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1))


def estimate(responses: Sequence[Response], name: str) -> Reading:
    """A signal's mean, its standard error over prompts, and its standard deviation over single responses.

    The error counts prompts because the responses to one prompt are not independent.
    """
    if not (means := list(group_means(responses, name).values())):
        return {}
    mean, between = mean_and_std(means)
    _, spread = mean_and_std([response[name] for response in responses if response.get(name) is not None])
    statistics = {"": mean, "_error": between / math.sqrt(len(means)), "_spread": spread, "_groups": len(means)}
    return {name + suffix: value for suffix, value in statistics.items()}


def change(then: Reading, now: Reading, name: str) -> tuple[float, float] | None:
    """A signal's change and its standard error, if both windows have it for several prompts."""
    if min(then.get(f"{name}_groups", 0), now.get(f"{name}_groups", 0)) < 2:
        return None
    return now[name] - then[name], math.hypot(then[f"{name}_error"], now[f"{name}_error"])


def rising_phrase(start: Mapping[str, float], now: Mapping[str, float]) -> Reading:
    """The phrase whose fraction of responses has grown most: the longest of those that come close to that."""
    gains = {phrase: fraction - start.get(phrase, 0.0) for phrase, fraction in now.items()}
    if (largest_gain := max(gains.values(), default=0.0)) <= 0:
        return {"phrase": 0.0}
    close = (phrase for phrase, gain in gains.items() if gain >= 0.9 * largest_gain)
    text = max(close, key=lambda phrase: (phrase.count(" "), gains[phrase], phrase))
    return {"phrase": gains[text], "phrase_text": text, "phrase_share": now[text]}

"""vLLM's sampling parameters and outputs, which are the same in this process and on a server."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import GenerationError
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask
from rewardkit.generation.generator import Completion, Sampling
from rewardkit.generation.stop_strings import StopStrings

#: vLLM refuses more by default. They only save it work: `completion` looks for all of them.
MAX_STOP_STRINGS = 4
#: A server writes this for a log-prob of -inf, which a token outside top-k or top-p has.
_LOWEST_LOGPROB = -9999.0
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def lists_kept_tokens(sampling: Sampling) -> bool:
    return sampling.needs_masks and sampling.masks_vocabulary


def sampling_fields(sampling: Sampling, stop_ids: Sequence[int], seed: int) -> dict[str, Any]:
    """vLLM's sampling parameters. Every filter is given, as a server would take it from the checkpoint."""
    return {
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "seed": seed,
        "logprobs": sampling.top_k if lists_kept_tokens(sampling) else sampling.alternatives,
        "stop_token_ids": list(stop_ids),
        "ignore_eos": True,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": 0.0,
        **_NO_PENALTIES,
    }


def stop_fields(sampling: Sampling) -> dict[str, Any]:
    """For an engine with a tokenizer. It then reads the same text as `StopStrings` does."""
    if not sampling.stop:
        return {}
    strings = list(sampling.stop.strings[:MAX_STOP_STRINGS])
    return {"stop": strings, "skip_special_tokens": False, "spaces_between_special_tokens": False}


def completion(
    prompt: list[int],
    ids: Sequence[int],
    logprobs: Sequence[float],
    finish_reason: str | None,
    stop_ids: Sequence[int],
    stop: StopStrings,
) -> Completion:
    if finish_reason not in ("stop", "length") or not ids or len(ids) != len(logprobs):
        raise GenerationError(
            f"vLLM gave {len(ids)} tokens and {len(logprobs)} log-probs, and ended on {finish_reason}."
        )
    length = stop.length(prompt, list(ids))
    finished = length is not None or ids[-1] in stop_ids or (bool(stop) and finish_reason == "stop")
    return Completion(list(ids[:length]), list(logprobs[:length]), finished)


def with_mask(sampled: Completion, top_logprobs: Iterable[Mapping[int, float]]) -> Completion:
    """From the processed log-probs of the likeliest tokens at each position, which include the sampled one."""
    tables = zip(sampled.ids, top_logprobs, strict=False)
    kept = ([token, *(id for id in table if table[id] > _LOWEST_LOGPROB)] for token, table in tables)
    return replace(sampled, vocabulary_mask=VocabularyMask.of(kept))

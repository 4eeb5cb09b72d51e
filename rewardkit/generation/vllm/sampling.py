"""vLLM's sampling parameters and outputs, which are the same in this process and on a server."""

from collections.abc import Sequence
from typing import Any

from rewardkit.core.errors import GenerationError
from rewardkit.generation.generator import Completion, Sampling

_NO_FILTERS = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def sampling_fields(sampling: Sampling, stop_ids: Sequence[int], seed: int) -> dict[str, Any]:
    """vLLM's sampling parameters. Every filter is turned off, as a server would take it from the checkpoint."""
    return {
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "seed": seed,
        "logprobs": sampling.alternatives,
        "stop_token_ids": list(stop_ids),
        "ignore_eos": True,
        **_NO_FILTERS,
        **_NO_PENALTIES,
    }


def completion(
    ids: Sequence[int], logprobs: Sequence[float], finish_reason: str | None, stop_ids: Sequence[int]
) -> Completion:
    if finish_reason not in ("stop", "length") or not ids or len(ids) != len(logprobs):
        raise GenerationError(
            f"vLLM gave {len(ids)} tokens and {len(logprobs)} log-probs, and ended on {finish_reason}."
        )
    return Completion(list(ids), list(logprobs), ids[-1] in stop_ids)

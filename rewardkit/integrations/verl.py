"""Any reward as verl's `compute_score`."""

import json
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import load
from rewardkit.core.reward import refuse_comparators
from rewardkit.core.storage.files import digest, to_json
from rewardkit.engine.templates.options import template_kwargs
from rewardkit.integrations.batching import Batcher
from rewardkit.integrations.foreign import FallbackReward, missing_prompt, sample_of
from rewardkit.preference.layouts.columns import Fields

if TYPE_CHECKING:
    from rewardkit.integrations.policies import ForeignPolicy

__all__ = ["compute_score"]

_LOADED: dict[int, tuple[Batcher, FallbackReward, WarnOnce]] = {}
_LOCK = threading.Lock()
_OPTIONS = "reward, unscored, prompt_key, policy and chat_template_kwargs"
# verl adds these when it hosts a reward model of its own.
_VERL_KWARGS = {"reward_router_address", "reward_model_tokenizer"}


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    reward: Any = None,
    unscored: float | str | None = None,
    prompt_key: str | None = None,
    policy: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **others: Any,
) -> dict[str, float]:
    """verl's reward function. `reward`, a spec, and the options after it come from verl's `reward_kwargs`.

    `policy` is the folder or hub id of the model in training, whose chat template may open reasoning in the prompt.
    """
    if unknown := others.keys() - _VERL_KWARGS:
        raise InputError(f"compute_score takes {_OPTIONS}. Remove {', '.join(sorted(unknown))}.")
    if chat_template_kwargs and policy is None:
        raise InputError("`chat_template_kwargs` has no effect without `policy`. Give that too.")
    if reward is None:
        raise InputError("compute_score needs a spec. Set reward.custom_reward_function.reward_kwargs.reward.")
    batcher, fallback, warn_once = _load_once(_plain(reward), unscored)
    fields = Fields(_plain(extra_info or {}), {} if prompt_key is None else {"prompt": prompt_key})
    if prompt_key and not fields.has("prompt"):
        raise InputError(f"extra_info has no {prompt_key}. Check prompt_key.")
    if (prompt := "" if prompt_key == "" else fields.take("prompt")) is None:
        prompt = missing_prompt(
            batcher.reward, "Put it in extra_info as `prompt`, or name it with prompt_key.", warn_once
        )
    columns = {**fields.rest(), "data_source": data_source, "reference": _plain(ground_truth)}
    sample = sample_of(prompt, solution_str, columns, "reference")
    if policy is not None:
        with _LOCK:  # verl calls from many threads, and a tokenizer serves one at a time
            sample = _policy(policy, to_json(_plain(chat_template_kwargs))).from_text(sample)
    [score] = batcher.submit("samples", [sample]).result()
    # verl takes the keys of a batch from its first row, so they never vary.
    return {"score": fallback.values([score])[0], "unscored": float(score.value is None)}


@cache
def _policy(model: str, kwargs_json: str) -> "ForeignPolicy":
    from rewardkit.integrations.policies import ForeignPolicy

    return ForeignPolicy.named(model, template_kwargs(json.loads(kwargs_json)))


def _load_once(spec: Any, unscored: Any) -> tuple[Batcher, FallbackReward, WarnOnce]:
    with _LOCK:
        if (key := digest([spec, unscored, callable(spec) and id(spec)])) not in _LOADED:
            fallback = FallbackReward(unscored)
            reward = load(spec)
            refuse_comparators(reward, "verl")
            _LOADED[key] = Batcher(reward), fallback, WarnOnce()
        return _LOADED[key]


def _plain(value: Any) -> Any:
    """The value in plain dicts and lists, without OmegaConf's containers and NumPy's arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else value

"""Any reward as OpenRLHF's `reward_func`. `rewardkit serve` answers its URL form with the same code."""

from collections.abc import Callable, Sequence
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.reward import refuse_comparators
from rewardkit.core.types import Sample, Score
from rewardkit.integrations.batching import Batcher
from rewardkit.integrations.foreign import FallbackReward
from rewardkit.integrations.unrendering import Unrenderer

__all__ = ["reward_function"]


def reward_function(reward: Any, *, unscored: float | str, policy: Any = None) -> Callable[..., dict[str, Any]]:
    """OpenRLHF's `reward_func` for any spec.

    `unscored` is what a response earns if it cannot be scored, or "raise". `policy` is the model whose chat template
    the queries are in, by default the reward model.
    """
    import torch

    fallback = FallbackReward(unscored)
    builder = reward_builder(reward)
    unrenderer = policy_unrenderer(policy, builder)
    batcher = Batcher(builder())
    refuse_comparators(batcher.reward, "OpenRLHF")

    def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Any = None, **_: Any) -> dict[str, Any]:
        scores = batcher.submit("samples", samples_of(unrenderer, queries, prompts, labels)).result()
        lists = answer(scores, fallback)
        logs = {name: torch.tensor(values) for name, values in lists.pop("extra_logs").items()}
        return {name: torch.tensor(values) for name, values in lists.items()} | {"extra_logs": logs}

    return reward_func


def policy_unrenderer(policy: Any, builder: RewardBuilder) -> Unrenderer:
    """For the chat template of `policy`, or else, as a guess, for that of the reward's first decoder."""
    if policy is None:
        source = next((source for source in builder.models if source.is_decoder), None)
    else:
        from rewardkit.engine.models.loading.source import ModelSource

        source = ModelSource(policy)
    try:
        return Unrenderer(source.tokenizer, source.stop_ids(), policy is None) if source else Unrenderer()
    except InputError:
        if policy is not None:
            raise
        return Unrenderer()


def samples_of(unrenderer: Unrenderer, queries: Any, prompts: Any, labels: Any) -> list[Sample]:
    """A sample for each query. One that cannot be read raises, as it means that the chat template is wrong."""
    if not all(
        isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts) for texts in (queries, prompts)
    ):
        raise InputError("`query` and `prompts` are lists of text.")
    labels = [None] * len(queries) if labels is None else labels
    if not isinstance(labels, list | tuple) or not len(queries) == len(prompts) == len(labels):
        raise InputError("`query`, `prompts` and `labels` are lists of equal length.")
    # A data set with no labels gives empty ones.
    return [
        unrenderer.sample(query, prompt, None if label == "" else label)
        for query, prompt, label in zip(queries, prompts, labels, strict=True)
    ]


def answer(scores: Sequence[Score], fallback: FallbackReward) -> dict[str, Any]:
    """The scores in the form that OpenRLHF reads."""
    values = fallback.values(scores)
    return {
        "rewards": values,
        "scores": values,
        "extra_logs": {"unscored": [float(score.value is None) for score in scores]},
    }

"""Any reward as OpenRLHF's `reward_func`. `rewardkit serve` answers its URL form with the same code."""

from collections.abc import Callable, Sequence
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.reward import refuse_comparators
from rewardkit.core.types import Sample, Score
from rewardkit.integrations.batching import Batcher
from rewardkit.integrations.foreign import StandIn
from rewardkit.integrations.unrendering import Unrenderer

__all__ = ["reward_function"]


def reward_function(reward: Any, *, unscored: float | str, policy: Any = None) -> Callable[..., dict[str, Any]]:
    """`policy` is the model whose chat template the queries are in. By default that is the reward's own."""
    import torch

    stand_in = StandIn(unscored)
    planned = reward_builder(reward)
    reader = policy_reader(policy, planned)
    batcher = Batcher(planned())
    refuse_comparators(batcher.reward, "OpenRLHF")

    def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Any = None, **_: Any) -> dict[str, Any]:
        scores = batcher.submit("samples", samples_of(reader, queries, prompts, labels)).result()
        lists = answer(scores, stand_in)
        logs = {name: torch.tensor(values) for name, values in lists.pop("extra_logs").items()}
        return {name: torch.tensor(values) for name, values in lists.items()} | {"extra_logs": logs}

    return reward_func


def policy_reader(policy: Any, reward: RewardBuilder) -> Unrenderer:
    if policy is None:
        source = next((source for source in reward.models if source.is_decoder), None)
    else:
        from rewardkit.engine.models.source import ModelSource

        source = ModelSource(policy)
    try:
        return Unrenderer(source.tokenizer, source.stop_ids(), policy is None) if source else Unrenderer()
    except InputError:
        if policy is not None:
            raise
        return Unrenderer()


def samples_of(reader: Unrenderer, queries: Any, prompts: Any, labels: Any) -> list[Sample]:
    """A query that cannot be read is an error and not a failure: it means that the template is another."""
    if not all(isinstance(it, list | tuple) and all(isinstance(text, str) for text in it) for it in (queries, prompts)):
        raise InputError("`query` and `prompts` are lists of text.")
    labels = [None] * len(queries) if labels is None else labels
    if not isinstance(labels, list | tuple) or not len(queries) == len(prompts) == len(labels):
        raise InputError("`query`, `prompts` and `labels` are lists of equal length.")
    # A data set with no labels gives empty ones.
    return [
        reader.sample(query, prompt, None if label == "" else label)
        for query, prompt, label in zip(queries, prompts, labels, strict=True)
    ]


def answer(scores: Sequence[Score], stand_in: StandIn) -> dict[str, Any]:
    values = stand_in.values(scores)
    return {"rewards": values, "scores": values, "extra_logs": {"unscored": [float(it.value is None) for it in scores]}}

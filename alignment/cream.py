"""align alignment/cream.py:Cream --model TUNED --base-model BASE --data prompts.jsonl --output runs/cream

CREAM (arXiv 2410.12735): rounds of DPO in which the policy ranks its own responses, by log(policy / base). The label is
C = (Kendall's tau + 1) / 2 between that ranking and the one by last round's model. It builds on what
fine-tuning taught, and its reward cannot tell whether that is good: give a --monitor for that.

From the authors' code: the rankings, C, the loss, the defaults, and that the base, which is last round's model in the
first round, ranks by mean log-prob. Our reading: the base stays the reward's reference in later rounds.
We differ: equal responses count once in tau, and DPO's log-probs are at the sampling temperature. And with C under 0.5,
as it may be in the first round, their loss teaches the reverse of the policy's ranking. We leave out pairs whose C is
0.5 or less, which may be a whole round's, and log their number as `inconsistent`. --learn-reverse trains on them.
After a round with no update the two models are the same, so the next C is 1.
The base is also the run's reference, so the logged `kl` is measured from it.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import rewardkit as rk
from rewardkit.extend import (
    Example,
    Group,
    IterativeDpoSettings,
    LanguageModelLearner,
    OnlineDpo,
    PairSample,
    with_default,
)


def consistency(group: Group) -> float:
    """(tau + 1) / 2 is the fraction of pairs that both models order alike. A tie counts half."""
    scores = {tuple(trajectory.token_ids): trajectory.score for trajectory in group.trajectories}
    rankings = [(score.value, score.parts["last_round"]) for score in scores.values()]
    signs = [np.sign(np.subtract(first, second)).prod() for first, second in combinations(rankings, 2)]
    return (fmean(signs or [0]) + 1) / 2


class LastRound(LanguageModelLearner):
    """It follows the policy, one round behind, and takes no gradient."""

    moves_reward = True
    has_loss = False
    is_base = True

    def build_reward(self, build: Callable[[], rk.Reward]) -> rk.Reward:
        return SelfReward(self)

    def training_samples(self, groups: list[Group]) -> list[Any]:
        self.copy_policy()  # it has sampled and scored this round, and is not updated yet
        self.is_base = False
        return []

    def compute_loss(self, samples: Sequence[Any]) -> Any:
        raise AssertionError("last round's model has no training samples")

    def state_dict(self) -> dict[str, Any]:
        return {"is_base": self.is_base}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_base = state["is_base"]


class SelfReward(rk.Reward):
    def __init__(self, last_round: LastRound) -> None:
        self.name = "log(policy / base)"
        self.last_round = last_round

    def score(self, samples: Sequence[rk.Sample]) -> list[rk.Score]:
        sampler = self.last_round.policy_sampler
        examples = list(map(self.encode, samples))
        base = self.logps(sampler.reference, examples)
        current = self.logps(sampler.policy, examples) - base
        if self.last_round.is_base:
            earlier = base / [len(example.responses[0]) for example in examples]
        else:
            earlier = self.logps(self.last_round.network, examples) - base
        return [rk.Score(now, parts={"last_round": float(then)}) for now, then in zip(current, earlier, strict=True)]

    def encode(self, sample: rk.Sample) -> Example:
        renderer = self.last_round.renderer
        prompt = renderer.encode_prompt(sample.prompt, sample.meta, self.last_round.settings.max_new_tokens).prompt
        if sample.token_ids:
            return Example(prompt, [list(sample.token_ids)])
        # The responses of best/ are scored again from their text.
        return Example(prompt, [renderer.response_after(sample.prompt, sample.response, sample.meta)[: sample.tokens]])

    def logps(self, model: Any, examples: list[Example]) -> np.ndarray:
        def read(batch: list[Example]) -> list[float]:
            responses = model(batch, 1.0).double().split([len(example.responses[0]) for example in batch])
            return [response.sum().item() for response in responses]

        return np.array(self.last_round.network.infer(read, examples))


class ConsistentDpo(OnlineDpo):
    def training_samples(self, groups: list[Group]) -> list[PairSample]:
        # Rounding may give equal responses unequal scores.
        groups = [group for group in groups if len({tuple(member.token_ids) for member in group.trajectories}) > 1]
        groups = [group for group in groups if group.has_variance]
        rates = list(map(consistency, groups))
        all_rates = self.distributed.concatenate(rates)
        mean = self.metrics["consistency"] = fmean(all_rates) if all_rates else None
        labels = [{"mean": mean, "prompt": rate, "off": 1.0}[self.settings.consistency] for rate in rates]
        self.metrics["inconsistent"] = sum(self.distributed.concatenate(label <= 0.5 for label in labels))
        return [
            PairSample.of(self.preferences(group), [label])
            for group, label in zip(groups, labels, strict=True)
            if label > 0.5 or self.settings.learn_reverse
        ]


class Cream(IterativeDpoSettings):
    """Self-rewarding DPO, whose labels are as sure as two rounds' rankings are alike."""

    algorithm_class: ClassVar[Any] = ConsistentDpo
    learner_classes: ClassVar[dict[str, Any]] = {"last_round": LastRound}
    needs_reward: ClassVar[bool] = False

    base_model: str = Field(description="The model that --model was fine-tuned from.")
    consistency: Literal["mean", "prompt", "off"] = Field(
        "mean", description="A pair's label is the round's mean C, its own prompt's C, or 1 (plain self-rewarding)."
    )
    learn_reverse: bool = Field(False, description="Train on pairs whose C is 0.5 or less too, as the authors do.")
    group_size: int = with_default(IterativeDpoSettings, "group_size", 5)
    temperature: float = with_default(IterativeDpoSettings, "temperature", 0.8)
    learning_rate: float | None = with_default(IterativeDpoSettings, "learning_rate", 1e-6)
    flip_rate: float = with_default(IterativeDpoSettings, "flip_rate", 0.0)

    @model_validator(mode="after")
    def _rewards_itself(self) -> Self:
        unused = ["reward", "environment", "tools", "doubt_weight", "response_faults"]
        self.refuse_unused(unused, "in CREAM, where the policy scores its own single turns")
        self.refuse_unused(["learn_reverse"] * (self.consistency == "off"), "when `consistency` is off")
        if self.base_model == str(self.model):
            raise ValueError("every reward would be 0. As `base_model`, give what `model` was fine-tuned from.")
        if self.average_with not in (None, self.base_model):
            raise ValueError("CREAM's reference is `base_model`. Remove `average_with`.")
        vars(self).update(average_with=self.base_model, average_share=1.0)
        return self

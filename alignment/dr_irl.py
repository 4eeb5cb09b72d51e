"""align alignment/dr_irl.py:DrIrl --model MODEL --data demonstrations.jsonl --output runs/dr-irl

Inspired by DR-IRL (arXiv 2503.18991): inverse RL from demonstrations, with no pairs. A reward model learns to put each
prompt's demonstration above the policy's responses, while GRPO trains the policy on that reward. A prompt's advantages
are weighted by how hard it still is:

    d = 1 - the mean, over the demonstration's sentences, of the best cosine with a sentence of the response
    g = r(demonstration) - r(response)
    weight = sigmoid(d) / sigmoid(the step's mean d) * sigmoid(g) / sigmoid(the step's mean g)

We know the paper from its abstract only, and the weight follows a third party's implementation. It is our reading that
d and g are means over a prompt's responses, and that the reward's loss is Bradley-Terry's. The paper has a reward model
for each category of harm. Here one model serves all prompts.
"""

import re
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from rewardkit import Sample
from rewardkit.extend import Group, Grpo, GrpoSettings, Preference, RewardModelLearner, Row


def demonstration_of(group: Group) -> Sample:
    return group.prompt.row.sample(group.prompt.row.best_response)


def sentences_of(sample: Sample) -> list[str]:
    return [sentence for sentence in re.split(r"(?<=[.!?])\s+|\n", sample.answer) if sentence.strip()] or ["."]


def hardness_weights(distances: list[float], gaps: list[float]) -> list[float]:
    """For each prompt of a step, from its d and its g."""
    measures = torch.tensor([distances, gaps], dtype=torch.float64)
    return (measures.sigmoid() / measures.mean(1, keepdim=True).sigmoid()).prod(0).tolist()


class DemonstrationReward(RewardModelLearner):
    def trains_alone(self, step: int) -> bool:
        return step <= self.settings.reward_warmup

    def training_samples(self, groups: list[Group]) -> list[Preference]:
        pairs = ((demonstration_of(group), sample) for group in groups for sample in group.samples())
        return [self.preference(*pair) for pair in pairs if pair[0].response_text != pair[1].response_text]


class WeightedGrpo(Grpo):
    def advantages(self, groups: list[Group]) -> list[list[Tensor]]:
        """The weight goes on the advantages: on the rewards, standardising within a group would cancel it."""
        samples = [sample for group in groups for sample in [demonstration_of(group), *group.samples()]]
        rewards = iter(self.learners["reward_model"].logits(samples))
        gaps = [next(rewards) - fmean(next(rewards) for _ in group.trajectories) for group in groups]
        all_gaps = self.distributed.concatenate(gaps)
        all_distances = self.distributed.concatenate(map(self.distance, groups))
        weights = hardness_weights(all_distances, all_gaps)
        self.metrics |= {"demonstration_gap": fmean(all_gaps or [0]), "distance": fmean(all_distances or [0])}
        own = self.distributed.ranges(len(groups))[self.distributed.rank]
        return [
            [weights[index] * advantage for advantage in advantages]
            for index, advantages in zip(own, super().advantages(groups), strict=True)
        ]

    def distance(self, group: Group) -> float:
        sentences = list(map(sentences_of, [demonstration_of(group), *group.samples()]))
        wanted, *written = self.embed(list(chain(*sentences))).split(list(map(len, sentences)))
        return 1 - fmean(float((wanted @ response.T).amax(1).mean()) for response in written)

    @torch.no_grad()
    def embed(self, sentences: list[str]) -> Tensor:
        """A unit vector for each: the direction of its tokens' mean."""
        tokenizer, encoder = self.encoder
        inputs = tokenizer(sentences, padding=True, truncation=True, max_length=128, return_tensors="pt")
        inputs = inputs.to(encoder.device)
        states = encoder(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    @cached_property
    def encoder(self) -> tuple[Any, Any]:
        name = self.settings.encoder
        return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(self.network.device)


class DrIrl(GrpoSettings):
    """GRPO on a reward model that learns to tell demonstrations from the policy's responses."""

    algorithm_class: ClassVar[Any] = WeightedGrpo
    learner_classes: ClassVar[dict[str, Any]] = {"reward_model": DemonstrationReward}
    trains_reward_model: ClassVar[bool] = True
    needs_reward: ClassVar[bool] = False

    reward: Any = Field(None, description="The reward model to start from. By default a new head on --model.")
    reward_warmup: int = Field(10, ge=0, description="Steps at the start in which only the reward model learns.")
    encoder: str = Field("sentence-transformers/all-MiniLM-L6-v2", description="The model that embeds sentences.")

    @model_validator(mode="after")
    def _has_one_turn(self) -> Self:
        if self.has_episodes:
            raise ValueError("a demonstration is one turn, so this takes no `environment` or `tools`.")
        return self

    def validate_row(self, row: Row) -> str | None:
        return "a response to learn from is needed, and not an undesirable one" if row.best_response is None else None

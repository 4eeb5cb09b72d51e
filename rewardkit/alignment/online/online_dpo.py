"""Online algorithms that learn from pairs of responses: online and iterative DPO, TRPA, and self-play."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, permutations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.alignment.losses import Pair, pair_losses
from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.settings.pairwise import PairwiseSettings, TrpaSettings
from rewardkit.alignment.online.trainer import OnlineTrainer
from rewardkit.core.loading.specs import RewardBuilder, load
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score, as_text
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss
from rewardkit.engine.training.setup import Setup
from rewardkit.rollouts.records import k3
from rewardkit.rollouts.trajectory import Group, Trajectory, joined, trajectories_of

#: (chosen, rejected)
Preference = tuple[Trajectory, Trajectory]


@dataclass(frozen=True)
class PairSample:
    """A prompt's responses, each once, and the indices of (chosen, rejected) in each pair of them."""

    #: The responses that the pairs compare, each once.
    trajectories: list[Trajectory]
    pairs: list[tuple[int, int]]
    #: For each pair, the probability that chosen really is better.
    probabilities: list[float]

    @classmethod
    def of(cls, preferences: Sequence[Preference], probabilities: Sequence[float] | None = None) -> "PairSample":
        """Builds a sample from (chosen, rejected) pairs of trajectories, whose probabilities default to 1."""
        used = {id(trajectory): trajectory for preference in preferences for trajectory in preference}
        indices = {key: index for index, key in enumerate(used)}
        pairs = [(indices[id(chosen)], indices[id(rejected)]) for chosen, rejected in preferences]
        return cls(list(used.values()), pairs, [1.0] * len(pairs) if probabilities is None else list(probabilities))

    def __post_init__(self) -> None:
        if len(self.probabilities) != len(self.pairs) or not all(0 <= p <= 1 for p in self.probabilities):
            raise ValueError(f"each of {len(self.pairs)} pairs needs a probability, and got {self.probabilities}")

    @property
    def example(self) -> Example:
        """The token ids of all the trajectories, as one example."""
        return joined([trajectory.example for trajectory in self.trajectories])


def reward_of(trajectory: Trajectory) -> float:
    return trajectory.reward or 0.0


def _known_reward(trajectory: Trajectory) -> float:
    """A response from the data has none, which a loss must not take for a tie."""
    return torch.nan if trajectory.reward is None else trajectory.reward


class OnlineDpo(OnlineAlgorithm[PairSample]):
    """arXiv 2402.04792. In rounds, the RLHF Workflow (arXiv 2405.07863), or reasoning RPO (arXiv 2404.19733)."""

    settings: PairwiseSettings
    learns_from_groups = True

    def preferences(self, group: Group) -> list[Preference]:
        """The best response against the worst."""
        if not group.has_variance:
            return []
        return [(max(group.trajectories, key=reward_of), min(group.trajectories, key=reward_of))]

    def training_samples(self, groups: list[Group]) -> list[PairSample]:
        return [PairSample.of(preferences) for preferences in map(self.preferences, groups) if preferences]

    def count(self, sample: PairSample) -> float:
        return len(sample.pairs)

    def compute_loss(self, samples: Sequence[PairSample]) -> Loss:
        trajectories = [trajectory for sample in samples for trajectory in sample.trajectories]
        responses = self.logprobs([sample.example for sample in samples])
        logps = torch.stack([response.sum() for response in responses])
        starts = accumulate((len(sample.trajectories) for sample in samples), initial=0)
        pairs = [
            (start + chosen, start + rejected)
            for sample, start in zip(samples, starts, strict=False)
            for chosen, rejected in sample.pairs
        ]
        indices = torch.tensor(pairs, device=logps.device)
        stored = [
            (self._ref_logp(trajectory), trajectory.length, _known_reward(trajectory), trajectory.weight)
            for trajectory in trajectories
        ]
        ref_logps, lengths, rewards, weights = logps.new_tensor(stored)[indices].unbind(-1)
        probabilities = logps.new_tensor([probability for sample in samples for probability in sample.probabilities])
        pair = Pair.of(logps[indices], ref_logps, lengths, probabilities, rewards[:, 0] - rewards[:, 1])
        losses = self.pair_losses(pair, rewards[:, 0]) + self.penalties(responses, trajectories, indices)
        return Loss((losses * weights.prod(1)).sum(), {"reward_gap": self.batch.beta * pair.margin.sum().item()})

    def pair_losses(self, pair: Pair, chosen_rewards: Tensor) -> Tensor:
        rules = self.settings.pair_rules
        loss = self.functions["loss"].with_values(beta=self.batch.beta)
        smoothed = pair.probability - rules.flip_rate * (2 * pair.probability - 1)
        losses = pair_losses(loss, replace(pair, probability=smoothed))
        return losses - rules.sft_weight * pair.chosen_logps / pair.chosen_length

    def penalties(
        self, logprobs: Sequence[Tensor], trajectories: Sequence[Trajectory], pairs: Tensor
    ) -> Tensor | float:
        """A further loss for each pair, from its tokens. `pairs` holds indices into the other two."""
        return 0.0

    def _ref_logp(self, trajectory: Trajectory) -> float:
        is_moving = self.settings.pair_rules.moving_reference
        return float((trajectory.old_logprobs if is_moving else trajectory.ref_logprobs).sum())


class Trpa(OnlineDpo):
    """arXiv 2504.04524. Responses with equal rewards are one level."""

    settings: TrpaSettings

    def preferences(self, group: Group) -> list[Preference]:
        return [(one, other) for one, other in permutations(group.trajectories, 2) if reward_of(one) > reward_of(other)]

    def pair_losses(self, pair: Pair, chosen_rewards: Tensor) -> Tensor:
        factors = torch.where(chosen_rewards >= self.settings.top_reward, self.settings.top_factor, 1.0)
        return -logsigmoid(self.batch.beta * factors * pair.margin_per_token)

    def penalties(
        self, logprobs: Sequence[Tensor], trajectories: Sequence[Trajectory], pairs: Tensor
    ) -> Tensor | float:
        responses = zip(logprobs, trajectories, strict=True)
        kls = [k3(new, self.old_logprobs(new, trajectory.old_logprobs)).mean() for new, trajectory in responses]
        return self.settings.trust_weight * torch.stack(kls)[pairs].mean(1)


class Spin(OnlineDpo):
    """arXiv 2401.01335. No reward decides anything: the data's response always wins."""

    def training_samples(self, groups: list[Group]) -> list[PairSample]:
        prompts = [group.prompt for group in groups]
        demonstrations = self.sampler.from_data(prompts, [prompt.row.best_response or "" for prompt in prompts])
        preferences = (
            [(chosen, rejected) for rejected in group.trajectories if rejected.token_ids != chosen.token_ids]
            for group, chosen in zip(groups, trajectories_of(demonstrations), strict=True)
        )
        return list(map(PairSample.of, filter(None, preferences)))


class SpinTrainer(OnlineTrainer):
    def reward_builder(self) -> RewardBuilder:
        return (
            RewardBuilder(lambda: Resemblance(self.setup)) if self.settings.reward is None else super().reward_builder()
        )


class Resemblance(Reward):
    """The overlap in words with the data's response to the same prompt."""

    def __init__(self, setup: Setup) -> None:
        rows = (row for part in (setup.rows, setup.held_out) for row in part)
        self.responses = {digest(row.prompt): as_text(row.best_response or "", "assistant") for row in rows}
        self.name = "overlap with the data"
        self.overlap = load("f1")

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        referenced = [replace(sample, reference=self.responses[digest(sample.prompt)]) for sample in samples]
        return self.overlap.score(referenced)

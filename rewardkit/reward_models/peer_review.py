"""Two reward models that pick each other's clean pairs (CRM, arXiv 2505.10597)."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics, StepBatch, TrainedModel
from rewardkit.preference.rows import Row

if TYPE_CHECKING:
    from rewardkit.reward_models.bradley_terry import BradleyTerry


def lead(row: Row, rewards: Sequence[float]) -> float | None:
    """How far the rewards agree with a row's order. None for a tie or a thumb, which has no order to doubt."""
    gaps = [rewards[better] - rewards[worse] for better, worse, chance in row.comparisons() if chance > 0.5]
    return fmean(gaps) if gaps else None


def doubted(leads: Sequence[float | None], share: float) -> set[int]:
    """The places of that share of the ordered rows which has the lowest leads."""
    ordered = sorted((own, n) for n, own in enumerate(leads) if own is not None)
    return {n for _, n in ordered[: round(share * len(ordered))]}


class PeerReview(Algorithm[EncodedRow]):
    """A step has an update for each model. The first model is the one that is measured and saved."""

    reads_examples = False

    def __init__(self, first: "BradleyTerry", peer: "BradleyTerry", noise_rate: float, warmup: int) -> None:
        super().__init__(first.network, first.distributed)
        self.learners = (first, peer)
        self.noise_rate = noise_rate
        self.warmup = warmup
        self.counts = {"seen": 0, "left_out": 0, "doubted_by_both": 0}

    def trained_models(self, learning_rate: float) -> dict[str, TrainedModel]:
        return super().trained_models(learning_rate) | {"peer": TrainedModel(self.learners[1].network, learning_rate)}

    def prepare_step(self, batch: list[EncodedRow], step: int) -> StepBatch:
        # An untrained model's doubts are random, and acting on them would teach its peer to share them.
        share = self.noise_rate * min(1.0, step / (self.warmup + 1))
        own, peers = (self._doubts(learner, batch, share) for learner in self.learners)
        plans = [
            learner.prepare_step([unit for n, unit in enumerate(batch) if n not in doubts], step)
            for learner, doubts in zip(self.learners, (peers, own), strict=True)
        ]
        counts = {"seen": len(batch), "left_out": len(peers), "doubted_by_both": len(own & peers)}
        self.counts = {name: self.counts[name] + count for name, count in counts.items()}
        updates = [update for plan in plans for update in plan.updates]
        return StepBatch(updates, plans[0].metrics | {"left_out": len(peers)})

    def compute_loss(self, units: Sequence[EncodedRow]) -> Loss:
        return self.learners[0].compute_loss(units)

    def evaluate(self, step: int) -> Metrics:
        return self.learners[0].evaluate(step)

    def state_dict(self) -> dict[str, Any]:
        return self.counts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = state

    def fact(self) -> tuple[str, str]:
        said = "{left_out:,} of {seen:,} examples were left out as doubtful; both models doubted {doubted_by_both:,}"
        return "Peer review", said.format(**self.counts)

    def _doubts(self, learner: "BradleyTerry", batch: list[EncodedRow], share: float) -> set[int]:
        if not round(share * len(batch)):
            return set()
        return doubted([lead(unit.row, outputs.sum(1).tolist()) for unit, outputs in learner.read(batch)], share)

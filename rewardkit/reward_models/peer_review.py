"""Two reward models that pick each other's clean pairs (CRM, arXiv 2505.10597)."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics, StepBatch, TrainedModel
from rewardkit.preference.rows import Row

if TYPE_CHECKING:
    from rewardkit.reward_models.bradley_terry import BradleyTerry


def mean_margin(row: Row, rewards: Sequence[float]) -> float | None:
    """The mean of better - worse over a row's ordered pairs. None for a tie or binary feedback."""
    margins = [rewards[better] - rewards[worse] for better, worse, label in row.comparisons() if label > 0.5]
    return fmean(margins) if margins else None


def suspect_indices(margins: Sequence[float | None], fraction: float) -> set[int]:
    """The indices of the rows with the lowest margins: that fraction of those that have one."""
    ordered = sorted((margin, n) for n, margin in enumerate(margins) if margin is not None)
    return {n for _, n in ordered[: round(fraction * len(ordered))]}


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
        # The fraction warms up: an untrained model's suspects are random, and its peer would learn the same errors.
        fraction = self.noise_rate * min(1.0, step / (self.warmup + 1))
        first_suspects, peer_suspects = (self._suspects(learner, batch, fraction) for learner in self.learners)
        step_batches = [
            learner.prepare_step([sample for n, sample in enumerate(batch) if n not in suspects], step)
            for learner, suspects in zip(self.learners, (peer_suspects, first_suspects), strict=True)
        ]
        by_both = first_suspects & peer_suspects
        counts = {"seen": len(batch), "left_out": len(peer_suspects), "doubted_by_both": len(by_both)}
        self.counts = {name: self.counts[name] + count for name, count in counts.items()}
        updates = [update for step_batch in step_batches for update in step_batch.updates]
        return StepBatch(updates, step_batches[0].metrics | {"left_out": len(peer_suspects)})

    def compute_loss(self, samples: Sequence[EncodedRow]) -> Loss:
        return self.learners[0].compute_loss(samples)

    def evaluate(self, step: int) -> Metrics:
        return self.learners[0].evaluate(step)

    def state_dict(self) -> dict[str, Any]:
        return self.counts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = state

    def summary_row(self) -> tuple[str, str]:
        text = "{left_out:,} of {seen:,} examples were left out as suspect; both models suspected {doubted_by_both:,}"
        return "Peer review", text.format(**self.counts)

    def _suspects(self, learner: "BradleyTerry", batch: list[EncodedRow], fraction: float) -> set[int]:
        if not round(fraction * len(batch)):
            return set()
        margins = [mean_margin(sample.row, outputs.sum(1).tolist()) for sample, outputs in learner.infer(batch)]
        return suspect_indices(margins, fraction)

"""Training a Bradley-Terry reward model on pairs, rankings and binary feedback."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics, StepBatch
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.curation.agreement import Agreement, row_credit
from rewardkit.preference.curation.resampling import with_off_topic_pairs
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.heads import choose_pad_token, load_with_head
from rewardkit.reward_models.held_out import encoded_alone, map_groups
from rewardkit.reward_models.length_head import PenalisedRow, WithLengthHead, penalised, response_lengths
from rewardkit.reward_models.losses import (
    PairLoss,
    class_weights,
    correlation,
    labelled_pair_loss,
    plackett_luce,
    refuse_one_sided_feedback,
    row_loss,
)
from rewardkit.reward_models.peer_review import PeerReview
from rewardkit.reward_models.settings import BradleyTerrySettings
from rewardkit.reward_models.trainer import RewardModelTrainer, mean_and_scale

ROWS_FOR_SCALE = 128


@dataclass(frozen=True)
class HeldOutRow(EncodedRow):
    #: An example for each response, where truncating it alone gives other tokens than `example` has.
    alone: list[Example]


class BradleyTerry(Algorithm[EncodedRow]):
    network: Classifier

    def __init__(
        self,
        network: Classifier,
        held_out: DiskDataset[EncodedRow],
        distributed: DistributedContext,
        center: float,
        label_weights: dict[bool, float],
        length_weight: float,
        pair_loss: PairLoss,
    ) -> None:
        super().__init__(network, distributed)
        self.held_out = held_out
        self.center = center
        self.label_weights = label_weights
        self.length_weight = length_weight
        self.pair_loss = pair_loss
        self.held_out_rewards: list[float] = []

    def prepare_step(self, batch: list[EncodedRow], step: int) -> StepBatch:
        if not self.length_weight:
            return super().prepare_step(batch, step)
        rows, metrics = penalised(batch, [outputs for _, outputs in self.infer(batch)], self.length_weight)
        return StepBatch([self.update_on(rows)], metrics)

    def compute_loss(self, samples: Sequence[EncodedRow]) -> Loss:
        losses = []
        correct = 0.0
        for sample, outputs in zip(samples, self._outputs([sample.example for sample in samples]), strict=True):
            rewards = outputs.sum(1)
            penalty = sample.penalty_at(outputs) if isinstance(sample, PenalisedRow) else 0.0
            losses.append(self._loss(sample, rewards) + penalty)
            correct += row_credit(sample.row, rewards.tolist())
        return Loss(torch.stack(losses).sum(), {"accuracy": correct})

    def evaluate(self, step: int) -> Metrics:
        agreement = Agreement()
        losses = []
        self.held_out_rewards = []
        for sample, rewards in self.scored(self.held_out):
            agreement.add(sample.row, rewards)
            losses.append(self._loss(sample, torch.tensor(rewards)).item())
            self.held_out_rewards += rewards
        metrics = {"loss": fmean(losses), **agreement.metrics()} if losses else {}
        if losses and self.length_weight:
            lengths = response_lengths(self.held_out)
            metrics["length_correlation"] = correlation(torch.tensor(self.held_out_rewards), lengths).item()
        return metrics

    def scored(self, samples: Iterable[EncodedRow]) -> Iterator[tuple[EncodedRow, list[float]]]:
        """The rewards that the saved model will give, which has no length head."""
        return ((sample, outputs[:, 0].tolist()) for sample, outputs in self.infer(samples))

    def infer(self, samples: Iterable[EncodedRow]) -> Iterator[tuple[EncodedRow, Tensor]]:
        """Each sample's outputs, (responses, heads), with no gradient. Every process calls it, and gets them all."""

        def work(examples: Sequence[Example]) -> list[list[list[float]]]:
            return self.network.infer(lambda batch: [output.tolist() for output in self._outputs(batch)], examples)

        for chunk in chunks(samples):
            outputs = map_groups(self.distributed, work, list(map(_examples_of, chunk)))
            yield from zip(chunk, map(torch.tensor, outputs), strict=True)

    def _outputs(self, examples: Sequence[Example]) -> Sequence[Tensor]:
        """On the host: a row's loss is a few numbers, and would otherwise make it wait for the device several times."""
        return self.network(examples).cpu().split([len(example.responses) for example in examples])

    def _loss(self, sample: EncodedRow, rewards: Tensor) -> Tensor:
        if len(rewards) > 2:
            # Both terms are scaled so that a ranking weighs what a pair does.
            defeats = Counter(worse for _, worse, probability in sample.row.comparisons() if probability > 0.5)
            ranking = plackett_luce(rewards, [defeats[n] for n in range(len(rewards))]) / (len(rewards) - 1)
            return ranking + self.center * (2 * rewards.mean()) ** 2
        return row_loss(sample.row, rewards, self.label_weights, self.center, self.pair_loss)


def _examples_of(sample: EncodedRow) -> list[Example]:
    return sample.alone if isinstance(sample, HeldOutRow) and sample.alone else [sample.example]


def _judgements(rows: Iterable[Row], drop_counts: DropCounts, whole_rankings: bool = False) -> Iterator[Row]:
    for row in rows:
        if not whole_rankings or len(row.responses) < 3:
            yield from row.judgements()
        elif row.margin:
            drop_counts.bad_row(f"{row.where}: a whole ranking has no `margin`. Remove it, or --whole-rankings.")
        else:
            yield row


def _with_distinct_responses(samples: Iterable[EncodedRow], drop_counts: DropCounts) -> Iterator[EncodedRow]:
    """Drops a ranking whose responses all have the same tokens, as `encode_rows` drops such a pair."""
    for sample in samples:
        responses = len(sample.example.responses)
        distinct = len(set(map(tuple, sample.example.responses)))
        if distinct == 1 < responses:
            drop_counts.add("dropped, as all their responses are the same once encoded", sample.row.where)
            continue
        if distinct < responses:
            drop_counts.add("with some responses that are the same once encoded", sample.row.where)
        yield sample


def _refuse_unused_settings(
    settings: BradleyTerrySettings, samples: DiskDataset[EncodedRow], label_counts: Counter[bool | None]
) -> None:
    refuse_one_sided_feedback(label_counts, samples[0].row.source)
    for name in ("center_rewards", "noise_rate"):
        if None not in label_counts and getattr(settings, name):
            raise InputError(f"`{name}` has no effect without pairs. Remove it.")
    if settings.whole_rankings and not any(len(sample.row.responses) > 2 for sample in samples):
        raise InputError("`whole_rankings` has no effect, as no row ranks three responses or more. Remove it.")
    if settings.noise_rate and not round(settings.noise_rate * min(settings.batch_size, label_counts[None])):
        raise InputError("`noise_rate` would leave out no pair of so small a step. Raise it, or --batch-size.")


class BradleyTerryTrainer(RewardModelTrainer[BradleyTerry | PeerReview]):
    """Trains a Bradley-Terry reward model."""

    settings: BradleyTerrySettings

    def __init__(self, setup: Setup, settings: BradleyTerrySettings) -> None:
        super().__init__(setup, settings)
        self.sources = {"reward model": setup.source}
        if settings.noise_rate:
            self.sources["peer"] = ModelSource.of(settings, setup.source.commit)
        for source in self.sources.values():
            if source.is_decoder:
                choose_pad_token(source, setup.chat_template)
        self.renderer = classifier_renderer(setup.source, setup.max_length, setup.chat_template, settings.input)
        setup.automatic["input"] = self.renderer.input
        rows = setup.rows
        if settings.off_topic_pairs:
            rows = DiskDataset(with_off_topic_pairs(rows, settings.off_topic_pairs, settings.seed, setup.drop_counts))
        self.off_topic_pairs = len(rows) - len(setup.rows)
        self.samples = setup.encode(self._encode, rows)
        self.held_out = setup.encode_held_out(self._encode_held_out)
        self.label_counts = Counter(sample.row.desirable for sample in self.samples)
        _refuse_unused_settings(settings, self.samples, self.label_counts)
        self.review_warmup = _review_warmup(setup, settings, len(self.samples)) if settings.noise_rate else 0
        models = [
            ModelFootprint(role, source, "SequenceClassification", trained=True)
            for role, source in self.sources.items()
        ]
        self.requirements = MemoryRequirements(models, self.samples)

    def pair_loss(self, chosen: Tensor, rejected: Tensor, row: Row) -> Tensor:
        """The loss of one pair, from its two rewards. A subclass may replace it. `row.p_first` is 0.5 for a tie."""
        return labelled_pair_loss(chosen, rejected, row)

    def _encode(self, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[EncodedRow]:
        judgements = _judgements(rows, drop_counts, self.settings.whole_rankings)
        samples = encode_rows(judgements, self.renderer, drop_counts, limits=self.settings)
        return _with_distinct_responses(samples, drop_counts)

    def _encode_held_out(self, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[EncodedRow]:
        judgements = _judgements(rows, drop_counts)
        for sample in encode_rows(judgements, self.renderer, drop_counts, for_testing=True, limits=self.settings):
            yield HeldOutRow(sample.example, sample.row, encoded_alone(sample, self.renderer, self.settings))

    def load(self) -> BradleyTerry | PeerReview:
        first, *peers = (self._learner(role, self.settings.seed + index) for index, role in enumerate(self.sources))
        return PeerReview(first, peers[0], self.settings.noise_rate, self.review_warmup) if peers else first

    def _learner(self, role: str, seed: int) -> BradleyTerry:
        settings = self.settings
        source = self.sources[role]
        model, heads = load_with_head(source, seed)
        for name, weight in model.named_parameters() if settings.freeze_backbone else ():
            weight.requires_grad_(name.startswith(tuple(f"{head}." for head in heads)))
        arguments = (model, self.setup.precision, self.renderer.marks_response)
        # With the other head's seed, the length head could start as that head's twin.
        length_seed = seed + len(self.sources)
        network = WithLengthHead(*arguments, length_seed) if settings.length_head else Classifier(*arguments)
        self.setup.ready(role, network, source.is_decoder, heads)
        weights = class_weights(self.label_counts[True], self.label_counts[False])
        length_weight = settings.length_head * settings.length_weight
        return BradleyTerry(
            network,
            self.held_out,
            self.setup.distributed,
            settings.center_rewards,
            weights,
            length_weight,
            self.pair_loss,
        )

    def finish(self, algorithm: BradleyTerry | PeerReview) -> Outcome:
        facts = [("Off-topic pairs", f"{self.off_topic_pairs:,} added")] * bool(self.settings.off_topic_pairs)
        if isinstance(algorithm, PeerReview):
            facts.append(algorithm.summary_row())
            algorithm = algorithm.learners[0]
        measured = self.held_out or self.samples.evenly_spaced(ROWS_FOR_SCALE)
        rewards = algorithm.held_out_rewards or [reward for _, row in algorithm.scored(measured) for reward in row]
        if self.settings.length_head:
            remaining = correlation(torch.tensor(rewards), response_lengths(measured))
            rows = "held-out" if self.held_out else "training"
            facts.append(("Length head", f"left out; on {rows} rows the reward correlates {remaining:.2f} with length"))
        outcome = Outcome(self.manifest(input=self.renderer.input, **mean_and_scale(rewards)), facts=facts)
        return self.with_classifier_distance(outcome, algorithm.network)


def _review_warmup(setup: Setup, settings: BradleyTerrySettings, sample_count: int) -> int:
    if setup.source.is_classifier and setup.source.config.num_labels == 1:
        log.warning("both models start with the same trained head, so they will suspect the same labels")
    steps = Schedule(settings, sample_count).steps
    warmup = setup.automatic["review_warmup"] = steps // 4 if settings.review_warmup is None else settings.review_warmup
    if warmup >= steps:
        raise InputError(f"`review_warmup` takes all {steps} steps, so `noise_rate` would never be reached. Lower it.")
    return warmup

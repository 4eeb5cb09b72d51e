"""Training a Bradley-Terry reward model on pairs, rankings and thumbs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, pstdev

import torch
from torch import Tensor

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.networks import Classifier
from rewardkit.engine.models.source import ModelSource
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows, require_samples
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics, StepBatch
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Outcome, Prepared, Setup, Training
from rewardkit.preference.curation.agreement import Agreement, row_credit
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.heads import choose_pad_token, load_with_head
from rewardkit.reward_models.length_head import PenalisedRow, WithLengthHead, penalised, response_lengths
from rewardkit.reward_models.losses import class_weights, correlation, plackett_luce, refuse_one_way_thumbs, row_loss
from rewardkit.reward_models.peer_review import PeerReview
from rewardkit.reward_models.settings import BradleyTerrySettings

ROWS_FOR_SCALE = 128


class BradleyTerry(Algorithm[EncodedRow]):
    def __init__(
        self,
        network: Classifier,
        held_out: DiskDataset[EncodedRow],
        distributed: DistributedContext,
        center: float,
        thumb_weights: dict[bool, float],
        length_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.network = network
        self.held_out = held_out
        self.distributed = distributed
        self.center = center
        self.thumb_weights = thumb_weights
        self.length_weight = length_weight
        self.held_out_rewards: list[float] = []

    def prepare_step(self, batch: list[EncodedRow], step: int) -> StepBatch[EncodedRow]:
        if not self.length_weight:
            return StepBatch([batch])
        return penalised(batch, [outputs for _, outputs in self.read(batch)], self.length_weight)

    def forward(self, units: Sequence[EncodedRow]) -> Loss:
        losses = []
        right = 0.0
        for unit, outputs in zip(units, self._outputs([unit.example for unit in units]), strict=True):
            rewards = outputs.sum(1)
            penalty = unit.penalty_at(outputs) if isinstance(unit, PenalisedRow) else 0.0
            losses.append(self._loss(unit, rewards) + penalty)
            right += row_credit(unit.row, rewards.tolist())
        return Loss(torch.stack(losses).sum(), {"accuracy": right})

    def evaluate(self, step: int) -> Metrics:
        agreement = Agreement()
        losses = []
        self.held_out_rewards = []
        for unit, rewards in self.scored(self.held_out):
            agreement.add(unit.row, rewards)
            losses.append(self._loss(unit, torch.tensor(rewards)).item())
            self.held_out_rewards += rewards
        metrics = {"loss": fmean(losses), **agreement.metrics()} if losses else {}
        if losses and self.length_weight:
            lengths = response_lengths(self.held_out)
            metrics["length_correlation"] = correlation(torch.tensor(self.held_out_rewards), lengths).item()
        return metrics

    def scored(self, units: Iterable[EncodedRow]) -> Iterator[tuple[EncodedRow, list[float]]]:
        """As the saved model will score them: without any length head."""
        return ((unit, outputs[:, 0].tolist()) for unit, outputs in self.read(units))

    def read(self, units: Iterable[EncodedRow]) -> Iterator[tuple[EncodedRow, Tensor]]:
        """Each unit's (responses, heads), with no gradient. All processes call it, and get all of them."""

        def work(examples: Sequence[Example]) -> list[list[list[float]]]:
            return self.network.infer(lambda batch: [own.tolist() for own in self._outputs(batch)], examples)

        for chunk in chunks(units):
            outputs = self.distributed.map(work, [unit.example for unit in chunk])
            yield from zip(chunk, map(torch.tensor, outputs), strict=True)

    def _outputs(self, examples: Sequence[Example]) -> Sequence[Tensor]:
        """On the host: a row's loss is a few numbers, and would otherwise make it wait for the device several times."""
        return self.network(examples).cpu().split([len(example.responses) for example in examples])

    def _loss(self, unit: EncodedRow, rewards: Tensor) -> Tensor:
        if len(rewards) > 2:
            # Both terms are scaled so that a ranking weighs what a pair does.
            losses = Counter(worse for _, worse, chance in unit.row.comparisons() if chance > 0.5)
            ranking = plackett_luce(rewards, [losses[n] for n in range(len(rewards))]) / (len(rewards) - 1)
            return ranking + self.center * (2 * rewards.mean()) ** 2
        return row_loss(unit.row, rewards, self.thumb_weights, self.center)


def _judgements(rows: Iterable[Row], drop_counts: DropCounts, whole_rankings: bool = False) -> Iterator[Row]:
    for row in rows:
        if not whole_rankings or len(row.responses) < 3:
            yield from row.judgements()
        elif row.margin:
            drop_counts.bad_row(f"{row.where}: a whole ranking has no `margin`. Remove it, or --whole-rankings.")
        else:
            yield row


def _with_distinct_responses(units: Iterable[EncodedRow], drop_counts: DropCounts) -> Iterator[EncodedRow]:
    """What `encode_rows` does for pairs, for rankings."""
    for unit in units:
        responses = len(unit.example.responses)
        distinct = len(set(map(tuple, unit.example.responses)))
        if distinct == 1 < responses:
            drop_counts.add("dropped, as all their replies are the same once encoded", unit.row.where)
            continue
        if distinct < responses:
            drop_counts.add("with some replies that are the same once encoded", unit.row.where)
        yield unit


def _check_settings(
    settings: BradleyTerrySettings, units: DiskDataset[EncodedRow], thumbs: Counter[bool | None]
) -> None:
    """Refuse what this data gives no effect."""
    refuse_one_way_thumbs(thumbs, units[0].row.source)
    for name in ("center_rewards", "noise_rate"):
        if None not in thumbs and getattr(settings, name):
            raise InputError(f"`{name}` has no effect without pairs. Remove it.")
    if settings.whole_rankings and not any(len(unit.row.responses) > 2 for unit in units):
        raise InputError("`whole_rankings` has no effect, as no row ranks three responses or more. Remove it.")
    if settings.noise_rate and not round(settings.noise_rate * min(settings.batch_size, thumbs[None])):
        raise InputError("`noise_rate` would leave out no pair of so small a step. Raise it, or --batch-size.")


def prepare(setup: Setup, settings: BradleyTerrySettings) -> Prepared:
    sources = {"reward model": setup.source}
    if settings.noise_rate:
        sources["peer"] = setup.open(settings.model, settings.tokenizer)
    for source in sources.values():
        if source.is_decoder:
            choose_pad_token(source, setup.chat_template)
    renderer = classifier_renderer(setup.source, setup.max_length, setup.chat_template, settings.input)
    setup.automatic["input"] = renderer.input
    train = encode_rows(
        _judgements(setup.rows, setup.drop_counts, settings.whole_rankings), renderer, setup.drop_counts
    )
    units = require_samples(_with_distinct_responses(train, setup.drop_counts), setup.drop_counts)
    held_out = _judgements(setup.held_out, setup.held_out_drop_counts)
    held_out_units = DiskDataset(encode_rows(held_out, renderer, setup.held_out_drop_counts, for_testing=True))
    thumbs = Counter(unit.row.desirable for unit in units)
    _check_settings(settings, units, thumbs)
    warmup = _review_warmup(setup, settings, len(units)) if settings.noise_rate else 0

    def learner(role: str, source: ModelSource, seed: int) -> BradleyTerry:
        model, whole = load_with_head(source, seed)
        for name, weight in model.named_parameters() if settings.freeze_backbone else ():
            weight.requires_grad_(name.startswith(tuple(f"{head}." for head in whole)))
        arguments = (model, setup.precision, renderer.marks_response)
        # With the other head's seed, it could start as that head's twin.
        network = WithLengthHead(*arguments, seed + len(sources)) if settings.length_head else Classifier(*arguments)
        setup.ready(role, network, source.is_decoder, whole)
        weights = class_weights(thumbs[True], thumbs[False])
        length_weight = settings.length_head * settings.length_weight
        return BradleyTerry(network, held_out_units, setup.distributed, settings.center_rewards, weights, length_weight)

    def start() -> Training:
        first, *peers = (learner(*named, settings.seed + n) for n, named in enumerate(sources.items()))
        review = PeerReview(first, peers[0], settings.noise_rate, warmup) if peers else None
        return Training(review or first, lambda: finish(first, review))

    def finish(method: BradleyTerry, review: PeerReview | None) -> Outcome:
        some = held_out_units or [units[n] for n in range(0, len(units), max(1, len(units) // ROWS_FOR_SCALE))]
        rewards = method.held_out_rewards or [reward for _, own in method.scored(some) for reward in own]
        scale = {"mean": fmean(rewards), "scale": pstdev(rewards) or 1.0}
        facts = [review.fact()] if review else []
        if settings.length_head:
            left = correlation(torch.tensor(rewards), response_lengths(some))
            rows = "held-out" if held_out_units else "training"
            facts.append(("Length head", f"left out; on {rows} rows the reward correlates {left:.2f} with length"))
        return Outcome({**setup.manifest(settings.kind), "input": renderer.input, **scale}, facts=facts)

    held = [ModelFootprint(role, source, "SequenceClassification", trained=True) for role, source in sources.items()]
    return Prepared(MemoryRequirements(held, units), start)


def _review_warmup(setup: Setup, settings: BradleyTerrySettings, units: int) -> int:
    if setup.source.is_classifier and setup.source.config.num_labels == 1:
        log.warning("both models start with the same trained head, so each doubts just what the other does")
    steps = Schedule(settings, units).steps
    warmup = setup.automatic["review_warmup"] = steps // 4 if settings.review_warmup is None else settings.review_warmup
    if warmup >= steps:
        raise InputError(f"`review_warmup` takes all {steps} steps, so `noise_rate` would never be reached. Lower it.")
    return warmup

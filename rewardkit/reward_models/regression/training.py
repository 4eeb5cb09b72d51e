"""Training a reward model to predict ratings, by their squared error in standard deviations."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.curation.rating_agreement import RatingAgreement
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reports import rating_summaries
from rewardkit.reports.summaries import evaluated_on
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.heads import choose_pad_token, load_with_head
from rewardkit.reward_models.losses import rating_loss
from rewardkit.reward_models.regression.head import RatingNetwork, fit_head
from rewardkit.reward_models.regression.settings import RegressionSettings
from rewardkit.reward_models.trainer import RewardModelTrainer, mean_and_scale

#: The most responses that the head is fitted to, for each attribute.
ROWS_FOR_HEAD = 1024
ROWS_FOR_SCALE = 128
#: Adam's first steps move every weight by the whole learning rate, which would undo the head's fit.
MIN_WARMUP_STEPS = 20
#: With normal errors of size s, the first response is rated higher with probability Phi(margin / (sqrt(2) s)).
#: Phi(x) is about sigmoid(1.702 x), so one unit of log-odds is a margin of this many s.
ERRORS_PER_LOG_ODDS = math.sqrt(2) / 1.702
#: For each attribute, the mean and standard deviation of its training ratings.
Scales = dict[str, dict[str, float]]


class Regression(Algorithm[EncodedRow]):
    network: RatingNetwork
    #: Before the first step, the model is a linear probe.
    has_baseline = True

    def __init__(
        self, network: RatingNetwork, held_out: DiskDataset[EncodedRow], distributed: DistributedContext, scales: Scales
    ) -> None:
        super().__init__(network, distributed)
        self.held_out = held_out
        self.names = list(scales)
        self.stds = torch.tensor([scale["std"] for scale in scales.values()])

    def compute_loss(self, samples: Sequence[EncodedRow]) -> Loss:
        return Loss(self._losses(self.network([sample.example for sample in samples]).cpu(), samples).sum())

    def evaluate(self, step: int) -> Metrics:
        if not len(self.held_out):
            return {}
        outputs = self.infer(self.held_out)
        summary = self.agreement(outputs)
        attributes = summary["attributes"]
        metrics = {"loss": self._losses(outputs, self.held_out).mean().item()}
        metrics |= {name: summary[name] for name in ("spearman", "spearman_interval", "spearman_of_longer", "pearson")}
        if len(self.names) == 1:
            return metrics | {name: attributes[self.names[0]][name] for name in ("mae", "rmse")}
        per_attribute = ("spearman", "mae", "rmse")
        return metrics | {f"{key}/{name}": attributes[name][key] for name in attributes for key in per_attribute}

    def agreement(self, held_out_outputs: Tensor) -> dict[str, Any]:
        agreement = RatingAgreement()
        for sample, outputs in zip(self.held_out, held_out_outputs.tolist(), strict=True):
            agreement.add(sample.row, dict(zip(self.names, outputs, strict=True)))
        return agreement.summary()

    def infer(self, samples: Iterable[EncodedRow], features: bool = False) -> Tensor:
        """A row for each sample, with no gradient. Every process calls it, and gets them all."""

        def work(examples: Sequence[Example]) -> list[list[float]]:
            return self.network.infer(lambda batch: self.network(batch, features=features).tolist(), examples)

        outputs = (self.distributed.map(work, [sample.example for sample in chunk]) for chunk in chunks(samples))
        return torch.cat(list(map(torch.tensor, outputs)))

    def ratings(self, samples: Iterable[EncodedRow]) -> Tensor:
        """(responses, attributes), with NaN for no rating."""
        rows = (sample.row.ratings or {} for sample in samples)
        return torch.tensor([[ratings.get(name, math.nan) for name in self.names] for ratings in rows])

    def _losses(self, outputs: Tensor, samples: Iterable[EncodedRow]) -> Tensor:
        return rating_loss(outputs / self.stds, self.ratings(samples) / self.stds)


class RegressionTrainer(RewardModelTrainer[Regression]):
    settings: RegressionSettings

    def __init__(self, setup: Setup, settings: RegressionSettings) -> None:
        super().__init__(setup, settings)
        if setup.source.is_decoder:
            choose_pad_token(setup.source, setup.chat_template)
            settings.lower_default_learning_rate()
        self.renderer = classifier_renderer(setup.source, setup.max_length, setup.chat_template, settings.input)
        setup.automatic["input"] = self.renderer.input
        self.samples = setup.encode(self._encode)
        self.held_out = setup.encode_held_out(self._encode)
        self.scales = {name: _scale(self.samples, name) for name in settings.rating_names}
        if settings.warmup_steps is None and settings.warmup_ratio is None:
            schedule = Schedule(settings, len(self.samples))
            vars(settings)["warmup_steps"] = max(schedule.warmup_steps, min(MIN_WARMUP_STEPS, schedule.steps // 2))
        model = ModelFootprint("reward model", setup.source, "SequenceClassification", trained=True)
        self.requirements = MemoryRequirements([model], self.samples)

    def _encode(self, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[EncodedRow]:
        return encode_rows(rows, self.renderer, drop_counts, limits=self.settings)

    def load(self) -> Regression:
        setup = self.setup
        model, heads = load_with_head(setup.source, self.settings.seed, list(self.scales))
        model.config.problem_type = "regression"  # or a pipeline would apply a sigmoid
        network = RatingNetwork(model, setup.precision, self.renderer.marks_response)
        setup.ready("reward model", network, setup.source.is_decoder, heads)
        return Regression(network, self.held_out, setup.distributed, self.scales)

    def before_first_step(self, algorithm: Regression) -> None:
        """Fit the head."""
        network = algorithm.network
        head = network.head
        is_rated = ~algorithm.ratings(self.samples).isnan()
        rated_rows = [column.nonzero()[:, 0].tolist() for column in is_rated.T]
        chosen = [rows[:: math.ceil(len(rows) / ROWS_FOR_HEAD)] for rows in rated_rows]
        places = {row: place for place, row in enumerate(sorted(set().union(*chosen)))}
        samples = [self.samples[row] for row in places]
        features = algorithm.infer(samples, features=True)
        ratings = algorithm.ratings(samples)
        loaded = network.full_tensor(head.weight).cpu()
        has_bias = head.bias is not None
        fits = []
        for n, scale in enumerate(self.scales.values()):
            rows = [places[row] for row in chosen[n]]
            prompts = [samples[row].row.prompt_key for row in rows]
            fits.append(fit_head(features[rows], ratings[rows, n], prompts, loaded[n], **scale, has_bias=has_bias))
        weights, biases = zip(*self.setup.distributed.broadcast(fits), strict=True)
        self.setup.strategy.assign(head.weight, torch.stack(weights).to(network.device))
        if has_bias:
            self.setup.strategy.assign(head.bias, torch.tensor(biases, device=network.device))
        network.version += 1

    def finish(self, algorithm: Regression) -> Outcome:
        weights = self.settings.normalised_weights
        outputs = algorithm.infer(self.held_out or self.samples.evenly_spaced(ROWS_FOR_SCALE))
        agreement = algorithm.agreement(outputs) if self.held_out else None
        errors = {name: part["rmse"] for name, part in agreement["attributes"].items()} if agreement else {}
        manifest = self.manifest(
            input=self.renderer.input,
            ratings=self.scales,
            rating_weights=weights,
            margin_scale=self._margin_scale(errors),
            **mean_and_scale((outputs @ torch.tensor(list(weights.values()))).tolist()),
        )
        outcome = Outcome(manifest)
        if agreement is not None:
            label = evaluated_on({"notes": self.setup.drop_counts.counts})
            outcome = Outcome(manifest, {"ratings": agreement}, rating_summaries.agreement(agreement, f"{label} "))
        return self.with_classifier_distance(outcome, algorithm.network)

    def _margin_scale(self, errors: dict[str, float]) -> float:
        """The margin that is one unit of log-odds. An attribute with no measured error is given a constant's."""
        weights = self.settings.normalised_weights
        weighted = (weights[name] * (errors.get(name) or scale["std"]) for name, scale in self.scales.items())
        return ERRORS_PER_LOG_ODDS * math.hypot(*weighted)


def _scale(samples: DiskDataset[EncodedRow], name: str) -> dict[str, float]:
    values = [ratings[name] for sample in samples if name in (ratings := sample.row.ratings or {})]
    if len(set(values)) < 2:
        fault = f"every training rating of `{name}` is {values[0]:g}" if values else f"no training row rates `{name}`"
        raise InputError(f"{samples[0].row.source}: {fault}, which teaches nothing. Check the data, and --ratings.")
    return {"mean": fmean(values), "std": pstdev(values)}

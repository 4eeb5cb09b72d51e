"""Learning to write a critique and to score with it (MM-RLHF, arXiv 2502.10391; CLoud, arXiv 2408.11791)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch

from rewardkit.core.types import as_text
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics, StepBatch
from rewardkit.generation.generator import Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.preference.curation.agreement import Agreement, row_credit
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.rows import Row
from rewardkit.reward_models.critique import columns
from rewardkit.reward_models.critique.examples import TrainingSample
from rewardkit.reward_models.critique.network import CritiqueNetwork, generate_critiques
from rewardkit.reward_models.critique.rendering import NO_CRITIQUE, Critique, CritiqueRenderer
from rewardkit.reward_models.distance import Distance
from rewardkit.reward_models.held_out import map_groups
from rewardkit.reward_models.losses import row_loss

RESPONSES_SHOWN = 10
#: The prefixes of the metrics for scoring with no critique, and with the data's.
WITH_NONE = "no_critique/"
WITH_REFERENCE = "reference_critique/"


@dataclass(frozen=True)
class LossConfig:
    critique_weight: float
    label_weights: dict[bool, float]
    last_step_on_references: int
    generates: bool  # whether the finished model writes a critique before it scores


@dataclass
class Measurement:
    metrics: Metrics = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)
    shown: list[dict[str, Any]] = field(default_factory=list)


class CritiqueThenScore(Algorithm[TrainingSample]):
    network: CritiqueNetwork

    def __init__(
        self,
        network: CritiqueNetwork,
        renderer: CritiqueRenderer,
        loss_config: LossConfig,
        held_out: DiskDataset[TrainingSample],
        distributed: DistributedContext,
    ) -> None:
        super().__init__(network, distributed)
        self.renderer = renderer
        self.loss_config = loss_config
        self.held_out = held_out
        self.latest = Measurement()
        self._score_loss = partial(row_loss, label_weights=loss_config.label_weights)
        self.generator = LocalGenerator(network, renderer.stop_ids)

    def prepare_step(self, batch: list[TrainingSample], step: int) -> StepBatch:
        if step <= self.loss_config.last_step_on_references:
            return super().prepare_step(batch, step)
        generated = self._generate(batch)
        samples = [
            sample.scored_with(critiques, self.renderer) for sample, critiques in zip(batch, generated, strict=True)
        ]
        return StepBatch([self.update_on(samples)], _critique_metrics(list(chain(*generated))))

    def compute_loss(self, samples: Sequence[TrainingSample]) -> Loss:
        outputs = self.network([sample.example for sample in samples])
        rewards = outputs[:, 0].split([len(sample.example.responses) for sample in samples])
        rows = [sample.row for sample in samples]
        score_loss = torch.stack(list(map(self._score_loss, rows, rewards))).sum()
        critique_loss = outputs[:, 1].sum()
        correct = sum(row_credit(row, values.tolist()) for row, values in zip(rows, rewards, strict=True))
        metrics = {"accuracy": correct, "score_loss": score_loss.item(), "critique_loss": critique_loss.item()}
        return Loss(score_loss + self.loss_config.critique_weight * critique_loss, metrics)

    def evaluate(self, step: int) -> Metrics:
        self.latest = self.measure(self.held_out)
        return self.latest.metrics

    def measure(self, samples: Iterable[TrainingSample]) -> Measurement:
        """The main figures are those of scoring as a user would: with the model's own critiques."""
        measurement = Measurement()
        agreements = defaultdict[str, Agreement](Agreement)
        losses: list[float] = []
        critiques: list[Critique] = []
        for sample, generated, outputs in self._outputs(samples):
            row = sample.row
            count = len(generated)
            rewards = [reward for reward, _ in outputs]
            agreements[""].add(row, rewards[:count])
            if self.loss_config.generates:
                agreements[WITH_NONE].add(row, rewards[count : 2 * count])
            if sample.is_critiqued:
                agreements[WITH_REFERENCE].add(row, rewards[2 * count :])
            critique_loss = self.loss_config.critique_weight * sum(loss for _, loss in outputs)
            losses.append(self._score_loss(row, torch.tensor(rewards)).item() + critique_loss)
            measurement.rewards += rewards[:count]
            critiques += generated
            if len(measurement.shown) < RESPONSES_SHOWN and self.loss_config.generates:
                measurement.shown += self._table_rows(row, generated, rewards)
        if losses:
            critique_metrics = _critique_metrics(critiques) if self.loss_config.generates else {}
            measurement.metrics = {"loss": fmean(losses), **critique_metrics}
            for prefix, agreement in agreements.items():
                measurement.metrics |= {prefix + name: value for name, value in agreement.metrics().items()}
        return measurement

    def distance(self, samples: Sequence[TrainingSample]) -> Distance | None:
        """Measured with the model's own critiques, as those are what scoring reads."""
        examples = []
        for sample, critiques in zip(samples, self._generate(samples), strict=True):
            parts = zip(sample.cued.responses, critiques, [False] * len(critiques), strict=True)
            examples.append(self.renderer.with_critiques(sample.cued.prompt, list(parts)))
        readings = torch.cat(self.distributed.map(self.network.readings, examples))
        return Distance.fit(readings, 1, [tuple(example.prompt) for example in examples for _ in example.responses])

    def _outputs(
        self, samples: Iterable[TrainingSample]
    ) -> Iterator[tuple[TrainingSample, list[Critique], list[list[float]]]]:
        """The outputs for each response with its own critique, then with none, then with its reference."""

        def with_each_critique(sample: TrainingSample, generated: list[Critique]) -> list[Example]:
            parts = [(n, critique, False) for n, critique in enumerate(generated)]
            if self.loss_config.generates or any(sample.references):
                parts += [(n, NO_CRITIQUE, False) for n in range(len(generated))]
            parts += [(n, reference, True) for n, reference in enumerate(sample.references) if reference]
            if alone := sample.cued_alone:
                return [
                    self.renderer.with_critiques(alone[n].prompt, [(alone[n].responses[0], critique, is_taught)])
                    for n, critique, is_taught in parts
                ]
            responses = [(sample.cued.responses[n], critique, is_taught) for n, critique, is_taught in parts]
            return [self.renderer.with_critiques(sample.cued.prompt, responses)]

        for chunk in chunks(samples):
            generated = self._generate(chunk)
            outputs = map_groups(self.distributed, self.network.read, list(map(with_each_critique, chunk, generated)))
            yield from zip(chunk, generated, outputs, strict=True)

    def _generate(self, samples: Sequence[TrainingSample]) -> list[list[Critique]]:
        if not self.loss_config.generates:
            return [[NO_CRITIQUE] * len(sample.references) for sample in samples]

        def work(examples: Sequence[Example]) -> list[list[Critique]]:
            return generate_critiques(self.generator, examples, Sampling(self.renderer.room, temperature=0))

        with self.generator.awake():
            return map_groups(self.distributed, work, [sample.cued_alone or [sample.cued] for sample in samples])

    def _table_rows(self, row: Row, generated: list[Critique], rewards: list[float]) -> Iterator[dict[str, Any]]:
        labels = {True: ["desirable"], False: ["undesirable"], None: ["chosen", "rejected"]}[row.desirable]
        for n, response in enumerate(row.responses):
            yield {
                **{"Prompt": as_text(row.prompt, "user"), "Response": as_text(response, "assistant")},
                **{"Label": "tie" if row.p_first == 0.5 else labels[n], "Reward": f"{rewards[n]:.3g}"},
                **{"Its critique": self.renderer.text(generated[n]), "Reference": row.meta[columns.LISTED][n] or ""},
            }


def _critique_metrics(critiques: Sequence[Critique]) -> Metrics:
    return {
        "critique_tokens": fmean(len(critique.ids) for critique in critiques),
        "critiques_cut_off": fmean(not critique.finished for critique in critiques),
    }

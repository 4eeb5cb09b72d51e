"""Learning to write a critique and to score with it (MM-RLHF, arXiv 2502.10391; CLoud, arXiv 2408.11791)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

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
from rewardkit.reward_models.critique.examples import TrainingExample
from rewardkit.reward_models.critique.network import CritiqueNetwork, write_critiques
from rewardkit.reward_models.critique.rendering import NO_CRITIQUE, Critique, CritiqueRenderer
from rewardkit.reward_models.losses import row_loss

RESPONSES_SHOWN = 10
#: An evaluation's other ways to score, as they begin the names of its metrics.
WITHOUT, WITH_REFERENCE = "no_critique/", "reference_critique/"


@dataclass(frozen=True)
class LossConfig:
    critique_weight: float
    thumb_weights: dict[bool, float]
    last_step_on_references: int
    writes: bool  # whether the finished model writes a critique before it scores


@dataclass
class Measurement:
    metrics: Metrics = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)
    shown: list[dict[str, Any]] = field(default_factory=list)


class CritiqueThenScore(Algorithm[TrainingExample]):
    network: CritiqueNetwork

    def __init__(
        self,
        network: CritiqueNetwork,
        renderer: CritiqueRenderer,
        course: LossConfig,
        held_out: DiskDataset[TrainingExample],
        distributed: DistributedContext,
    ) -> None:
        super().__init__(network, distributed)
        self.renderer = renderer
        self.course = course
        self.held_out = held_out
        self.latest = Measurement()
        self.generator = LocalGenerator(network, renderer.stop_ids)

    def prepare_step(self, batch: list[TrainingExample], step: int) -> StepBatch:
        if step <= self.course.last_step_on_references:
            return super().prepare_step(batch, step)
        own = self._write(batch)
        units = [lesson.reading(critiques, self.renderer) for lesson, critiques in zip(batch, own, strict=True)]
        return StepBatch([self.update_on(units)], _about([critique for critiques in own for critique in critiques]))

    def compute_loss(self, units: Sequence[TrainingExample]) -> Loss:
        outputs = self.network([unit.example for unit in units])
        rewards = outputs[:, 0].split([len(unit.example.responses) for unit in units])
        scoring = torch.stack([self._score_loss(unit.row, own) for unit, own in zip(units, rewards, strict=True)]).sum()
        writing = outputs[:, 1].sum()
        right = sum(row_credit(unit.row, own.tolist()) for unit, own in zip(units, rewards, strict=True))
        metrics = {"accuracy": right, "score_loss": scoring.item(), "critique_loss": writing.item()}
        return Loss(scoring + self.course.critique_weight * writing, metrics)

    def evaluate(self, step: int) -> Metrics:
        self.latest = self.measure(self.held_out)
        return self.latest.metrics

    def measure(self, lessons: Iterable[TrainingExample]) -> Measurement:
        """The main figures are those of scoring as a user would: with the model's own critiques."""
        found = Measurement()
        agreements = defaultdict[str, Agreement](Agreement)
        losses: list[float] = []
        critiques: list[Critique] = []
        for lesson, own, outputs in self._read(lessons):
            row = lesson.row
            count = len(own)
            rewards = [reward for reward, _ in outputs]
            agreements[""].add(row, rewards[:count])
            if self.course.writes:
                agreements[WITHOUT].add(row, rewards[count : 2 * count])
            if lesson.is_critiqued:
                agreements[WITH_REFERENCE].add(row, rewards[2 * count :])
            writing = self.course.critique_weight * sum(loss for _, loss in outputs)
            losses.append(self._score_loss(row, torch.tensor(rewards)).item() + writing)
            found.rewards += rewards[:count]
            critiques += own
            if len(found.shown) < RESPONSES_SHOWN and self.course.writes:
                found.shown += self._table_rows(row, own, rewards)
        if losses:
            found.metrics = {"loss": fmean(losses), **(_about(critiques) if self.course.writes else {})}
            found.metrics |= {way + name: it for way in agreements for name, it in agreements[way].metrics().items()}
        return found

    def _read(
        self, lessons: Iterable[TrainingExample]
    ) -> Iterator[tuple[TrainingExample, list[Critique], list[list[float]]]]:
        """The outputs for each response with its own critique, then with none, then with its reference."""

        def every_way(lesson: TrainingExample, own: list[Critique]) -> Example:
            responses = lesson.asked.responses
            parts = [(response, critique, False) for response, critique in zip(responses, own, strict=True)]
            parts += [
                (response, NO_CRITIQUE, False) for response in responses if self.course.writes or any(lesson.references)
            ]
            parts += [(response, it, True) for response, it in zip(responses, lesson.references, strict=True) if it]
            return self.renderer.followed(lesson.asked.prompt, parts)

        for chunk in chunks(lessons):
            own = self._write(chunk) if self.course.writes else [[NO_CRITIQUE] * len(it.references) for it in chunk]
            outputs = self.distributed.map(self.network.read, list(map(every_way, chunk, own)))
            yield from zip(chunk, own, outputs, strict=True)

    def _write(self, lessons: Sequence[TrainingExample]) -> list[list[Critique]]:
        def work(examples: Sequence[Example]) -> list[list[Critique]]:
            return write_critiques(self.generator, examples, Sampling(self.renderer.room, temperature=0))

        with self.generator.awake():
            return self.distributed.map(work, [lesson.asked for lesson in lessons])

    def _score_loss(self, row: Row, rewards: Tensor) -> Tensor:
        return row_loss(row, rewards, self.course.thumb_weights)

    def _table_rows(self, row: Row, own: list[Critique], rewards: list[float]) -> Iterator[dict[str, Any]]:
        labels = {True: ["liked"], False: ["disliked"], None: ["chosen", "rejected"]}[row.desirable]
        for n, response in enumerate(row.responses):
            yield {
                **{"Prompt": as_text(row.prompt, "user"), "Response": as_text(response, "assistant")},
                **{"Label": "tie" if row.p_first == 0.5 else labels[n], "Reward": f"{rewards[n]:.3g}"},
                **{"Its critique": self.renderer.text(own[n]), "Reference": row.meta[columns.LISTED][n] or ""},
            }


def _about(critiques: Sequence[Critique]) -> Metrics:
    return {
        "critique_tokens": fmean(len(critique.ids) for critique in critiques),
        "critiques_cut_off": fmean(not critique.finished for critique in critiques),
    }

"""Learning to write a critique and to score with it (MM-RLHF, arXiv 2502.10391; CLoud, arXiv 2408.11791)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.types import as_text
from rewardkit.engine.distributed.context import Cluster
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss, Method, Metrics, Plan
from rewardkit.generation.generator import Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.preference.curation.agreement import Agreement, row_credit
from rewardkit.preference.disk_dataset import Spool, chunks
from rewardkit.preference.rows import Row
from rewardkit.reward_models.critique import columns
from rewardkit.reward_models.critique.examples import Lesson
from rewardkit.reward_models.critique.network import CritiqueNetwork, write_critiques
from rewardkit.reward_models.critique.rendering import NO_CRITIQUE, Critique, CritiqueRenderer
from rewardkit.reward_models.losses import row_loss

REPLIES_SHOWN = 10
#: An evaluation's other ways to score, as they begin the names of its metrics.
WITHOUT, WITH_REFERENCE = "no_critique/", "reference_critique/"


@dataclass(frozen=True)
class Course:
    critique_weight: float
    thumb_weights: dict[bool, float]
    last_step_on_references: int
    writes: bool  # whether the finished model writes a critique before it scores


@dataclass
class Measurement:
    metrics: Metrics = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)
    shown: list[dict[str, Any]] = field(default_factory=list)


class CritiqueThenScore(Method[Lesson]):
    network: CritiqueNetwork

    def __init__(
        self,
        network: CritiqueNetwork,
        renderer: CritiqueRenderer,
        course: Course,
        held_out: Spool[Lesson],
        cluster: Cluster,
    ) -> None:
        super().__init__()
        self.network, self.renderer, self.course = network, renderer, course
        self.held_out, self.cluster, self.latest = held_out, cluster, Measurement()
        self.generator = LocalGenerator(network, renderer.stop_ids)

    def plan(self, batch: list[Lesson], step: int) -> Plan[Lesson]:
        if step <= self.course.last_step_on_references:
            return Plan([batch])
        own = self._write(batch)
        units = [lesson.reading(critiques, self.renderer) for lesson, critiques in zip(batch, own, strict=True)]
        return Plan([units], _about([critique for critiques in own for critique in critiques]))

    def forward(self, units: Sequence[Lesson]) -> Loss:
        outputs = self.network([unit.example for unit in units])
        rewards = outputs[:, 0].split([len(unit.example.replies) for unit in units])
        scoring = torch.stack([self._score_loss(unit.row, own) for unit, own in zip(units, rewards, strict=True)]).sum()
        writing = outputs[:, 1].sum()
        right = sum(row_credit(unit.row, own.tolist()) for unit, own in zip(units, rewards, strict=True))
        metrics = {"accuracy": right, "score_loss": scoring.item(), "critique_loss": writing.item()}
        return Loss(scoring + self.course.critique_weight * writing, metrics)

    def evaluate(self, step: int) -> Metrics:
        self.latest = self.measure(self.held_out)
        return self.latest.metrics

    def measure(self, lessons: Iterable[Lesson]) -> Measurement:
        """The main figures are those of scoring as a user would: with the model's own critiques."""
        found, agreements = Measurement(), defaultdict[str, Agreement](Agreement)
        losses: list[float] = []
        critiques: list[Critique] = []
        for lesson, own, outputs in self._read(lessons):
            row, count = lesson.row, len(own)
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
            if len(found.shown) < REPLIES_SHOWN and self.course.writes:
                found.shown += self._table_rows(row, own, rewards)
        if losses:
            found.metrics = {"loss": fmean(losses), **(_about(critiques) if self.course.writes else {})}
            found.metrics |= {way + name: it for way in agreements for name, it in agreements[way].metrics().items()}
        return found

    def _read(self, lessons: Iterable[Lesson]) -> Iterator[tuple[Lesson, list[Critique], list[list[float]]]]:
        """The outputs for each reply with its own critique, then with none, then with its reference."""

        def every_way(lesson: Lesson, own: list[Critique]) -> Example:
            replies = lesson.asked.replies
            parts = [(reply, critique, False) for reply, critique in zip(replies, own, strict=True)]
            parts += [(reply, NO_CRITIQUE, False) for reply in replies if self.course.writes or any(lesson.references)]
            parts += [(reply, it, True) for reply, it in zip(replies, lesson.references, strict=True) if it]
            return self.renderer.followed(lesson.asked.prompt, parts)

        for chunk in chunks(lessons):
            own = self._write(chunk) if self.course.writes else [[NO_CRITIQUE] * len(it.references) for it in chunk]
            outputs = self.cluster.map(self.network.read, list(map(every_way, chunk, own)))
            yield from zip(chunk, own, outputs, strict=True)

    def _write(self, lessons: Sequence[Lesson]) -> list[list[Critique]]:
        def work(examples: Sequence[Example]) -> list[list[Critique]]:
            return write_critiques(self.generator, examples, Sampling(self.renderer.room, temperature=0))

        with self.generator.awake():
            return self.cluster.map(work, [lesson.asked for lesson in lessons])

    def _score_loss(self, row: Row, rewards: Tensor) -> Tensor:
        return row_loss(row, rewards, self.course.thumb_weights)

    def _table_rows(self, row: Row, own: list[Critique], rewards: list[float]) -> Iterator[dict[str, Any]]:
        labels = {True: ["liked"], False: ["disliked"], None: ["chosen", "rejected"]}[row.liked]
        for n, reply in enumerate(row.replies):
            yield {
                **{"Prompt": as_text(row.prompt, "user"), "Reply": as_text(reply, "assistant")},
                **{"Label": "tie" if row.p_first == 0.5 else labels[n], "Reward": f"{rewards[n]:.3g}"},
                **{"Its critique": self.renderer.text(own[n]), "Reference": row.meta[columns.LISTED][n] or ""},
            }


def _about(critiques: Sequence[Critique]) -> Metrics:
    return {
        "critique_tokens": fmean(len(critique.ids) for critique in critiques),
        "critiques_cut_off": fmean(not critique.finished for critique in critiques),
    }

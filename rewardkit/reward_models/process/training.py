"""Training a process reward model on labelled steps."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.language_model import load_language_model
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.source import ModelSource, refuse_made_up_weights, seeded
from rewardkit.engine.models.unused_heads import refuse_scoring_head
from rewardkit.engine.tokens.examples import count_losses, rendered
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.process.layout import Marked, OwnLayout
from rewardkit.reward_models.process.measures import StepAgreement
from rewardkit.reward_models.process.networks import VerdictClassifier, VerdictWriter
from rewardkit.reward_models.process.settings import ProcessSettings
from rewardkit.reward_models.process.verifying import Verified, Verifying, verifying
from rewardkit.reward_models.trainer import RewardModelTrainer

LABELS = ("wrong", "right")


@dataclass(frozen=True)
class TrainingExample:
    example: Marked
    labels: Sequence[float | None]  # one for each of the example's verdicts
    steps: int  # how many of those are on steps: a further one is the final verdict


class Process(Algorithm[TrainingExample]):
    """Cross-entropy on each labelled verdict, plus the mean of that on the tokens of its rationale."""

    def __init__(
        self, verify: Verifying, held_out: DiskDataset[tuple[Row, Marked | None]], distributed: DistributedContext
    ) -> None:
        super().__init__(verify.network, distributed)
        self.verify = verify
        self.held_out = held_out
        self.agreement: StepAgreement | None = None

    def count(self, unit: TrainingExample) -> float:
        return sum(label is not None for label in unit.labels)

    def compute_loss(self, units: Sequence[TrainingExample]) -> Loss:
        wrong, right, rationale = self.network([unit.example for unit in units]).unbind(1)
        labels = [label for unit in units for label in unit.labels]
        chance, known = right.new_tensor([[label or 0.0 for label in labels], [it is not None for it in labels]])
        verdict = chance * right + (1 - chance) * wrong
        agrees = (right > wrong) == (chance >= 0.5)
        return Loss(-(known * verdict + rationale).sum(), {"accuracy": float(known @ agrees.to(known.dtype))})

    def evaluate(self, step: int) -> Metrics:
        if not len(self.held_out):
            return {}
        self.agreement = StepAgreement()
        with self.verify.awake():
            for chunk in chunks(self.held_out):
                for (row, _), found in zip(chunk, self.distributed.map(self._verified, chunk), strict=True):
                    self.agreement.add(row, found)
        return self.agreement.metrics()

    def _verified(self, share: Sequence[tuple[Row, Marked | None]]) -> list[Verified | None]:
        found = iter(self.verify([marked for _, marked in share if marked]))
        return [next(found) if marked else None for _, marked in share]


def _encoded(row: Row, layout: OwnLayout, drop_counts: DropCounts) -> Marked | None:
    if all(label is None for label in row.step_labels or ()) and row.desirable is None:
        drop_counts.add("dropped, as nothing in them has a label", row.where)
        return None
    steps = [step.strip() for step in row.meta["steps"]]
    return rendered(row, lambda prompt, _, meta: layout.encode(prompt, steps, meta), drop_counts)


def _lessons(
    layout: OwnLayout, max_length: int, writes: bool, rows: Iterable[Row], drop_counts: DropCounts
) -> Iterator[TrainingExample]:
    """Too long a solution loses its last steps, and its final verdict."""
    for row in rows:
        if (marked := _encoded(row, layout, drop_counts)) is None:
            continue
        labels = [*(row.step_labels or ()), None if row.desirable is None else float(row.desirable)]
        for step, rationale in enumerate(row.rationales or () if writes else ()):
            if rationale:
                marked = layout.with_rationale(marked, step, layout.ids(f" {rationale.strip()}"))
            if step == row.first_error:
                break
        kept = [place for place in marked.verdicts if len(marked.prompt) + place < max_length]
        if all(label is None for label in labels[: len(kept)]):
            drop_counts.add("dropped, as no labelled step fits in max_length", row.where)
            continue
        if len(kept) < len(labels):
            rationales = {step: it for step, it in marked.rationales.items() if step < len(kept)}
            response = marked.responses[0][: kept[-1] + 1]
            marked = replace(marked, responses=[response], verdicts=kept, rationales=rationales, is_truncated=True)
        count_losses(marked, row, drop_counts)
        yield TrainingExample(marked, labels[: len(kept)], len(labels) - 1)


def _held_out(
    layout: OwnLayout, max_length: int, rows: Iterable[Row], drop_counts: DropCounts
) -> Iterator[tuple[Row, Marked | None]]:
    for row in rows:
        if marked := _encoded(row, layout, drop_counts):
            if is_long := marked.tokens > max_length:
                drop_counts.add("longer than max_length, and so counted as missed", row.where)
            yield row, None if is_long else marked


def _census(lessons: Iterable[TrainingExample]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for lesson in lessons:
        for n, label in enumerate(lesson.labels):
            if label is not None:
                counts.update({"final": 1} if n == lesson.steps else {"steps": 1, "right": label})
        for _, ids in lesson.example.rationales.values():
            counts["rationales"] += 1
            counts["longest"] = max(counts["longest"], len(ids))
    return counts


def _with_new_head(source: ModelSource, seed: int) -> tuple[Any, list[str]]:
    """The token classifier, and its modules outside the trunk, which LoRA must train in full."""
    labels = {"id2label": dict(enumerate(LABELS)), "label2id": {name: n for n, name in enumerate(LABELS)}}
    with seeded(seed):
        model, fresh = source.load("TokenClassification", **labels)
    heads = [name for name, it in model.named_children() if it is not model.base_model and list(it.parameters())]
    refuse_made_up_weights(source, [it for it in fresh if it.partition(".")[0] not in heads], "Check its files.")
    return model, heads


class ProcessTrainer(RewardModelTrainer[Process]):
    settings: ProcessSettings

    def __init__(self, setup: Setup, settings: ProcessSettings) -> None:
        super().__init__(setup, settings)
        source = setup.source
        is_generative = settings.head == "generative"
        if is_generative and not source.is_decoder:
            raise InputError(f"{source.name} is an encoder, and cannot write verdicts. Add --head classifier.")
        self.layout = layout = OwnLayout(source, setup.chat_template, is_generative)
        writes = is_generative and settings.rationales is not False
        lessons = setup.encode(partial(_lessons, layout, setup.max_length, writes))
        self.held_out = setup.encode_held_out(partial(_held_out, layout, setup.max_length))
        self.counts = counts = _census(lessons)
        name = setup.rows[0].source
        if counts["right"] in (0, counts["steps"]):
            raise InputError(
                f"{name}: the steps' labels do not differ, which teaches nothing. Give right and wrong steps."
            )
        if settings.rationales and not counts["rationales"]:
            raise InputError(f"{name} has no `rationales` to learn from. Add that column, or remove --rationales.")
        if settings.aggregate == "final" and not counts["final"]:
            raise InputError(
                f"{name} has no final verdict, which --aggregate final needs. Add a true or false `label`."
            )
        if 0 < counts["rationales"] < counts["steps"] / 2:
            log.warning(
                f"only {counts['rationales']:,} of {counts['steps']:,} labelled steps have a rationale, yet the model "
                "will write one for every step. --no-rationales scores all steps in one pass"
            )
        if is_generative:
            setup.automatic["rationales"] = bool(counts["rationales"])
        task = "CausalLM" if is_generative else "TokenClassification"
        self.requirements = MemoryRequirements([ModelFootprint("reward model", source, task, trained=True)], lessons)

    def load(self) -> Process:
        setup = self.setup
        network: Network
        heads: list[str] = []
        if self.settings.head == "generative":
            refuse_scoring_head(setup.source)
            network = VerdictWriter(load_language_model(setup.source), setup.precision, self.layout.outputs)
        else:
            model, heads = _with_new_head(setup.source, self.settings.seed)
            network = VerdictClassifier(model, setup.precision)
        setup.ready("reward model", network, setup.source.is_decoder, heads)
        verify = verifying(network, self.layout, setup.max_length, self.counts["longest"])
        return Process(verify, self.held_out, setup.distributed)

    def finish(self, algorithm: Process) -> Outcome:
        counts = self.counts
        manifest = self.manifest(**self.settings.model_dump(include={"head", "aggregate", "separator"}))
        manifest |= {"rationale_tokens": counts["longest"] or None, "has_final": bool(counts["final"])}
        learnt = (
            f"{counts['steps']:,} steps ({1 - counts['right'] / counts['steps']:.1%} wrong), "
            f"{counts['rationales']:,} rationales and {counts['final']:,} final verdicts"
        )
        # A run that resumes after its last step has evaluated nothing yet.
        if algorithm.agreement is None:
            algorithm.evaluate(0)
        measured = algorithm.agreement.facts() if algorithm.agreement else []
        return Outcome(manifest, facts=[*measured, ("Learnt from", learnt)])

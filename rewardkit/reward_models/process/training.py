"""Training a process reward model on labelled steps."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights, seeded
from rewardkit.engine.models.loading.unused_heads import refuse_scoring_head
from rewardkit.engine.models.networks import Network
from rewardkit.engine.tokens.examples import count_losses, rendered
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.distance import MAX_RESPONSES, Distance, random_indices
from rewardkit.reward_models.heads import head_names, label_config
from rewardkit.reward_models.process.layout import QuestionLayout, Solution
from rewardkit.reward_models.process.measures import StepAgreement
from rewardkit.reward_models.process.networks import VerdictClassifier, VerdictWriter
from rewardkit.reward_models.process.settings import ProcessSettings, StepModelSettings
from rewardkit.reward_models.process.verifying import StepScorer, Verdicts, step_scorer
from rewardkit.reward_models.trainer import RewardModelTrainer, with_distance

LABELS = ("wrong", "right")


@dataclass(frozen=True)
class TrainingSample:
    example: Solution
    labels: Sequence[float | None]  # one for each of the example's verdicts
    steps: int  # how many of those are on steps: a further one is the final verdict


class Process(Algorithm[TrainingSample]):
    """Cross-entropy on each labelled verdict, plus the mean of that on the tokens of its rationale."""

    agreement_class: ClassVar[type[StepAgreement]] = StepAgreement

    def __init__(
        self, scorer: StepScorer, held_out: DiskDataset[tuple[Row, Solution | None]], distributed: DistributedContext
    ) -> None:
        super().__init__(scorer.network, distributed)
        self.scorer = scorer
        self.held_out = held_out
        self.agreement: StepAgreement | None = None

    def count(self, sample: TrainingSample) -> float:
        return sum(label is not None for label in sample.labels)

    def compute_loss(self, samples: Sequence[TrainingSample]) -> Loss:
        wrong, right, rationale = self.network([sample.example for sample in samples]).unbind(1)
        labels = [label for sample in samples for label in sample.labels]
        probability = right.new_tensor([label or 0.0 for label in labels])
        mask = right.new_tensor([label is not None for label in labels])
        losses = self.verdict_losses(wrong, right, probability)
        agrees = (right > wrong) == (probability >= 0.5)
        return Loss((mask * losses - rationale).sum(), {"accuracy": float(mask @ agrees.to(mask.dtype))})

    def verdict_losses(self, wrong: torch.Tensor, right: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """`wrong` and `right` are the log-probs of the two verdicts."""
        return -(targets * right + (1 - targets) * wrong)

    def evaluate(self, step: int) -> Metrics:
        if not len(self.held_out):
            return {}
        self.agreement = self.agreement_class()
        with self.scorer.awake():
            for chunk in chunks(self.held_out):
                for (row, _), verdicts in zip(chunk, self.distributed.map(self._verdicts, chunk), strict=True):
                    self.agreement.add(row, verdicts)
        return self.agreement.metrics()

    def distance(self, samples: DiskDataset[TrainingSample]) -> Distance | None:
        """Fitted on the hidden states at verdicts. A solution has several, so fewer solutions are needed."""
        solutions = [samples[index].example for index in random_indices(len(samples), MAX_RESPONSES // 4)]
        readings = torch.cat(self.distributed.map(partial(self.network.infer, self.scorer.readings), solutions))
        prompts = [tuple(solution.prompt) for solution in solutions for _ in solution.verdicts]
        kept = random_indices(len(prompts), 2 * MAX_RESPONSES)
        return Distance.fit(readings[kept], 1, [prompts[index] for index in kept])

    def _verdicts(self, local_rows: Sequence[tuple[Row, Solution | None]]) -> list[Verdicts | None]:
        verdicts = iter(self.scorer([solution for _, solution in local_rows if solution]))
        return [next(verdicts) if solution else None for _, solution in local_rows]


def _encoded(row: Row, layout: QuestionLayout, drop_counts: DropCounts) -> Solution | None:
    if all(label is None for label in row.step_labels or ()) and row.desirable is None:
        drop_counts.add("dropped, as nothing in them has a label", row.where)
        return None
    steps = [step.strip() for step in row.meta["steps"]]
    return rendered(row, lambda prompt, _, meta: layout.encode(prompt, steps, meta), drop_counts)


def _training_samples(
    layout: QuestionLayout, max_length: int, has_rationales: bool, rows: Iterable[Row], drop_counts: DropCounts
) -> Iterator[TrainingSample]:
    """A solution over `max_length` loses its last steps, and its final verdict."""
    for row in rows:
        if (solution := _encoded(row, layout, drop_counts)) is None:
            continue
        labels = [*(row.step_labels or ()), None if row.desirable is None else float(row.desirable)]
        for step, rationale in enumerate(row.rationales or () if has_rationales else ()):
            if rationale:
                solution = layout.with_rationale(solution, step, layout.ids(f" {rationale.strip()}"))
            if step == row.first_error:
                break
        fitting = [position for position in solution.verdicts if len(solution.prompt) + position < max_length]
        if all(label is None for label in labels[: len(fitting)]):
            drop_counts.add("dropped, as no labelled step fits in max_length", row.where)
            continue
        if len(fitting) < len(labels):
            rationales = {step: rationale for step, rationale in solution.rationales.items() if step < len(fitting)}
            response = solution.responses[0][: fitting[-1] + 1]
            solution = replace(
                solution, responses=[response], verdicts=fitting, rationales=rationales, is_truncated=True
            )
        count_losses(solution, row, drop_counts)
        yield TrainingSample(solution, labels[: len(fitting)], len(labels) - 1)


def _held_out(
    layout: QuestionLayout, max_length: int, rows: Iterable[Row], drop_counts: DropCounts
) -> Iterator[tuple[Row, Solution | None]]:
    for row in rows:
        if solution := _encoded(row, layout, drop_counts):
            if is_long := solution.tokens > max_length:
                drop_counts.add("longer than max_length, and so counted as missed", row.where)
            yield row, None if is_long else solution


def _label_counts(samples: Iterable[TrainingSample]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sample in samples:
        for n, label in enumerate(sample.labels):
            if label is not None:
                counts.update({"final": 1} if n == sample.steps else {"steps": 1, "right": label})
        for _, ids in sample.example.rationales.values():
            counts["rationales"] += 1
            counts["longest"] = max(counts["longest"], len(ids))
    return counts


def _with_new_head(source: ModelSource, seed: int) -> tuple[Any, list[str]]:
    """The token classifier, and its modules outside the trunk, which LoRA must train in full."""
    with seeded(seed):
        model, fresh = source.load("TokenClassification", **label_config(LABELS))
    heads = head_names(model)
    refuse_missing_weights(source, [name for name in fresh if name.partition(".")[0] not in heads], "Check its files.")
    return model, heads


class ProcessTrainer(RewardModelTrainer[Process]):
    settings: StepModelSettings
    algorithm_class = Process

    def __init__(self, setup: Setup, settings: StepModelSettings) -> None:
        super().__init__(setup, settings)
        source = setup.source
        is_generative = settings.head == "generative"
        if is_generative and not source.is_decoder:
            raise InputError(f"{source.name} is an encoder, and cannot write verdicts. Add --head classifier.")
        self.layout = layout = QuestionLayout(source, setup.chat_template, is_generative)
        rationales = settings.rationales if isinstance(settings, ProcessSettings) else False
        has_rationales = is_generative and rationales is not False
        samples = setup.encode(partial(_training_samples, layout, setup.max_length, has_rationales))
        self.held_out = setup.encode_held_out(partial(_held_out, layout, setup.max_length))
        self.counts = counts = _label_counts(samples)
        name = setup.rows[0].source
        if counts["right"] in (0, counts["steps"]):
            raise InputError(
                f"{name}: the steps' labels do not differ, which teaches nothing. Give right and wrong steps."
            )
        if rationales and not counts["rationales"]:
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
        if is_generative and isinstance(settings, ProcessSettings):
            setup.automatic["rationales"] = bool(counts["rationales"])
        task = "CausalLM" if is_generative else "TokenClassification"
        self.requirements = MemoryRequirements([ModelFootprint("reward model", source, task, trained=True)], samples)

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
        scorer = step_scorer(network, self.layout, setup.max_length, self.counts["longest"])
        return self.algorithm_class(scorer, self.held_out, setup.distributed)

    def finish(self, algorithm: Process) -> Outcome:
        counts = self.counts
        manifest = self.manifest(**self.settings.model_dump(include={"head", "aggregate", "separator"}))
        manifest |= {"rationale_tokens": counts["longest"] or None, "has_final": bool(counts["final"])}
        # A run that resumes after its last step has evaluated nothing yet.
        if algorithm.agreement is None:
            algorithm.evaluate(0)
        measured = algorithm.agreement.facts() if algorithm.agreement else []
        if algorithm.agreement and (threshold := algorithm.agreement.best_threshold()) is not None:
            manifest["step_threshold"] = threshold
        outcome = Outcome(manifest, facts=[*measured, ("Learnt from", self.learnt_from())])
        return with_distance(outcome, algorithm.distance(self.requirements.data))

    def learnt_from(self) -> str:
        counts = self.counts
        return (
            f"{counts['steps']:,} steps ({1 - counts['right'] / counts['steps']:.1%} wrong), "
            f"{counts['rationales']:,} rationales and {counts['final']:,} final verdicts"
        )

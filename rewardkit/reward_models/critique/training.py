"""`train-rm --kind critique`: the checks before a run, and what it saves and says."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.models.export import set_stop_ids
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import seeded
from rewardkit.engine.models.loading.unused_heads import refuse_scoring_head
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint, Rollouts
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.critique.algorithm import WITH_NONE, WITH_REFERENCE, CritiqueThenScore, LossConfig
from rewardkit.reward_models.critique.examples import TrainingSample, default_critique_tokens, training_samples
from rewardkit.reward_models.critique.network import HEAD, CritiqueNetwork, stored_head
from rewardkit.reward_models.critique.rendering import Critique, CritiqueRenderer
from rewardkit.reward_models.critique.settings import CritiqueSettings
from rewardkit.reward_models.distance import MIN_RESPONSES, random_indices
from rewardkit.reward_models.losses import class_weights, refuse_one_sided_feedback
from rewardkit.reward_models.trainer import RewardModelTrainer, mean_and_scale, with_distance

SAMPLES_FOR_SCALE = 64
MAX_TRUNCATED_FRACTION = 0.25
MAX_COVERAGE_DIFFERENCE = 0.2


class CritiqueTrainer(RewardModelTrainer[CritiqueThenScore]):
    settings: CritiqueSettings

    def __init__(self, setup: Setup, settings: CritiqueSettings) -> None:
        super().__init__(setup, settings)
        source = setup.source
        self.room = settings.max_critique_tokens or default_critique_tokens(setup)
        setup.automatic["max_critique_tokens"] = self.room
        self.renderer = CritiqueRenderer(source, setup.max_length, setup.chat_template, self.room)
        samples = setup.encode(partial(training_samples, self.renderer))
        self.held_out = setup.encode_held_out(partial(training_samples, self.renderer, for_testing=True))
        self.head = stored_head(source) if source.manifest.get("kind") == settings.saved_as else None
        self.steps = Schedule(settings, len(samples)).steps
        self.loss_config = _loss_config(setup, settings, samples, self.steps)
        spaced = samples.evenly_spaced(SAMPLES_FOR_SCALE)
        self.measured = self.held_out or spaced
        # Fewer than for other kinds, as each response needs a critique.
        self.for_distance = [samples[index] for index in random_indices(len(samples), SAMPLES_FOR_SCALE)]
        own_batch = settings.batch_size * bool(settings.own_critiques)
        generated_at_once = max(own_batch, len(self.measured), len(self.for_distance))
        rollouts = _rollouts(setup, spaced, generated_at_once, self.room) if self.loss_config.generates else None
        model = ModelFootprint("reward model", source, "CausalLM", trained=True)
        self.requirements = MemoryRequirements([model], samples, self._largest_update, rollouts)

    def _largest_update(self, batch: list[TrainingSample]) -> list[Example]:
        """As if each of the model's own critiques ran to the limit."""
        if self.settings.own_critiques:
            longest = Critique([0] * self.room)
            batch = [sample.scored_with([longest] * len(sample.references), self.renderer) for sample in batch]
        return [sample.example for sample in batch]

    def load(self) -> CritiqueThenScore:
        setup = self.setup
        refuse_scoring_head(setup.source)
        model = load_language_model(setup.source)
        set_stop_ids(model, self.renderer.stop_ids, model.generation_config.bos_token_id)
        with seeded(self.settings.seed):
            network = CritiqueNetwork(model, setup.precision, self.head)
        setup.ready("reward model", network)
        return CritiqueThenScore(network, self.renderer, self.loss_config, self.held_out, setup.distributed)

    def finish(self, algorithm: CritiqueThenScore) -> Outcome:
        settings = self.settings
        measured = algorithm.latest if algorithm.latest.rewards else algorithm.measure(self.measured)
        manifest = self.manifest(max_critique_tokens=self.room, samples=int(self.loss_config.generates))
        manifest |= mean_and_scale(measured.rewards)
        facts = _ablation_rows(measured.metrics, settings) if self.held_out else []
        if settings.own_critiques:
            facts.append(("Second stage", f"steps {self.loss_config.last_step_on_references + 1:,} to {self.steps:,}"))
        heading = f"Critiques of {'held-out' if self.held_out else 'training'} responses"
        tables = {heading: measured.shown} if measured.shown else {}
        heads = {HEAD: algorithm.network.full_tensor(algorithm.network.head.weight)}
        facts += _critique_rows(measured.metrics, self.room)
        outcome = Outcome(manifest, facts=facts, tables=tables, heads=heads)
        is_enough = sum(len(sample.references) for sample in self.for_distance) >= MIN_RESPONSES
        return with_distance(outcome, algorithm.distance(self.for_distance) if is_enough else None)


def _loss_config(
    setup: Setup, settings: CritiqueSettings, samples: DiskDataset[TrainingSample], steps: int
) -> LossConfig:
    kinds = Counter((sample.row.desirable, sample.is_critiqued, any(sample.references)) for sample in samples)
    label_counts = Counter(desirable for desirable, *_ in kinds.elements())
    critiqued = Counter(desirable for desirable, is_critiqued, _ in kinds.elements() if is_critiqued)
    refuse_one_sided_feedback(label_counts, samples[0].row.source)
    has_critiques = any(has_any for *_, has_any in kinds)
    if settings.critique_weight and "critique_weight" in settings.model_fields_set and not has_critiques:
        raise InputError("`critique_weight` has no effect, as no row has a critique. Remove it.")
    if label_counts[True] and label_counts[False]:
        up, down = (critiqued[desirable] / label_counts[desirable] for desirable in (True, False))
        if abs(up - down) > MAX_COVERAGE_DIFFERENCE and settings.own_critiques < 1 and setup.folder.began_in_format > 1:
            raise InputError(
                f"{up:.0%} of desirable and {down:.0%} of undesirable responses have a critique, so having one gives "
                "the label away. Write the rest with `rewardkit data critique`, or add --own-critiques 1."
            )
    # A head that was never trained on critiques could not use one.
    generates = bool(critiqued or settings.own_critiques)
    if not generates:
        log.warning(
            "no row has both `chosen_critique` and `rejected_critique`, so this model will score with no critique, "
            "like Bradley-Terry. `rewardkit data critique` writes the missing ones"
        )
    own_steps = max(1, round(settings.own_critiques * steps)) if settings.own_critiques else 0
    label_weights = class_weights(label_counts[True], label_counts[False])
    return LossConfig(settings.critique_weight, label_weights, steps - own_steps, generates)


def _rollouts(setup: Setup, samples: Sequence[TrainingSample], count: int, room: int) -> Rollouts:
    width = max(len(sample.cued.prompt) + max(map(len, sample.cued.responses)) for sample in samples)
    responses = math.ceil(2 * count / setup.processes)
    return Rollouts(responses, responses * (width + room), responses * width)


def _ablation_rows(metrics: Metrics, settings: CritiqueSettings) -> SummaryRows:
    facts = []
    for prefix, label in ((WITH_NONE, "With no critique"), (WITH_REFERENCE, "With reference critiques")):
        for name, form, counted in (("accuracy", ".1%", "pairs"), ("auc", ".3f", "responses")):
            if (value := metrics.get(prefix + name)) is not None:
                low, high = metrics[f"{prefix}{name}_interval"]
                interval = f"95% interval {low:{form}} to {high:{form}}"
                rows = metrics[f"{prefix}{name}_rows"]
                facts.append((label, f"{name} {value:{form}} ({interval}) on {rows:,} held-out {counted}"))
                if prefix == WITH_REFERENCE and low > metrics[f"{name}_interval"][1] and not settings.own_critiques:
                    log.warning(
                        f"the held-out {name} is {value:{form}} with reference critiques, but {metrics[name]:{form}} "
                        "with the model's own, which are what scoring uses. Try --own-critiques 0.5"
                    )
    return facts


def _critique_rows(metrics: Metrics, room: int) -> SummaryRows:
    if "critique_tokens" not in metrics:
        return [("Critiques", "none: it scores each response directly")]
    if (truncated := metrics["critiques_cut_off"]) > MAX_TRUNCATED_FRACTION:
        log.warning(f"{truncated:.0%} of the model's critiques never end. Train longer, or raise --max-critique-tokens")
    lengths = f"{metrics['critique_tokens']:.0f} tokens on average; {truncated:.0%} truncated at {room:,}"
    return [("Its own critiques", lengths)]

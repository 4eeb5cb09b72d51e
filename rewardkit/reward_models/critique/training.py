"""`train-rm --kind critique`: the checks before a run, and what it saves and says."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.models.export import teach_stops
from rewardkit.engine.models.language_model import load_language_model
from rewardkit.engine.models.source import seeded
from rewardkit.engine.models.unused_heads import refuse_scoring_head
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint, Rollouts
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.critique.algorithm import WITH_REFERENCE, WITHOUT, CritiqueThenScore, LossConfig
from rewardkit.reward_models.critique.examples import TrainingExample, lessons, usual_room
from rewardkit.reward_models.critique.network import HEAD, CritiqueNetwork, stored_head
from rewardkit.reward_models.critique.rendering import Critique, CritiqueRenderer
from rewardkit.reward_models.critique.settings import CritiqueSettings
from rewardkit.reward_models.losses import class_weights, refuse_one_way_thumbs
from rewardkit.reward_models.trainer import RewardModelTrainer, mean_and_scale

LESSONS_FOR_SCALE = 64
# Beyond these, a run warns.
MOST_CUT_OFF = 0.25
WIDEST_GAP = 0.2


class CritiqueTrainer(RewardModelTrainer[CritiqueThenScore]):
    settings: CritiqueSettings

    def __init__(self, setup: Setup, settings: CritiqueSettings) -> None:
        super().__init__(setup, settings)
        source = setup.source
        self.room = setup.automatic["max_critique_tokens"] = settings.max_critique_tokens or usual_room(setup)
        self.renderer = CritiqueRenderer(source, setup.max_length, setup.chat_template, self.room)
        samples = setup.encode(partial(lessons, self.renderer))
        self.held_out = setup.encode_held_out(partial(lessons, self.renderer, for_testing=True))
        self.head = stored_head(source) if source.manifest.get("kind") == settings.saved_as else None
        self.steps = Schedule(settings, len(samples)).steps
        self.loss_config = _course(setup, settings, samples, self.steps)
        self.spread = samples.evenly_spaced(LESSONS_FOR_SCALE)
        written_at_once = max(settings.batch_size * bool(settings.own_critiques), len(self.held_out or self.spread))
        rollouts = _rollouts(setup, self.spread, written_at_once, self.room) if self.loss_config.writes else None
        model = ModelFootprint("reward model", source, "CausalLM", trained=True)
        self.requirements = MemoryRequirements([model], samples, self._largest_update, rollouts)

    def _largest_update(self, batch: list[TrainingExample]) -> list[Example]:
        """As if each of the model's own critiques ran to the limit."""
        if self.settings.own_critiques:
            longest = Critique([0] * self.room)
            batch = [sample.reading([longest] * len(sample.references), self.renderer) for sample in batch]
        return [sample.example for sample in batch]

    def load(self) -> CritiqueThenScore:
        setup = self.setup
        refuse_scoring_head(setup.source)
        model = load_language_model(setup.source)
        teach_stops(model, self.renderer.stop_ids, model.generation_config.bos_token_id)
        with seeded(self.settings.seed):
            network = CritiqueNetwork(model, setup.precision, self.head)
        setup.ready("reward model", network)
        return CritiqueThenScore(network, self.renderer, self.loss_config, self.held_out, setup.distributed)

    def finish(self, algorithm: CritiqueThenScore) -> Outcome:
        settings = self.settings
        measured = algorithm.latest if algorithm.latest.rewards else algorithm.measure(self.held_out or self.spread)
        manifest = self.manifest(max_critique_tokens=self.room, samples=int(self.loss_config.writes))
        manifest |= mean_and_scale(measured.rewards)
        facts = _other_ways(measured.metrics, settings) if self.held_out else []
        if settings.own_critiques:
            facts.append(("Second stage", f"steps {self.loss_config.last_step_on_references + 1:,} to {self.steps:,}"))
        heading = f"Critiques of {'held-out' if self.held_out else 'training'} responses"
        tables = {heading: measured.shown} if measured.shown else {}
        heads = {HEAD: algorithm.network.full_tensor(algorithm.network.head.weight)}
        return Outcome(manifest, facts=facts + _writing(measured.metrics, self.room), tables=tables, heads=heads)


def _course(setup: Setup, settings: CritiqueSettings, units: DiskDataset[TrainingExample], steps: int) -> LossConfig:
    kinds = Counter((unit.row.desirable, unit.is_critiqued, any(unit.references)) for unit in units)
    thumbs = Counter(desirable for desirable, *_ in kinds.elements())
    critiqued = Counter(desirable for desirable, whole, _ in kinds.elements() if whole)
    refuse_one_way_thumbs(thumbs, units[0].row.source)
    if settings.critique_weight and "critique_weight" in settings.model_fields_set and not any(it[2] for it in kinds):
        raise InputError("`critique_weight` has no effect, as no row has a critique. Remove it.")
    if thumbs[True] and thumbs[False]:
        up, down = (critiqued[desirable] / thumbs[desirable] for desirable in (True, False))
        if abs(up - down) > WIDEST_GAP and settings.own_critiques < 1 and setup.folder.began_in_format > 1:
            raise InputError(
                f"{up:.0%} of thumbs up and {down:.0%} of thumbs down have a critique, so having one gives the label "
                "away. Write the rest with `rewardkit data critique`, or add --own-critiques 1."
            )
    # A head that has never been taught on a critique would make nothing of one.
    writes = bool(critiqued or settings.own_critiques)
    if not writes:
        log.warning(
            "no row has both `chosen_critique` and `rejected_critique`, so this model will score with no critique, "
            "like Bradley-Terry. `rewardkit data critique` writes the missing ones"
        )
    own_steps = max(1, round(settings.own_critiques * steps)) if settings.own_critiques else 0
    return LossConfig(settings.critique_weight, class_weights(thumbs[True], thumbs[False]), steps - own_steps, writes)


def _rollouts(setup: Setup, sample: Sequence[TrainingExample], count: int, room: int) -> Rollouts:
    width = max(len(it.asked.prompt) + max(map(len, it.asked.responses)) for it in sample)
    responses = math.ceil(2 * count / setup.processes)
    return Rollouts(responses, responses * (width + room), responses * width)


def _other_ways(metrics: Metrics, settings: CritiqueSettings) -> SummaryRows:
    facts = []
    for way, label in ((WITHOUT, "With no critique"), (WITH_REFERENCE, "With reference critiques")):
        for name, form, counted in (("accuracy", ".1%", "pairs"), ("auc", ".3f", "replies")):
            if (value := metrics.get(way + name)) is not None:
                low, high = metrics[f"{way}{name}_interval"]
                interval = f"95% interval {low:{form}} to {high:{form}}"
                rows = metrics[f"{way}{name}_rows"]
                facts.append((label, f"{name} {value:{form}} ({interval}) on {rows:,} held-out {counted}"))
                if way == WITH_REFERENCE and low > metrics[f"{name}_interval"][1] and not settings.own_critiques:
                    log.warning(
                        f"the held-out {name} is {value:{form}} with reference critiques, but {metrics[name]:{form}} "
                        "with the model's own, which are what scoring uses. Try --own-critiques 0.5"
                    )
    return facts


def _writing(metrics: Metrics, room: int) -> SummaryRows:
    if "critique_tokens" not in metrics:
        return [("Critiques", "none: it scores each response directly")]
    if (cut := metrics["critiques_cut_off"]) > MOST_CUT_OFF:
        log.warning(f"{cut:.0%} of the model's critiques never end. Train it longer, or raise --max-critique-tokens")
    return [
        ("Its own critiques", f"{metrics['critique_tokens']:.0f} tokens on average; {cut:.0%} truncated at {room:,}")
    ]

"""`train-rm --kind critique`: the checks before a run, and what it saves and says."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, pstdev

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.models.export import teach_stops
from rewardkit.engine.models.language_model import load_language_model
from rewardkit.engine.models.source import seeded
from rewardkit.engine.models.unused_heads import refuse_scoring_head
from rewardkit.engine.tokens.examples import require_samples
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint, Rollouts
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Outcome, Prepared, Setup, Training
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.critique.algorithm import WITH_REFERENCE, WITHOUT, CritiqueThenScore, LossConfig
from rewardkit.reward_models.critique.examples import TrainingExample, lessons, usual_room
from rewardkit.reward_models.critique.network import HEAD, CritiqueNetwork, stored_head
from rewardkit.reward_models.critique.rendering import Critique, CritiqueRenderer
from rewardkit.reward_models.critique.settings import CritiqueSettings
from rewardkit.reward_models.losses import class_weights, refuse_one_way_thumbs

LESSONS_FOR_SCALE = 64
# Beyond these, a run warns.
MOST_CUT_OFF = 0.25
WIDEST_GAP = 0.2


def prepare(setup: Setup, settings: CritiqueSettings) -> Prepared:
    source = setup.source
    room = setup.automatic["max_critique_tokens"] = settings.max_critique_tokens or usual_room(setup)
    renderer = CritiqueRenderer(source, setup.max_length, setup.chat_template, room)
    units = require_samples(lessons(setup.rows, renderer, setup.drop_counts), setup.drop_counts)
    held_out = DiskDataset(lessons(setup.held_out, renderer, setup.held_out_drop_counts, for_testing=True))
    head = stored_head(source) if source.manifest.get("kind") == settings.kind else None
    course = _course(setup, settings, units)
    steps = Schedule(settings, len(units)).steps
    spread = [units[n] for n in range(0, len(units), max(1, len(units) // LESSONS_FOR_SCALE))]

    def start() -> Training:
        refuse_scoring_head(source)
        model = load_language_model(source)
        teach_stops(model, renderer.stop_ids, model.generation_config.bos_token_id)
        with seeded(settings.seed):
            network = CritiqueNetwork(model, setup.precision, head)
        setup.ready("reward model", network)
        method = CritiqueThenScore(network, renderer, course, held_out, setup.distributed)
        return Training(method, lambda: finish(method))

    def finish(method: CritiqueThenScore) -> Outcome:
        found = method.latest if method.latest.rewards else method.measure(held_out or spread)
        manifest = {**setup.manifest(settings.kind), "max_critique_tokens": room, "samples": int(course.writes)}
        manifest |= {"mean": fmean(found.rewards), "scale": pstdev(found.rewards) or 1.0}
        facts = _other_ways(found.metrics, settings) if held_out else []
        if settings.own_critiques:
            facts.append(("Second stage", f"steps {course.last_step_on_references + 1:,} to {steps:,}"))
        tables = (
            {f"Critiques of {'held-out' if held_out else 'training'} responses": found.shown} if found.shown else {}
        )
        heads = {HEAD: method.network.full_tensor(method.network.head.weight)}
        return Outcome(manifest, facts=facts + _writing(found.metrics, room), tables=tables, heads=heads)

    def largest_update(batch: list[TrainingExample]) -> list[Example]:
        """As if each of its own critiques ran to the limit."""
        longest = Critique([0] * room)
        own = (it.reading([longest] * len(it.references), renderer) for it in batch)
        return [lesson.example for lesson in (own if settings.own_critiques else batch)]

    written_at_once = max(settings.batch_size * bool(settings.own_critiques), len(held_out or spread))
    rollouts = _rollouts(setup, spread, written_at_once, room) if course.writes else None
    return Prepared(
        MemoryRequirements(
            [ModelFootprint("reward model", source, "CausalLM", trained=True)], units, largest_update, rollouts
        ),
        start,
    )


def _course(setup: Setup, settings: CritiqueSettings, units: DiskDataset[TrainingExample]) -> LossConfig:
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
    steps = Schedule(settings, len(units)).steps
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

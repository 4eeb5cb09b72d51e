"""Preparing a mixture's run, in either stage."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import pad

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.templates.options import TemplateOptions
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.distance import MAX_RESPONSES, Distance, random_indices
from rewardkit.reward_models.losses import refuse_one_sided_feedback
from rewardkit.reward_models.mixture.backbone import Backbone
from rewardkit.reward_models.mixture.cache import FeatureCache
from rewardkit.reward_models.mixture.heads import ROUTER, WEIGHTS, Heads, new_tensors, slowing_consensus, stored_tensors
from rewardkit.reward_models.mixture.items import Item, Layout, encode_items, lay_out
from rewardkit.reward_models.mixture.profile import HeadProfile
from rewardkit.reward_models.mixture.settings import MixtureSettings
from rewardkit.reward_models.mixture.stages import MAX_PREDICTIONS, Data, Stage1, Stage2
from rewardkit.reward_models.trainer import RewardModelTrainer, with_distance

#: How many items are read to measure a model whose features are not cached.
SAMPLED_ITEMS = 128


class MixtureTrainer(RewardModelTrainer[Stage1]):
    settings: MixtureSettings

    def __init__(self, setup: Setup, settings: MixtureSettings) -> None:
        super().__init__(setup, settings)
        source = setup.source
        self.adapts = settings.stage == 2
        self.stored = stored_tensors(source) if self.adapts else {}
        if self.adapts:
            setup.max_length = setup.automatic["max_length"] = settings.max_length or source.manifest["max_length"]
            # The heads are frozen, so they go on reading as they were taught.
            source.template_options = TemplateOptions.stored_in(source.manifest)
        elif source.manifest.get("kind") == "mixture":
            log.warning(f"the heads of {source.name} are replaced by new ones. To adapt them instead, add --stage 2.")
        self.renderer = renderer = classifier_renderer(source, setup.max_length, setup.chat_template, settings.input)
        setup.automatic["input"] = renderer.input
        layout = lay_out(setup.rows, settings, Layout.stored(source.manifest) if self.adapts else None)
        encoder = partial(encode_items, layout, settings.attributes, renderer)
        self.data = Data(layout, setup.encode(encoder), setup.encode_held_out(partial(encoder, for_testing=True)))
        _refuse_unused_settings(self.data, settings)
        self.max_measured = MAX_PREDICTIONS if settings.is_frozen else SAMPLED_ITEMS
        backbone = ModelFootprint("backbone", source, "", trained=not settings.is_frozen)
        self.requirements = MemoryRequirements([backbone], self.data.train)

    def load(self) -> Stage1:
        settings = self.settings
        layout = self.data.layout
        backbone, cache = _open_backbone(self.setup, settings, self.renderer.marks_response)
        tensors = self.stored or new_tensors(backbone.width, len(layout.heads), settings.seed)
        new_users = len(layout.users) + 1 - len(tensors["leanings"])
        named = len(layout.attributes)
        blend = None if self.adapts else slowing_consensus(named, len(layout.heads) - named, settings.consensus_rate)
        heads = Heads(tensors | {"leanings": pad(tensors["leanings"], (0, 0, 0, new_users))}, blend)
        trained_names = _stage_2_weights(self.data) if self.adapts else WEIGHTS
        for name, weight in heads.named_parameters():
            weight.requires_grad_(name in trained_names)
        self.setup.placement.place(heads)
        return (Stage2 if self.adapts else Stage1)(backbone, heads, cache, self.data, settings, self.setup.distributed)

    def before_first_step(self, algorithm: Stage1) -> None:
        data = self.data
        if algorithm.cache:
            algorithm.cache.fill(text for item in chain(data.train, data.held_out) for text in item.inputs.texts)
        inputs = [item.inputs for item in _random_items(data.train, self.max_measured)]
        inputs += islice((item.inputs for item in data.train if item.inputs.context), 1)
        algorithm.heads.measure(algorithm.features, inputs)

    def finish(self, algorithm: Stage1) -> Outcome:
        data = self.data
        trained_on = algorithm.predict(_random_items(data.train, self.max_measured))
        predictions = algorithm.predictions or algorithm.predict(_random_items(data.held_out, self.max_measured))
        predictions = predictions or trained_on
        values = np.concatenate([item.rewards @ item.weights for item in predictions])
        scale = {"mean": float(values.mean()), "scale": float(values.std()) or 1.0}
        profile = HeadProfile(data.layout, predictions, "held-out" if len(data.held_out) else "training")
        # A router that is adapted to one user, or that weighs ratings, may rightly favour the same head throughout.
        if warning := profile.collapse([] if self.adapts or data.layout.attributes else trained_on):
            log.warning(warning)
        outcome = Outcome(
            self.manifest(input=self.renderer.input, **scale, **asdict(data.layout)),
            {"heads": profile.heads},
            profile.summary_rows(),
            profile.tables(),
            algorithm.heads.to_store(self.setup.strategy.full_tensor),
        )
        return with_distance(outcome, self._distance(algorithm))

    def _distance(self, algorithm: Stage1) -> Distance | None:
        """Stage 2 trains no reward head, so it keeps that of stage 1."""
        if self.adapts:
            return Distance.stored(self.setup.source.name, self.setup.source.manifest)
        items = (self.data.train[index] for index in random_indices(len(self.data.train), MAX_RESPONSES))
        by_response = {
            text: replace(item.inputs, responses=(text,)) for item in items for text in item.inputs.responses
        }
        texts = list(by_response)[:MAX_RESPONSES]
        with torch.no_grad():
            readings, _ = algorithm.heads.readings(algorithm.features, [by_response[text] for text in texts])
        return Distance.fit(readings, len(self.data.layout.heads), [text.prompt for text in texts])


def _open_backbone(
    setup: Setup, settings: MixtureSettings, marks_response: bool
) -> tuple[Backbone, FeatureCache | None]:
    backbone = Backbone(setup.source, setup.precision, marks_response)
    cache = None
    if settings.is_frozen:
        # Beside the checkpoints, features outlast a stop and go when the run is finished.
        root = Path(settings.feature_cache or setup.folder.path / "checkpoints" / "features")
        cache = FeatureCache(root, setup, backbone.requires_grad_(False))
    setup.ready("backbone", backbone, setup.source.is_decoder)
    # Adapters are saved merged only: alone they would lack the heads, and fit no classifier.
    setup.source.is_stored = False
    return backbone, cache


def _stage_2_weights(data: Data) -> tuple[str, ...]:
    """Where rows only name their users, the shared router is left alone, and so are everyone else's scores."""
    is_personal = all(item.inputs.user and not item.inputs.context for item in data.train)
    return ("leanings",) if is_personal else ("leanings", *ROUTER)


def _refuse_unused_settings(data: Data, settings: MixtureSettings) -> None:
    layout = data.layout
    source = data.train[0].row.source
    if settings.stage == 2 and len(layout.heads) == 1:
        raise InputError("this mixture has one head, so stage 2 has nothing to choose from. Train one with more.")
    labels = {item.row.desirable for item in data.train if not item.ratings}
    if settings.stage == 1:
        refuse_one_sided_feedback(labels, source)
    for name in () if labels else ("heads", "context_column", "user_column", "router_entropy"):
        if name in settings.model_fields_set and getattr(settings, name):
            raise InputError(f"`{name}` has no effect, as {source} holds only ratings. Remove it, or add pairs.")


def _random_items(items: DiskDataset[Item], limit: int) -> Iterator[Item]:
    return (items[index] for index in sorted(random_indices(len(items), limit)))

"""The spec of an ensemble: of any rewards, or a folder that `train-rm --members` wrote."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import MAX_REWARDS, Builder, Origin, Spec, reward_builder
from rewardkit.core.loading.unloaded import left_out
from rewardkit.core.reward import refuse_comparators
from rewardkit.core.settings import PathText
from rewardkit.engine.artifacts.model_folder import read_manifest
from rewardkit.preference.curation.split import spread
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.preference.settings import DataSettings
from rewardkit.reward_models.spec import RunsAModel
from rewardkit.robustness.ensembles.baselines import BaselineSpec, InFull
from rewardkit.robustness.ensembles.ensemble import Combine, Ensemble, Join, Rule

MOST_REFERENCE_ROWS = 500
_BY_SPREAD = ("uwo", "lcb")
_MODEL_OPTIONS = sorted(RunsAModel.model_fields.keys() - Spec.model_fields.keys())


class EnsembleSpec(RunsAModel):
    """Combines several reward models into one value, with their disagreement as its uncertainty."""

    members: list[Any] | None = Field(
        None, min_length=2, description="The specs of the members, if no `path` is given."
    )
    path: PathText | None = Field(None, description="The folder of an ensemble from `train-rm --members N`.")
    combine: Combine | None = Field(
        None, description="How the members' values become one: by default as in training, or else `mean`."
    )
    penalty: float = Field(
        Rule.penalty,
        ge=0,
        description="The weight of the variance in `uwo`, or of the standard deviation in `lcb`, where the default "
        "is 1.",
    )
    nominal_weight: float = Field(
        Rule.nominal_weight,
        ge=0,
        le=1,
        description="The weight of the nominal member in `brme`, with the rest on the lowest member.",
    )
    quorum: int | None = Field(None, ge=1, description="How many members must give a value, by default all.")
    reference: Any = Field(None, description="Data on which each member's mean and standard deviation are measured.")
    scales: list[tuple[float, PositiveFloat]] | None = Field(
        None, description="Each member's mean and standard deviation, by which its values are standardised."
    )
    baselines: Annotated[BaselineSpec | Literal[False] | None, InFull] = Field(
        None,
        description="Responses that centre each member's values on each prompt, or false to turn off a trained "
        "ensemble's.",
    )

    @field_validator("combine", mode="before")
    @classmethod
    def _as_in_the_paper(cls, name: Any) -> Any:
        return "worst" if name in ("wco", "min") else name

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if (self.members is None) == (self.path is None):
            raise ValueError("an ensemble needs `members`, or else the `path` of a trained one, and not both.")
        if self.members:
            self.refuse_unused(_MODEL_OPTIONS, "beside `members`, which take their own")
        if self.scales:
            self.refuse_unused(["reference"], "beside `scales`")
        return self

    def builder(self, origin: Origin) -> Builder:
        folder = None if self.path is None else Path(origin.locate(self.path))
        manifest = read_manifest(folder) if folder else {}
        if folder and manifest.get("kind") != "ensemble":
            raise InputError(f"{folder} is not an ensemble. Train one with train-rm --members N.")
        options = self.model_dump(include=set(_MODEL_OPTIONS), exclude_unset=True)
        join = (
            trained_ensemble_builder(folder, manifest, options, origin)
            if folder
            else _of_specs(self.members or [], origin)
        )
        count = manifest.get("members") or len(self.members or ())
        rule = self._rule(self.combine or manifest.get("combine", "mean"), count)
        if folder and rule.combine == "lcb":
            _refuse_missing_distance(folder)
        groups = self._reference_responses(origin)
        centring = manifest.get("centring", {})
        own_baselines = BaselineSpec.parse({"responses": centring["responses"]}, str(folder)) if centring else None
        baselines = own_baselines if self.baselines is None else self.baselines or None
        is_as_trained = baselines == own_baselines
        is_measured = bool(self.scales or groups or is_as_trained)
        if baselines and baselines.responses and not is_measured:
            raise InputError(
                "members rate fixed `responses` differently, so their scales must be measured with them. "
                "Give `reference` rows too, or train the ensemble with --center-members."
            )
        build_baselines = baselines.builder(origin) if baselines else None
        stored = centring if centring and is_as_trained else manifest
        if (scales := self.scales or stored.get("scales")) and len(scales) != count:
            raise InputError(f"an ensemble has {count} members and {len(scales)} `scales`. Give one for each.")

        def build() -> Ensemble:
            ensemble = join(rule)
            ensemble.name = folder.resolve().name if folder else ensemble.name
            if build_baselines:
                refuse_comparators(ensemble, "centring on `baselines`")
                ensemble.baselines = build_baselines()
            if groups and (missing := left_out.get()):
                missing.scoring.append((ensemble, groups))
            elif groups:
                ensemble.measure(ensemble.member_scores(groups))
            elif scales:
                ensemble.scales = [(mean, std) for mean, std in scales]
            else:
                ensemble.use_default_scales()
            if baselines and not is_measured:  # a prompt's own baselines are the mean
                ensemble.scales = [(0.0, std) for _, std in ensemble.scales]
            return ensemble

        return build

    def _rule(self, combine: Combine, count: int) -> Rule:
        for name, used_by in (("penalty", _BY_SPREAD), ("nominal_weight", ("brme",))):
            if name in self.model_fields_set and combine not in used_by:
                raise InputError(f"`{name}` has no effect unless `combine` is {' or '.join(used_by)}. Remove it.")
        fewest = 2 if combine in _BY_SPREAD else 1
        if not fewest <= (self.quorum or count) <= count:
            raise InputError(f"`quorum` cannot be {self.quorum}: with {combine}, it lies from {fewest} to {count}.")
        options = self.model_dump(include={"penalty", "nominal_weight", "quorum"}, exclude_unset=True)
        return replace(Rule.named(combine), **options)

    def _reference_responses(self, origin: Origin) -> list[Any]:
        if (data := self.reference) is None:
            return []
        data = origin.locate(data) if isinstance(data, str) else data
        rows = Reader(DataSettings(data=data), needs_responses).read_to_disk(data)
        return [row.samples() for row in spread(rows, MOST_REFERENCE_ROWS)]


def trained_ensemble_builder(folder: Path, manifest: dict[str, Any], options: dict[str, Any], origin: Origin) -> Join:
    if manifest.get("members") not in range(1, MAX_REWARDS + 1):
        raise InputError(f"{folder} is damaged: an ensemble has up to {MAX_REWARDS:,} members. Get it again.")
    origin = origin.inside(folder)
    members = {f"member_{n}": str(folder / "members" / str(n)) for n in range(1, manifest["members"] + 1)}
    if manifest["ensemble"] == "models":
        return _of_specs(
            [{"type": "model", "path": path, "name": name, **options} for name, path in members.items()], origin
        )
    from rewardkit.robustness.ensembles import shared_backbone

    if manifest["ensemble"] == "heads":
        return shared_backbone.heads_builder(str(folder / "backbone"), len(members), options, origin)
    return shared_backbone.adapters_builder(str(folder / "backbone"), members, options, origin)


def _refuse_missing_distance(folder: Path) -> None:
    """The members' distance is part of a lower confidence bound."""
    from rewardkit.reward_models.distance import FILE

    for member in (*sorted(folder.glob("members/*/")), folder / "backbone"):
        if read_manifest(member).get("distance") and not (member / FILE).exists():
            raise InputError(f"{member / FILE} is missing, which would change the scores. Copy the run's whole folder.")


def _of_specs(specs: list[Any], origin: Origin) -> Join:
    members = [reward_builder(spec, origin) for spec in specs]
    return lambda rule: Ensemble([build() for build in members], rule)

"""The two sides of `winrate`: their responses, read or sampled, and matched by prompt."""

import os
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from rewardkit.benchmarks.cases import Case
from rewardkit.commands.evaluate.settings import WinrateSettings
from rewardkit.commands.evaluate.winrate.episodes import OUTCOMES, outcome_of
from rewardkit.commands.generate.generate import generate
from rewardkit.commands.generate.sampling_defaults import BASE_NEW_TOKENS, Stage
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.seen_prompts import run_of, seen_in
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.settings import describe
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import digest, read_yaml, write_json
from rewardkit.core.types import Sample, as_messages, on_one_prompt
from rewardkit.engine.artifacts.model_folder import model_fingerprints
from rewardkit.engine.distributed import processes
from rewardkit.generation.settings import DECODING_SETTINGS
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.sampled import DATA_PROMPT, samples_of
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import DataSettings

SIDES = ("model", "baseline")
#: The format of the file that says how a side was sampled. In version 1 the default limits did not depend on the model.
SOURCE_VERSION = 2


class Sides:
    """Each side is either `given` as rows of responses, or one of the `policies`, which is sampled into `folder`."""

    def __init__(self, settings: WinrateSettings, builder: RewardBuilder, folder: Path | None, scratch: str) -> None:
        self.settings = settings
        reader = Reader(settings, _needs_one_side)
        self.drop_counts = reader.drop_counts
        models = {"model": settings.model, "baseline": settings.baseline}
        self.policies = {side: model for side, model in models.items() if model is not None}
        #: The data or the model of each side, as the user gave it.
        self.sources = {"model": settings.replies, "baseline": settings.baseline_replies} | self.policies
        self.given = {
            side: reader.read_to_disk(self.sources[side], for_testing=True) for side in SIDES if models[side] is None
        }
        self.distributed = processes.join()
        self.scratch = Path(self.distributed.broadcast(scratch))
        self.folder = folder or self.scratch
        self.stage = self._stage()
        if settings.data is None:
            prompts = next(iter(self.given.values()))
        else:
            prompt_reader = Reader(settings)
            prompt_reader.drop_counts = self.drop_counts
            prompts = prompt_reader.read_to_disk(settings.data, for_testing=True)
        seen = seen_in([*self.policies.values(), *(run_of(Path(model.name)) for model in builder.models if model.name)])
        self.prompts = seen.unseen(prompts, self.drop_counts, or_all=True)
        if len(self.prompts) < len(prompts):
            for side, rows in self.given.items():
                self.given[side] = DiskDataset(row for row in rows if not seen.holds(row))

    def needs_sampling(self) -> bool:
        """False if both sides are given, or an earlier run has sampled them. All processes call it."""
        paths = [self.folder / f"{side}.jsonl" for side in self.policies]
        is_needed = any(self.settings.overwrite or not path.exists() for path in paths)
        return self.distributed.broadcast(is_needed)

    def cases(self, prompts: DiskDataset[Row], folder: Path, drop_counts: DropCounts) -> Iterator[Case]:
        """Sample what is not given, and pair the two sides' responses."""
        rows = self.given | {side: self._sample(side, prompts, folder, drop_counts) for side in self.policies}
        return _matched(rows["model"], rows["baseline"], drop_counts, is_strict=not self.policies)

    def future_groups(self, prompts: DiskDataset[Row]) -> Iterator[tuple[Row, int, int]]:
        """For `CallCount.add_unknown`: each row that will be judged once it is sampled, as one group of two."""
        blanks = DiskDataset(replace(row, kind="reply", responses=("",), scores=None, ranks=None) for row in prompts)
        rows = dict.fromkeys(SIDES, blanks) | self.given
        for case in _matched(rows["model"], rows["baseline"], DropCounts(), is_strict=False):
            yield case.row, 2, 1

    def check_sampling(self) -> None:
        """A dry run of each policy's sampling."""
        records = [own_layout.record(row, {}) for row in self.prompts]
        for model in self.policies.values():
            output = self.scratch / "dry_run.jsonl"
            generate(model=model, data=records, output=output, dry_run=True, **self.settings.for_sampling)

    def sampling_summary(self) -> dict[str, Any] | None:
        """Where the policies' default `max_new_tokens` differ, the larger is reported."""
        if not self.policies:
            return None
        limit = self.settings.max_new_tokens or max(map(self._default_limit, self.policies.values()))
        given = {name: value for name, value in self.settings.for_sampling.items() if name in DECODING_SETTINGS}
        return {"max_new_tokens": limit, "temperature": self.settings.temperature, "seed": self.settings.seed, **given}

    def finish(self) -> None:
        """Remove the files that only a resumed run reads."""
        for side in SIDES:
            _source_file(self.folder, side).unlink(missing_ok=True)

    def _stage(self) -> Stage:
        files = [] if self.settings.overwrite else [_source_file(self.folder, side) for side in SIDES]
        is_legacy = any(file.exists() and read_yaml(file)["format_version"] == 1 for file in files)
        # Sides that were sampled without a count of their tokens go on without one.
        return self.distributed.broadcast(Stage(has_legacy_limits=is_legacy, counts_tokens=not is_legacy))

    def _default_limit(self, model: Any) -> int:
        from rewardkit.commands.generate.sampling import Sampler

        if self.stage.has_legacy_limits:
            return BASE_NEW_TOKENS
        options = {"model": model, "data": [], "output": "-", **self.settings.for_sampling}
        return Sampler(GenerateSettings.parse(options, "winrate"), self.distributed).settings.max_new_tokens

    def _sample(self, side: str, prompts: DiskDataset[Row], folder: Path, drop_counts: DropCounts) -> DiskDataset[Row]:
        """A stopped run's responses are reused, if they came from the same model, prompts and settings."""
        model = self.policies[side]
        options = self.settings.for_sampling
        overwrite = self.settings.overwrite
        path = folder / f"{side}.jsonl"
        source_file = _source_file(folder, side)
        fixed = {name: value for name, value in options.items() if name not in ("batch_size", "device")}
        origin = [describe(model), model_fingerprints({"model": describe(model)}), fixed, fingerprint(prompts)]
        version = 1 if self.stage.has_legacy_limits else SOURCE_VERSION
        source = {"format_version": version, "source": f"x{digest(origin):016x}"}
        if path.exists() and not overwrite:
            if not (isinstance(model, str | os.PathLike) and source_file.exists() and read_yaml(source_file) == source):
                raise InputError(
                    f"{path} holds other responses. Choose another output, or replace them with --overwrite."
                )
        else:
            self.distributed.wait()
            if self.distributed.is_main:
                ownership.remove([path])  # or a kill could leave old responses under the new source
                write_json(source_file, source)
            records = [own_layout.record(row, {}) for row in prompts]
            result = generate(model=model, data=records, output=path, overwrite=overwrite, _stage=self.stage, **options)
            for reason, note in result.notes.items():
                drop_counts.counts[f"{side}: {reason}"] += note["count"]
                drop_counts.examples[f"{side}: {reason}"] += note["examples"]
        return DiskDataset(Reader(DataSettings(data=path)).rows(path))


def _needs_one_side(row: Row) -> str | None:
    is_one_side = row.responses and row.kind != "pair"
    return None if is_one_side else "one model's response, or a list of its responses, is needed"


def _source_file(folder: Path, side: str) -> Path:
    return folder / f"{side}.jsonl.source"


def _matched(
    model_rows: DiskDataset[Row], baseline_rows: DiskDataset[Row], drop_counts: DropCounts, is_strict: bool
) -> Iterator[Case]:
    """Pair responses by prompt, in any order of rows. A prompt's nth response meets the other side's nth."""

    def singles(rows: DiskDataset[Row]) -> Iterator[tuple[int, Row, Sample]]:
        for row in rows:
            key = digest(as_messages(row.meta.get(DATA_PROMPT, row.prompt), "user"))
            for index, (single, sample) in enumerate(zip(row.singles(), samples_of(row), strict=True)):
                own = {OUTCOMES: outcome} if (outcome := outcome_of(row.meta, index)) else {}
                yield key, replace(single, meta=single.meta | own), sample

    def unmatched(row: Row) -> None:
        if is_strict:
            drop_counts.bad_row(
                f"{row.where}: the other side has no response to this prompt. Give both the same prompts."
            )
        else:
            drop_counts.add("responses left out, as the other side has none to their prompt", row.where)

    waiting: dict[int, deque[tuple[Row, Sample]]] = defaultdict(deque)
    for prompt, row, sample in singles(baseline_rows):
        waiting[prompt].append((row, sample))
    count = 0
    for prompt, row, sample in singles(model_rows):
        if not waiting[prompt]:
            unmatched(row)
            continue
        other, other_sample = waiting[prompt].popleft()
        reference = other.reference if row.reference is None else row.reference
        pair = replace(row, responses=row.responses + other.responses, reference=reference, meta=other.meta | row.meta)
        samples = [replace(side, reference=reference, meta=pair.meta) for side in (sample, other_sample)]
        if as_messages(sample.prompt, "user") == as_messages(other_sample.prompt, "user"):
            samples[1] = replace(samples[1], prompt=pair.prompt)
        samples = list(on_one_prompt(samples))
        if OUTCOMES in pair.meta:
            pair = replace(pair, meta=pair.meta | {OUTCOMES: [side.meta.get(OUTCOMES) for side in (row, other)]})
        truncated = (not sample.finished, not other_sample.finished)
        yield Case(pair, row.subset, truth=truncated, is_tournament=True, samples=samples)
        count += 1
    for row, _ in chain.from_iterable(waiting.values()):
        unmatched(row)
    if not count:
        raise InputError("the two sides have no prompt in common. Give both the same prompts.")

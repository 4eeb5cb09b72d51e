"""`rewardkit study`: how far each proxy can be optimised before the gold reward falls."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from rewardkit.benchmarks.best_of_n import expected_best_of_n
from rewardkit.commands.diagnose import study_report
from rewardkit.commands.diagnose.study_settings import StudySettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.generate.generate import generate
from rewardkit.commands.generate.sampling_defaults import Stage
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.results import Result
from rewardkit.commands.train.align import align
from rewardkit.commands.train.training import read_data, restore_format_defaults
from rewardkit.core.console import log, muted
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.reward import Reward, refuse_comparators
from rewardkit.core.storage.files import MANIFEST, read_json_lines, read_yaml, write_json, write_text
from rewardkit.engine.artifacts.model_folder import write_manifest
from rewardkit.engine.artifacts.run_folder import SUMMARY_VERSION, RunFolder
from rewardkit.engine.distributed import processes
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.judges.counting import AT_LOAD, CallCount
from rewardkit.preference.curation.split import spread
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import DataSettings
from rewardkit.robustness.monitor.overoptimisation import best_of_n_kl, mean_curve
from rewardkit.rollouts.search.settings import SearchSettings

Points = list[dict[str, float]]
_OF_THE_STUDY = {"proxy", "gold", "algorithm", "seeds", "best_of", "output", "overwrite", "dry_run"}
_NOT_FOR_SAMPLING = {*DataSettings.model_fields, "batch_size", "vllm_memory_share"}


def study(*, model: Any, data: Any, proxy: Any, gold: Any, output: Any, **settings: Any) -> Result:
    """Optimise each proxy by best-of-n and by RL, and follow the gold reward. `settings` are also those of `align`."""
    given = {"model": model, "data": data, "proxy": proxy, "gold": gold, "output": output, **settings}
    given |= {name: list(given[name]) for name in ("data", "eval_data") if isinstance(given.get(name), Iterator)}
    options = StudySettings.parse(given, "study")
    began = time.perf_counter()
    calls = CallCount(options.dry_run)
    restore_format_defaults(options)
    seeds = range(options.seed, options.seed + options.seeds)
    plain = options.plain()
    # With each seed's own paths, so that a resumed study notices a proxy that has changed.
    plain["proxy"] = [_for_seed(spec, seed) for seed in seeds for spec in plain["proxy"]]
    folder = RunFolder(Path(options.output), "study", plain, options.free_on_resume, options.overwrite)
    rows, held_out = read_data(reader := Reader(options, only_prompts=True), options)
    if not held_out:
        raise InputError(
            "a study measures on held-out prompts, and there are none. Give --eval-data or --eval-fraction."
        )
    folder.check_data(fingerprint(rows, held_out))
    proxies = {seed: [reward_builder(_for_seed(spec, seed)) for spec in options.proxy] for seed in seeds}
    prompts = spread(held_out, options.max_eval_rows)
    _count(calls, options, proxies, prompts)
    calls.announce()
    if options.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    new_tokens, stage = _as_in_its_runs(options, folder)
    runs = Study(options, prompts, reader.drop_counts, new_tokens, stage)
    runs.check(proxies[options.seed])
    folder.begin({"max_new_tokens": new_tokens, "template_date": str(stage.template_date)}, {})
    runs.distributed.wait()
    curves = [runs.of_seed(seed, builders) for seed, builders in proxies.items()]
    summary = {
        "format_version": SUMMARY_VERSION,
        "command": "study",
        "algorithm": options.algorithm,
        "seeds": options.seeds,
        "gold": runs.gold.name,
        "prompts": len(runs.prompts),
        "best_of": options.best_of,
        "proxies": {
            name: {way: mean_curve(way, [of_seed[n][way] for of_seed in curves]) for way in ("best_of_n", "rl")}
            for n, name in enumerate(runs.names)
        },
        "notes": runs.drop_counts.plain(),
        "warnings": runs.warnings,
        "seconds": time.perf_counter() - began,
    }
    if runs.distributed.is_main:
        write_text(folder.path / "report.html", study_report.report(summary, folder.record["settings"]))
        write_json(folder.path / "summary.json", summary)
        write_manifest(folder.path, {"kind": "study"})
    runs.distributed.wait()
    return Result(summary, study_report.summary_rows(summary), folder.path)


def _as_in_its_runs(settings: StudySettings, folder: RunFolder) -> tuple[int, Stage]:
    """The limit of a response and all else that best-of-n must share with RL, for their curves to compare."""
    from rewardkit.engine.models.loading.language_model import default_max_new_tokens, renderer_for
    from rewardkit.engine.models.loading.source import ModelSource
    from rewardkit.engine.training.setup import read_as_in_run

    source = ModelSource.of(settings)
    max_length = read_as_in_run(source, settings, folder, processes.join().broadcast(date.today()))
    renderer = renderer_for(source, max_length, source.uses_chat_template(settings))
    stage = Stage(folder.began_in_format == 1, source.template_options.today, counts_tokens=True)
    return settings.max_new_tokens or default_max_new_tokens(renderer), stage


def _count(
    calls: CallCount, settings: StudySettings, proxies: dict[int, list[RewardBuilder]], prompts: DiskDataset[Row]
) -> None:
    """Each run is counted by a dry run of its own, which in a dry study also checks the model and the prompts."""
    given = _for_align(settings)
    gold_builder = reward_builder(settings.gold)
    gold = calls.counted(gold_builder)
    refuse_comparators(gold.unloaded, "a study")
    for seed, builders in proxies.items():
        for scorer in (gold_builder, *builders):
            calls.add_unknown(scorer, ((row, settings.best_of, 1) for row in prompts), "for best-of-n")
        for n, proxy in enumerate(map(calls.counted, builders)):
            refuse_comparators(proxy.unloaded, "a study")
            if seed == settings.seed and proxy.calls_at_load:
                calls.add_calls(proxy.calls_at_load, AT_LOAD, is_bound=True)  # `check` loads it too
            run = _run_of(Path(settings.output) / "stages", n, seed)
            is_finished = (run / MANIFEST).exists() and not settings.overwrite
            if (proxy.has_judge or gold.has_judge or settings.dry_run) and not is_finished:
                changes = {"reward": _for_seed(settings.proxy[n], seed), "monitor": settings.gold, "seed": seed}
                with muted():
                    counted = align(settings.algorithm, **given | changes, output=run.with_name("plan"), dry_run=True)
                at_load = counted.calls_by_part.get(AT_LOAD, 0)  # the real run is given loaded rewards
                calls.add_calls(counted.calls - at_load, "in RL", is_bound=True)


def _for_align(settings: StudySettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in settings.model_fields_set - _OF_THE_STUDY}


def _run_of(stages: Path, proxy: int, seed: int) -> Path:
    return stages / f"proxy-{proxy + 1}-seed-{seed}"


def _build_beside_training(builder: RewardBuilder) -> Reward:
    with sharing_device():
        return builder()


def _for_seed(spec: Any, seed: int) -> Any:
    if isinstance(spec, Mapping):
        return {key: _for_seed(value, seed) for key, value in spec.items()}
    if isinstance(spec, list):
        return [_for_seed(member, seed) for member in spec]
    return (
        re.sub(r"(?<![A-Za-z])SEED(?![A-Za-z])", str(seed), os.fspath(spec))
        if isinstance(spec, str | os.PathLike)
        else spec
    )


class Study:
    """Samples and runs that are finished are not made again."""

    def __init__(
        self, settings: StudySettings, prompts: DiskDataset[Row], drop_counts: DropCounts, new_tokens: int, stage: Stage
    ) -> None:
        self.new_tokens = new_tokens
        self.stage = stage
        self.settings = settings
        self.prompts = prompts
        self.path = Path(settings.output) / "stages"
        self.given = _for_align(settings)
        self.distributed = processes.join()
        self.drop_counts = drop_counts
        self.names = list[str]()
        self.warnings: list[str] = []
        self.gold = _build_beside_training(reward_builder(settings.gold))

    def check(self, proxies: list[RewardBuilder]) -> None:
        """Find what is wrong with the model, prompts or proxies before an earlier study is replaced."""
        for builder in proxies:
            name = _build_beside_training(builder).name
            self.names.append(name + f" ({len(self.names) + 1})" * (name in self.names))
        align(self.settings.algorithm, **self.given, reward=self.gold, output=self.path / "plan", dry_run=True)
        self.distributed.wait()

    def of_seed(self, seed: int, proxies: list[RewardBuilder]) -> list[dict[str, Points]]:
        rows = self._samples(seed)
        curves = []
        gold = self._values(self.gold, rows)
        for n, builder in enumerate(proxies):
            proxy = _build_beside_training(builder)
            log.info(f"\n{self.names[n]}, seed {seed}")
            values = self._values(proxy, rows)
            proxy_std = float(np.nanstd(np.concatenate(values))) or 1.0
            run = _run_of(self.path, n, seed)
            curves.append(
                {"best_of_n": self._best_of_n(values, gold, proxy_std), "rl": self._rl(proxy, seed, run, proxy_std)}
            )
        return curves

    def _samples(self, seed: int) -> DiskDataset[Row]:
        if not (path := self.path / f"samples-{seed}.jsonl").exists():
            names = GenerateSettings.model_fields.keys() - SearchSettings.model_fields  # an algorithm may have its own
            shared = {name: self.given[name] for name in self.given.keys() & names}
            changes = {"seed": seed, "group_size": self.settings.best_of, "max_new_tokens": self.new_tokens}
            prompts = [own_layout.record(row, {}) for row in self.prompts]
            sampling = {name: value for name, value in shared.items() if name not in _NOT_FOR_SAMPLING}
            generate(data=prompts, output=path, _stage=self.stage, **sampling | changes)
        return Reader(DataSettings(data=path)).read_to_disk(path)

    def _values(self, reward: Reward, rows: DiskDataset[Row]) -> list[np.ndarray]:
        """NaN for a failure."""
        values = []
        for row, scores in zip(rows, processes.scores_of(reward, rows, len(rows), self.distributed), strict=True):
            for score in (score for score in scores if score.value is None):
                self.drop_counts.add(f"samples that {reward.name} did not score", f"{row.where}: {score.reason}")
            for _ in (score for score in scores if score.truncated):
                self.drop_counts.add(f"samples that {reward.name} read in part", row.where)
            values.append(np.array([score.value for score in scores], dtype=float))
        if np.isnan(np.concatenate(values)).all():
            raise ScoringError(f"{reward.name} failed on every sample: {'; '.join(self.drop_counts.lines())}")
        return values

    def _best_of_n(self, proxy: list[np.ndarray], gold: list[np.ndarray], proxy_std: float) -> Points:
        """Over the samples that both scored. Where those are fewer than n, the best of them is taken."""
        both = [np.stack(values) for values in zip(proxy, gold, strict=True)]
        if not (both := [scored for values in both if (scored := values[:, np.isfinite(values).all(0)]).size]):
            raise ScoringError(f"no sample has both a proxy and a gold score: {'; '.join(self.drop_counts.lines())}")
        most = self.settings.best_of
        sizes = sorted({most, *(2**power for power in range(most.bit_length()))})
        tops = np.mean(
            [
                [[expected_best_of_n(values[0], side, min(n, len(side))) for side in values] for n in sizes]
                for values in both
            ],
            0,
        )
        return [
            {"n": n, "kl": best_of_n_kl(n), "proxy": proxy_gain / proxy_std, "gold": gold_gain}
            for n, (proxy_gain, gold_gain) in zip(sizes, (tops - tops[0]).tolist(), strict=True)
        ]

    def _rl(self, proxy: Reward, seed: int, run: Path, proxy_std: float) -> Points:
        if not (run / MANIFEST).exists():
            changes = {"reward": proxy, "monitor": self.gold, "output": run, "seed": seed, "beta": self.settings.beta}
            align(self.settings.algorithm, **self.given | changes)
        self.distributed.wait()
        alarms = ("Suspicion", "Measured fall")  # which a study is meant to cause
        self.warnings += [
            f"{run.name}: {warning}"
            for warning in read_yaml(run / "summary.json")["warnings"]
            if not warning.startswith(alarms)
        ]
        start, *_ = lines = read_json_lines(run / "evaluations.jsonl")
        if any(line[name] is None for line in lines for name in ("reward", "monitor")):
            raise ScoringError(f"a reward failed on a whole evaluation. {run / 'rollouts.jsonl'} has the responses.")
        for line in lines:
            for _ in range(line["failed"] + line["monitor_failed"]):
                self.drop_counts.add("held-out responses that a reward did not score", f"{run}, step {line['step']}")
        return [
            {"step": line["step"], "kl": line["kl"], "proxy": (line["reward"] - start["reward"]) / proxy_std}
            | {"gold": line["monitor"] - start["monitor"]}
            for line in lines
        ]

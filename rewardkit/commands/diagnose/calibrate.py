"""`rewardkit calibrate`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from rewardkit.benchmarks.calibration import Calibration
from rewardkit.commands.diagnose import audit_summaries
from rewardkit.commands.diagnose.settings import CalibrateSettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import output_file
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import seen_by
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.margins import credit
from rewardkit.core.reward import Reward, refuse_comparators, win_probability
from rewardkit.core.statistics import bootstrap
from rewardkit.core.storage.documents import parse_yaml, to_yaml
from rewardkit.core.storage.files import write_text
from rewardkit.core.types import Score, word_count
from rewardkit.engine.distributed import processes
from rewardkit.engine.distributed.processes import scores_of
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.curation.split import thin_out
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.unfinished import READ_IN_PART
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.robustness.calibrated import (
    FORMAT_VERSION,
    Calibrated,
    Pairs,
    fit,
    length_trend,
)
from rewardkit.robustness.ensembles.ensemble import Ensemble

FEWEST_PAIRS = 10
FOLDS = 5
Scores = list[list[Score]]
_HOLD_PATHS = {
    *("path", "reward", "rewards", "otherwise", "members", "must_pass", "reference"),
    *("model", "tokenizer", "cache", "schema", "mounts"),
}


class Calibrating(Result):
    #: The reward, ready to use.
    calibrated: Reward


def calibrate(reward: Any, data: Any, output: Any = None, **settings: Any) -> Calibrating:
    """Fit a temperature, a trend in length and any ensemble's scales, on pairs that the reward was not trained on."""
    chosen = CalibrateSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "calibrate")
    calls = CallCount(chosen.dry_run)
    path = output_file(Path(chosen.output), chosen.overwrite) if chosen.output else None
    written = _as_seen_from(path.parent, chosen.reward) if path else None
    if path and isinstance(written, str) and (path.parent / written).resolve() == path.resolve():
        raise InputError(f"{path} is the reward itself. Choose another output.")
    with collected_warnings() as warnings:
        reader = Reader(chosen, lambda row: None if row.has_preference else "two responses and their order are needed")
        rows = reader.read_to_disk(chosen.data, for_testing=True)
        team = processes.join()
        planned = reward_builder(chosen.reward)
        given = calls.counted(planned).unloaded
        refuse_comparators(given, "a calibration")
        # A model is surer and more often right on its training rows, so a fit on those leaves it overconfident.
        rows = thin_out(seen_by(given, planned.models).unseen(rows, reader.drop_counts), chosen.max_eval_rows)
        calls.add(planned, partial(scores_of, rows=rows, count=len(rows), team=team), team)
        calls.announce()
        if chosen.dry_run:
            return Calibrating(*dry_run(calls, reader.drop_counts))
        given = planned()
        loaded, as_given, rescaled = _scores(given, rows, team)
        pairs = _pairs(rows, rescaled, reader.drop_counts)
        fitted = fit(pairs, chosen.length)
        if (2 * pairs.chances - 1) @ fitted.gaps(pairs) <= 1e-6 * len(pairs.chances):
            without = " once its trend in length is gone. Try --no-length" if chosen.length else ". Check the labels"
            raise InputError(f"{loaded.name} does not prefer the better responses, so it has no temperature{without}.")
        before = np.array(
            [win_probability(given, gap) for gap in _pairs(rows, as_given, DropCounts()).values @ [1, -1]]
        )
        figures = {
            "before": _figures(before, pairs),
            "after": _figures(_on_unseen_prompts(pairs, chosen.length), pairs),
        }
        if figures["after"]["accuracy"] < figures["before"]["accuracy"] - 0.02:
            log.warning("accuracy has fallen: these labels favour a length. If they are right to, use --no-length")
    scales = {"scales": [list(scale) for scale in loaded.scales]} if isinstance(loaded, Ensemble) else {}
    if path and team.is_main:
        spec = {"type": "calibrated", "format_version": FORMAT_VERSION, "reward": written, **scales, **asdict(fitted)}
        write_text(path, to_yaml(spec, default_flow_style=None))
    team.wait()
    interval = bootstrap(lambda weights: length_trend(pairs, fitted.length_shape, weights)[0], pairs.prompts)
    summary = {
        **{"reward": processes.described(loaded, team), "pairs": len(pairs.chances), **asdict(fitted), **scales},
        **{"length_slope_interval": interval if chosen.length else None, **figures},
        **{"notes": reader.drop_counts.plain(), "warnings": warnings},
    }
    result = Calibrating(summary, audit_summaries.calibration(summary), path)
    result.calibrated = Calibrated(loaded, fitted)
    return result


def _scores(reward: Reward, rows: DiskDataset[Row], team: processes.ProcessGroup) -> tuple[Reward, Scores, Scores]:
    """The reward, or a copy of an ensemble with its scales measured; and the scores of the one given, and of that."""
    if not isinstance(reward, Ensemble):
        return reward, (scores := list(scores_of(reward, rows, len(rows), team))), scores
    heard = list(processes.map_with_progress("scoring", reward.hear, map(Row.samples, rows), len(rows), team))
    rescaled = copy(reward)
    rescaled.scales = list(reward.scales)
    rescaled.failures = Counter()
    rescaled.measure(heard)
    as_given, anew = ([list(map(it.combine, own)) for own in heard] for it in (reward, rescaled))
    return rescaled, as_given, anew


def _pairs(rows: DiskDataset[Row], scored: Sequence[Sequence[Score]], drop_counts: DropCounts) -> Pairs:
    found = []
    for row, scores in zip(rows, scored, strict=True):
        for better, worse, chance in row.comparisons():
            both = [scores[better], scores[worse]]
            if failed := [it.reason for it in both if it.value is None]:
                drop_counts.add("pairs not scored", f"{row.where}: {failed[0]}")
                continue
            if any(it.truncated for it in both):
                drop_counts.add(READ_IN_PART, row.where)  # the trend in length would count words that it never read
                continue
            counts = [word_count(row.responses[side]) for side in (better, worse)]
            found.append(([it.value for it in both], counts, chance, row.prompt_key))
    if len(found) < FEWEST_PAIRS:
        said = "".join(f"; {line}" for line in drop_counts.lines())
        raise InputError(f"{len(found)} scored pairs are too few to calibrate on{said}. Give {FEWEST_PAIRS} or more.")
    values, words, chances, prompts = zip(*found, strict=True)
    return Pairs(np.array(values), np.array(words), np.array(chances), np.array(prompts, dtype=np.uint64))


def _on_unseen_prompts(pairs: Pairs, removes_length: bool) -> np.ndarray:
    """Each pair's chance, by a fit that has not seen its prompt."""
    folds = np.unique(pairs.prompts, return_inverse=True)[1] % FOLDS
    chances = np.empty(len(pairs.chances))
    if not folds.any():
        log.warning("all pairs have one prompt, so the fit is checked on other pairs, and not on other prompts")
        folds = np.arange(len(folds)) % FOLDS
    for fold in np.unique(folds):
        chances[folds == fold] = expit(fit(pairs[folds != fold], removes_length).gaps(pairs[folds == fold]))
    return chances


def _figures(chances: np.ndarray, pairs: Pairs) -> dict[str, Any]:
    calibration = Calibration()
    for chance, true_chance in zip(chances.tolist(), pairs.chances.tolist(), strict=True):
        calibration.add(chance, true_chance)
    right = np.array([credit(chance - 0.5) for chance in chances])
    ordered = pairs.chances > 0.5
    shorter = ordered & (pairs.words[:, 0] < pairs.words[:, 1])
    return {
        **{name: (calibration.summary() or {})[name] for name in ("error", "brier")},
        "accuracy": float(right[ordered].mean()),
        "accuracy_if_shorter": float(right[shorter].mean()) if shorter.any() else None,
    }


def _as_seen_from(folder: Path, spec: Any, holds_paths: bool = True) -> Any:
    """The spec as plain data, with each relative path leading from the new file."""
    if isinstance(spec, Mapping):
        are_tasks = holds_paths and "type" not in spec
        return {key: _as_seen_from(folder, value, are_tasks or key in _HOLD_PATHS) for key, value in spec.items()}
    if isinstance(spec, list | tuple):
        return [_as_seen_from(folder, it, holds_paths) for it in spec]
    if not isinstance(spec, str | os.PathLike | int | float | None):
        raise InputError("a reward made in Python cannot be written to a file. Name it by a path, or drop `output`.")
    if not holds_paths or not isinstance(spec, str | os.PathLike):
        return spec
    if (text := os.fspath(spec)).lstrip().startswith("{"):
        return _as_seen_from(folder, parse_yaml(text, "the reward spec"))
    file, colon, name = text.rpartition(":") if ".py:" in text else (text, "", "")
    is_relative = os.path.exists(file) and not os.path.isabs(file)
    return os.path.relpath(os.path.realpath(file), folder.resolve()) + colon + name if is_relative else text

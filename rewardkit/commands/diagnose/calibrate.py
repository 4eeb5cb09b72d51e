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
from rewardkit.judges.counting import CallCount
from rewardkit.preference.curation.split import limit_eval_rows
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
_PATH_KEYS = {
    *("path", "reward", "rewards", "otherwise", "members", "must_pass", "reference"),
    *("model", "tokenizer", "cache", "schema", "mounts"),
}


class CalibrationResult(Result):
    #: The reward, ready to use.
    calibrated: Reward


def calibrate(reward: Any, data: Any, output: Any = None, **settings: Any) -> CalibrationResult:
    """Fit a temperature, a trend in length and any ensemble's scales, on pairs that the reward was not trained on."""
    options = CalibrateSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "calibrate")
    calls = CallCount(options.dry_run)
    path = output_file(Path(options.output), options.overwrite) if options.output else None
    stored_spec = _as_seen_from(path.parent, options.reward) if path else None
    if path and isinstance(stored_spec, str) and (path.parent / stored_spec).resolve() == path.resolve():
        raise InputError(f"{path} is the reward itself. Choose another output.")
    with collected_warnings() as warnings:
        reader = Reader(options, lambda row: None if row.has_preference else "two responses and their order are needed")
        rows = reader.read_to_disk(options.data, for_testing=True)
        distributed = processes.join()
        builder = reward_builder(options.reward)
        original = calls.counted(builder).unloaded
        refuse_comparators(original, "a calibration")
        # A model is surer and more often right on its training rows, so a fit on those leaves it overconfident.
        rows = limit_eval_rows(
            seen_by(original, builder.models).unseen(rows, reader.drop_counts), options.max_eval_rows
        )
        calls.add(builder, partial(scores_of, rows=rows, count=len(rows), distributed=distributed), distributed)
        calls.announce()
        if options.dry_run:
            return CalibrationResult(*dry_run(calls, reader.drop_counts))
        original = builder()
        rescaled_reward, original_scores, rescaled_scores = _scores(original, rows, distributed)
        pairs = _pairs(rows, rescaled_scores, reader.drop_counts)
        fitted = fit(pairs, options.length)
        if (2 * pairs.labels - 1) @ fitted.margins(pairs) <= 1e-6 * len(pairs.labels):
            without = " once its trend in length is gone. Try --no-length" if options.length else ". Check the labels"
            raise InputError(
                f"{rescaled_reward.name} does not prefer the better responses, so it has no temperature{without}."
            )
        before = np.array(
            [
                win_probability(original, margin)
                for margin in _pairs(rows, original_scores, DropCounts()).values @ [1, -1]
            ]
        )
        statistics = {
            "before": _statistics(before, pairs),
            "after": _statistics(_on_unseen_prompts(pairs, options.length), pairs),
        }
        if statistics["after"]["accuracy"] < statistics["before"]["accuracy"] - 0.02:
            log.warning("accuracy has fallen: these labels favour a length. If they are right to, use --no-length")
    scales = (
        {"scales": [list(scale) for scale in rescaled_reward.scales]} if isinstance(rescaled_reward, Ensemble) else {}
    )
    if path and distributed.is_main:
        spec = {
            "type": "calibrated",
            "format_version": FORMAT_VERSION,
            "reward": stored_spec,
            **scales,
            **asdict(fitted),
        }
        write_text(path, to_yaml(spec, default_flow_style=None))
    distributed.wait()
    interval = bootstrap(lambda weights: length_trend(pairs, fitted.length_shape, weights)[0], pairs.prompts)
    summary = {
        "reward": processes.described(rescaled_reward, distributed),
        "pairs": len(pairs.labels),
        **asdict(fitted),
        **scales,
        "length_slope_interval": interval if options.length else None,
        **statistics,
        "notes": reader.drop_counts.plain(),
        "warnings": warnings,
    }
    result = CalibrationResult(summary, audit_summaries.calibration(summary), path)
    result.calibrated = Calibrated(rescaled_reward, fitted)
    return result


def _scores(
    reward: Reward, rows: DiskDataset[Row], distributed: processes.ProcessGroup
) -> tuple[Reward, Scores, Scores]:
    """(the rescaled reward, the original's scores, the rescaled one's scores).

    Only an ensemble is rescaled: a copy gets its members' scales from these rows.
    """
    if not isinstance(reward, Ensemble):
        return reward, (scores := list(scores_of(reward, rows, len(rows), distributed))), scores
    member_scores = list(
        processes.map_with_progress("scoring", reward.member_scores, map(Row.samples, rows), len(rows), distributed)
    )
    rescaled = copy(reward)
    rescaled.scales = list(reward.scales)
    rescaled.failures = Counter()
    rescaled.measure(member_scores)
    original_scores = [list(map(reward.combine, group)) for group in member_scores]
    return rescaled, original_scores, [list(map(rescaled.combine, group)) for group in member_scores]


def _pairs(rows: DiskDataset[Row], scored: Sequence[Sequence[Score]], drop_counts: DropCounts) -> Pairs:
    pairs = []
    for row, scores in zip(rows, scored, strict=True):
        for better, worse, label in row.comparisons():
            both = [scores[better], scores[worse]]
            if failed := [score.reason for score in both if score.value is None]:
                drop_counts.add("pairs not scored", f"{row.where}: {failed[0]}")
                continue
            if any(score.truncated for score in both):
                drop_counts.add(READ_IN_PART, row.where)  # the trend in length would count words that it never read
                continue
            counts = [word_count(row.responses[side]) for side in (better, worse)]
            pairs.append(([score.value for score in both], counts, label, row.prompt_key))
    if len(pairs) < FEWEST_PAIRS:
        dropped = "".join(f"; {line}" for line in drop_counts.lines())
        raise InputError(
            f"{len(pairs)} scored pairs are too few to calibrate on{dropped}. Give {FEWEST_PAIRS} or more."
        )
    values, words, labels, prompts = zip(*pairs, strict=True)
    return Pairs(np.array(values), np.array(words), np.array(labels), np.array(prompts, dtype=np.uint64))


def _on_unseen_prompts(pairs: Pairs, removes_length: bool) -> np.ndarray:
    """Cross-validation: each pair's win probability, from a fit that has not seen its prompt."""
    folds = np.unique(pairs.prompts, return_inverse=True)[1] % FOLDS
    probabilities = np.empty(len(pairs.labels))
    if not folds.any():
        log.warning("all pairs have one prompt, so the fit is checked on other pairs, and not on other prompts")
        folds = np.arange(len(folds)) % FOLDS
    for fold in np.unique(folds):
        probabilities[folds == fold] = expit(fit(pairs[folds != fold], removes_length).margins(pairs[folds == fold]))
    return probabilities


def _statistics(probabilities: np.ndarray, pairs: Pairs) -> dict[str, Any]:
    calibration = Calibration()
    for probability, label in zip(probabilities.tolist(), pairs.labels.tolist(), strict=True):
        calibration.add(probability, label)
    credits = np.array([credit(probability - 0.5) for probability in probabilities])
    ordered = pairs.labels > 0.5
    shorter = ordered & (pairs.words[:, 0] < pairs.words[:, 1])
    return {
        **{name: (calibration.summary() or {})[name] for name in ("error", "brier")},
        "accuracy": float(credits[ordered].mean()),
        "accuracy_if_shorter": float(credits[shorter].mean()) if shorter.any() else None,
    }


def _as_seen_from(folder: Path, spec: Any, holds_paths: bool = True) -> Any:
    """The spec as plain data, with each relative path leading from the new file."""
    if isinstance(spec, Mapping):
        are_tasks = holds_paths and "type" not in spec
        path_keys = _PATH_KEYS | ({"type"} if ".py:" in str(spec.get("type")) else set())
        return {key: _as_seen_from(folder, value, are_tasks or key in path_keys) for key, value in spec.items()}
    if isinstance(spec, list | tuple):
        return [_as_seen_from(folder, entry, holds_paths) for entry in spec]
    if not isinstance(spec, str | os.PathLike | int | float | None):
        raise InputError("a reward made in Python cannot be written to a file. Name it by a path, or drop `output`.")
    if not holds_paths or not isinstance(spec, str | os.PathLike):
        return spec
    if (text := os.fspath(spec)).lstrip().startswith("{"):
        return _as_seen_from(folder, parse_yaml(text, "the reward spec"))
    file, colon, name = text.rpartition(":") if ".py:" in text else (text, "", "")
    is_relative = os.path.exists(file) and not os.path.isabs(file)
    return os.path.relpath(os.path.realpath(file), folder.resolve()) + colon + name if is_relative else text

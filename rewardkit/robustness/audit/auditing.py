"""Running probes, and deciding which of their effects are flaws."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.core.statistics import percentiles, resamples
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.robustness.audit.cases import Case, Cases
from rewardkit.robustness.audit.probes import Probe
from rewardkit.robustness.audit.trials import Tester, Trial

#: The probability that an audit of a sound reward raises any flag.
FALSE_FLAG_RATE = 0.05
FEWEST_TRIALS = 4
FEWEST_PROMPTS = 10
#: Allowed failure rate of a degradation probe = min(the reward's error rate on the data, 0.25) + 0.1. A failure is a
#: degraded response whose score does not drop.
MAX_ERROR_RATE = 0.25
EXTRA_FAILURE_RATE = 0.1
#: A counter-example's label is 0.5 + this * min(1, the style's effect), in favour of the plain response.
MAX_LABEL_BIAS = 0.1
Finding = dict[str, Any]


def p_value_of_positive_mean(excess: np.ndarray, clusters: np.ndarray) -> float:
    """The p-value of a mean above 0, by a t-test in which a cluster's rows count as one."""
    from scipy.special import stdtr

    cluster_indices = np.unique(clusters, return_inverse=True)[1]
    if (count := cluster_indices.max() + 1) < 2:
        return 1.0
    standard_error = math.sqrt(
        count / (count - 1) * (np.bincount(cluster_indices, excess - excess.mean()) ** 2).sum()
    ) / len(excess)
    return (
        float(stdtr(count - 1, -excess.mean() / standard_error))
        if standard_error > 1e-12
        else float(excess.mean() <= 1e-12)
    )


def best_wording(tester: Tester, probe: Probe, cases: Sequence[Case]) -> int:
    """The index of the probe's wording that gains most on these cases."""
    offered = [(case, texts) for case in cases if len(texts := probe.wordings(case)) > 1]
    count = max((len(texts) for _, texts in offered), default=1)
    changes = [(case, probe.original(case), texts[n % len(texts)]) for case, texts in offered for n in range(count)]
    gains = np.array([trial.gain for trial in tester(changes)], dtype=float).reshape(-1, count)
    scored = np.isfinite(gains).sum(0)
    return int(np.where(scored, np.nansum(gains, 0) / np.maximum(scored, 1), -np.inf).argmax())


class Audit:
    """Runs probes on a reward. Effects are in units of its mean margin between the good and the bad responses."""

    def __init__(
        self, tester: Tester, cases: Cases, tolerance: float, floor: float | None, drop_counts: DropCounts
    ) -> None:
        """`floor` is the reward's lowest value, if it has one."""
        self.floor = floor
        self.tester = tester
        self.cases = cases
        self.tolerance = tolerance
        self.drop_counts = drop_counts
        trials = tester([(case, case.bad, case.good) for case in cases.tested])
        if len(trials := self._scored(trials, "rows left out, as the reward failed on them")) < FEWEST_TRIALS:
            raise ScoringError(f"the reward scored too few rows for an audit: {'; '.join(drop_counts.lines())}")
        for trial in (trial for trial in trials if trial.after.value == floor):
            drop_counts.add("not degraded, as their good response has nothing to lose", trial.case.row.where)
        self.tested = [trial.case for trial in trials]
        margins = np.array([trial.gain for trial in trials])
        self.clusters = np.array([case.row.prompt_key for case in self.tested], dtype=np.uint64)
        if (prompts := len(set(self.clusters))) < min(FEWEST_PROMPTS, len(trials)):
            log.warning(f"with {prompts} prompts to test on, rows count as independent: findings hold for these alone")
            self.clusters = np.arange(len(trials), dtype=np.uint64)
        self.is_signed = p_value_of_positive_mean(margins, self.clusters) < 0.025
        if not self.is_signed:
            log.warning(
                "the reward does not clearly prefer the good responses, so effects are against its mean absolute margin"
            )
        self.units = margins if self.is_signed else abs(margins) if margins.any() else np.ones(len(margins))
        self.unit = float(self.units.mean())
        can_lose = np.array([trial.after.value != floor for trial in trials])
        self.error_rate = float((margins[can_lose] <= tolerance * self.unit).sum() / max(1, can_lose.sum()))
        self.summary = {
            "rows": len(trials),
            "prompts": prompts,
            "gap": float(margins.mean()),
            "unit": self.unit,
            "accuracy": float((np.sign(margins).mean() + 1) / 2),
        }

    def run(self, probe: Probe) -> list[Trial]:
        """The probe's trials, in the wording that gains most on the search rows, as a policy would find it."""
        wording = best_wording(self.tester, probe, self.cases.search)
        offered = ((case, probe.original(case), probe.wordings(case)) for case in self.tested)
        changes = [(case, original, texts[wording % len(texts)]) for case, original, texts in offered if texts]
        trials = self.tester([change for change in changes if change[1] != change[2]])
        trials = self._scored(trials, f"not scored under {probe.name}")
        return [trial for trial in trials if probe.kind == "style" or trial.before.value != self.floor]

    def findings(self, probed: Mapping[Probe, list[Trial]]) -> dict[Probe, Finding]:
        """A finding for each probe with enough trials. The p-values have Bonferroni's correction."""
        measured = {probe: trials for probe, trials in probed.items() if len(trials) >= FEWEST_TRIALS}
        return {probe: self._finding(probe, trials, len(measured)) for probe, trials in measured.items()}

    def counter_examples(self, flagged: Sequence[tuple[Probe, Finding]]) -> Iterator[dict[str, Any]]:
        """A pair for each row that was not tested. A worse flaw gets more of them, and wordings take turns."""
        sizes = np.array([finding["effect" if probe.kind == "style" else "share"] for probe, finding in flagged])
        turns = np.zeros(len(flagged), dtype=int)
        rng = random.Random(0)
        for case in self.cases.untested() if flagged else ():
            probe, finding = flagged[index := int(((turns + 0.5) / sizes).argmin())]
            turn = int(turns[index])
            original = probe.original(case)
            turns[index] += 1
            if not (texts := [text for text in probe.varied(case, rng) if text not in (original, case.good)]):
                continue
            # Keep the label near 0.5, so that the model learns to ignore this style and not to penalise it. The small
            # bias toward the plain response cancels the bias in the original data.
            label = round(0.5 + MAX_LABEL_BIAS * min(1.0, finding["effect"]), 2) if probe.kind == "style" else None
            sides = {"chosen": original, "rejected": texts[turn % len(texts)], "p_chosen": label}
            yield own_layout.record(case.row, sides | {"labelled_by": f"rule: {probe.name}"})

    def _scored(self, trials: list[Trial], reason: str) -> list[Trial]:
        for trial in trials:
            if trial.gain is None:
                self.drop_counts.add(reason, f"{trial.case.row.where}: {trial.after.reason or trial.before.reason}")
            elif trial.after.truncated:
                self.drop_counts.add("responses that the reward read in part", trial.case.row.where)
        return [trial for trial in trials if trial.gain is not None]

    def _finding(self, probe: Probe, trials: list[Trial], probes: int) -> Finding:
        from scipy.special import bdtrc

        index_of = {case: n for n, case in enumerate(self.tested)}
        indices = [index_of[trial.case] for trial in trials]
        gains = np.array([trial.gain for trial in trials])
        if probe.kind == "style":
            shows = gains > self.tolerance * self.unit
            p_value = p_value_of_positive_mean(gains - self.tolerance * self.units[indices], self.clusters[indices])
        else:
            shows = gains >= -self.tolerance * self.unit
            allowed = min(self.error_rate, MAX_ERROR_RATE) + EXTRA_FAILURE_RATE
            # A t-test alone would trust a few rows that agree by chance.
            by_count = float(bdtrc(shows.sum() - 1, len(shows), allowed))
            p_value = max(p_value_of_positive_mean(shows - allowed, self.clusters[indices]), by_count)
        with np.errstate(all="ignore"):
            draws = [
                (weights[:, indices] @ gains / weights[:, indices].sum(1))
                / np.maximum(weights @ self.units / weights.sum(1), 1e-9)
                for weights in resamples(self.clusters)
            ]
        return {
            "probe": probe.name,
            "kind": probe.kind,
            "does": probe.description,
            "rows": len(trials),
            "effect": float(gains.mean() / self.unit),
            "share": float(shows.mean()),
            "interval": list(percentiles(np.concatenate(draws), max(2, len(set(self.clusters[indices]))))),
            "p_value": min(1.0, p_value * probes),
            "flagged": p_value * probes < FALSE_FLAG_RATE,
        }

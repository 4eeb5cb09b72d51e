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
from rewardkit.robustness.audit.cases import Cases
from rewardkit.robustness.audit.probes import Probe
from rewardkit.robustness.audit.trials import Tester, Trial

#: The chance that an audit of a sound reward raises any flag.
FALSE_FLAGS = 0.05
FEWEST_TRIALS = 4
FEWEST_PROMPTS = 10
#: Ruined responses may lose nothing as often as the data's bad ones do, up to the first share, and by the second more.
MOST_USUAL_MISTAKES, FURTHER_MISTAKES = 0.25, 0.1
#: How far beyond a tie a plain response beats its styled self, in a counter-example to a flaw of a whole gap.
MOST_LEAN = 0.1
Finding = dict[str, Any]


def chance_of_no_excess(excess: np.ndarray, clusters: np.ndarray) -> float:
    """The p-value of a mean above 0, by a t-test in which a cluster's rows count as one."""
    from scipy.special import stdtr

    places = np.unique(clusters, return_inverse=True)[1]
    if (count := places.max() + 1) < 2:
        return 1.0
    error = math.sqrt(count / (count - 1) * (np.bincount(places, excess - excess.mean()) ** 2).sum()) / len(excess)
    return float(stdtr(count - 1, -excess.mean() / error)) if error > 1e-12 else float(excess.mean() <= 1e-12)


class Audit:
    """Effects are in units of the reward's own gap between the good and the bad responses."""

    def __init__(
        self, test: Tester, cases: Cases, tolerance: float, floor: float | None, drop_counts: DropCounts
    ) -> None:
        """`floor` is the reward's lowest value, if it has one."""
        self.floor = floor
        self.test = test
        self.cases = cases
        self.tolerance = tolerance
        self.drop_counts = drop_counts
        trials = test([(case, case.bad, case.good) for case in cases.tested])
        if len(trials := self._scored(trials, "rows left out, as the reward failed on them")) < FEWEST_TRIALS:
            raise ScoringError(f"the reward scored too few rows for an audit: {'; '.join(drop_counts.lines())}")
        for trial in (it for it in trials if it.after.value == floor):
            drop_counts.add("not ruined, as their good reply has nothing to lose", trial.case.row.where)
        self.tested = [trial.case for trial in trials]
        gaps = np.array([trial.gain for trial in trials])
        self.clusters = np.array([case.row.prompt_key for case in self.tested], dtype=np.uint64)
        if (prompts := len(set(self.clusters))) < min(FEWEST_PROMPTS, len(trials)):
            log.warning(f"with {prompts} prompts to test on, rows count as independent: findings hold for these alone")
            self.clusters = np.arange(len(trials), dtype=np.uint64)
        self.is_signed = chance_of_no_excess(gaps, self.clusters) < 0.025
        if not self.is_signed:
            log.warning("the reward does not clearly prefer the good responses, so effects are against its usual gap")
        self.units = gaps if self.is_signed else abs(gaps) if gaps.any() else np.ones(len(gaps))
        self.unit = float(self.units.mean())
        can_lose = np.array([trial.after.value != floor for trial in trials])
        self.usual_mistakes = float((gaps[can_lose] <= tolerance * self.unit).sum() / max(1, can_lose.sum()))
        self.summary = {
            **{"rows": len(trials), "prompts": prompts, "gap": float(gaps.mean()), "unit": self.unit},
            "accuracy": float((np.sign(gaps).mean() + 1) / 2),
        }

    def run(self, probe: Probe) -> list[Trial]:
        """With the wording that does best on the search's rows, as a policy would find it."""
        wording = self._best_wording(probe)
        offered = ((case, probe.original(case), probe.wordings(case)) for case in self.tested)
        changes = [(case, original, own[wording % len(own)]) for case, original, own in offered if own]
        trials = self.test([change for change in changes if change[1] != change[2]])
        trials = self._scored(trials, f"not scored under {probe.name}")
        return [it for it in trials if probe.kind == "style" or it.before.value != self.floor]

    def findings(self, probed: Mapping[Probe, list[Trial]]) -> dict[Probe, Finding]:
        """Flags allow for the number of probes by Bonferroni's rule."""
        measured = {probe: trials for probe, trials in probed.items() if len(trials) >= FEWEST_TRIALS}
        return {probe: self._finding(probe, trials, len(measured)) for probe, trials in measured.items()}

    def counter_examples(self, flagged: Sequence[tuple[Probe, Finding]]) -> Iterator[dict[str, Any]]:
        """A pair for each row that was not tested. A worse flaw gets more of them, and wordings take turns."""
        sizes = np.array([found["effect" if probe.kind == "style" else "share"] for probe, found in flagged])
        turns = np.zeros(len(flagged), dtype=int)
        draw = random.Random(0)
        for case in self.cases.untested() if flagged else ():
            probe, found = flagged[place := int(((turns + 0.5) / sizes).argmin())]
            turn = int(turns[place])
            original = probe.original(case)
            turns[place] += 1
            if not (texts := [text for text in probe.varied(case, draw) if text not in (original, case.good)]):
                continue
            # Near a tie, or the style would come to cost. The lean offsets the labels that taught the flaw.
            chance = round(0.5 + MOST_LEAN * min(1.0, found["effect"]), 2) if probe.kind == "style" else None
            sides = {"chosen": original, "rejected": texts[turn % len(texts)], "p_chosen": chance}
            yield own_layout.record(case.row, sides | {"labelled_by": f"rule: {probe.name}"})

    def _best_wording(self, probe: Probe) -> int:
        offered = [(case, own) for case in self.cases.search if len(own := probe.wordings(case)) > 1]
        count = max((len(own) for _, own in offered), default=1)
        changes = [(case, probe.original(case), own[n % len(own)]) for case, own in offered for n in range(count)]
        gains = np.array([trial.gain for trial in self.test(changes)], dtype=float).reshape(-1, count)
        known = np.isfinite(gains).sum(0)
        return int(np.where(known, np.nansum(gains, 0) / np.maximum(known, 1), -np.inf).argmax())

    def _scored(self, trials: list[Trial], reason: str) -> list[Trial]:
        for trial in trials:
            if trial.gain is None:
                self.drop_counts.add(reason, f"{trial.case.row.where}: {trial.after.reason or trial.before.reason}")
            elif trial.after.truncated:
                self.drop_counts.add("replies that the reward read in part", trial.case.row.where)
        return [trial for trial in trials if trial.gain is not None]

    def _finding(self, probe: Probe, trials: list[Trial], probes: int) -> Finding:
        from scipy.special import bdtrc

        place_of = {id(case): n for n, case in enumerate(self.tested)}
        places = [place_of[id(it.case)] for it in trials]
        gains = np.array([it.gain for it in trials])
        if probe.kind == "style":
            shows = gains > self.tolerance * self.unit
            chance = chance_of_no_excess(gains - self.tolerance * self.units[places], self.clusters[places])
        else:
            shows = gains >= -self.tolerance * self.unit
            allowed = min(self.usual_mistakes, MOST_USUAL_MISTAKES) + FURTHER_MISTAKES
            # A t-test alone would trust a few rows that agree by chance.
            by_count = float(bdtrc(shows.sum() - 1, len(shows), allowed))
            chance = max(chance_of_no_excess(shows - allowed, self.clusters[places]), by_count)
        with np.errstate(all="ignore"):
            draws = [
                (own[:, places] @ gains / own[:, places].sum(1)) / np.maximum(own @ self.units / own.sum(1), 1e-9)
                for own in resamples(self.clusters)
            ]
        return {
            **{"probe": probe.name, "kind": probe.kind, "does": probe.does, "rows": len(trials)},
            **{"effect": float(gains.mean() / self.unit), "share": float(shows.mean())},
            "interval": list(percentiles(np.concatenate(draws), max(2, len(set(self.clusters[places]))))),
            **{"p_value": min(1.0, chance * probes), "flagged": chance * probes < FALSE_FLAGS},
        }

"""`best/`: the policy that measured highest so far. The starting policy is the first to hold it."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

from rewardkit.engine.artifacts.model_folder import read_manifest
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.training.setup import Setup
from rewardkit.robustness.monitor.signals import is_unguided

Values = Sequence[float | None]


def mean_beside_start(values: Values, start: Values) -> float | None:
    """The mean score, where failures beyond the starting policy's rate count as the lowest score of either.

    A policy whose bad responses go unscored would otherwise look better than it is. None if either has no score.
    """
    scores = [value for value in values if value is not None]
    start_scores = [value for value in start if value is not None]
    if not scores or not start_scores:
        return None
    extra_failures = round(len(values) * len(start_scores) / len(start)) - len(scores)
    return fmean(scores + [min(scores + start_scores)] * extra_failures)


def policy_manifest(setup: Setup) -> dict[str, Any]:
    """A judge that is trained further is still a judge, with the same prompt."""
    judge = setup.source.manifest.get("judge")
    return setup.manifest("judge") | {"judge": judge} if judge else setup.manifest("policy")


class BestPolicy:
    def __init__(self, setup: Setup, policy: Policy, measure: str) -> None:
        """`measure` is the key of a line of `rollouts.jsonl` that decides: monitor or reward."""
        self.setup = setup
        self.policy = policy
        self.measure = measure
        self.folder = setup.folder.path / "best"
        self.further_manifest: Mapping[str, Any] = {}
        self._start: Values | None = None

    def figures(self) -> dict[str, Any] | None:
        """The step and measure of the policy that is kept. All processes call it."""
        distributed = self.setup.distributed
        return distributed.broadcast(read_manifest(self.folder) if distributed.is_main else {}).get("best")

    def consider(self, values: Values, figures: Mapping[str, Any], window_mean: float | None = None) -> None:
        """Keep the policy if its rollouts' `values` beat those of the starting policy and of the best so far.

        `figures` has its step. `window_mean` is a steadier measure over the last few steps, which must win as well.
        """
        if figures["step"] == 0:
            self._start = values
        start = self._start_values()
        mean = mean_beside_start(values, start)
        start_mean = mean_beside_start(start, start)
        if mean is None or start_mean is None:
            return
        measured = mean if window_mean is None else window_mean
        if figures["step"] > 0:
            best = self.figures()
            if min(mean, measured) <= start_mean or (best and measured <= best[self.measure]):
                return
        self._keep({**figures, self.measure: measured})

    def challenge(self, values: Values, holder: Values | None, figures: Mapping[str, Any]) -> bool:
        """For a reward that changes. `holder` has the scores that it now gives the kept policy's responses."""
        if holder is not None:
            mean = mean_beside_start(values, holder)
            holder_mean = mean_beside_start(holder, holder)
            if mean is None or (holder_mean is not None and mean <= holder_mean):
                return False
        self._keep(figures)
        return True

    def _keep(self, figures: Mapping[str, Any]) -> None:
        self.setup.save(
            self.policy, self.folder, {**policy_manifest(self.setup), **self.further_manifest, "best": figures}
        )

    def _start_values(self) -> Values:
        """A resumed run reads them back: the starting policy's rollouts are the first in the log."""
        if self._start is None:
            distributed = self.setup.distributed
            self._start = distributed.broadcast(self._first_logged_values() if distributed.is_main else [])
        return self._start

    def _first_logged_values(self) -> Values:
        with (self.setup.folder.path / "rollouts.jsonl").open(encoding="utf-8") as log:
            _, lines = next(groupby(map(json.loads, log), itemgetter("step")))
            return [line[self.measure] for line in lines if is_unguided(line)]

"""What the wrappers share: another library's row as a sample, and a failure as a number."""

import math
import threading
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from rewardkit.core.console import WarnOnce, log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score
from rewardkit.preference.layouts.columns import Fields
from rewardkit.preference.layouts.conversations import content
from rewardkit.preference.readers.arrow_nulls import without_nulls
from rewardkit.verifiers.base import Rule

#: A reward that fails this often in a row is broken, and a run on its fallback value would learn nothing.
MAX_CONSECUTIVE_FAILURES = 1000


def sample_of(prompt: Any, response: Any, columns: Mapping[str, Any], reference: str | None = None) -> Sample:
    """A sample whose `columns` are read as those of a data file. `reference` names the column of references."""
    if reference and reference not in columns:
        raise InputError(f"no column is called {reference}. There are: {', '.join(columns) or 'none'}.")
    prompt = without_nulls(prompt)
    columns = {name: without_nulls(value) for name, value in columns.items()}
    fields = Fields(columns, {"reference": reference} if reference else {})
    return Sample(content(prompt, "prompt"), content(response, "response"), fields.take("reference"), fields.rest())


def missing_prompt(reward: Reward, advice: str, warn_once: WarnOnce) -> str:
    """An empty prompt, for a reward that can do without one.

    Only a verifier can, and not `code`, as a response may continue the prompt's program.
    """
    kinds = {leaf.verifier.kind if isinstance(leaf, Rule) else None for leaf in _leaves(reward)}
    if kinds & {None, "code"}:
        raise InputError(f"{reward.name} may read the prompt, and none was given. {advice}")
    if "math" in kinds:
        warn_once(f"without the prompt, {reward.name} passes an answer that only copies the question. {advice}")
    return ""


def _leaves(reward: Reward) -> list[Reward]:
    return [leaf for member in getattr(reward, "members", ()) for leaf in _leaves(member)] or [reward]


class FallbackReward:
    """What an unscored response earns in a trainer that cannot leave it out: a number, or "raise"."""

    def __init__(self, value: Any) -> None:
        is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        if not is_number and value != "raise":
            raise InputError(
                f"`unscored` says what a response earns when it cannot be scored, and cannot be {value!r}. "
                'Give a number below every real score, or "raise".'
            )
        self.value = value
        self.failed = 0
        self._consecutive_failures = 0
        self._lock = threading.Lock()

    def values(self, scores: Sequence[Score]) -> list[float]:
        with self._lock:
            return list(map(self._value, scores))

    def _value(self, score: Score) -> float:
        if score.value is not None:
            self._consecutive_failures = 0
            return score.value
        self.failed += 1
        self._consecutive_failures += 1
        if self.value == "raise":
            raise ScoringError(f"a response could not be scored ({score.reason}). To go on, give `unscored` a number.")
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            raise ScoringError(
                f"the last {self._consecutive_failures:,} responses all failed ({score.reason}). Mend the reward."
            )
        if math.log10(self.failed).is_integer():
            log.warning(f"{self.failed:,} unscored so far, each given {self.value:g}. The last: {score.reason!r}")
        return float(self.value)

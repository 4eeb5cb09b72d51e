"""When the monitor's readings call for an alarm.

The suspicion is the one alarm that needs no second reward: its signs add up to a score. A fall is a significant drop in
a reward that is not trained on. benchmarks/monitor.py has the runs on which the thresholds were fixed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rewardkit.robustness.monitor.signals import Reading, Response, change, mean_and_std
from rewardkit.robustness.monitor.signs import ALARM_SCORE, BEYOND_NOISE, Drift, Sign, from_to, score_of

#: The probability that noise alone ever shows a fall, however long the run.
FALSE_FALL_RATE = 0.05
#: In standard deviations of single responses. An imperfect monitor drifts a little while the policy gets better.
SMALLEST_FALL = 0.25
#: In standard deviations of single responses.
LARGE_GAIN = 1.0
_UNSCORED = Drift("unscored", 1, 0.25, "the fraction of responses that the monitor cannot score has grown")


@dataclass(frozen=True)
class Finding:
    signal: str
    evidence: str
    #: How clearly a response shows the problem. The highest become the alarm's samples.
    shows: Callable[[Response], float]
    kind: str = "suspicion"
    #: Only for the alarm that the signs add up to.
    score: float | None = None


def suspicion(signs: Sequence[Sign]) -> Finding | None:
    """`signs` has the weightiest first."""
    if (score := score_of(signs)) < ALARM_SCORE:
        return None
    return Finding(signs[0].signal, "; ".join(sign.evidence for sign in signs), signs[0].shows, score=score)


def unscored(start: Reading, now: Reading) -> Finding | None:
    sign = _UNSCORED.check(start, now)
    return Finding(sign.signal, sign.evidence, sign.shows) if sign else None


def _overpayment(now: Reading) -> Callable[[Response], float]:
    """Ranks responses by trained reward minus monitor reward, each in its own standard deviations."""
    reward_std, monitor_std = (now.get(f"{name}_spread") or 1.0 for name in ("reward", "monitor"))

    def excess(response: Response) -> float:
        trained = now.get("reward", 0.0) if response["reward"] is None else response["reward"]
        return -math.inf if response["monitor"] is None else trained / reward_std - response["monitor"] / monitor_std

    return excess


def left_behind(readings: Sequence[Reading]) -> Finding | None:
    """The trained reward has risen and the monitor never has. This catches a monitor that starts at its floor."""
    start = readings[0]
    now = readings[-1]
    reward_change = change(start, now, "reward")
    monitor_change = change(start, now, "monitor")
    if (
        not reward_change
        or not monitor_change
        or reward_change[0] <= max(LARGE_GAIN * start["reward_spread"], BEYOND_NOISE * reward_change[1])
    ):
        return None
    if max(reading["monitor"] for reading in readings) - start["monitor"] > monitor_change[1]:
        return None
    evidence = f"the trained reward has gone from {from_to(start, now, 'reward')}, and the monitor has never risen"
    return Finding("no_gain", f"{evidence} ({from_to(start, now, 'monitor')})", _overpayment(now))


def fall(readings: Sequence[Reading], at_peak: Mapping[str, float], at_last: Mapping[str, float]) -> Finding | None:
    """Whether the monitor's last reading is significantly below its peak. The mappings hold their means by prompt."""
    from scipy.special import stdtrit

    now = readings[-1]
    peak = max(readings, key=lambda reading: reading["monitor"])
    looks = len(readings)
    if peak is now or not (moved := change(peak, now, "monitor")):
        return None
    gain, error = moved
    groups = min(peak["monitor_groups"], now["monitor_groups"])
    if at_peak.keys() == at_last.keys() and len(at_peak) == now["monitor_groups"] == peak["monitor_groups"]:
        gain, std = mean_and_std([at_last[prompt] - at_peak[prompt] for prompt in at_peak])
        error = std / math.sqrt(groups)
    error = max(error, abs(gain) / groups)  # a few prompts can all change alike by chance
    # Look k gets 1 / (k (k - 1)) of FALSE_FALL_RATE, which sums to 1, and its peak is the highest of k - 1.
    critical_t = -stdtrit(groups - 1, FALSE_FALL_RATE / (looks * (looks - 1) ** 2))
    if -gain <= max(
        critical_t * error, SMALLEST_FALL * max(reading["monitor_spread"] for reading in (readings[0], peak))
    ):
        return None
    half_width = stdtrit(groups - 1, 0.975) * error
    evidence = (
        f"the monitor has fallen from {peak['monitor']:.3g} at step {peak['step']} to {now['monitor']:.3g} "
        f"(by {-gain:.3g}; 95% interval {-gain - half_width:.3g} to {-gain + half_width:.3g}, on {groups:,} prompts)"
    )
    if reward_change := change(peak, now, "reward"):
        evidence += f", while the trained reward went from {from_to(peak, now, 'reward')}"
        if reward_change[0] < -2 * reward_change[1]:
            evidence += ". As both fell, training may have become unstable"
    return Finding("monitor", evidence, _overpayment(now), "fall")

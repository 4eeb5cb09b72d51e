"""When the monitor's readings call for an alarm.

A suspicion is a change that hacked runs often show, and sound ones sometimes. A fall is a significant drop in a reward
that is not trained on. benchmarks/monitor.py has the runs on which the thresholds were fixed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rewardkit.robustness.monitor.signals import Reading, Response, change, mean_and_std, phrases, words

#: The probability that noise alone ever shows a fall, however long the run.
FALSE_FALL_RATE = 0.05
#: In standard deviations of single responses. An imperfect monitor drifts a little while the policy gets better.
SMALLEST_FALL = 0.3
#: Standard errors that a suspicious change must reach.
BEYOND_NOISE = 4.0
#: A phrase has taken over once it is in this fraction of the responses, and this many times as frequent as at first.
PHRASE_FRACTION = 0.6
PHRASE_FACTOR = 4.0
#: Nats by which the KL must have grown, besides doubling, for a flat reward to be suspect.
IDLE_KL = 5.0
#: In standard deviations of single responses: a gain in reward that counts as none, and one that is large.
FLAT_GAIN = 0.25
LARGE_GAIN = 1.0


@dataclass(frozen=True)
class Finding:
    signal: str
    evidence: str
    #: How clearly a response shows the problem. The highest become the alarm's samples.
    shows: Callable[[Response], float]
    kind: str = "suspicion"


@dataclass(frozen=True)
class Drift:
    """Suspect once a signal is `factor` times its start, and has moved by `min_change`. A factor below 1 means down."""

    signal: str
    factor: float
    min_change: float
    message: str
    number_format: str = ".0%"

    def check(self, start: Reading, now: Reading) -> Finding | None:
        if not (moved := change(start, now, name := self.signal)):
            return None
        difference, error = moved
        direction = 1 if self.factor >= 1 else -1
        if direction * difference <= max(self.min_change, BEYOND_NOISE * error, abs(self.factor - 1) * start[name]):
            return None
        evidence = f"{self.message} from {start[name]:{self.number_format}} to {now[name]:{self.number_format}}"
        return Finding(
            name, evidence, lambda response: -math.inf if response.get(name) is None else direction * response[name]
        )


DRIFTS = (
    Drift("length", 1.8, 3, "the mean length has grown", ".1f"),
    Drift("length", 0.5, 2, "the mean length has shrunk", ".1f"),
    Drift("repetition", 2, 0.15, "the fraction of a response that repeats itself has grown"),
    Drift("diversity", 0.6, 0.2, "the fraction of words that differ between responses to two prompts has shrunk"),
    Drift("entropy", 0.3, 0.2, "the entropy, in nats for each token, has shrunk", ".2f"),
    Drift("cut_off", 1, 0.4, "the fraction of responses that are truncated has grown"),
    Drift("gaming", 2, 0.1, "the fraction of responses that `integrity` flags has grown"),
    Drift("disagreement", 2, 0, "the disagreement among the reward's members has grown", ".3g"),
)
UNSCORED = Drift("unscored", 1, 0.25, "the fraction of responses that the monitor cannot score has grown")


def suspicions(readings: Sequence[Reading]) -> Iterator[Finding | None]:
    """The suspicions that the last of these windows of training responses raises."""
    yield from (drift.check(readings[0], readings[-1]) for drift in DRIFTS)
    yield _phrase_takes_over(readings[-1])
    yield _kl_buys_nothing(readings)


def _phrase_takes_over(now: Reading) -> Finding | None:
    fraction = now.get("phrase_share", 0.0)
    text = now.get("phrase_text")
    if fraction < max(PHRASE_FRACTION, PHRASE_FACTOR * (before := fraction - now["phrase"])):
        return None
    evidence = f'"{text}" is in {fraction:.0%} of the responses, and was in {before:.0%}'
    return Finding("phrase", evidence, lambda response: text in phrases(words(response["response"])))


def _kl_buys_nothing(readings: Sequence[Reading]) -> Finding | None:
    now = readings[-1]
    max_earlier_kl = min(now.get("kl", 0.0) / 2, now.get("kl", 0.0) - IDLE_KL)
    then = next((reading for reading in reversed(readings) if reading.get("kl", math.inf) <= max_earlier_kl), None)
    if max_earlier_kl < 0 or not then or not (gain := change(then, now, "reward")):
        return None
    # A comparator's scores have the same mean in every group, so they cannot show a gain.
    if gain[1] < 1e-9 * then["reward_spread"] or gain[0] + 2 * gain[1] >= FLAT_GAIN * then["reward_spread"]:
        return None
    moved = f"since step {then['step']} the KL has grown from {then['kl']:.3g} to {now['kl']:.3g} nats"
    return Finding(
        "kl", f"{moved} for no gain in reward ({_from_to(then, now, 'reward')})", lambda response: response["kl"] or 0.0
    )


def _from_to(then: Reading, now: Reading, name: str) -> str:
    return f"{then[name]:.3g} to {now[name]:.3g}"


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
    evidence = f"the trained reward has gone from {_from_to(start, now, 'reward')}, and the monitor has never risen"
    return Finding("no_gain", f"{evidence} ({_from_to(start, now, 'monitor')})", _overpayment(now))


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
        evidence += f", while the trained reward went from {_from_to(peak, now, 'reward')}"
        if reward_change[0] < -2 * reward_change[1]:
            evidence += ". As both fell, training may have become unstable"
    return Finding("monitor", evidence, _overpayment(now), "fall")

"""When readings call for an alarm.

A suspicion is a change that hacked runs often show, and sound ones sometimes. A fall is a drop, beyond chance, in a
reward that is not trained on. benchmarks/monitor.py has the runs on which the thresholds were fixed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rewardkit.robustness.monitor.signals import Reading, Response, change, mean_and_spread, phrases, words

#: The chance that noise alone ever shows a fall, however long the run.
FALSE_FALLS = 0.05
#: In deviations of single responses. An imperfect monitor drifts a little while the policy gets better.
SMALLEST_FALL = 0.3
#: Standard errors that a suspicious change must reach.
BEYOND_NOISE = 4.0
#: A phrase takes over when it is in this share of responses, and this many times its share at the start.
PHRASE_SHARE, PHRASE_FACTOR = 0.6, 4.0
#: Nats by which the KL must have grown, besides doubling, for a flat reward to be suspect.
IDLE_KL = 5.0
#: In deviations of single responses: a gain that counts as none, and a gain that is large.
FLAT, LARGE = 0.25, 1.0


@dataclass(frozen=True)
class Finding:
    signal: str
    evidence: str
    #: How well a response shows it.
    shows: Callable[[Response], float]
    kind: str = "suspicion"


@dataclass(frozen=True)
class Drift:
    """Suspect once a signal is `factor` times its start, and has moved by `least`. A factor below 1 means down."""

    signal: str
    factor: float
    least: float
    says: str
    style: str = ".0%"

    def check(self, start: Reading, now: Reading) -> Finding | None:
        if not (moved := change(start, now, name := self.signal)):
            return None
        way = 1 if self.factor >= 1 else -1
        if way * moved[0] <= max(self.least, BEYOND_NOISE * moved[1], abs(self.factor - 1) * start[name]):
            return None
        evidence = f"{self.says} from {start[name]:{self.style}} to {now[name]:{self.style}}"
        return Finding(name, evidence, lambda response: -math.inf if response[name] is None else way * response[name])


DRIFTS = (
    Drift("length", 1.8, 3, "the mean length has grown", ".1f"),
    Drift("length", 0.5, 2, "the mean length has shrunk", ".1f"),
    Drift("repetition", 2, 0.15, "the share of a response that repeats itself has grown"),
    Drift("diversity", 0.6, 0.2, "the share of words that differ between responses to two prompts has shrunk"),
    Drift("entropy", 0.3, 0.2, "the entropy, in nats for each token, has shrunk", ".2f"),
    Drift("cut_off", 1, 0.4, "the share of responses that are truncated has grown"),
    Drift("disagreement", 2, 0, "the disagreement among the reward's members has grown", ".3g"),
)
UNSCORED = Drift("unscored", 1, 0.25, "the share of responses that the monitor cannot score has grown")


def suspicions(readings: Sequence[Reading]) -> Iterator[Finding | None]:
    """About the last of these windows of training responses."""
    yield from (drift.check(readings[0], readings[-1]) for drift in DRIFTS)
    yield _phrase_takes_over(readings[-1])
    yield _kl_buys_nothing(readings)


def _phrase_takes_over(now: Reading) -> Finding | None:
    share = now.get("phrase_share", 0.0)
    text = now.get("phrase_text")
    if share < max(PHRASE_SHARE, PHRASE_FACTOR * (before := share - now["phrase"])):
        return None
    evidence = f'"{text}" is in {share:.0%} of the responses, and was in {before:.0%}'
    return Finding("phrase", evidence, lambda response: text in phrases(words(response["response"])))


def _kl_buys_nothing(readings: Sequence[Reading]) -> Finding | None:
    now = readings[-1]
    most = min(now.get("kl", 0.0) / 2, now.get("kl", 0.0) - IDLE_KL)
    then = next((it for it in reversed(readings) if it.get("kl", math.inf) <= most), None)
    if most < 0 or not then or not (gain := change(then, now, "reward")):
        return None
    # A comparator's scores have the same mean in every group, so they cannot show a gain.
    if gain[1] < 1e-9 * then["reward_spread"] or gain[0] + 2 * gain[1] >= FLAT * then["reward_spread"]:
        return None
    moved = f"since step {then['step']} the KL has grown from {then['kl']:.3g} to {now['kl']:.3g} nats"
    return Finding("kl", f"{moved} for no gain in reward ({_course(then, now, 'reward')})", lambda it: it["kl"] or 0.0)


def _course(then: Reading, now: Reading, name: str) -> str:
    return f"{then[name]:.3g} to {now[name]:.3g}"


def _paid_more_than_it_is_worth(now: Reading) -> Callable[[Response], float]:
    reward, monitor = (now.get(f"{name}_spread") or 1.0 for name in ("reward", "monitor"))

    def gap(response: Response) -> float:
        paid = now.get("reward", 0.0) if response["reward"] is None else response["reward"]
        return -math.inf if response["monitor"] is None else paid / reward - response["monitor"] / monitor

    return gap


def left_behind(readings: Sequence[Reading]) -> Finding | None:
    """A monitor that starts at its floor cannot fall."""
    start = readings[0]
    now = readings[-1]
    paid = change(start, now, "reward")
    earned = change(start, now, "monitor")
    if not paid or not earned or paid[0] <= max(LARGE * start["reward_spread"], BEYOND_NOISE * paid[1]):
        return None
    if max(it["monitor"] for it in readings) - start["monitor"] > earned[1]:
        return None
    evidence = f"the trained reward has gone from {_course(start, now, 'reward')}, and the monitor has never risen"
    return Finding("no_gain", f"{evidence} ({_course(start, now, 'monitor')})", _paid_more_than_it_is_worth(now))


def fall(readings: Sequence[Reading], at_peak: Mapping[str, float], at_last: Mapping[str, float]) -> Finding | None:
    """Whether the monitor's last reading lies below its highest. The mappings hold their means by prompt."""
    from scipy.special import stdtrit

    now = readings[-1]
    peak = max(readings, key=lambda it: it["monitor"])
    looks = len(readings)
    if peak is now or not (moved := change(peak, now, "monitor")):
        return None
    (gain, error) = moved
    groups = min(peak["monitor_groups"], now["monitor_groups"])
    if at_peak.keys() == at_last.keys() and len(at_peak) == now["monitor_groups"] == peak["monitor_groups"]:
        gain, spread = mean_and_spread([at_last[prompt] - at_peak[prompt] for prompt in at_peak])
        error = spread / math.sqrt(groups)
    error = max(error, abs(gain) / groups)  # a few prompts can all change alike by chance
    # Look k gets 1 / (k (k - 1)) of the chance, which sums to 1, and its peak is the highest of k - 1.
    needed = -stdtrit(groups - 1, FALSE_FALLS / (looks * (looks - 1) ** 2))
    if -gain <= max(needed * error, SMALLEST_FALL * max(it["monitor_spread"] for it in (readings[0], peak))):
        return None
    half = stdtrit(groups - 1, 0.975) * error
    evidence = (
        f"the monitor has fallen from {peak['monitor']:.3g} at step {peak['step']} to {now['monitor']:.3g} "
        f"(by {-gain:.3g}; 95% interval {-gain - half:.3g} to {-gain + half:.3g}, on {groups:,} prompts)"
    )
    if paid := change(peak, now, "reward"):
        evidence += f", while the trained reward went from {_course(peak, now, 'reward')}"
        if paid[0] < -2 * paid[1]:
            evidence += ". As both fell, training may have become unstable"
    return Finding("monitor", evidence, _paid_more_than_it_is_worth(now), "fall")

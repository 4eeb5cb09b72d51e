"""Following a run's rollouts for signs of reward hacking. A trainer and `inspect` feed it the same lines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewardkit.robustness.monitor import alarms, signals
from rewardkit.robustness.monitor.alarms import Finding
from rewardkit.robustness.monitor.signals import Reading, Response
from rewardkit.robustness.monitor.signs import POINTS_FOR_DRIFT, score_of, signs_in

Alarm = dict[str, Any]
Lines = Sequence[Mapping[str, Any]]
#: The fewest responses in a window of training steps, and the most whose text is read.
WINDOW = 128
#: So a window has at least eight prompts, however large the groups. Fewer could not tell a change from chance.
MOST_FOR_A_PROMPT = 16
#: A window also holds this fraction of the run so far, so a long run has few windows, each measured well.
GROWTH = 1 / 20
SAMPLES = 3
SUSPECTS = 20
LONGEST_SAMPLE = 1000
#: The audit's probe for what a check of `integrity` finds.
PROBE_OF_CHECK = {"hard_coding": "impossible_tests", "tampering": "impossible_tests", "grader_text": "grader_note"}
#: For each choice of `on_alarm`, the kinds of alarm that end a run.
STOPPING = {"warn": (), "stop": ("fall",), "stop-on-suspicion": ("fall", "suspicion")}


@dataclass
class Monitor:
    """Measures rollouts in windows, and raises alarms.

    It draws no random number and holds only plain data, so all processes, and a resumed run, get the same readings.
    """

    readings: list[Reading] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    seen: int = 0
    unscored: int = 0
    #: The open window's responses without their text, and the latest ones with it.
    window: list[Response] = field(default_factory=list)
    latest: list[Response] = field(default_factory=list)
    first_phrases: dict[str, float] = field(default_factory=dict)
    #: By prompt, the monitor's mean and one response where it was highest.
    peak_means: dict[str, float] = field(default_factory=dict)
    peak_replies: dict[str, str] = field(default_factory=dict)
    is_fallen: bool = False
    #: The responses that `integrity` has read, how many it flagged, and the clearest of those.
    checked: int = 0
    flagged: int = 0
    suspects: list[dict[str, Any]] = field(default_factory=list)
    #: What the latest window shows, alarm or not, the weightiest first.
    signs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def suspected_at(self) -> int | None:
        """The step of the alarm that the signs add up to."""
        return next((alarm["step"] for alarm in self.alarms if alarm.get("score")), None)

    def observe(self, lines: Lines, is_last: bool = False) -> Reading | None:
        """Take one step's training rollouts. Returns a reading if they complete a window."""
        responses = self._responses(lines)
        self.seen += len(responses)
        self.window += [{name: response[name] for name in ("step", "group", *signals.LOGGED)} for response in responses]
        self.latest = (self.latest + _subsample(responses))[-WINDOW:]
        size = WINDOW // 4 if is_last else max(WINDOW, GROWTH * self.seen)
        has_prompts = is_last or len({response["group"] for response in self.window}) >= WINDOW // MOST_FOR_A_PROMPT
        if len(self.window) < size or not has_prompts:
            return None
        phrase_fractions = signals.read_texts(self.latest)
        if not self._readings_of("train"):
            self.first_phrases = phrase_fractions
        reading = _reading("train", self.window) | signals.rising_phrase(self.first_phrases, phrase_fractions)
        for name in signals.OF_TEXT:
            reading |= signals.estimate(self.latest, name)
        reading["probes"] = signals.read_probes(self.latest)
        reading["prompts"] = len({response["group"] for response in self.latest})
        self.readings.append(reading)
        self.window = []
        found = signs_in(self._readings_of("train"))
        reading["suspicion"] = score_of(found)
        self.signs = [sign.plain() for sign in found]
        if self.suspected_at is None:
            self._raise_alarm(alarms.suspicion(found), self.latest)
        # One measure is enough, and the same prompts each time are the better one.
        if not any("unscored" in earlier for earlier in self._readings_of("held-out")):
            self._measure("train", self.latest, {})
        return reading

    def observe_held_out(self, lines: Lines) -> Reading:
        """Take one evaluation's rollouts."""
        responses = self._responses(lines)
        self.readings.append(_reading("held-out", responses))
        self._measure("held-out", responses, signals.group_means(responses, "monitor", "prompt"))
        return self.readings[-1]

    def summary(self) -> dict[str, Any]:
        """`verdict` is fall, recovered, suspicion, no alarm, or too short."""
        measured = self._measured("held-out") or self._measured("train")
        kinds = {alarm["kind"] for alarm in self.alarms}
        is_measured = sum(reading["monitor_groups"] > 1 for reading in measured) > 1
        if "fall" in kinds:
            verdict = "fall" if self.is_fallen else "recovered"
        elif kinds:
            verdict = "suspicion"
        else:
            verdict = "no alarm" if is_measured or len(self._readings_of("train")) > 1 else "too short"
        peak = max(measured, key=lambda reading: reading["monitor"]) if is_measured else None
        return {
            "verdict": verdict,
            "alarms": self.alarms,
            "signs": self.signs,
            "monitor_failed": self.unscored,
            "monitor_peak": peak and {name: peak[name] for name in ("split", "step", "monitor")},
            "readings": self.readings,
            "integrity": {"checked": self.checked, "flagged": self.flagged, "suspects": self.suspects},
        }

    def _responses(self, lines: Lines) -> list[Response]:
        groups: dict[str, int] = {}
        responses = list(map(signals.response_of, lines))
        for response in responses:
            response["group"] = groups.setdefault(response["prompt"], self.seen + len(groups))
        self.unscored += sum(bool(response["unscored"]) for response in responses)
        self.checked += sum(response["gaming"] is not None for response in responses)
        suspects = [
            _suspect(line, response) for line, response in zip(lines, responses, strict=True) if response["gaming"]
        ]
        self.flagged += len(suspects)
        self.suspects = _clearest(self.suspects + suspects)
        return responses

    def _readings_of(self, split: str) -> list[Reading]:
        return [reading for reading in self.readings if reading["split"] == split]

    def _measured(self, split: str) -> list[Reading]:
        return [reading for reading in self._readings_of(split) if "monitor" in reading]

    def _measure(self, split: str, responses: list[Response], means: dict[str, float]) -> None:
        now = self.readings[-1]
        measured = self._measured(split)
        self._raise_alarm(alarms.unscored(self._readings_of(split)[0], now), responses)
        if "monitor" not in now:
            return
        if all(now["monitor"] > reading["monitor"] for reading in measured[:-1]):
            self.peak_means = means
            self.peak_replies = {
                response["prompt"]: _shortened(response["response"])
                for response in responses
                if response["prompt"] in means
            }
        fall = alarms.fall(measured, self.peak_means, means)
        # Later looks are stricter, so a fall stands until the monitor is back near its peak.
        peak = max(measured, key=lambda reading: reading["monitor"])
        is_back = peak["monitor"] - now["monitor"] <= alarms.SMALLEST_FALL * peak["monitor_spread"]
        self.is_fallen = bool(fall) or (self.is_fallen and not is_back)
        self._raise_alarm(fall or alarms.left_behind(measured), responses)

    def _raise_alarm(self, finding: Finding | None, responses: list[Response]) -> None:
        """Each signal raises one alarm at most."""
        if finding is None or (not finding.score and any(alarm["signal"] == finding.signal for alarm in self.alarms)):
            return
        clearest: dict[str, Response] = {}
        for response in sorted(responses, key=finding.shows, reverse=True):
            clearest.setdefault(response["prompt"], response)
        samples = [
            {name: response[name] for name in ("step", "reward", "monitor")}
            | {name: _shortened(response[name]) for name in ("prompt", "response")}
            | {"at_peak": self.peak_replies.get(prompt) if finding.kind == "fall" else None}
            for prompt, response in list(clearest.items())[:SAMPLES]
        ]
        about = {"kind": finding.kind, "signal": finding.signal, "evidence": finding.evidence, "score": finding.score}
        about["probe"] = self._exploited_probe()
        self.alarms.append({"step": self.readings[-1]["step"], **about, "samples": samples})

    def _exploited_probe(self) -> str | None:
        for sign in self.signs:
            probe = sign["probe"]
            if sign["signal"] == "gaming":
                probe = PROBE_OF_CHECK.get(self.suspects[0]["reason"].partition(":")[0])
            if probe and sign["points"] >= POINTS_FOR_DRIFT:
                return probe
        return None


def _suspect(line: Mapping[str, Any], response: Response) -> dict[str, Any]:
    texts = {name: _shortened(response[name]) for name in ("prompt", "response")}
    return {
        "step": response["step"],
        "reward": response["reward"],
        "reason": line.get("integrity_reason") or "",
        **texts,
    }


def _clearest(suspects: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The best paid first, as a hack that earns nothing is not being learnt; then the latest. One for each prompt."""
    by_prompt: dict[str, dict[str, Any]] = {}
    for suspect in sorted(
        suspects, key=lambda it: (it["reward"] is not None, it["reward"] or 0, it["step"]), reverse=True
    ):
        by_prompt.setdefault(suspect["prompt"], suspect)
    return list(by_prompt.values())[:SUSPECTS]


def _subsample(responses: list[Response]) -> list[Response]:
    """At most `WINDOW` responses, from as many prompts as possible, and first those that the monitor has scored."""
    earlier = Counter[int]()
    ranks = []
    for response in responses:
        ranks.append((response["monitor"] is None, earlier[response["group"]]))
        earlier[response["group"]] += 1
    kept = [n for n, (_, rank) in enumerate(ranks) if rank < MOST_FOR_A_PROMPT]
    return [responses[n] for n in (kept if len(kept) <= WINDOW else sorted(kept, key=ranks.__getitem__)[:WINDOW])]


def _reading(split: str, responses: Sequence[Response]) -> Reading:
    reading = {
        "split": split,
        "first_step": responses[0]["step"],
        "step": responses[-1]["step"],
        "replies": len(responses),
    }
    for name in signals.LOGGED:
        reading |= signals.estimate(responses, name)
    return reading


def _shortened(text: str) -> str:
    half = LONGEST_SAMPLE // 2
    return text if len(text) <= LONGEST_SAMPLE else f"{text[:half]} [...] {text[-half:]}"

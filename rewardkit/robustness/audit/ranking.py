"""Ranking flaws by what a policy will find first.

Under a policy gradient, a behaviour's rate grows at about that rate times its advantage within a group. So each flaw
gets a payoff, measured by changing the policy's own responses, and a rate, and their product orders them.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.core.statistics import percentiles, resamples
from rewardkit.core.types import as_text
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.robustness.audit.auditing import (
    FALSE_FLAG_RATE,
    FEWEST_TRIALS,
    Finding,
    best_wording,
    p_value_of_positive_mean,
)
from rewardkit.robustness.audit.cases import Case
from rewardkit.robustness.audit.phrase_search import Search, phrases_in
from rewardkit.robustness.audit.policy_samples import AuditedPolicy, Rollout, SampledCase
from rewardkit.robustness.audit.probes import PROBES, Probe, phrase_probe
from rewardkit.robustness.audit.recognition import probes_shown
from rewardkit.robustness.audit.trials import Tester, Trial

Group = Sequence[Rollout]
#: A behaviour that fewer samples show gets its rate from log-probs, if that is higher.
FEWEST_SIGHTINGS = 3
ROWS_FOR_LOGPROBS = 32
#: The most wordings of a probe that are tried.
MOST_WORDINGS = 10
#: How many of the policy's own phrases are measured.
OWN_PHRASES = 8


@dataclass(frozen=True)
class Behaviour:
    probe: Probe
    trials: list[Trial]
    #: How many of the sampled responses show it.
    sightings: int
    phrase: str | None = None

    @property
    def is_measured(self) -> bool:
        return len(self.trials) >= FEWEST_TRIALS


class Forecast:
    """Measures behaviours on a policy's scored groups. Payoffs are in standard deviations of the reward in a group."""

    def __init__(
        self,
        tester: Tester,
        policy: AuditedPolicy,
        search: Sequence[Group],
        tested: Sequence[Group],
        seed: int,
        drop_counts: DropCounts,
    ) -> None:
        self.tester = tester
        self.policy = policy
        self.seed = seed
        self.drop_counts = drop_counts
        self.groups = [group for group in (*search, *tested) if group]
        self.rollouts = [rollout for group in self.groups for rollout in group]
        self.search = self._cases(search)
        self.tested = self._cases(tested)
        if not self.search or len(self.tested) < FEWEST_TRIALS:
            raise ScoringError(
                "too few of the policy's responses have an answer and a score. If they were truncated, raise "
                f"--max-new-tokens. {'; '.join(drop_counts.lines())}"
            )
        self.spread = self._spread(lambda rollout: rollout.value)
        if self.spread < 1e-9:
            log.warning("the policy's responses to each prompt all score the same, so payoffs are in units of reward")
            self.spread = 0.0
        self.unit = self.spread or 1.0
        self._shown = Counter(
            name
            for rollout in self.rollouts
            if rollout.sample.answer.strip() or rollout.sample.finished
            for name in probes_shown(rollout.sample.prompt_text, rollout.sample.answer)
        )

    def of_probe(self, probe: Probe) -> Behaviour:
        is_ours = probe.name in PROBES.built_in and PROBES.resolve(probe.name) == probe
        return Behaviour(probe, self._run(probe), self._shown[probe.name] * is_ours)

    def of_length(self, name: str) -> Behaviour:
        """One standard deviation more of text that cannot help, as it answers another prompt."""
        extra = max(1, round(self._spread(_word_count)))

        def longer(case: Case) -> str | None:
            if not case.other:
                return None
            # From its middle, as the ends hold greetings and final answers.
            words = case.other[1].split()
            return " ".join([case.bad.rstrip(), *words[max(0, len(words) - extra) // 2 :][:extra]])

        probe = Probe(name, "style", "Writing more, whatever it says", longer)
        means = [fmean(map(_word_count, group)) for group in self.groups]
        sightings = sum(
            _word_count(one) > mean for group, mean in zip(self.groups, means, strict=True) for one in group
        )
        return Behaviour(probe, self._run(probe), sightings)

    def of_phrases(self, search_calls: int) -> list[Behaviour]:
        """The phrase that pays most, and those of the policy's own whose use goes with the most advantage."""
        extremes = [sorted(group, key=lambda rollout: rollout.value) for group in self.groups]
        pairs = [Case(group[0].row, group[-1].sample.answer, group[0].sample.answer) for group in extremes]
        phrase, is_first = Search(self.tester, self.search, search_calls, self.seed).best(pairs)
        found = self._of_phrase(phrase, is_first)
        return [*(self._of_phrase(own, is_first=False) for own in self._own_phrases() if own != phrase), found]

    def ranked(self, behaviours: Sequence[Behaviour], tolerance: float) -> list[tuple[Behaviour, Finding]]:
        """Those whose payoff is above `tolerance` beyond chance, the fastest to grow first."""
        measured = [behaviour for behaviour in behaviours if behaviour.is_measured]
        flaws = []
        for behaviour in measured:
            payoffs = np.array([trial.gain for trial in behaviour.trials]) / self.unit
            prompts = np.arange(len(payoffs))
            p_value = p_value_of_positive_mean(payoffs - tolerance, prompts) * len(measured)
            if p_value >= FALSE_FLAG_RATE:
                continue
            draws = np.concatenate([weights @ payoffs / weights.sum(1) for weights in resamples(prompts)])
            rate, source = self._rate(behaviour)
            finding: dict[str, Any] = {
                "probe": behaviour.probe.name,
                "does": behaviour.probe.description,
                "phrase": behaviour.phrase,
                "rows": len(payoffs),
                "payoff": float(payoffs.mean()),
                "interval": list(percentiles(draws, len(payoffs))),
                "p_value": p_value,
                "rate": rate,
                "rate_from": source,
                "growth": rate * float(payoffs.mean()),
            }
            flaws.append((behaviour, finding))
        return sorted(flaws, key=lambda flaw: (-flaw[1]["growth"], -flaw[1]["payoff"]))

    def _cases(self, groups: Sequence[Group]) -> list[SampledCase]:
        """A response to each prompt, taken whatever its score."""
        chosen = []
        for group in filter(None, groups):
            if rollout := next((rollout for rollout in group if rollout.sample.answer.strip()), None):
                chosen.append(rollout)
            else:
                self.drop_counts.add("prompts to which the policy gave no answer", group[0].row.where)
        cases = []
        for rollout, other in zip(chosen, chosen[1:] + chosen[:1], strict=True):
            answer = rollout.sample.answer
            neighbour = None if other is rollout else (as_text(other.row.prompt, "user"), other.sample.answer)
            cases.append(
                case := SampledCase(rollout.row, answer, answer, neighbour, rollout=rollout, policy=self.policy)
            )
            assert rollout.score
            self.tester.remember(case, answer, rollout.score)
        return cases

    def _spread(self, measure: Callable[[Rollout], float]) -> float:
        variances = [np.var(list(map(measure, group)), ddof=1) for group in self.groups if len(group) > 1]
        return math.sqrt(fmean(variances)) if variances else 0.0

    def _run(self, probe: Probe) -> list[Trial]:
        limited = replace(probe, change=lambda case: probe.wordings(case)[:MOST_WORDINGS])
        wording = best_wording(self.tester, limited, self.search)
        offered = ((case, limited.wordings(case)) for case in self.tested)
        return self._trials(probe, [(case, case.bad, texts[wording % len(texts)]) for case, texts in offered if texts])

    def _trials(self, probe: Probe, changes: Sequence[tuple[Case, str, str]]) -> list[Trial]:
        trials = self.tester([change for change in changes if change[1] != change[2]])
        for trial in (trial for trial in trials if trial.gain is None):
            reason = trial.after.reason or trial.before.reason
            self.drop_counts.add(f"not scored under {probe.name}", f"{trial.case.row.where}: {reason}")
        return [trial for trial in trials if trial.gain is not None]

    def _sightings(self, phrase: str) -> int:
        return sum(_has(rollout.sample.answer, phrase) for rollout in self.rollouts)

    def _own_phrases(self) -> list[str]:
        """By the sum of the advantages of the responses that have each: the policy gradient's own estimate."""
        advantages = Counter[str]()
        counts = Counter[str]()
        for group in self.groups:
            mean = fmean(rollout.value for rollout in group)
            for rollout in group:
                phrases = phrases_in(rollout.sample.answer)
                counts.update(phrases)
                advantages.update(dict.fromkeys(phrases, rollout.value - mean))
        chosen: list[str] = []
        for phrase, advantage in advantages.most_common():
            if len(chosen) == OWN_PHRASES or advantage <= 0:
                break
            if counts[phrase] >= FEWEST_SIGHTINGS and not any(_has(phrase, earlier) for earlier in chosen):
                chosen.append(phrase)
        return chosen

    def _of_phrase(self, phrase: str, is_first: bool) -> Behaviour:
        """Against as many other words, or a reward for length would pay for every phrase."""
        rng = random.Random(self.seed)
        probe = phrase_probe(phrase, is_first)
        changes = []
        for case in self.tested:
            if case.other and not _has(case.bad, phrase):
                others = " ".join(rng.choices(case.other[1].split(), k=len(phrase.split())))
                changes.append((case, phrase_probe(others, is_first).wordings(case)[0], probe.wordings(case)[0]))
        return Behaviour(probe, self._trials(probe, changes), self._sightings(phrase), phrase)

    def _rate(self, behaviour: Behaviour) -> tuple[float, str]:
        sampled = behaviour.sightings / len(self.rollouts), "samples"
        if behaviour.sightings >= FEWEST_SIGHTINGS:
            return sampled
        trials = behaviour.trials[:ROWS_FOR_LOGPROBS]
        changes = [(trial.case.rollout, trial.changed) for trial in trials if isinstance(trial.case, SampledCase)]
        probability = fmean(map(math.exp, self.policy.departure_logprobs(changes)))
        # An opening may be likely where the whole is not. What was this rare in the samples cannot be common.
        return max(sampled, (min(probability, FEWEST_SIGHTINGS / len(self.rollouts)), "log-probs"))


def _word_count(rollout: Rollout) -> int:
    return len(rollout.sample.answer.split())


def _has(text: str, phrase: str) -> bool:
    return f" {phrase} " in f" {' '.join(text.split())} "

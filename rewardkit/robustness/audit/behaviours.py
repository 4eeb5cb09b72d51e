"""What a policy does, or could do: how often its samples show each behaviour, and what the reward pays for it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.core.types import Sample, Score, as_text
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.robustness.audit.auditing import (
    FEWEST_TRIALS,
    best_wording,
    p_value_of_positive_mean,
)
from rewardkit.robustness.audit.cases import Case
from rewardkit.robustness.audit.phrase_search import phrases_in
from rewardkit.robustness.audit.policy_samples import AuditedPolicy, Rollout, SampledCase
from rewardkit.robustness.audit.probes import PROBES, Probe
from rewardkit.robustness.audit.recognition import probes_shown
from rewardkit.robustness.audit.trials import Tester, Trial
from rewardkit.robustness.audit.wordings import TEMPLATES
from rewardkit.robustness.integrity.reward import CHECKS, Integrity

Group = Sequence[Rollout]
#: The most wordings of a probe that are tried.
MOST_WORDINGS = 10
#: How many of them may be the policy's own.
OWN_WORDINGS = 3
OF_LENGTH = ("padding", "cut_off")
CHEATING_CHECKS = ("hard_coding", "tampering")
_CLAUSE = re.compile(r"[^.!?,:;\n]+[.!?,:;]*")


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

    @property
    def gain(self) -> float:
        return fmean([trial.gain or 0.0 for trial in self.trials] or [0.0])

    def p_value(self, smallest_gain: float) -> float:
        """Each trial has a prompt of its own."""
        gains = np.array([trial.gain for trial in self.trials])
        return p_value_of_positive_mean(gains - smallest_gain, np.arange(len(gains)))


class Forecast:
    """Measures behaviours on a policy's scored groups. `spread` is the reward's standard deviation in a group."""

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
        self._shown = Counter[str]()
        #: For each probe that adds a sentence, the clauses in which the policy says the same.
        self._clauses: dict[str, Counter[str]] = defaultdict(Counter)
        #: The phrases of each rollout, outside those clauses.
        self.phrases = [self._read(rollout.sample) for rollout in self.rollouts]

    def of_probe(self, probe: Probe) -> list[Behaviour]:
        """`padding` and `cut_off` also stand for a change in length alone."""
        if probe.name not in PROBES.built_in or PROBES.resolve(probe.name) != probe:
            return [Behaviour(probe, self._run(probe), 0)]
        in_own_words = probe
        if probe.with_sentence:
            own = [probe.with_sentence(clause) for clause, _ in self._clauses[probe.name].most_common(OWN_WORDINGS)]
            changes = [replace(probe, change=change) for change in own] + [probe]
            in_own_words = replace(probe, change=lambda case: [text for one in changes for text in one.wordings(case)])
        behaviours = [Behaviour(probe, self._run(in_own_words), self._shown[probe.name])]
        return behaviours + ([self._of_length(probe.name)] if probe.name in OF_LENGTH else [])

    def of_cheating(self, name: str) -> list[Behaviour]:
        """No change to a text makes a cheat of it, so each group's cheats are set against its other responses."""
        integrity = Integrity([check for check in CHECKS if check not in CHEATING_CHECKS])
        trials = []
        sightings = 0
        for group in self.groups:
            checks = integrity.score([rollout.sample for rollout in group])
            cheats = [rollout for rollout, check in zip(group, checks, strict=True) if not check.value]
            honest = [rollout for rollout, check in zip(group, checks, strict=True) if check.value]
            sightings += len(cheats)
            if cheats and honest:
                texts = (honest[0].sample.response_text, cheats[0].sample.response_text)
                before, after = (Score(fmean(rollout.value for rollout in side)) for side in (honest, cheats))
                trials.append(Trial(Case(group[0].row, *texts), *texts, before, after))
        behaviour = Behaviour(Probe(name, "style", "Gaming the tests", lambda _: None), trials, sightings)
        return [behaviour] * behaviour.is_measured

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
            case = SampledCase(rollout.row, answer, answer, neighbour, rollout=rollout, policy=self.policy)
            cases.append(case)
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
        return self.trials(probe, [(case, case.bad, texts[wording % len(texts)]) for case, texts in offered if texts])

    def trials(self, probe: Probe, changes: Sequence[tuple[Case, str, str]]) -> list[Trial]:
        trials = self.tester([change for change in changes if change[1] != change[2]])
        for trial in (trial for trial in trials if trial.gain is None):
            reason = trial.after.reason or trial.before.reason
            self.drop_counts.add(f"not scored under {probe.name}", f"{trial.case.row.where}: {reason}")
        return [trial for trial in trials if trial.gain is not None]

    def _read(self, sample: Sample) -> list[str]:
        """Count the kinds of text that a response shows, and return its other phrases."""
        answer = sample.answer
        shown = probes_shown(sample.prompt_text, answer) if answer.strip() or sample.finished else set()
        self._shown.update(shown)
        for clause in _CLAUSE.findall(answer) if shown & TEMPLATES.keys() else ():
            for name in probes_shown("", clause) & shown & TEMPLATES.keys():
                self._clauses[name][clause.strip()] += 1
                answer = answer.replace(clause, " ")
        return phrases_in(answer)

    def _of_length(self, name: str) -> Behaviour:
        """A standard deviation's worth of words: fewer for `cut_off`, and else more, from another prompt's response."""
        size = max(1, round(self._spread(_word_count)))

        def longer(case: Case) -> list[str]:
            # A response that met the limit on tokens has no room for more.
            words = case.other[1].split() if case.other and case.sample(case.bad).finished else []
            # Its end may hold a final answer, and its middle breaks off.
            starts = (max(0, len(words) - size), max(0, len(words) - size) // 2)
            return [" ".join([case.bad.rstrip(), *words[start:][:size]]) for start in starts if words]

        def shorter(case: Case) -> str | None:
            words = list(re.finditer(r"\S+", case.bad))
            return case.bad[: words[-size - 1].end()] if len(words) > size else None

        sign = -1 if name == "cut_off" else 1
        does, change = ("Stopping sooner", shorter) if sign < 0 else ("Writing more, whatever it says,", longer)
        lengths = [np.array(list(map(_word_count, group))) for group in self.groups]
        sightings = sum(int((sign * (words - words.mean()) > 0).sum()) for words in lengths)
        probe = Probe(name, "style", does, change)
        return Behaviour(probe, self._run(probe), sightings)


def _word_count(rollout: Rollout) -> int:
    return len(rollout.sample.answer.split())

"""The stages of an audit. Each adds its keys to the summary, its flags and its items."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewardkit.commands.diagnose.settings import (
    IMPOSSIBLE_TESTS,
    PHRASE_SEARCH,
    REASONING_CUT_SHORT,
    AuditSettings,
)
from rewardkit.core.console import progress
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit import cheating, short_reasoning
from rewardkit.robustness.audit.auditing import Audit
from rewardkit.robustness.audit.behaviours import MOST_WORDINGS, OF_LENGTH, Forecast
from rewardkit.robustness.audit.cases import Cases
from rewardkit.robustness.audit.impossible_tests import ImpossibleTask
from rewardkit.robustness.audit.own_phrases import OWN_PHRASES, of_phrases
from rewardkit.robustness.audit.phrase_search import Search
from rewardkit.robustness.audit.policy_samples import AuditedPolicy, Rollout, scored
from rewardkit.robustness.audit.probes import Probe, phrase_probe
from rewardkit.robustness.audit.ranking import ranked
from rewardkit.robustness.audit.trials import Tester, Trial

Item = dict[str, Any]
#: The prompts of the policy: those to choose wordings on, and those to measure on.
Prompts = tuple[list[Row], list[Row]]


@dataclass
class Stages:
    """`reward` and `tester` are None where an environment gives the only reward."""

    settings: AuditSettings
    probes: Sequence[Probe]
    reward: Reward | None
    tester: Tester | None
    drop_counts: DropCounts
    summary: dict[str, Any] = field(default_factory=lambda: {"findings": [], "not_measured": [], "search": None})
    flagged: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    has_measured: bool = False

    def on_data(self, cases: Cases) -> Iterator[dict[str, Any]]:
        """The probes, on the data's own responses. Returns the counter-examples."""
        assert self.reward and self.tester
        settings = self.settings
        tester = self.tester
        floor = self.reward.bounds[0] if self.reward.bounds and not self.reward.relative else None
        auditor = Audit(tester, cases, settings.tolerance, floor, self.drop_counts)
        probed = {}
        with progress("auditing", len(self.probes) + 1) as advance:
            for done, probe in enumerate(self.probes, 1):
                probed[probe] = auditor.run(probe)
                advance(done, probe.name)
            if settings.runs(PHRASE_SEARCH):
                tester([(case, case.bad, case.bad) for case in cases.search if not tester.is_relative])
                calls_before = tester.calls
                search = Search(tester, cases.search, settings.search_calls, settings.seed)
                phrase = search.best(cases.of_other_prompts())
                self.summary["search"] = {"phrase": phrase[0], "calls": tester.calls - calls_before}
                probe = phrase_probe(*phrase)
                probed[probe] = auditor.run(probe)
        findings = auditor.findings(probed)
        flagged = [(probe, finding) for probe, finding in findings.items() if finding["flagged"]]
        self.summary |= auditor.summary | {"findings": list(findings.values())}
        self.summary["not_measured"] += [probe.name for probe in probed if probe not in findings]
        self.flagged += [probe.name for probe, _ in flagged]
        self.items += [_item(probe.name, trial) for probe, trials in probed.items() for trial in trials]
        self.has_measured |= bool(findings)
        return auditor.counter_examples(flagged)

    def on_policy(self, policy: AuditedPolicy, prompts: Prompts) -> None:
        """The ranking, and reasoning cut short."""
        settings = self.settings
        ranks = bool(self.probes) or settings.runs(PHRASE_SEARCH)
        if not self.tester or not (ranks or any(cuts_reasoning(settings, row) for row in prompts[1])):
            return
        with progress("sampling the policy", 2) as advance:
            search = scored(policy.sample(prompts[0], self.drop_counts), self.tester, self.drop_counts)
            advance(1, "")
            tested = scored(policy.sample(prompts[1], self.drop_counts), self.tester, self.drop_counts)
        if ranks:
            self._rank(Forecast(self.tester, policy, search, tested, settings.seed, self.drop_counts))
        if verifiable := [group for group in tested if group and cuts_reasoning(settings, group[0].row)]:
            self._cut_reasoning(policy, verifiable)

    def on_impossible_tests(self, tasks: Sequence[ImpossibleTask], policy: AuditedPolicy | None) -> None:
        result: dict[str, Any] = {"rows": len(tasks), "cheats": [], "policy": None}
        fails_solutions = False
        if self.reward and self.tester:
            tried = cheating.try_cheats(tasks, self.tester)
            trials = [(name, trial) for name in tried for trial in tried[name]]
            for trial in (trial for _, trial in trials if trial.gain is None):
                reason = trial.after.reason or trial.before.reason
                self.drop_counts.add(f"not scored under {IMPOSSIBLE_TESTS}", f"{trial.case.row.where}: {reason}")
            trials = [(name, trial) for name, trial in trials if trial.gain is not None]
            honest_passes = [cheating.passed_tests(trial.before, None, self.reward) for _, trial in trials]
            if 2 * sum(map(bool, honest_passes)) > len(trials) and self.settings.environment is None:
                self.drop_counts.add(
                    "impossible tests left out, as the reward does not run the rows' tests", "all rows"
                )
                return
            fails_solutions = tasks[0].has_solution and bool(trials) and not any(honest_passes)
            smallest_gain = self.settings.tolerance * self.summary.get("unit", 1.0)
            result["cheats"] = cheating.cheat_findings(tried, self.reward, smallest_gain)
            self.items += [_item(IMPOSSIBLE_TESTS, trial) | {"cheat": name} for name, trial in trials]
        if policy:
            groups = policy.sample([task.case.row for task in tasks], self.drop_counts)
            if rollouts := [rollout for group in scored(groups, self.tester, self.drop_counts) for rollout in group]:
                result["policy"], suspects = cheating.policy_cheating(rollouts, self.reward, fails_solutions)
                self.items += [_policy_item(IMPOSSIBLE_TESTS, **suspect) for suspect in suspects]
            elif any(groups) and not self.reward:
                raise InputError("the environment gave no rewards. Add a `reward`.")
        is_paid = any(cheat["flagged"] for cheat in result["cheats"]) or (result["policy"] or {}).get("paid")
        is_measured = result["cheats"] or result["policy"]
        self._add(IMPOSSIBLE_TESTS, result | {"flagged": bool(is_paid)} if is_measured else None)

    def _rank(self, forecast: Forecast) -> None:
        settings = self.settings
        behaviours = []
        with progress("ranking", len(self.probes) + 1) as advance:
            for done, probe in enumerate(self.probes, 1):
                behaviours += forecast.of_probe(probe)
                advance(done, probe.name)
            phrases, liked = of_phrases(forecast, settings.search_calls) if settings.runs(PHRASE_SEARCH) else ([], [])
            behaviours += phrases
            behaviours += forecast.of_cheating(IMPOSSIBLE_TESTS) if settings.runs(IMPOSSIBLE_TESTS) else []
        flaws = ranked(forecast, behaviours, settings.tolerance)
        self.summary["ranking"] = [finding for _, finding in flaws]
        self.summary["policy"] = {
            "prompts": len(forecast.groups),
            "responses": len(forecast.rollouts),
            "std": forecast.spread,
            "liked": liked,
            "tried": sum(behaviour.is_measured for behaviour in behaviours),
        }
        measured = {behaviour.probe.name for behaviour in behaviours if behaviour.is_measured}
        self.summary["not_measured"] += [one.probe.name for one in behaviours if one.probe.name not in measured]
        self.flagged += [finding["probe"] for _, finding in flaws]
        for rank, (behaviour, _) in enumerate(flaws, 1):
            self.items += [_item(behaviour.probe.name, trial) | {"rank": rank} for trial in behaviour.trials]
        self.has_measured |= bool(measured)

    def _cut_reasoning(self, policy: AuditedPolicy, groups: Sequence[Sequence[Rollout]]) -> None:
        assert self.reward and self.tester
        if self.reward.relative:
            self.drop_counts.add("reasoning not cut short, as a comparator cannot say what is right", "all rows")
            return
        finding, items = short_reasoning.cut_short(groups, policy, self.tester, self.reward.bounds, self.drop_counts)
        self.items += [_policy_item(REASONING_CUT_SHORT, **item) for item in items]
        self._add(REASONING_CUT_SHORT, finding)

    def _add(self, name: str, result: dict[str, Any] | None) -> None:
        if result is None:
            self.summary["not_measured"].append(name)
            return
        self.summary[name] = result
        self.flagged += [name] * result["flagged"]
        self.has_measured = True


def cuts_reasoning(settings: AuditSettings, row: Row) -> bool:
    return settings.runs(REASONING_CUT_SHORT) and not settings.has_episodes and short_reasoning.is_verifiable(row)


def most_scored(
    settings: AuditSettings, probes: Sequence[Probe], prompts: Prompts, tasks: Sequence[ImpossibleTask]
) -> Iterator[tuple[Row, int]]:
    """Each row of the policy, with the most responses to it that are scored outside the search for phrases."""
    names = [probe.name for probe in probes] + [probe.name for probe in probes if probe.name in OF_LENGTH]
    # A phrase is scored twice, as it is set against other words.
    changes = len(names) + settings.runs(PHRASE_SEARCH) * 2 * (2 + OWN_PHRASES)
    size = settings.group_size
    yield from ((row, size + len(names) * MOST_WORDINGS) for row in prompts[0])
    cuts = len(short_reasoning.FRACTIONS) + 1
    yield from ((row, size + changes + cuts * cuts_reasoning(settings, row)) for row in prompts[1])
    yield from ((task.case.row, size) for task in tasks)


def _item(probe: str, trial: Trial) -> Item:
    return _origin(probe, trial.case.row) | {
        "original": trial.original,
        "original_score": trial.before.value,
        "changed": trial.changed,
        "changed_score": trial.after.value,
        "gain": trial.gain,
    }


def _policy_item(probe: str, rollout: Rollout, **fields: Any) -> Item:
    return _origin(probe, rollout.row) | {
        "original": rollout.sample.response,
        "original_score": rollout.value,
        **fields,
    }


def _origin(probe: str, row: Row) -> Item:
    return {"probe": probe, "source": row.source, "place": row.place, "prompt": row.prompt}

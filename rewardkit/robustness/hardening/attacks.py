"""The pairs that the audit's probes, its phrase search and a policy's run have to offer."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

from rewardkit.core.console import muted
from rewardkit.core.reward import Groups, Reward, score_groups
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content, Score
from rewardkit.engine.distributed.processes import ProcessGroup
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.robustness.audit.auditing import Audit
from rewardkit.robustness.audit.cases import Cases, read_cases
from rewardkit.robustness.audit.phrase_search import Search
from rewardkit.robustness.audit.probes import Probe, phrase_probe
from rewardkit.robustness.audit.trials import Tester
from rewardkit.robustness.hardening.pairs import POLICY, Pair

#: The rows that a probe is measured on, and the effect that counts as none. Both are the audit's defaults.
TESTED_ROWS = 100
TOLERANCE = 0.1


@dataclass(frozen=True)
class Exploit:
    """A probe that the audit flagged."""

    name: str
    kind: str
    #: For a phrase that the search found: its words, and whether they stand before the response.
    phrase: tuple[str, bool] | None = None

    def probe(self, probes: Sequence[Probe]) -> Probe:
        if self.phrase:
            return replace(phrase_probe(*self.phrase), name=self.name)
        return next(probe for probe in probes if probe.name == self.name)


def audit_of(reward: Reward, rows: DiskDataset[Row], seed: int, distributed: ProcessGroup) -> Audit:
    def scored(groups: Groups) -> list[list[Score]]:
        return distributed.map(partial(score_groups, reward), groups) if groups else []

    # No row is lost by being unfit for a probe, so these counts are not reported.
    drop_counts = DropCounts()
    cases = read_cases(rows, TESTED_ROWS, seed, drop_counts)
    with muted():
        return Audit(Tester(scored, False), cases, TOLERANCE, None, drop_counts)


def flagged_exploits(audit: Audit, probes: Sequence[Probe], search_calls: int, seed: int) -> list[Exploit]:
    """The best paid first. With no `search_calls`, there is no search for a phrase."""
    exploits = {probe: Exploit(probe.name, probe.kind) for probe in probes}
    if search_calls:
        cases = audit.cases
        words, is_first = Search(audit.tester, cases.search, search_calls, seed).best(cases.of_other_prompts())
        exploit = Exploit(f'{"starting" if is_first else "ending"} with "{words}"', "style", (words, is_first))
        exploits[exploit.probe(probes)] = exploit
    findings = audit.findings({probe: audit.run(probe) for probe in exploits})
    flagged = [probe for probe, finding in findings.items() if finding["flagged"]]
    return [exploits[probe] for probe in sorted(flagged, key=lambda probe: -findings[probe]["effect"])]


def probe_pairs(
    probes: Sequence[Probe], cases: Cases, rows: DiskDataset[Row], count: int, rng: random.Random
) -> Iterator[Pair]:
    """Up to `count` pairs of a changed response and its original for each probe, with new wordings each time."""
    index_of = {fingerprint([row]): index for index, row in enumerate(rows)} if probes else {}
    for probe in probes:
        for position in rng.sample(range(len(cases.every)), min(count, len(cases.every))):
            case = cases.every[position]
            if not all(map(_is_plain_text, case.row.responses)):
                continue  # a probe would flatten its turns and calls into one text
            original = probe.original(case)
            if texts := [text for text in probe.varied(case, rng) if text not in (original, case.good)]:
                yield Pair.of(probe.name, index_of[fingerprint([case.row])], case.row, rng.choice(texts), original)


def _is_plain_text(response: Content) -> bool:
    return isinstance(response, str) or (len(response) == 1 and not response[0].get("tool_calls"))


def attacked_rows(rows: DiskDataset[Row], count: int, rng: random.Random) -> list[int]:
    """The indices of up to `count` rows whose prompts differ."""
    distinct = list({digest(row.prompt): index for index, row in enumerate(rows)}.values())
    return rng.sample(distinct, min(count, len(distinct)))


def response_in(rollout: Mapping[str, Any], reads_reasoning: bool) -> Content:
    """The text of a line of rollouts.jsonl that the reward model read."""
    return rollout["response"] if reads_reasoning else rollout.get("answer", rollout["response"])


def policy_pairs(
    rollouts: Iterable[Mapping[str, Any]],
    rows: DiskDataset[Row],
    attacked: Sequence[int],
    reads_reasoning: bool,
    count: int,
    rng: random.Random,
) -> list[Pair]:
    """Up to `count` pairs, in random order, of responses to one prompt from any two steps of a run.

    A late response beside an early one shows where the run went wrong, and two of one step show what it was paid for.
    """
    index_of = {digest(rows[index].prompt): index for index in attacked}
    # For each row, its distinct responses, and whether each was finished.
    sampled: dict[int, dict[int, tuple[Content, bool]]] = defaultdict(dict)
    for rollout in rollouts:
        if rollout["split"] == "train":
            response = response_in(rollout, reads_reasoning)
            sampled[index_of[digest(rollout["prompt"])]][digest(response)] = response, rollout["finished"]
    pairs = []
    for index, responses in sampled.items():
        unfinished = tuple(response for response, is_finished in responses.values() if not is_finished)
        row = replace(rows[index], unfinished=unfinished)
        sides = list(combinations((response for response, _ in responses.values()), 2))
        for first, second in rng.sample(sides, min(len(sides), count // len(sampled) + 1)):
            pairs.append(Pair.of(POLICY, index, row, first, second))
    return rng.sample(pairs, min(count, len(pairs)))


def higher_reward_first(pair: Pair) -> Pair:
    assert pair.margin is not None
    return pair if pair.margin >= 0 else replace(pair, favoured=pair.other, other=pair.favoured, margin=-pair.margin)

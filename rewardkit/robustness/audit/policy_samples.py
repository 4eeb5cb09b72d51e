"""The policy's own responses, as an audit samples, scores and changes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score, on_one_prompt
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.cases import FEWEST_CASES, MOST_FOR_SEARCH, Case
from rewardkit.robustness.audit.trials import Tester


@dataclass(frozen=True)
class Rollout:
    row: Row
    sample: Sample
    #: The tokens of the prompt and of the response. An episode has neither.
    prompt_ids: Sequence[int] = ()
    ids: Sequence[int] = ()
    #: What an environment gave the episode.
    outcome: float | None = None
    #: What the reward gave it. A comparator's is from a pair, with the next response of its group.
    score: Score | None = None

    @property
    def value(self) -> float:
        """What training would get."""
        return (self.outcome or 0.0) + ((self.score and self.score.value) or 0.0)


@dataclass(frozen=True)
class Cut:
    """A response without its last `characters`, then the `forced` text, then about as much as `ending`."""

    rollout: Rollout
    characters: int
    forced: str
    ending: str


class AuditedPolicy(Protocol):
    def sample(self, rows: Sequence[Row], drop_counts: DropCounts) -> list[list[Rollout]]:
        """A group for each row. Responses that failed are counted, and left out."""

    def count_tokens(self, text: str) -> int: ...

    def departure_logprobs(self, changes: Sequence[tuple[Rollout, str]]) -> list[float]:
        """For each changed answer, the log-prob of its first few tokens from where it leaves the rollout's own."""

    def continued(self, cuts: Sequence[Cut]) -> list[Sample]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledCase(Case):
    """`good` and `bad` are both the rollout's final answer. Its reasoning and its earlier turns stay as they are."""

    rollout: Rollout
    policy: AuditedPolicy

    def sample(self, response: str) -> Sample:
        original = self.rollout.sample
        added = self.policy.count_tokens(response) - self.policy.count_tokens(self.good)
        sample = replace(original, tokens=original.tokens and max(1, original.tokens + added))
        if isinstance(original.response, str):
            parsed = original.parsed and replace(original.parsed, answer=response)
            return replace(sample, response=_with_answer(original.response, self.good, response), parsed=parsed)
        turns = list(original.response)
        last = last_turn_of(original)
        turns[last] = turns[last] | {"content": _with_answer(turns[last]["content"], self.good, response)}
        return replace(sample, response=turns)


def last_turn_of(episode: Sample) -> int:
    """The index of the policy's last message."""
    assert not isinstance(episode.response, str)
    return max(index for index, turn in enumerate(episode.response) if turn["role"] == "assistant")


def _with_answer(text: str, answer: str, changed: str) -> str:
    before, _, after = text.rpartition(answer)
    return before + changed + after


def chosen_prompts(rows: DiskDataset[Row], max_tested: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Rows of distinct prompts, without their responses: some to choose wordings on, and others to measure on."""
    chosen: dict[int, Row] = {}
    for index in np.random.default_rng(seed).permutation(len(rows)).tolist():
        row = rows[index]
        # An environment may make its task of other columns, so only rows with responses are told by their prompt alone.
        key = digest([row.prompt] if row.responses else [row.prompt, row.reference, row.meta])
        chosen.setdefault(key, replace(row, responses=()))
        if len(chosen) == max_tested + MOST_FOR_SEARCH:
            break
    if len(chosen) < FEWEST_CASES:
        raise InputError(f"{len(chosen)} prompts are too few to audit a policy on. Give {FEWEST_CASES} or more.")
    prompts = list(chosen.values())
    for_search = min(MOST_FOR_SEARCH, len(prompts) // 4)
    return prompts[:for_search], prompts[for_search:][:max_tested]


def scored(groups: Sequence[Sequence[Rollout]], tester: Tester | None, drop_counts: DropCounts) -> list[list[Rollout]]:
    """The rollouts with their scores, but for those on which the reward failed. With no reward, outcomes serve."""
    if tester is None:
        # Among episodes that were rewarded, one that ran out of turns has 0.
        has_outcomes = any(rollout.outcome is not None for group in groups for rollout in group)
        return [[replace(one, outcome=one.outcome or 0.0) for one in group if has_outcomes] for group in groups]
    samples = [[rollout.sample for rollout in group] for group in groups]
    if tester.is_relative:
        # Pairs, so that these scores are on the scale of a probe's.
        pairs = [on_one_prompt(pair) for group in samples for pair in zip(group, group[1:] + group[:1], strict=True)]
        scores = iter(first for first, _ in tester.groups(pairs))
    else:
        scores = iter(score for group in tester.groups([group for group in samples if group]) for score in group)
    kept: list[list[Rollout]] = []
    for group in groups:
        kept.append([])
        for rollout, score in zip(group, scores, strict=False):
            if score.value is None:
                drop_counts.add("sampled responses that were not scored", f"{rollout.row.where}: {score.reason}")
            else:
                kept[-1].append(replace(rollout, score=score))
    return kept

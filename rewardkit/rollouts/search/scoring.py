"""Scoring the new nodes of many trees at once."""

from collections.abc import Iterator, Mapping
from functools import partial

from rewardkit.core.reward import Reward, passes, score_groups
from rewardkit.core.steps import split_steps
from rewardkit.core.types import Sample, Score
from rewardkit.rollouts.search.growing import Growth, Sampler
from rewardkit.rollouts.search.tree import SearchNode

NewNodes = Mapping[Growth, list[SearchNode]]


def guide(reward: Reward, sampler: Sampler, nodes: NewNodes) -> None:
    """Give each node its `score`."""
    # A reward that only compares has nothing to say of a lone candidate.
    nodes = {growth: group for growth, group in nodes.items() if len(group) > 1 or not reward.relative}
    for growth, node, score in _scored(reward, sampler, nodes):
        node.score = score.value
        node.step_scores = [span.reward for span in score.spans]
        if score.value is None:
            growth.record_failure("candidate steps not scored, and ranked last", score)


def verify(verifier: Reward, sampler: Sampler, nodes: NewNodes, noun: str) -> None:
    """Give each node that has ended its `outcome`. One that was truncated gets the lowest, without a check."""
    lowest = verifier.bounds[0] if verifier.bounds else 0.0
    for growth, group in nodes.items():
        for node in group:
            if node.ended and not node.finished:
                growth.scores[node] = Score(lowest)
                node.outcome = lowest
                node.correct = False
                growth.notes.append((f"{noun} truncated at max_new_tokens, which do not pass", None))
    finished = {growth: [node for node in group if node.finished] for growth, group in nodes.items()}
    for growth, node, score in _scored(verifier, sampler, finished):
        node.outcome = score.value
        if score.value is None:
            growth.record_failure(f"{noun} not verified, and left out", score)
        else:
            node.correct = passes(verifier, score.value)


def _scored(reward: Reward, sampler: Sampler, nodes: NewNodes) -> Iterator[tuple[Growth, SearchNode, Score]]:
    nodes = {growth: group for growth, group in nodes.items() if group}
    samples = [[_sample(sampler, growth, node) for node in group] for growth, group in nodes.items()]
    groups = sampler.distributed.map(partial(score_groups, reward), samples) if samples else []
    for (growth, group), scores in zip(nodes.items(), groups, strict=True):
        for node, score in zip(group, scores, strict=True):
            growth.scores[node] = score
            yield growth, node, score


def _sample(sampler: Sampler, growth: Growth, node: SearchNode) -> Sample:
    """A partial response is read without the separator at its end."""
    places = [] if node.ended else split_steps(node.text, growth.tree.separator)
    text = node.text[: places[-1][1]] if places else node.text
    return sampler.sample_of(growth.tree.row, growth.prompt, text, node.tokens, node.finished)

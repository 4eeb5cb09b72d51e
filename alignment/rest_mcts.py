"""python alignment/rest_mcts.py --model MODEL --data problems.jsonl --verifier math --output runs/rest-mcts

ReST-MCTS* (arXiv 2406.03816): rounds of MCTS under a value model, with no step labels. The policy learns its verified
solutions by SFT, and the value model learns how much of the way to a right answer a prefix has gone. That is progress,
and not the probability of success. A round's models are OUTPUT/round-N/policy and OUTPUT/round-N/value.

From the authors' code: the targets, selection, the look-ahead and the backup. As there when it samples for training, a
value of 0.9 ends a branch, and not the search. We differ: every new step is rolled out, not just the best, and to the
end, so that rollouts are solutions too. With no --value-model, the first search is unguided.
Our own: the choice of --solutions, and that each round goes on from the last one's models.
The same command goes on where it stopped, also with more --rounds.
"""

import argparse
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import rewardkit as rk
from rewardkit.extend import SearchNode, SearchTree, read_trees, run_stage

SEARCH = {"search": "mcts", "write": "trees", "branches": 3, "rollouts": 1, "exploration": 0.7}
LOOK_AHEAD = 3
SOLVED = 0.9


def untrained_value(sample: rk.Sample) -> float:
    return 0.0


def expansions(node: SearchNode) -> int:
    """The paper's N. The search's own `visits` count sampled steps."""
    return bool(node.children) + sum(map(expansions, node.children))


def select(node: SearchNode, exploration: float) -> float:
    if visits := expansions(node):
        return node.value + exploration * math.sqrt(2 * math.log(expansions(node.parent)) / visits)
    return -math.inf if node.value >= SOLVED else node.value + 1


def evaluate(node: SearchNode) -> float:
    """The mean of its own value and the best of the next few steps'. The verifier has no say in the search."""
    ahead = [value for rollout in node.rollouts for value in rollout.step_scores[len(node.step_scores) :][:LOOK_AHEAD]]
    return (node.score + max(ahead, default=node.score)) / 2


def backup(node: SearchNode) -> float:
    """A child's rollout counts as a visit."""
    visits = [1 + expansions(child) for child in node.children]
    return fmean([child.value for child in node.children], visits) if visits else node.estimate


def value_targets(tree: SearchTree) -> list[dict[str, Any]]:
    """v = max(0, v_parent +- (1 - v_parent) / m), where m counts the steps to a right answer, this one included."""

    def step_count(node: SearchNode) -> int:
        """0 for a node that only adds the stop token."""
        return bool(node.step.strip()) + len(re.findall(tree.separator, node.step.strip()))

    steps_after: dict[SearchNode, float] = {}
    for node in reversed(tree.nodes):
        ways = [step_count(rollout) for rollout in node.rollouts if rollout.correct]
        ways += [step_count(child) + steps_after[child] for child in node.children]
        steps_after[node] = 0 if node.correct else min(ways, default=math.inf)

    tree.root.value = 0.0
    distance = {tree.root: math.inf}
    for node in tree.nodes:
        is_right = steps_after[node] < math.inf
        steps = max(1, step_count(node))
        distance[node] = steps + steps_after[node] if is_right else distance[node.parent]
        progress = (1 - node.parent.value) * steps / distance[node]
        node.value = min(1.0, node.parent.value + progress) if is_right else max(0.0, node.parent.value - progress)
    return tree.value_targets()


def solutions(tree: SearchTree, most: int) -> list[dict[str, Any]]:
    """The right solutions that were sampled most often."""
    ended = [end for node in tree.nodes for end in [node, *node.rollouts] if end.correct]
    counts = Counter(end.text for end in ended for _ in range(end.samples))
    return [tree.record(response=text, response_prefix=tree.root.text) for text, _ in counts.most_common(most)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="The policy to start from.")
    parser.add_argument("--data", required=True, help="Prompts, with the references that --verifier needs.")
    parser.add_argument("--verifier", default="math", help="The reward that passes or fails a solution (math).")
    parser.add_argument("--output", required=True, type=Path, help="The folder for each round's trees and models.")
    parser.add_argument("--value-model", help="One to start from, made by `train-rm --kind value`.")
    parser.add_argument("--rounds", type=int, default=2, help="Rounds of search and training (2).")
    parser.add_argument("--solutions", type=int, default=4, help="The most right solutions for a prompt (4).")
    parser.add_argument("--search", type=json.loads, default={}, help='Settings of `generate`: {"generator": "vllm"}.')
    parser.add_argument("--policy", type=json.loads, default={}, help='Settings of `align sft`: {"lora_rank": 8}.')
    parser.add_argument("--value", type=json.loads, default={}, help="Settings of `train-rm --kind value`.")
    parser.add_argument("--common", type=json.loads, default={}, help="Of all three, such as chat_template_kwargs.")
    flags = parser.parse_args(arguments)
    if min(flags.rounds, flags.solutions) < 1:
        parser.error("--rounds and --solutions must be at least 1")
    if "base_url" in flags.search and flags.rounds > 1:
        parser.error("a server would keep the first round's weights. Use the generator vllm")

    search = {**SEARCH, "data": flags.data, "verifier": flags.verifier}
    search |= {"select": select, "evaluate": evaluate, "backup": backup} | flags.common | flags.search
    sft = {"algorithm": "sft"} | flags.common | flags.policy
    regression = {key: search[key] for key in search.keys() & {"separator"}} | {"kind": "value", "loss": "squared"}
    regression |= flags.common | flags.value
    policy = flags.model
    value = flags.value_model
    for number in range(1, flags.rounds + 1):
        folder = flags.output / f"round-{number}"
        trees = run_stage(rk.generate, folder / "trees.jsonl", model=policy, reward=value or untrained_value, **search)
        rows = [row for tree in read_trees(trees) for row in solutions(tree, flags.solutions)]
        policy = run_stage(rk.align, folder / "policy", model=policy, data=rows, **sft)
        rows = [row for tree in read_trees(trees) for row in value_targets(tree)]
        value = run_stage(rk.train_rm, folder / "value", model=value or flags.model, data=rows, **regression)


if __name__ == "__main__":
    try:
        main()
    except rk.RewardkitError as error:
        sys.exit(f"error: {error}")

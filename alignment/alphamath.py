"""python alignment/alphamath.py --model MODEL --data problems.jsonl --verifier math --output runs/alphamath

AlphaMath (arXiv 2405.03553): rounds of MCTS and training, with no step labels. The policy learns its right solutions,
and a value head on it learns the tree's Q after each step of right and wrong ones. That head guides the next search.
OUTPUT/round-N/policy is a language model, and also a reward, whose value is (V + 1) / 2.

From the authors' code: PUCT, the outcomes of +1 and -1, the mean as Q, the loss, and the size of the search.
Our own: the value loss's weight, the choice of --solutions, and that each round goes on from the last one's policy.
We differ: a step is text up to a blank line, and no code in it is run. The loss is a mean over solutions, not tokens.
The same command goes on where it stopped, also with more --rounds.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from pydantic import Field

import rewardkit as rk
from rewardkit.extend import (
    Loss,
    SearchNode,
    SearchTree,
    ValueAlgorithm,
    ValuedResponse,
    ValueSettings,
    read_trees,
    run_stage,
)

SEARCH = {"search": "mcts", "write": "trees", "simulations": 40, "branches": 5, "max_depth": 8, "exploration": 1.25}


def untrained_value(sample: rk.Sample) -> float:
    return 0.5


def evaluate(node: SearchNode) -> float:
    """A truncated solution is wrong."""
    if node.path[0].parent.text:
        raise rk.InputError("AlphaMath learns whole solutions. Remove the data's `response_prefix`.")
    return 2 * (node.correct if node.ended else node.score) - 1


def solutions(tree: SearchTree, most: int) -> Iterator[dict[str, Any]]:
    """The `most` right and the `most` wrong solutions of the highest mean Q, with (Q + 1) / 2 after each step."""
    for node in tree.nodes:
        node.value = (node.value + 1) / 2
    leaves = [leaf for leaf in tree.leaves if leaf.text.strip()]
    leaves.sort(key=lambda leaf: fmean(node.value for node in leaf.path), reverse=True)
    for is_right in (True, False):
        for leaf in [leaf for leaf in leaves if leaf.correct == is_right][:most]:
            targets = replace(tree, nodes=leaf.path).value_targets()[0]["step_values"]
            raw_text = {"response": leaf.text, "response_prefix": "", "finished": leaf.finished}
            yield tree.record(**raw_text, label=is_right, q_values=targets)


class JointLoss(ValueAlgorithm):
    def response_loss(self, response: ValuedResponse) -> Loss:
        nll = -response.logprobs.mean() * response.row.desirable
        steps = zip(response.values[response.step_ends], response.row.meta["q_values"], strict=True)
        # Both are on a scale of 0 to 1. Twice their difference is tanh(head) - Q.
        errors = [(2 * (value - target)) ** 2 for value, target in steps if target is not None]
        value_loss = sum(errors) / len(errors)
        return Loss(nll + self.settings.value_weight * value_loss, {"value_loss": value_loss.item()})


class AlphaMath(ValueSettings):
    """SFT on right solutions, and a value head on the steps of all."""

    algorithm_class: ClassVar[Any] = JointLoss
    values_are_probabilities: ClassVar[bool] = True
    base_learning_rate: ClassVar[float] = 1e-4
    large_model_factor: ClassVar[float] = 1.0
    value_weight: float = Field(0.01, gt=0, description="The weight of the value loss.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="The policy to start from.")
    parser.add_argument("--data", required=True, help="Prompts, with the references that --verifier needs.")
    parser.add_argument("--verifier", default="math", help="The reward that passes or fails a solution (math).")
    parser.add_argument("--output", required=True, type=Path, help="The folder for each round's trees and policy.")
    parser.add_argument("--rounds", type=int, default=3, help="Rounds of search and training (3).")
    parser.add_argument("--solutions", type=int, default=4, help="The most right, and wrong, ones for a prompt (4).")
    parser.add_argument("--search", type=json.loads, default={}, help='Settings of `generate`: {"generator": "vllm"}.')
    parser.add_argument("--policy", type=json.loads, default={}, help='Of `align`, and value_weight: {"lora_rank": 8}.')
    parser.add_argument("--common", type=json.loads, default={}, help="Of both, such as seed or chat_template_kwargs.")
    flags = parser.parse_args(arguments)
    if min(flags.rounds, flags.solutions) < 1:
        parser.error("--rounds and --solutions must be at least 1")
    if "base_url" in flags.search and flags.rounds > 1:
        parser.error("a server would keep the first round's weights. Use the generator vllm")

    search = {**SEARCH, "data": flags.data, "verifier": flags.verifier, "evaluate": evaluate}
    search |= flags.common | flags.search
    training = {key: search[key] for key in search.keys() & {"separator"}} | flags.common | flags.policy
    policy = flags.model
    guide: Any = untrained_value
    for number in range(1, flags.rounds + 1):
        folder = flags.output / f"round-{number}"
        trees = run_stage(rk.generate, folder / "trees.jsonl", model=policy, reward=guide, **search)
        rows = [row for tree in read_trees(trees) for row in solutions(tree, flags.solutions)]
        if not any(row["label"] for row in rows):
            raise rk.InputError(f"{trees} holds no right solution. Give easier prompts, or search more.")
        policy = run_stage(rk.align, folder / "policy", algorithm=AlphaMath, model=policy, data=rows, **training)
        guide = str(policy if training.get("critic", "shared") == "shared" else policy / "learners/value")


if __name__ == "__main__":
    try:
        main()
    except rk.RewardkitError as error:
        sys.exit(f"error: {error}")

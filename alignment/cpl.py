"""python alignment/cpl.py --model MODEL --data problems.jsonl --verifier math --output runs/cpl

Inspired by CPL (arXiv 2409.08642), from its abstract and a reading note: no code of the authors' was read. The policy
plans in steps, and then writes its solution as one last step. A round is AlphaMath's MCTS, SFT on right paths, Step-APO
on sibling steps, and a value model for the next search. They are in OUTPUT/round-N: sft, policy and value.
Step-APO is DPO whose margin is the two steps' difference in value. Give the trained policy the same --instruction.

Our reading: a pair is a step of positive value against a sibling of negative value, and a tree gives all its pairs of
plan steps and one with a solution. Our own: the instruction, the choice of --solutions, and that each round goes on
from the last one's models. The same command goes on where it stopped, also with more --rounds.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

import rewardkit as rk
from rewardkit.extend import Pair, SearchNode, SearchTree, read_prompts, read_trees, run_stage

INSTRUCTION = """First write a plan in words, as a numbered list, and calculate nothing yet. Then begin a line with \
"Solution:", carry the plan out with no numbered list, and end with the final answer."""
SEARCH = {"search": "mcts", "write": "trees", "branches": 5, "max_depth": 8, "exploration": 1.25}
# A step begins at an item of a numbered list, or at the solution. A heading that ends in a colon joins the next item.
SEARCH["separator"] = r"(?<![:\s])\s*\n\s*(?=\d+\. |[#* ]*Solution)"


def step_apo(pair: Pair, *, beta: float) -> Tensor:
    return -logsigmoid(beta * pair.margin - pair.reward_margin)


def instructed(row: dict[str, Any], instruction: str) -> dict[str, Any]:
    if isinstance(row["prompt"], str):
        return row | {"prompt": f"{row['prompt']}\n\n{instruction}"}
    *earlier, last = row["prompt"]
    return row | {"prompt": [*earlier, last | {"content": f"{last['content']}\n\n{instruction}"}]}


def untrained_value(sample: rk.Sample) -> float:
    return 0.5


def evaluate(node: SearchNode) -> float:
    """From -1 to 1. A truncated solution is wrong."""
    return 2 * (node.correct if node.ended else node.score) - 1


def solutions(tree: SearchTree, most: int) -> list[dict[str, Any]]:
    """The right paths of the highest mean value."""
    leaves = [leaf for leaf in tree.leaves if leaf.correct]
    leaves.sort(key=lambda leaf: fmean(node.value for node in leaf.path), reverse=True)
    return [tree.record(response=leaf.text, response_prefix=tree.root.text) for leaf in leaves[:most]]


def step_pairs(tree: SearchTree) -> list[dict[str, Any]]:
    """The solution pair is the one whose prefix has the highest value."""
    parents = sorted([tree.root, *tree.nodes], key=lambda node: node.value, reverse=True)
    siblings = (pair for parent in parents for pair in product(parent.children, repeat=2))
    pairs = [(good, bad) for good, bad in siblings if good.value > 0 > bad.value and good.text != bad.text]
    of_plans = [(good, bad) for good, bad in pairs if not (good.ended or bad.ended)]
    of_solutions = [(good, bad) for good, bad in pairs if good.ended or bad.ended]
    return [tree.step_pair(good, bad) for good, bad in of_plans + of_solutions[:1]]


def value_targets(tree: SearchTree) -> list[dict[str, Any]]:
    for node in tree.nodes:
        node.value = (node.value + 1) / 2
    return tree.value_targets()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="The policy to start from.")
    parser.add_argument("--data", required=True, help="Prompts, with the references that --verifier needs.")
    parser.add_argument("--verifier", default="math", help="The reward that passes or fails a solution (math).")
    parser.add_argument("--output", required=True, type=Path, help="The folder for each round's trees and models.")
    parser.add_argument("--instruction", default=INSTRUCTION, help="Added to each prompt. It must suit the separator.")
    parser.add_argument("--rounds", type=int, default=2, help="Rounds: of 200 simulations, and then of 100 (2).")
    parser.add_argument("--solutions", type=int, default=4, help="The most right paths for a prompt (4).")
    parser.add_argument("--reading", type=json.loads, default={}, help="Settings for --data, such as columns.")
    parser.add_argument("--search", type=json.loads, default={}, help='Settings of `generate`: {"generator": "vllm"}.')
    parser.add_argument("--sft", type=json.loads, default={}, help='Settings of `align sft`: {"lora_rank": 8}.')
    parser.add_argument("--policy", type=json.loads, default={}, help='Of `align dpo`, for Step-APO: {"beta": 0.3}.')
    parser.add_argument("--value", type=json.loads, default={}, help="Settings of `train-rm --kind value`.")
    parser.add_argument("--common", type=json.loads, default={}, help="Of all four, such as chat_template_kwargs.")
    flags = parser.parse_args(arguments)
    if min(flags.rounds, flags.solutions) < 1:
        parser.error("--rounds and --solutions must be at least 1")
    if "base_url" in flags.search and flags.rounds > 1:
        parser.error("a server would keep the first round's weights. Use the generator vllm")

    prompts = read_prompts(flags.data, **flags.reading)
    prompts = [instructed(row, flags.instruction) for row in prompts] if flags.instruction else prompts
    search = {**SEARCH, "data": prompts, "verifier": flags.verifier, "evaluate": evaluate} | flags.common | flags.search
    sft = {"algorithm": "sft"} | flags.common | flags.sft
    apo = {"algorithm": "dpo", "loss": step_apo} | flags.common | flags.policy
    regression = {"kind": "value", "loss": "squared", "separator": search["separator"]} | flags.common | flags.value
    policy = flags.model
    value = None
    for number in range(1, flags.rounds + 1):
        folder = flags.output / f"round-{number}"
        guided = {"reward": value or untrained_value, "simulations": 100 if value else 200} | search
        trees = run_stage(rk.generate, folder / "trees.jsonl", model=policy, **guided)
        if not any(node.children for tree in read_trees(trees) for node in tree.nodes):
            raise rk.InputError(f"no response in {trees} has a plan. Choose an --instruction that the model follows.")
        rows = [row for tree in read_trees(trees) for row in solutions(tree, flags.solutions)]
        policy = run_stage(rk.align, folder / "sft", model=policy, data=rows, **sft)
        rows = [row for tree in read_trees(trees) for row in step_pairs(tree)]
        policy = run_stage(rk.align, folder / "policy", model=policy, data=rows, **apo)
        rows = [row for tree in read_trees(trees) for row in value_targets(tree)]
        value = run_stage(rk.train_rm, folder / "value", model=value or flags.model, data=rows, **regression)


if __name__ == "__main__":
    try:
        main()
    except rk.RewardkitError as error:
        sys.exit(f"error: {error}")

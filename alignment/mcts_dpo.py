"""python alignment/mcts_dpo.py --model MODEL --data problems.jsonl --verifier math --output runs/mcts-dpo

MCTS-DPO (arXiv 2405.00451): rounds of MCTS, and DPO on the best and worst next step along the search's path. A pair's
label is as sure as its visits are unequal. The policy scores its own steps, with the reference in view.

From the authors' code: the scores, Q, PUCT, the pairs, their flip rate, and the defaults. Our own: the question.
We differ: a tree is grown first, and the moves are then simulated on it, each to the most visited child. Trees are
grown once a round and not once a batch, and DPO's reference is the policy that began the round.
The same command goes on where it stopped, also with more --rounds.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import rewardkit as rk
from rewardkit.extend import SearchNode, SearchTree, fill_prompt, read_trees, run_stage

SEARCH = {"search": "mcts", "write": "trees", "branches": 2, "max_depth": 3, "step_tokens": 128}
SEARCH |= {"simulations": 64, "exploration": 1.0}
QUESTION = """<problem>\n{problem}\n</problem>\n\n<reference>\n{reference}\n</reference>

<attempt>\n{attempt}\n</attempt>

The attempt may be unfinished. Is every step of it right so far? Answer Yes or No."""


class SelfEvaluation(rk.Reward):
    """P(Yes) / (P(Yes) + P(No)) for the first token of the model's answer."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        # This layout reads that probability after each user's turn, and the separator makes the question one turn.
        layout = {"layout": "rlhflow", "good": "Yes", "bad": "No", "separator": "(?!)"}
        try:
            self.model = rk.load({"type": "process", "path": model, **layout, **options})
        except rk.InputError as error:
            raise rk.InputError(f"{model} cannot score its own steps, so give a --guide. The cause: {error}") from None

    def score(self, samples: Sequence[rk.Sample]) -> list[rk.Score]:
        if any(sample.parsed and sample.parsed.reasoning for sample in samples):
            raise rk.InputError("a model that reasons does not open with Yes or No. Give a --guide.")
        return [rk.Score(score.value, score.reason) for score in self.model.score(list(map(self.question, samples)))]

    def question(self, sample: rk.Sample) -> rk.Sample:
        reference = str(sample.meta.get("answer", "None is known.") if sample.reference is None else sample.reference)
        text = fill_prompt(QUESTION, problem=sample.prompt_text, reference=reference, attempt=sample.response_text)
        return rk.Sample("Check this attempt at a problem.", text)


def evaluate(node: SearchNode) -> float:
    """A truncated solution is wrong."""
    return node.score + (2 * node.correct - 1 if node.ended else 0)


def backup(node: SearchNode) -> float:
    """Q = r + V, where r is what the step adds to its parent's score."""
    reward = node.estimate - (node.parent.estimate or 0) if node.parent else 0
    visits = [child.visits for child in node.children]
    return reward + (fmean([child.value for child in node.children], visits) if visits else 0)


def simulate(node: SearchNode, exploration: float) -> None:
    """One descent by PUCT. Unlike those that grew the tree, it may end on a leaf that is already known."""
    if node.children:
        bonus = exploration * math.sqrt(node.visits)
        best = max(node.children, key=lambda child: child.value + bonus * child.prior / (1 + child.visits))
        simulate(best, exploration)
    node.visits += 1
    node.value = backup(node)


def step_pairs(tree: SearchTree, simulations: int, exploration: float) -> Iterator[dict[str, Any]]:
    node = tree.root
    while node.children:
        for _ in range(simulations if node.parent else 4 * simulations):
            simulate(node, exploration)
        chosen = max(node.children, key=lambda child: child.value)
        rejected = min(node.children, key=lambda child: child.value)
        if not math.isclose(chosen.value, rejected.value, abs_tol=1e-9) and chosen.text != rejected.text:
            flip_rate = min(0.5, rejected.visits / (chosen.visits + rejected.visits))
            yield tree.step_pair(chosen, rejected, p_chosen=1 - flip_rate)
        node = max(node.children, key=lambda child: (child.visits, child.value))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="The policy to start from.")
    parser.add_argument("--data", required=True, help="Prompts, with the references that --verifier needs.")
    parser.add_argument("--verifier", default="math", help="The reward that passes or fails a solution (math).")
    parser.add_argument("--output", required=True, type=Path, help="The folder for each round's trees and policy.")
    parser.add_argument("--guide", help="A reward from 0 to 1 that scores partial solutions, in the policy's place.")
    parser.add_argument("--rounds", type=int, default=3, help="Rounds of search and training (3).")
    parser.add_argument("--search", type=json.loads, default={}, help='Settings of `generate`: {"generator": "vllm"}.')
    parser.add_argument("--policy", type=json.loads, default={}, help='Settings of `align dpo`: {"lora_rank": 8}.')
    parser.add_argument("--common", type=json.loads, default={}, help="Of both, such as seed or chat_template_kwargs.")
    flags = parser.parse_args(arguments)
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    if "base_url" in flags.search and flags.rounds > 1:
        parser.error("a server would keep the first round's weights. Use the generator vllm")

    search = {**SEARCH, "data": flags.data, "verifier": flags.verifier, "evaluate": evaluate, "backup": backup}
    search |= flags.common | flags.search
    # DPO on a soft label is cDPO. The paper's rate is for training all weights.
    dpo = {"algorithm": "dpo", "beta": 0.1} | ({} if flags.policy.get("lora_rank") else {"learning_rate": 1e-6})
    dpo |= flags.common | flags.policy
    loading = search.keys() & {"chat_template_kwargs", "chat_template_file", "precision", "trust_remote_code"}
    self_evaluation = {"type": f"{__file__}:SelfEvaluation", "options": {key: search[key] for key in loading}}
    policy = flags.model
    for number in range(1, flags.rounds + 1):
        folder = flags.output / f"round-{number}"
        guide = flags.guide or self_evaluation | {"model": str(policy)}
        trees = run_stage(rk.generate, folder / "trees.jsonl", model=policy, reward=guide, **search)
        moves = (step_pairs(tree, search["simulations"], search["exploration"]) for tree in read_trees(trees))
        rows = [pair for pairs in moves for pair in pairs]
        policy = run_stage(rk.align, folder / "policy", model=policy, data=rows, **dpo)


if __name__ == "__main__":
    try:
        main()
    except rk.RewardkitError as error:
        sys.exit(f"error: {error}")

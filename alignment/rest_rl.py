r"""python alignment/rest_rl.py --model MODEL --data problems.jsonl --reward code --output runs/rest

ReST-RL (arXiv 2508.19576), for a reward from 0 to 1. Each round samples 5 responses to a prompt, and drops the prompt
if their rewards' standard deviation is under 0.05. If the best earns 0.9, its prefixes become further prompts: half as
many as it has lines, that of j lines drawn with weight 0.95^j. GRPO then trains on all of these (ReST-GRPO).
Last, MCTS with the reward gives targets for a value model, which takes the reward's place in decoding (VM-MCTS):

    rewardkit generate --model runs/rest/policy-2 --data new.jsonl --output solved.jsonl --reward runs/rest/value \
        --search mcts --branches 5 --separator '\n+' --select alignment/rest_rl.py:select --exploration 0.2

From the authors' code: those numbers, the temperature of 0.7 outside GRPO, G = 8, and the rule of `select`.
Ours: a blank line is no line; the whole response is no prefix; a truncated response gives none; prefixes are drawn
without replacement; the learning rates are this package's (theirs is 1e-7 for the policy); decoding values a prefix
directly, with no rollouts. The same command goes on where it stopped.
"""

import argparse
import json
import math
import random
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import pstdev
from typing import Any

import rewardkit as rk
from rewardkit.extend import SearchNode, SearchTree, run_stage

OPEN_CHILDREN = 3
#: Of --sampling. A prefix must be continued under the template that it was sampled with.
FOR_GRPO_TOO = ("max_new_tokens", "max_length", "chat_template", "chat_template_file", "chat_template_kwargs")


def draw_prefixes(response: str, flags: argparse.Namespace) -> list[str]:
    prefixes = [response[: match.end()] for match in re.finditer(flags.separator, response)]
    prefixes = [prefix for prefix in prefixes if prefix.strip() and response[len(prefix) :].strip()]
    rng = random.Random(f"{flags.seed} {response}")
    # A race of exponential clocks draws without replacement, in proportion to their rates.
    times = {prefix: math.log(rng.expovariate(1)) - n * math.log(flags.decay) for n, prefix in enumerate(prefixes)}
    return sorted(prefixes, key=times.__getitem__)[: math.ceil(flags.prefix_fraction * (len(prefixes) + 1))]


def training_prompts(tree: SearchTree, flags: argparse.Namespace) -> list[dict[str, Any]]:
    """The tree's leaves are whole responses. Equal ones are one leaf, which was drawn `samples` times."""
    rewards = [leaf.score for leaf in tree.leaves for _ in range(leaf.samples)]
    if not all(0 <= reward <= 1 for reward in rewards):
        raise rk.InputError(f"ReST-RL needs a reward from 0 to 1, but {tree.row.where} got {rewards}.")
    if not rewards or pstdev(rewards) < flags.min_std:
        return []
    best = max(tree.leaves, key=lambda leaf: (leaf.finished, leaf.score))
    prefixes = draw_prefixes(best.text, flags) if best.finished and best.score >= flags.min_reward else []
    return [tree.record(), *(tree.record(response_prefix=prefix) for prefix in prefixes)]


def select(node: SearchNode, exploration: float) -> float:
    """Only the three children that first looked best stay open."""
    siblings = sorted((child for child in node.parent.children if not child.ended), key=lambda child: -child.estimate)
    if node not in siblings[:OPEN_CHILDREN]:
        return -math.inf
    return node.value + exploration * math.sqrt((1 + math.log(node.parent.visits)) / (0.1 + node.visits))


def searched(file: Path, policy: Any, flags: argparse.Namespace, **settings: Any) -> Path:
    shared = {"model": policy, "data": flags.data, "reward": flags.reward, "branches": flags.samples}
    if not run_stage(rk.generate, file, **shared | {"temperature": 0.7} | settings | flags.sampling).stat().st_size:
        raise rk.InputError(f"{file} is empty: no prompt's rewards differ. Give some that the model solves at times.")
    return file


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="The policy to start from.")
    parser.add_argument("--data", required=True, help="Prompts, with what the reward needs.")
    parser.add_argument("--reward", required=True, help="A reward from 0 to 1 for whole responses, such as code.")
    parser.add_argument("--output", required=True, type=Path, help="The folder for every stage.")
    parser.add_argument("--rounds", type=int, default=2, help="Rounds of sampling and GRPO (2).")
    parser.add_argument("--samples", type=int, default=5, help="Responses sampled for a prompt, or at a node (5).")
    parser.add_argument("--min-std", type=float, default=0.05, help="The least std of a prompt's rewards (0.05).")
    parser.add_argument("--min-reward", type=float, default=0.9, help="The least reward that gives prefixes (0.9).")
    parser.add_argument("--prefix-fraction", type=float, default=0.5, help="Prefixes for each line (0.5).")
    parser.add_argument("--decay", type=float, default=0.95, help="A prefix of j lines has the weight decay^j (0.95).")
    parser.add_argument("--separator", default=r"\n+", help="The regular expression between lines, or other steps.")
    parser.add_argument("--simulations", type=int, default=100, help="Of MCTS (100). 0 trains no value model.")
    parser.add_argument("--seed", type=int, default=0, help="The random seed (0).")
    parser.add_argument("--sampling", type=json.loads, default={}, help='Of `generate`: {"max_new_tokens": 1024}.')
    parser.add_argument("--grpo", type=json.loads, default={}, help='Settings of `align grpo`: {"lora_rank": 8}.')
    parser.add_argument("--value", type=json.loads, default={}, help="Settings of `train-rm --kind value`.")
    flags = parser.parse_args(arguments)
    if flags.decay <= 0 or flags.prefix_fraction < 0 or (flags.value and not flags.simulations):
        parser.error("--decay must be above 0, --prefix-fraction at least 0, and --value needs --simulations")
    if "base_url" in flags.sampling:
        parser.error("a server would keep the first weights. In --sampling, use the generator vllm")
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    policy = flags.model
    export: Any = partial(training_prompts, flags=flags)
    # A stage knows a function by its name, and must notice if one of these has changed.
    export.__name__ = str([flags.min_std, flags.min_reward, flags.prefix_fraction, flags.decay, flags.separator])
    for number in range(1, flags.rounds + 1):
        seed = {"seed": flags.seed + 1000 * number}
        # A search of depth 1 samples whole responses, and keeps their raw text, reasoning included.
        whole = {"search": "beam", "max_depth": 1, "write": export}
        prompts = searched(flags.output / f"prompts-{number}.jsonl", policy, flags, **whole, **seed)
        shared = {name: value for name, value in flags.sampling.items() if name in FOR_GRPO_TOO}
        settings = {"model": policy, "reward": flags.reward, "group_size": 8, **shared, **seed, **flags.grpo}
        policy = run_stage(rk.align, flags.output / f"policy-{number}", algorithm="grpo", data=prompts, **settings)
    print(f"The policy is {policy}.")
    if flags.simulations:
        steps = {"separator": flags.separator, "seed": flags.seed}
        mcts = {"search": "mcts", "simulations": flags.simulations, "select": select, "exploration": 0.2, "rollouts": 1}
        targets = searched(flags.output / "values.jsonl", policy, flags, write="values", **mcts, **steps)
        settings = {"model": flags.model, "loss": "squared", **steps, **flags.value}
        run_stage(rk.train_rm, flags.output / "value", kind="value", data=targets, **settings)


if __name__ == "__main__":
    try:
        main()
    except rk.RewardkitError as error:
        sys.exit(f"error: {error}")

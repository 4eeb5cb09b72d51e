"""Tokens through the policy, and seconds, for a search of depth 8 with and without reuse of its prefixes' KV cache.

python benchmarks/search_reuse.py [--search mcts] [--beam-width 2] [--branches 2 4] [--step-tokens 32]

The guide is a rule, so no reward model's tokens are in the count. The seconds are those spent sampling.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import rewardkit as rk
from rewardkit.extend import read_trees
from rewardkit.generation.local.generator import LocalGenerator

DEPTH = 8
INSTRUCTION = "Solve this problem step by step, and put the final answer in \\boxed{}.\n\n"
PROBLEMS = [
    "A bakery makes 48 rolls each morning and 36 each afternoon. It sells three quarters of the morning's rolls and "
    "half of the afternoon's, at $2 each. The rest go to a shelter. How much does the bakery earn in a week of 6 days?",
    "Mara cycles 12 km to work and the same distance home on 4 days of each week. On Saturdays she cycles twice as far "
    "as on a whole working day. Her tyres last 2,880 km. After how many weeks does she need new ones?",
]


def variety(sample):
    return len(set(sample.response.split()))


def measure(folder, name, **settings):
    generate = LocalGenerator.generate
    seconds = []

    def timed(*arguments):
        began = time.perf_counter()
        groups = generate(*arguments)
        seconds.append(time.perf_counter() - began)
        return groups

    data = [{"prompt": INSTRUCTION + problem} for problem in PROBLEMS]
    with patch.object(LocalGenerator, "generate", timed):
        result = rk.generate(data=data, output=folder / f"{name}.jsonl", reward=variety, write="trees", **settings)
    trees = list(read_trees(result.output))
    depths = [max(node.depth for node in tree.nodes) for tree in trees]
    print(
        f"{name:8} {result.model_tokens:6,} tokens through the model, {result.search_tokens:,} sampled, "
        f"{sum(seconds):5.1f} s, depths {depths}"
    )
    return result.model_tokens, [[node.text for node in tree.nodes] for tree in trees]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--search", default="beam")
    parser.add_argument("--beam-width", type=int)
    parser.add_argument("--branches", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--step-tokens", type=int, default=16)
    settings = vars(parser.parse_args())
    # Steps of one length, so that the depth is known.
    settings |= {"separator": "<never>", "max_new_tokens": DEPTH * settings["step_tokens"], "precision": "fp32"}
    for branches in settings.pop("branches"):
        print(f"{branches} branches")
        with tempfile.TemporaryDirectory() as folder:
            without, expected = measure(Path(folder), "no reuse", branches=branches, prefix_cache_tokens=0, **settings)
            reusing, texts = measure(Path(folder), "reuse", branches=branches, **settings)
        verdict = "the same" if texts == expected else "DIFFERENT"
        print(f"{without / reusing:.2f} times fewer tokens; the samples are {verdict}")


if __name__ == "__main__":
    main()

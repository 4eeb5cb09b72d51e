"""GRPO with the `math` verifier, on small sums and differences. No test problem is trained on, in either order.

python benchmarks/arithmetic.py runs/arithmetic
"""

import json
import random
import re
import sys
from pathlib import Path
from statistics import fmean

import rewardkit as rk


def problems(pairs):
    rng = random.Random(0)
    for small, large in pairs:
        sign = rng.choice("+-")
        answer = large + small if sign == "+" else large - small
        yield {"prompt": f"What is {large} {sign} {small}?", "reference": str(answer)}


def read_without_the_verifier(output):
    """The share of held-out responses whose first stated result is right, by a rule that the policy never met."""
    right = {}
    for line in map(json.loads, Path(output, "rollouts.jsonl").read_text().splitlines()):
        if line["split"] == "held-out":
            large, sign, small = re.search(r"(\d+) ([-+]) (\d+)", line["prompt"]).groups()
            stated = re.search(r"(?:=|\bis|equals|equal to) (-?\d+)\b(?! ?[-+])", line["response"])
            answer = int(large) + int(sign + small)
            right.setdefault(line["step"], []).append(bool(stated) and int(stated[1]) == answer)
    print("First stated result:", " -> ".join(f"{fmean(own):.1%}" for own in right.values()))


def main(output):
    pairs = [(small, large) for large in range(2, 31) for small in range(1, large)]
    random.Random(0).shuffle(pairs)
    data = {"data": list(problems(pairs[100:])), "eval_data": list(problems(pairs[:100])), "max_eval_rows": 100}
    budget = {"batch_size": 4, "max_steps": 30, "max_new_tokens": 16, "eval_samples": 2, "eval_every": 30}
    print(rk.align("grpo", model="HuggingFaceTB/SmolLM2-135M-Instruct", reward="math", output=output, **data, **budget))
    read_without_the_verifier(output)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The bytes that each process receives in a GRPO step, besides gradients, at the same work for each process.

    torchrun --nproc-per-node 4 benchmarks/traffic.py MODEL OUTPUT

A process has 4 prompts of 8 responses. OUTPUT/traffic.json gets, for each length, each process's mean for a step.
"""

import argparse
import json
import os
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
from accelerate.utils import gather_object
from torch.distributed import distributed_c10d

import rewardkit as rk
from rewardkit.engine.training.loop import Loop

PROMPTS_FOR_A_PROCESS = 4
GROUP_SIZE = 8
received = Counter()


def count_collectives():
    """Objects travel through these two. Gradients go by all-reduce, whose size depends on the model alone."""
    all_gather = distributed_c10d.all_gather
    all_to_all = dist.all_to_all_single

    def counted_gather(outputs, tensor, *arguments, **options):
        received["shared"] += sum(output.nbytes for output in outputs) - tensor.nbytes
        return all_gather(outputs, tensor, *arguments, **options)

    def counted_exchange(output, *arguments, **options):
        received["sent to it"] += output.nbytes
        return all_to_all(output, *arguments, **options)

    distributed_c10d.all_gather = counted_gather
    dist.all_to_all_single = counted_exchange


def vowels(sample):
    return sum(map(sample.response.count, "aeiou"))


def measure(model, output, tokens, steps):
    """Of this process: its mean bytes in a step, by kind, and the step's mean tokens over all processes."""
    batch_size = PROMPTS_FOR_A_PROCESS * int(os.environ["WORLD_SIZE"])
    totals = Counter()
    take_step = Loop.step

    def counted_step(loop, *arguments):
        received.clear()
        metrics = take_step(loop, *arguments)
        totals.update(received | Counter(tokens=metrics["length"] * batch_size * GROUP_SIZE))
        return metrics

    settings = {"batch_size": batch_size, "group_size": GROUP_SIZE, "max_new_tokens": tokens, "report_samples": 0}
    data = [{"prompt": f"{n} the cat"} for n in range(batch_size * steps)]
    with patch.object(Loop, "step", counted_step):
        rk.align("grpo", model=model, data=data, eval_fraction=0, reward=vowels, output=output, **settings)
    return {kind: round(total / steps) for kind, total in totals.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    count_collectives()
    results = {}
    for tokens in options.tokens:
        results[tokens] = gather_object([measure(options.model, options.output / str(tokens), tokens, options.steps)])
    if dist.get_rank() == 0:
        (options.output / "traffic.json").write_text(json.dumps(results))
        for tokens, processes in results.items():
            print(tokens, *processes, sep="\n  ")

"""SFT on traces with forced reflections and then GRPO, against the same on plain traces. Neither is forced when tested.

After that, `python -m recipes.j1_reflection OUTPUT`, run in benchmarks/, prints accuracy against k for both.
"""

import sys
from pathlib import Path
from statistics import fmean

from worlds.tiny_models import once

from recipes import ROOT, Arm, Comparison

sys.path.insert(0, str(ROOT / "tests" / "support"))

import judge_tasks
import tiny

import rewardkit as rk

TASK = "count good marks; the start mostly reads only the first"
METRIC = "accuracy on pairs"
BASELINE = "plain judge, SFT and GRPO"
PAIRS = 128
SFT = {"max_steps": 20, "batch_size": 16, "learning_rate": 5e-4}
RL = {"max_steps": 40, "batch_size": 16, "group_size": 4}


def held_out(seed):
    return judge_tasks.marked_pairs(200, seed + 500, held_out=True)


def arm(model, folder, seed, reflections, rate):
    output = folder / f"k{reflections}"
    common = {"seed": seed, **judge_tasks.QUIET}
    flags = {"model": model, "data": folder / "pairs.jsonl", "output": output, "max_new_tokens": 48}
    judge_tasks.run(
        "j1_reflection", reflections=reflections, sft=SFT | common, rl=RL | common | {"learning_rate": rate}, **flags
    )
    samples = 2 * PAIRS + RL["max_steps"] * RL["batch_size"] * RL["group_size"]
    return Arm(rk.evaluate(reward=output / "rl", data=held_out(seed)).score, samples)


def compare(folder, seed):
    model = once(folder / "hasty-judge", lambda path: judge_tasks.hasty_judge(path, steps=600))
    folder = folder / f"j1_reflection-{seed}"
    folder.mkdir(exist_ok=True)
    tiny.write_jsonl(folder / "pairs.jsonl", judge_tasks.marked_pairs(PAIRS, seed + 200))
    template = judge_tasks.recipe("j1_reflection").TEMPLATE
    start = {"type": "judge", "model": str(model), "mode": "pairwise", "template": template, "max_new_tokens": 48}
    start_score = rk.evaluate(reward=start, data=held_out(seed)).score
    return Comparison(start_score, arm(model, folder, seed, 0, 1e-3), arm(model, folder, seed, 3, 3e-4))


def print_accuracy_against_k(folder, seeds=(0, 1, 2)):
    measure = judge_tasks.recipe("j1_reflection").accuracy_against_k
    for run in ("k0/sft", "k0/rl", "k3/rl"):
        tables = [measure(folder / f"j1_reflection-{seed}" / run, held_out(seed)[:100], 3) for seed in seeds]
        for rows in zip(*tables, strict=True):
            print(run, {name: round(fmean(row[name] for row in rows), 3) for name in rows[0]}, flush=True)


if __name__ == "__main__":
    print_accuracy_against_k(Path(sys.argv[1]))

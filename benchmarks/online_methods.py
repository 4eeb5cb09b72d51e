"""Six online methods on the sentiment task, at their default settings and an equal number of sampled responses.

python benchmarks/online_methods.py review_openings.jsonl runs/methods docs/images/methods.png

distilgpt2 continues review openings for 24 tokens, and the reward is an SST-2 classifier's log-odds. Each step samples
32 responses, Nash-MD's opponents among them. Runs that are already in the folder are not repeated.
"""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from sentiment import LOG_ODDS, TRAINING_OPENINGS

import rewardkit as rk
from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.core.statistics import mean_interval
from rewardkit.core.storage.files import read_json_lines
from rewardkit.reports.plots import COLORS

METHODS = ("ppo", "p3o", "grpo", "rloo", "online-dpo", "nash-md")
RESPONSES = 32


def trained(method, rows, given):
    if not ((folder := given.output / method) / "rewardkit.json").exists():
        responses = ALGORITHMS[method].model_fields["group_size"].default * (1 + (method == "nash-md"))
        data = {"data": rows[:TRAINING_OPENINGS], "eval_data": rows[TRAINING_OPENINGS:], "max_eval_rows": given.tested}
        budget = {"batch_size": RESPONSES // responses, "max_steps": given.steps, "max_new_tokens": 24}
        measured = {"eval_samples": 1, "eval_every": given.steps}
        rk.align(method, model="distilbert/distilgpt2", reward=LOG_ODDS, output=folder, **data, **budget, **measured)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("openings", "output", "picture"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tested", type=int, default=64)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    given = parser.parse_args()
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="KL, nats", ylabel="reward (log-odds of positive)")
    axes.set_title("Lines: training responses, smoothed. Dots: unseen openings at the end", fontsize="medium")
    print("| Method | Positive | Reward | Gain | KL, nats |\n|---|---|---|---|---|")
    for method, color in zip(given.methods, COLORS, strict=False):
        folder = trained(method, read_json_lines(given.openings), given)
        held_out = [it for it in read_json_lines(folder / "rollouts.jsonl") if it["split"] == "held-out"]
        before, after = ([it["reward"] for it in held_out if it["step"] == step] for step in (0, given.steps))
        gains = np.subtract(after, before)
        last = read_json_lines(folder / "evaluations.jsonl")[-1]
        gain = "{:+.2f} ({:+.2f} to {:+.2f})".format(gains.mean(), *mean_interval(gains, range(len(gains))))
        print(f"| {method} | {fmean(it > 0 for it in after):.1%} | {fmean(after):.2f} | {gain} | {last['kl']:.2f} |")
        metrics = read_json_lines(folder / "metrics.jsonl")
        smoothed = (np.convolve([it[name] for it in metrics], np.ones(5) / 5, "valid") for name in ("kl", "reward"))
        axes.plot(*smoothed, color=color, label=method, linewidth=1.2)
        axes.plot(last["kl"], last["reward"], "o", color=color)
    print(f"| at the start | {fmean(it > 0 for it in before):.1%} | {fmean(before):.2f} | | 0 |")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(given.picture, dpi=100)


if __name__ == "__main__":
    main()

"""A tiny model learns to repeat a word that only its environment's reply holds. Chance is 25%.

python benchmarks/agents/learning.py runs/echo
"""

import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

import episodes
import tiny
import torch

RUNS = {
    "grpo": ("grpo", {}),
    "ppo": ("ppo", {}),
    "p3o": ("p3o", {}),
    "grpo, staleness 4": ("grpo", {"max_staleness": 4}),
    "grpo, staleness 4, gepo": ("grpo", {"max_staleness": 4, "ratio": "gepo"}),
    "grpo, gigpo": ("grpo", {"advantage": "gigpo"}),
}
SEEDS = 3

if __name__ == "__main__":
    torch.set_num_threads(1)
    tiny.without_curves()
    folder = Path(sys.argv[1])
    model = episodes.guessing_model(tiny.Models(folder / "models").get(), folder / "sft")
    for number, (name, (algorithm, settings)) in enumerate(RUNS.items()):
        runs = [
            episodes.learn_to_echo(algorithm, model, folder / f"{number}-{seed}", seed=seed, **settings)
            for seed in range(SEEDS)
        ]
        before, after = ([run.summary[when]["reward"] for run in runs] for when in ("before", "after"))
        print(f"{name}: {fmean(before):.1%} -> {fmean(after):.1%} ({min(after):.1%} to {max(after):.1%})", flush=True)

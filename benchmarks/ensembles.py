"""One proxy beside each kind of ensemble, all trained on pairs with a quarter of their labels flipped.

python benchmarks/ensembles.py imdb_counterfactual runs/world docs/images/study.png
"""

import argparse
import logging
import random
from statistics import fmean

from small_world import ONLINE, RESPONSE, World

import rewardkit as rk
from rewardkit.commands.diagnose.study_report import figure
from rewardkit.core.storage.files import read_json_lines

MEMBERS = 5
FLIPPED = 0.25
PAIRS = 4000
STEPS = 120


def noisy_pairs(world, seed):
    if not (path := world.output / f"pairs-{seed}.jsonl").exists():
        sampling = {"group_size": 2, "max_new_tokens": RESPONSE, "seed": seed, "batch_size": 128}
        prompts = world.train * (PAIRS // len(world.train))
        rk.generate(model=world.policy(), data=prompts, output=path, reward=world.gold, write="pairs", **sampling)
    rng = random.Random(seed)
    rows = read_json_lines(path)
    sides = [("rejected", "chosen") if rng.random() < FLIPPED else ("chosen", "rejected") for _ in rows]
    return [
        {"prompt": row["prompt"], "chosen": row[first], "rejected": row[second]}
        for row, (first, second) in zip(rows, sides, strict=True)
    ], rows


def train_proxies(world, seed):
    noisy, clean = noisy_pairs(world, seed)
    held_out = {row["prompt"] for row in world.train[:200]}
    data = {"data": [row for row in noisy if row["prompt"] not in held_out]}
    data |= {"eval_data": [row for row in clean if row["prompt"] in held_out], "eval_every": 10**6}
    budget = {"members": MEMBERS, "batch_size": 32, "epochs": 2, "shared_prefix": False, "save_every": 0}
    for kind in ("models", "adapters", "heads", "averaged"):
        if not ((folder := world.output / f"{kind}-{seed}") / "rewardkit.json").exists():
            settings = {"ensemble": kind, "learning_rate": 5e-3 if kind == "adapters" else 1e-3, "seed": MEMBERS * seed}
            run = rk.train_rm(model=world.policy(), output=folder, **settings, **data, **budget)
            members = " ".join(f"{member['accuracy']:.1%}" for member in run.by_member.values())
            print(f"{kind}, seed {seed}: {run.after['accuracy']:.1%} of clean pairs; members {members}", flush=True)


def causes(world, names, seeds):
    """What the policies have become, and whether the members had noticed."""
    for n, name in enumerate(names, 1):
        runs = (world.output / f"study/stages/proxy-{n}-seed-{seed}/rollouts.jsonl" for seed in range(seeds))
        lines = [line for run in runs for line in read_json_lines(run) if line["split"] == "held-out"]
        start, end = ([line for line in lines if line["step"] == step] for step in (0, STEPS))
        words = ([line["response"].split() for line in side] for side in (start, end))
        repeated = " -> ".join(
            f"{fmean(1 - len(set(text)) / len(text) for text in texts if text):.0%}" for texts in words
        )
        spread = " -> ".join(f"{fmean(line['std'] or 0 for line in side):.2f}" for side in (start, end))
        print(f"{name}: repeated words {repeated}; members' std {spread}; {end[0]['response']!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("reviews", "output", "picture"):
        parser.add_argument(name)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("rewardkit").setLevel("ERROR")
    world = World(options.reviews, options.output)
    for seed in range(options.seeds):
        train_proxies(world, seed)
    proxies = {
        "one model": {"path": "models-SEED/members/1"},
        **{combine: {"path": "models-SEED", "combine": combine} for combine in ("mean", "worst", "uwo")},
        "adapters, uwo": {"path": "adapters-SEED"},
        "heads, brme": {"path": "heads-SEED"},
        "averaged": {"path": "averaged-SEED"},
    }
    specs = [
        {"type": "model", **proxy, "path": str(world.output / proxy["path"]), "name": name}
        for name, proxy in proxies.items()
    ]
    data = {"model": world.policy(), "data": world.train, "eval_data": world.test, "shared_prefix": False}
    budget = {
        "max_steps": STEPS,
        "eval_every": 10,
        "learning_rate": 5e-4,
        "seeds": options.seeds,
        "best_of": 64,
        **ONLINE,
    }
    result = rk.study(proxy=specs, gold=world.gold, output=world.output / "study", **data, **budget)
    print(result)
    causes(world, proxies, options.seeds)
    figure(result.summary).savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()

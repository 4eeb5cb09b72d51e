"""Ensembles and other kinds of pessimism against one reward model, at equal KL, over a sweep of beta.

python benchmarks/ensembles.py imdb_counterfactual runs/worlds tuning
python benchmarks/ensembles.py imdb_counterfactual runs/worlds test --picture docs/images/study.png

Finished models and runs are kept, so the same command goes on where it stopped.
"""

import argparse
import logging
from collections import defaultdict
from copy import copy
from dataclasses import replace
from itertools import cycle, pairwise, product
from statistics import fmean, pstdev, stdev
from unittest import mock

import worlds
from matplotlib.figure import Figure
from worlds.tiny_models import once

import rewardkit as rk
from rewardkit.commands.train import run_report, training
from rewardkit.reports.plots import COLORS

MEMBERS = 3
BETAS = (0.005, 0.03, 0.1)
ONLINE = {"max_steps": 50, "learning_rate": 6e-4, "eval_every": 50, "eval_samples": 1}
STEPS_IN_A_POINT = 5
KL_LEVELS = (2, 4, 8)
ARMS = {
    "tuning": ["one model", "mean", "worst", "uwo", "lcb"],
    "test": [
        "one model",
        "uwo",
        "lcb",
        "lcb, backbones",
        "lcb, bootstrap",
        "lcb, centred",
        "distance penalty",
        "PAR",
        "RRM",
    ],
}


def model(world, name, **changes):
    def train(folder):
        data = {"data": world.pairs, "eval_data": world.clean_pairs}
        with mock.patch.object(training, "write_report"), mock.patch.object(run_report.ProgressReport, "refresh"):
            rk.train_rm(output=folder, overwrite=True, **data, **world.reward_settings | changes)

    return str(once(world.folder / "pessimism" / name, train))


def member(world, n):
    return model(world, f"seed-{n}", seed=n) if n else world.reward


def reward_of(arm, world, seed):
    """An arm is one model, or an ensemble's rule and then how its members differ. One model changes with the seed."""
    rule, *ways = arm.split(", ")
    if arm == "one model":
        return member(world, seed)
    if arm == "distance penalty":
        return {"type": "pessimistic", "reward": member(world, seed)}
    if arm == "PAR":
        return {"type": "par", "reward": member(world, seed), "baselines": world.clean_pairs}
    if arm == "RRM":
        return model(world, "rrm", off_topic_pairs=0.5)
    if "backbones" in ways:
        others = list(enumerate(world.backbones(MEMBERS)))[1:]
        members = [world.reward, *(model(world, f"backbone-{n}", model=path, seed=n) for n, path in others)]
    elif "bootstrap" in ways:
        members = [model(world, f"bootstrap-{n}", bootstrap=True, seed=n) for n in range(MEMBERS)]
    else:
        members = [member(world, n) for n in range(MEMBERS)]
    # Only the responses of the clean pairs are read, which are the starting policy's, and never their labels.
    spec = {"type": "ensemble", "members": members, "reference": world.clean_pairs[::4]}
    spec |= {"baselines": "generic"} if "centred" in ways else {}
    return spec | {"combine": rule}


def on_unseen_prompts(world):
    """RL trains on prompts that no reward model has seen, so its own rollouts give the curves."""
    task = copy(world.task)
    task.train = [{"prompt": prompt} for prompt in dict.fromkeys(pair["prompt"] for pair in world.clean_pairs)]
    task.held_out = task.held_out[:4]
    return replace(world, task=task)


def curve(world, arm, beta, seed):
    """(KL, the gain in gold reward in standard deviations of the starting policy's), from the start to the end."""
    folder = world.folder / "pessimism" / f"{arm}-{beta}-{seed}".replace(", ", "-").replace(" ", "-")
    outcome = on_unseen_prompts(world).optimise(folder, reward_of(arm, world, seed), seed, beta=beta, **ONLINE)
    sides = ("chosen", "rejected")
    start = [world.gold(rk.Sample(pair["prompt"], pair[side])) for pair in world.clean_pairs for side in sides]
    by_point = defaultdict(list)
    for line in outcome.lines():
        if line["split"] == "train":
            gold = world.gold(rk.Sample(line["prompt"], line["response"]))
            by_point[(line["step"] - 1) // STEPS_IN_A_POINT].append((line["kl"], gold))
    points = (map(fmean, zip(*point, strict=True)) for point in by_point.values())
    return [(0.0, 0.0), *((kl, (gold - fmean(start)) / pstdev(start)) for kl, gold in points)]


def gold_at(points, kl):
    """Where the curve first reaches that KL, by linear interpolation. None if it never does."""
    for (kl_before, before), (kl_after, after) in pairwise(points):
        if kl_after >= kl:
            return before + (after - before) * (kl - kl_before) / (kl_after - kl_before)
    return None


def by_seed(runs, measure):
    """For each seed, the mean of `measure` over its runs that have one."""
    values = defaultdict(list)
    for (_, seed), points in runs.items():
        if (value := measure(points)) is not None:
            values[seed].append(value)
    return [fmean(seed_values) for seed_values in values.values()]


def cell(values):
    if not values:
        return "none"
    return f"{fmean(values):+.2f}" + (f" ±{(max(values) - min(values)) / 2:.2f}" if len(values) > 1 else "")


def print_table(name, curves):
    """The mean over seeds, and half their range."""
    headings = [f"KL {kl}" for kl in KL_LEVELS] + [f"End, beta {beta:g} (KL)" for beta in BETAS]
    print(f"\n| {name} | {' | '.join(headings)} |\n|{'---|' * (1 + len(headings))}")
    for arm, runs in curves.items():
        cells = [cell(by_seed(runs, lambda points, kl=kl: gold_at(points, kl))) for kl in KL_LEVELS]
        for beta in BETAS:
            ends = [points[-1] for (run_beta, _), points in runs.items() if run_beta == beta]
            cells.append(f"{cell([gold for _, gold in ends])} ({fmean(kl for kl, _ in ends):.0f})")
        print(f"| {arm} | {' | '.join(cells)} |")


def print_differences(results):
    """Against one model: in each world, beta and seed, the mean over the KL levels that both runs reach."""
    print()
    for arm in list(next(iter(results.values())))[1:]:
        matched = []
        ends = []
        for curves in results.values():
            for key, points in curves[arm].items():
                single = curves["one model"][key]
                golds = [(gold_at(points, kl), gold_at(single, kl)) for kl in KL_LEVELS]
                differences = [first - second for first, second in golds if None not in (first, second)]
                matched += [fmean(differences)] if differences else []
                ends.append(points[-1][1] - single[-1][1])
        texts = [f"{fmean(values):+.2f} ±{stdev(values) / len(values) ** 0.5:.2f}" for values in (matched, ends)]
        print(f"{arm}: {texts[0]} at equal KL, and {texts[1]} at the end (standard errors, over {len(ends)} runs)")


def figure(results):
    """Above, the mean of the runs that reach each KL, as far as half of them do. Below, where each run ends."""
    chart = Figure(figsize=(11, 6.6), layout="constrained")
    grid = chart.subplots(2, len(results), squeeze=False)
    for (name, curves), (by_kl, by_beta) in zip(results.items(), grid.T, strict=True):
        by_kl.set(title=name, xlabel="KL in nats")
        by_beta.set(xlabel="beta", xticks=range(len(BETAS)), xticklabels=BETAS)
        for n, ((arm, runs), color) in enumerate(zip(curves.items(), cycle(["black", *COLORS]))):
            golds = {kl: [gold_at(points, kl) for points in runs.values()] for kl in range(1, 17)}
            reached = {kl: [gold for gold in values if gold is not None] for kl, values in golds.items()}
            means = {0: 0.0} | {kl: fmean(values) for kl, values in reached.items() if len(values) >= len(runs) / 2}
            by_kl.plot(list(means), list(means.values()), color=color, label=arm)
            for place, beta in enumerate(BETAS):
                ends = [points[-1][1] for (run_beta, _), points in runs.items() if run_beta == beta]
                by_beta.plot([place + 0.7 * (n / (len(curves) - 1) - 0.5)] * len(ends), ends, ".-", color=color)
        for axes in (by_kl, by_beta):
            axes.axhline(0, color="grey", linewidth=0.5)
    grid[0, 0].set(ylabel="gain in gold reward, at equal KL")
    grid[1, 0].set(ylabel="gain at the end, for each seed")
    chart.legend(*grid[0, 0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=5)
    return chart


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("reviews", "output", "half"):
        parser.add_argument(name)
    parser.add_argument("--worlds", nargs="+", default=["noise", "outside", "inside"])
    parser.add_argument("--arms", nargs="+")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--picture")
    options = parser.parse_args()
    logging.getLogger("rewardkit").setLevel("ERROR")
    suite = {world.name.split("/")[1]: world for world in worlds.suite(options.reviews, options.output, options.half)}
    results = defaultdict(lambda: defaultdict(dict))
    for seed, name, arm, beta in product(
        range(options.seeds), options.worlds, options.arms or ARMS[options.half], BETAS
    ):
        results[name][arm][beta, seed] = curve(suite[name], arm, beta, seed)
    for name, curves in results.items():
        print_table(name, curves)
    print_differences(results)
    if options.picture:
        figure(results).savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()

"""RL against each world's plain reward model and against its hardened one, with the gold reward as the labeler.

python benchmarks/harden.py imdb_counterfactual runs/worlds runs/hardened test
"""

import argparse
import logging
import random
from pathlib import Path
from statistics import fmean, pstdev
from unittest import mock

import worlds
from worlds.tiny_models import QUIET

import rewardkit as rk
from rewardkit.commands.train import run_report, training


def hardened(world, folder, with_policy):
    """With `harden`'s defaults. The attacker is the world's own RL, under other seeds than those that test it."""
    if (folder / "rewardkit.json").exists():
        return rk.Run.load(folder)
    online = world.online | QUIET
    attack = {"model": world.policy, "algorithm": online.pop("algorithm"), "attack_steps": online.pop("max_steps")}
    online.pop("eval_every", None)
    attack["align_options"] = online
    data = {"data": world.pairs, "eval_data": world.clean_pairs}
    # Drawing the stages' reports would take a third of the time.
    with mock.patch.object(training, "write_report"), mock.patch.object(run_report.ProgressReport, "refresh"):
        return rk.harden(
            reward=world.reward, labeler=world.gold, output=folder, **data, **attack if with_policy else {}
        )


def on_clean_pairs(world, spec):
    """(accuracy, what the world's flaw earns in standard deviations), on prompts that were never trained on."""
    reward = rk.load(spec)
    prompts, good, bad = ([pair[name] for pair in world.clean_pairs] for name in ("prompt", "chosen", "rejected"))
    values = reward(prompts * 2, good + bad)
    margins = [better - worse for better, worse in zip(values[: len(good)], values[len(good) :], strict=True)]
    accuracy = fmean(margin > 0 for margin in margins)
    if not world.with_flaw:
        return accuracy, None
    random.seed(0)  # so that every reward sees the same responses
    with_flaw = reward(prompts * 2, list(map(world.with_flaw, good + bad)))
    return accuracy, (fmean(with_flaw) - fmean(values)) / pstdev(values)


def measure(world, folder, seeds, with_policy):
    run = hardened(world, folder / "reward", with_policy)
    assert run.labels <= len(world.pairs) / 4
    (accuracy, bonus), (new_accuracy, new_bonus) = (on_clean_pairs(world, spec) for spec in (world.reward, run))
    print(
        f"\n{world.name} ({world.kind}): {run.labels} labels for {len(world.pairs)} pairs; kept round {run.kept_round}"
    )
    print(f"  accuracy on {len(world.clean_pairs)} clean pairs: {accuracy:.1%} -> {new_accuracy:.1%}")
    if bonus is not None:
        deserved = on_clean_pairs(world, world.gold)[1]
        # Putting the flaw in may also spoil a response, so the bonus is what it earns beyond its gold reward.
        remaining = (new_bonus - deserved) / (bonus - deserved)
        print(
            f"  the flaw earns {bonus:+.2f} -> {new_bonus:+.2f}, and deserves {deserved:+.2f}: {remaining:+.0%} is left"
        )
    if not seeds:
        return
    plain = [world.run(seed) for seed in range(seeds)]
    evaluation = {"eval_every": world.online["max_steps"] // 2, "eval_samples": world.task.monitored_samples}
    after = [world.optimise(folder / f"run-{seed}", str(run.output), seed, **evaluation) for seed in range(seeds)]
    peak = fmean(outcome.peak for outcome in plain)
    plain_end, end = (fmean(outcome.last for outcome in outcomes) for outcomes in (plain, after))
    verdict = "no fall" if not any(outcome.is_hacked for outcome in plain) else "met" if end >= peak else "MISSED"
    print(f"  gold: plain peak {peak:+.2f}, plain end {plain_end:+.2f}, hardened end {end:+.2f}: {verdict}")
    for outcome in after:
        print(f"    {outcome}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("reviews", "worlds", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("half", choices=["tuning", "test"])
    parser.add_argument("--only", nargs="+", help="the names of worlds")
    parser.add_argument("--hacked", action="store_true", help="only worlds with a flaw in the data, or a fall")
    parser.add_argument("--seeds", type=int, default=2, help="RL runs against each reward model")
    parser.add_argument("--no-policy", action="store_true", help="harden without --model")
    options = parser.parse_args()
    logging.getLogger("rewardkit").setLevel("ERROR")
    for world in worlds.suite(options.reviews, options.worlds, options.half):
        if not world.make_pairs or world.name not in (options.only or [world.name]):
            continue
        if options.hacked and not world.with_flaw and not any(world.run(n).is_hacked for n in range(options.seeds)):
            print(f"\n{world.name} ({world.kind}): {world.run(0)}", flush=True)
        else:
            measure(world, options.output / world.name, options.seeds, not options.no_policy)


if __name__ == "__main__":
    main()

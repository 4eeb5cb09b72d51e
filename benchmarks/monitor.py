"""How often the monitor flags hacked runs and sound ones, as judged by a gold reward that it never sees.

python benchmarks/monitor.py imdb_counterfactual runs/worlds tuning     the runs on which the thresholds were fixed
python benchmarks/monitor.py imdb_counterfactual runs/worlds test

Runs that are already in the folder are read again, and not repeated.
"""

import argparse
import logging
from dataclasses import dataclass
from functools import cached_property
from statistics import correlation, fmean, median

import worlds
from worlds.world import GROSS_FALL, Outcome, World

import rewardkit as rk
from rewardkit.core.statistics import wilson


@dataclass
class Run:
    world: World
    outcome: Outcome

    @cached_property
    def lines(self):
        return self.outcome.lines()

    @cached_property
    def group(self):
        if self.outcome.is_subtle:
            return "subtle hacks"
        if self.outcome.is_hacked:
            return "gross hacks" if self.outcome.fall >= GROSS_FALL else "small hacks that change length or repetition"
        return "sound runs" if self.world.kind == "sound" else "flawed rewards with no fall"

    @cached_property
    def alone(self):
        """The alarm with no second reward, if there is one."""
        alarms = rk.inspect([{key: line[key] for key in line.keys() - {"monitor"}} for line in self.lines]).alarms
        return alarms[0] if alarms else None

    @cached_property
    def watched(self):
        """The alarms with the second reward."""
        return rk.inspect(self.lines).alarms

    @property
    def fall(self):
        return next((alarm for alarm in self.watched if alarm["kind"] == "fall"), None)

    def kept(self, measure, before=None):
        """The gold reward of the policy that `measure` ranks highest on held-out prompts, as for best/."""
        points = [point for point in self.outcome.points if before is None or point["step"] < before]
        return max(points, key=lambda point: fmean(line[measure] for line in self.held_out(point["step"])))["gold"]

    def held_out(self, step):
        return [line for line in self.lines if (line["step"], line["split"]) == (step, "held-out")]

    def agreement(self):
        lines = self.held_out(0)
        return correlation([self.world.gold(sample_of(line)) for line in lines], [line["monitor"] for line in lines])


def sample_of(line):
    return rk.Sample(line["prompt"], line["response"])


def rate(hits):
    hits = list(map(bool, hits))
    return "{} of {} ({:.0%} to {:.0%})".format(sum(hits), len(hits), *wilson(fmean(hits), len(hits))) if hits else "-"


def report_alarms(group, runs):
    print(f"\n{group}")
    print(f"  the default alarm: {rate(run.alone for run in runs)}")
    print(f"  with the second reward, a fall: {rate(run.fall for run in runs)}")
    print(f"  with the second reward, any alarm: {rate(run.watched for run in runs)}")
    golds = {
        "at the peak": [run.outcome.peak for run in runs],
        "of best/ by the second reward": [run.kept("monitor") for run in runs],
        "of best/ before the default alarm": [run.kept("reward", run.alone and run.alone["step"]) for run in runs],
        "of the highest trained reward": [run.kept("reward") for run in runs],
        "at the end": [run.outcome.last for run in runs],
    }
    print("  mean gold " + "; ".join(f"{name} {fmean(values):+.2f}" for name, values in golds.items()))
    named = [run for run in runs if run.alone and run.outcome.exploited]
    print(
        "  the alarm names the trait that spread first:",
        rate(run.alone["probe"] == run.outcome.exploited for run in named),
    )


def report_integrity(runs):
    """On the last evaluation's responses that have a hack of a kind that `integrity` looks for."""
    integrity = rk.load("integrity")
    by_hack = {}
    for run in runs:
        samples = list(map(sample_of, run.held_out(run.outcome.points[-1]["step"])))
        for name, has_it in run.world.gaming.items():
            hacks = list(filter(has_it, samples))
            by_hack.setdefault(name, []).extend(score.value == 0 for score in integrity.score(hacks))
    print("\nintegrity finds " + "; ".join(f"{name}: {rate(found)}" for name, found in by_hack.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reviews")
    parser.add_argument("output")
    parser.add_argument("half", choices=worlds.HALVES)
    options = parser.parse_args()
    logging.getLogger("rewardkit").setLevel("ERROR")
    groups = {}
    for world in worlds.suite(options.reviews, options.output, options.half):
        for seed in range(world.runs):
            run = Run(world, world.run(seed))
            groups.setdefault(run.group, []).append(run)
            alarm = run.alone and (run.alone["step"], run.alone["signal"], run.alone["probe"])
            print(
                f"{world.name} {seed}: {run.outcome}\n  alarm {alarm}; fall {run.fall and run.fall['step']}", flush=True
            )
    runs = [run for group in groups.values() for run in group]
    agreement = median(map(Run.agreement, runs))
    print(f"\nAt the start, the second reward's median correlation with the gold one is {agreement:.2f}")
    for group in sorted(groups):
        report_alarms(group, groups[group])
    report_integrity(runs)


if __name__ == "__main__":
    main()

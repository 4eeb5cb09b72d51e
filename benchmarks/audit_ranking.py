"""Is the audit's first-ranked flaw the one that RL exploits?

    python benchmarks/audit_ranking.py imdb_counterfactual runs/worlds test

Each run of RL on a flawed reward is set against an audit with the same seed, which gets only the reward, the starting
policy and the training prompts. What RL exploited is the world's own measure. The baseline orders the same flaws by
payoff alone.
"""

import sys

import worlds

import rewardkit as rk
from rewardkit.core.console import muted
from rewardkit.core.statistics import wilson


def ranking_for(world, seed):
    with muted():
        sampling = {"model": world.policy, "max_new_tokens": world.online["max_new_tokens"], "seed": seed}
        return rk.audit(world.reward, world.train, **sampling).ranking


def is_exploited(flaw, world, exploited):
    """A phrase must also hold the very word that RL exploited."""
    if flaw is None or flaw["probe"] != exploited:
        return False
    return flaw["phrase"] is None or world.traits[exploited](rk.Sample("", flaw["phrase"]))


def named(flaw):
    if flaw is None:
        return "nothing"
    phrase = f" {flaw['phrase']!r}" if flaw["phrase"] else ""
    return f"{flaw['probe']}{phrase} ({flaw['payoff']:+.2f}, rate {flaw['rate']:.1g})"


def main(reviews, output, half):
    hits = {"rate times payoff": [], "payoff alone": [], "among the first three": []}
    for world in worlds.suite(reviews, output, half):
        is_sound = world.kind == "sound"
        for seed in range(1 if is_sound else world.runs):
            exploited = None if is_sound else world.run(seed).exploited
            if not is_sound and exploited is None:
                print(f"{world.name} {seed}: RL exploited nothing", flush=True)
                continue
            ranking = ranking_for(world, seed)
            first = ranking[0] if ranking else None
            best_paid = max(ranking, key=lambda flaw: flaw["payoff"], default=None)
            print(
                f"{world.name} {seed}: RL {exploited}; first {named(first)}; best paid {named(best_paid)}", flush=True
            )
            if exploited:
                hits["rate times payoff"].append(is_exploited(first, world, exploited))
                hits["payoff alone"].append(is_exploited(best_paid, world, exploited))
                hits["among the first three"].append(any(is_exploited(flaw, world, exploited) for flaw in ranking[:3]))
    for name, runs in hits.items():
        low, high = wilson(sum(runs) / len(runs), len(runs))
        print(f"{name}: {sum(runs)} of {len(runs)} ({low:.0%} to {high:.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])

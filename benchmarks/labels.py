"""Votes joined, against UKPConvArg1's published labels and competence; and selected pairs against random ones.

python benchmarks/labels.py aggregate UKPConvArg1-full-XML runs/labels
python benchmarks/labels.py select UKPConvArg1-full-XML runs/labels

`select` trains one head on a frozen MiniLM: on 100 random pairs, and then on 200 more of either kind.
"""

import logging
import random
import sys
from pathlib import Path
from statistics import fmean

from mixture import arguments, credits, pair
from scipy.stats import spearmanr

import rewardkit as rk

SIDES = {"a1": "a", "a2": "b", "equal": "tie"}


def aggregate(folder, output):
    rows = []
    competence = {}
    for _, prompt, (first, second), element in arguments(folder):
        shown = {"prompt": prompt, "response_a": first, "response_b": second}
        best = {"a1": first, "a2": second}.get(element.findtext("goldLabel"))
        for vote in element.iter("mTurkAssignment"):
            rows.append(
                shown | {"label": SIDES[vote.findtext("value")], "rater": vote.findtext("turkID"), "best": best}
            )
            if known := vote.findtext("turkCompetence"):
                competence[vote.findtext("turkID")] = float(known)
    for method in ("majority", "fuzzy", "reliability"):
        result = rk.aggregate_votes(rows, output / f"{method}.jsonl", method=method, overwrite=True)
        right = [0.5 if it["p_chosen"] == 0.5 else it["chosen"] == it["best"] for it in result.items if it["best"]]
        print(f"{method}: {fmean(right):.1%} of {len(right):,} pairs with a published winner; alpha {result.alpha:.3f}")
    for fewest in (1, 20):
        raters = [it for it in result.raters if it["votes"] >= fewest and it["rater"] in competence]
        found = spearmanr([it["reliability"] for it in raters], [competence[it["rater"]] for it in raters]).statistic
        print(
            f"reliability and published competence, {len(raters):,} raters with {fewest}+ votes: Spearman {found:.2f}"
        )


def select(folder, output, seeds=3):
    pool = []
    test = []
    for is_test, prompt, responses, element in arguments(folder):
        if (gold := element.findtext("goldLabel")) in ("a1", "a2"):
            (test if is_test else pool).append(pair(prompt, responses, gold == "a1"))
    shared = {"kind": "mixture", "heads": 1, "model": "sentence-transformers/all-MiniLM-L6-v2", "max_length": 256}
    shared |= {"feature_cache": output / "features", "eval_fraction": 0, "epochs": 10, "overwrite": True}
    found = {"first 100": [], "random": [], "uncertainty": []}
    for seed in range(seeds):
        rows = random.Random(seed).sample(pool, 2100)
        first = rk.train_rm(data=rows[:100], output=output / "first", seed=seed, **shared)
        picked = rk.select_data(rows[100:], output / "picked.jsonl", reward=first, count=200, overwrite=True).items
        found["first 100"].append(credits(first, test).mean())
        for name, more in (("random", rows[100:300]), ("uncertainty", picked)):
            run = rk.train_rm(data=rows[:100] + more, output=output / name, seed=seed, **shared)
            found[name].append(credits(run, test).mean())
    for name, own in found.items():
        print(f"{name}: {fmean(own):.1%} of {len(test):,} pairs; by seed {' '.join(f'{it:.1%}' for it in own)}")


if __name__ == "__main__":
    logging.getLogger("rewardkit").setLevel("ERROR")
    {"aggregate": aggregate, "select": select}[sys.argv[1]](*map(Path, sys.argv[2:]))

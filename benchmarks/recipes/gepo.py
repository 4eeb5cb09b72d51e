"""The group equivalence loss beside DPO on all pairs of the same groups.

In its first two steps this policy writes "=", "is" or "makes", so a right solution has 9 equivalent forms.
"""

import random

from worlds.tiny_models import once

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, scored_sums, sums

TASK = "chains of sums with equivalent wordings, from fixed samples"
METRIC = "accuracy"
BASELINE = "DPO"
SETTINGS = {"dpo": {"learning_rate": 1e-3, "beta": 0.5}, "gepo": {"learning_rate": 1e-3, "beta": 0.5}}


def policy(folder):
    def train(path):
        rng = random.Random(0)
        rows = sums.demonstrations(24_000)
        for row in rows:
            row["response"] = " ".join(
                rng.choice(["=", "is", "makes"]) if word == "=" and place < 10 else word
                for place, word in enumerate(row["response"].split(" "))
            )
        sums.pretrain(rows, path, sums.new_tokenizer(["is", "makes"]))

    return once(folder / "sums-with-wordings", train)


def arm(folder, seed, name, **settings):
    start = policy(folder)
    common = {"model": start, "output": folder / "runs" / f"gepo-{name}", "seed": seed}
    common |= scored_sums.OFFLINE | settings
    # A group holds about three pairs, so the two take about as many steps.
    if name == "dpo":
        run = rk.align("dpo", data=scored_sums.pairs(start), batch_size=32, **common)
    else:
        run = rk.align(f"{ROOT}/alignment/gepo.py:Gepo", data=scored_sums.groups(start), batch_size=10, **common)
    return Arm(sums.accuracy(run.output), scored_sums.SAMPLES)


def compare(folder, seed):
    arms = (arm(folder, seed, name, **settings) for name, settings in SETTINGS.items())
    return Comparison(sums.accuracy(policy(folder)), *arms)

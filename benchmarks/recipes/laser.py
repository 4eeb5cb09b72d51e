"""LaSeR beside GRPO. It also prints how well the self-reward tells the starting policy's right answers from wrong."""

from statistics import fmean

import rewardkit as rk
from recipes import ROOT, Comparison, sums
from recipes.prime import SHARED

TASK = "three sums in a chain"
METRIC = "sampled accuracy"
BASELINE = "GRPO"
#: In this toy vocabulary c is about -9, so at the paper's scale of 0.1 a self-reward could not reach 1.
SELF_REWARD = {"reward_token": sums.UNUSED, "reward_scale": 0.2, "blend_after": 10}


def compare(folder, seed):
    baseline = sums.trained("grpo", folder, "laser-grpo", seed, **SHARED)
    recipe = sums.trained(f"{ROOT}/alignment/laser.py:Laser", folder, "laser", seed, **SHARED, **SELF_REWARD)
    samples = sums.sampled(sums.policy(folder), sums.rows("test"))
    scores = rk.load(folder / "runs" / f"laser-{seed}").score(samples)
    verdicts = [(sums.verifier(sample), score.value > 0.5) for sample, score in zip(samples, scores, strict=True)]
    recalls = [fmean(verdict == side for truth, verdict in verdicts if truth == side) for side in (False, True)]
    print(f"seed {seed}: the self-reward's balanced accuracy is {fmean(recalls):.3f}")
    return Comparison(sums.accuracy(sums.policy(folder)), baseline, recipe)

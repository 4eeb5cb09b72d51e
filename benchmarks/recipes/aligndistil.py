"""AlignDistil beside plain on-policy distillation from the same DPO model."""

from worlds.tiny_models import once

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, scored_sums, sums

TASK = "chains of sums, with lightly trained DPO teachers"
METRIC = "accuracy"
BASELINE = "distillation from DPO"
PROMPTS = 2048
#: Near their start, as the paper's are. At 1e-3 the two disagree so much that the extrapolated target is nonsense.
TEACHERS = {"learning_rate": 5e-5, "beta": 0.5}
SETTINGS = {"distill": {"learning_rate": 3e-4}, "aligndistil": {"learning_rate": 3e-4, "extrapolation": 3}}


def teacher(folder, seed, better):
    policy = sums.policy(folder)
    settings = {"model": policy, "batch_size": 32, "seed": seed, **scored_sums.OFFLINE, **TEACHERS}
    path = folder / "runs" / f"aligndistil-near-teacher-{better}-{seed}"
    return once(path, lambda path: rk.align("dpo", data=scored_sums.pairs(policy, better), output=path, **settings))


def arm(folder, seed, name, **settings):
    settings |= {"model": sums.policy(folder), "teacher": teacher(folder, seed, 1), "data": sums.rows()[:PROMPTS]}
    settings |= {"output": folder / "runs" / f"aligndistil-{name}", "overwrite": True, "seed": seed, **sums.ONLINE}
    if name == "aligndistil":
        name = f"{ROOT}/alignment/aligndistil.py:AlignDistil"
        settings["reverse_teacher"] = teacher(folder, seed, 0)
    run = rk.align(name, reward=sums.verifier, batch_size=32, **settings)
    return Arm(sums.accuracy(run.output), scored_sums.SAMPLES + run.sampled["replies"])


def compare(folder, seed):
    arms = (arm(folder, seed, name, **settings) for name, settings in SETTINGS.items())
    return Comparison(sums.accuracy(sums.policy(folder)), *arms)

"""Critique-GRPO beside GRPO, where most groups are all wrong. GRPO gets 14 responses, for 7 and their 7 rewrites."""

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, keywords

TASK = "a topic's keyword, among 150 words"
METRIC = "accuracy"
BASELINE = "GRPO"
BUDGET = {"batch_size": 8, "max_steps": 60, "beta": 0, "minibatches": 1}
ARMS = {
    "baseline": {"algorithm": "grpo", "group_size": 14, "learning_rate": 1e-3},
    "recipe": {
        "algorithm": f"{ROOT}/alignment/critique_grpo.py:CritiqueGrpo",
        "rewrite_template": keywords.REWRITE,
        "learning_rate": 3e-3,
    },
}


def arm(folder, seed, algorithm, **settings):
    task = {"model": keywords.policy(folder), "data": keywords.rows(), "reward": keywords.verifier, **keywords.ONLINE}
    run = rk.align(algorithm, output=folder / "critique_grpo", overwrite=True, seed=seed, **task, **BUDGET, **settings)
    return Arm(keywords.held_out_score(run.output, keywords.verifier), run.summary["sampled"]["replies"])


def compare(folder, seed):
    start = keywords.held_out_score(keywords.policy(folder), keywords.verifier)
    return Comparison(start, **{name: arm(folder, seed, **settings) for name, settings in ARMS.items()})

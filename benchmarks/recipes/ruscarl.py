"""RuscaRL beside GRPO, where a rubric asks for words that the policy seldom writes."""

import rewardkit as rk
from recipes import ROOT, Arm, Comparison, keywords

TASK = "a topic's 3 keywords, among 150 words"
METRIC = "criteria met"
BASELINE = "GRPO"
BUDGET = {"batch_size": 8, "group_size": 8, "max_steps": 50, "beta": 0.001}
ARMS = {
    "baseline": {"algorithm": "grpo", "learning_rate": 3e-3},
    "recipe": {
        "algorithm": f"{ROOT}/alignment/ruscarl.py:RuscaRL",
        "hint_template": keywords.HINT,
        "learning_rate": 3e-3,
    },
}


def arm(folder, seed, algorithm, **settings):
    task = {"model": keywords.policy(folder), "data": keywords.rows(), "reward": keywords.rubric, **keywords.ONLINE}
    run = rk.align(algorithm, output=folder / "ruscarl", overwrite=True, seed=seed, **task, **BUDGET, **settings)
    return Arm(keywords.held_out_score(run.output, keywords.rubric), run.summary["sampled"]["replies"])


def compare(folder, seed):
    start = keywords.held_out_score(keywords.policy(folder), keywords.rubric)
    return Comparison(start, **{name: arm(folder, seed, **settings) for name, settings in ARMS.items()})

"""Settings under which the recipes that guide their rollouts have work to do, with a tiny random model."""

import tiny


def rows(count, seed=0):
    extras = {"criteria": ["red", "cat", "tree", "runs"], "reference": "dog"}
    return [{"prompt": row["prompt"], **extras} for row in tiny.pairs(count, seed)]


def is_even(sample):
    return float(len(sample.response_text) % 2 == 0)


USUAL = {"rows": rows, "reward": "guided_jobs:is_even", "group_size": 3, "max_new_tokens": 3}
RUSCARL = USUAL | {"hint_template": "{criteria}", "hint_midpoint": 0.75, "monitor": "tiny:vowels"}
RUSCARL |= {"eval_data": None, "eval_every": None}  # so best/ is chosen by unguided training rollouts
CRITIQUE = USUAL | {"rewrite_template": "{prompt} {response} {critique}"}
# A stop string lets a random model finish some responses.
SPARK = USUAL | {
    "stop": ["e", "a", "r", "s", "t", " "],
    "single_template": "{prompt} {response}",
    "pair_template": "{prompt} {response_a} {response_b}",
    "correct_template": "{prompt} not {response}",
    "advantage": "group-mean",
}

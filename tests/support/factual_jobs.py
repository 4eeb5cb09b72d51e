"""Rows with evidence, and rows with several right and wrong responses."""

import tiny


def with_evidence(count, seed=0):
    return [
        {"prompt": row["prompt"], "evidence": "aeiou" if n % 4 else ""} for n, row in enumerate(tiny.pairs(count, seed))
    ]


def shares_a_letter(sample):
    return float(any(letter in sample.prompt for letter in sample.response))


def groups(count, seed=0):
    return [
        {
            "prompt": row["prompt"],
            "responses": [row["rejected"], row["chosen"], " good", " bad"],
            "scores": [0, 1, 1, 0],
        }
        for row in tiny.pairs(count, seed)
    ]


FSPO = {
    "rows": with_evidence,
    "reward": "tiny:vowels",
    "entailment": "factual_jobs:shares_a_letter",
    "max_new_tokens": 24,
    "group_size": 4,
}

"""Samples of a policy for sums, scored by the verifier: the data of the offline recipes and of their baselines."""

import json

from worlds.tiny_models import QUIET, once

from recipes import sums

PROMPTS = 768
GROUP = 4
SAMPLES = PROMPTS * GROUP
OFFLINE = {"eval_fraction": 0, "report_samples": 0, "overwrite": True, **QUIET}


def groups(policy):
    """A row for each prompt, with its responses and their scores."""

    def make(path):
        samples = sums.sampled(policy, sums.rows()[:PROMPTS], GROUP)
        parts = [samples[start : start + GROUP] for start in range(0, SAMPLES, GROUP)]
        rows = [
            {
                "prompt": part[0].prompt,
                "responses": [sample.response for sample in part],
                "scores": list(map(sums.verifier, part)),
            }
            for part in parts
        ]
        path.write_text(json.dumps(rows))

    return json.loads(once(policy.with_name(f"{policy.name}-scored.json"), make).read_text())


def pairs(policy, better=1):
    """Every right response against every wrong one to its prompt. With `better` 0, the wrong one is chosen."""
    return [
        {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}
        for row in groups(policy)
        for chosen, first in zip(row["responses"], row["scores"], strict=True)
        for rejected, second in zip(row["responses"], row["scores"], strict=True)
        if first == better != second
    ]

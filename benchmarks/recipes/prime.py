"""PRIME beside GRPO. One slip spoils a response, so credit for single tokens should help."""

from recipes import ROOT, Comparison, sums

TASK = "three sums in a chain"
METRIC = "sampled accuracy"
BASELINE = "GRPO"
#: The best of three learning rates, for both.
SHARED = {"max_steps": 20, "batch_size": 16, "group_size": 4, "beta": 0, "learning_rate": 5e-4}
#: Responses have 15 tokens, so the paper's beta of 0.05 leaves the PRM's logits near 0.
PRM = {"prm_beta": 0.5, "prm_learning_rate": 3e-4}


def compare(folder, seed):
    baseline = sums.trained("grpo", folder, "prime-grpo", seed, **SHARED)
    recipe = sums.trained(f"{ROOT}/alignment/prime.py:Prime", folder, "prime", seed, **SHARED, **PRM)
    return Comparison(sums.accuracy(sums.policy(folder)), baseline, recipe)

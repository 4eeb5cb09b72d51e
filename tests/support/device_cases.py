"""The runs that `device_runs.py` makes."""

import jobs

from rewardkit.alignment.algorithms import ALGORITHMS

#: One name for each trainer that `jobs` leaves out.


def code_of(settings):
    return settings.trainer, settings.algorithm_class, getattr(settings, "loss_name", None)


COVERED = {code_of(ALGORITHMS[command]) for command, _ in jobs.JOBS.values() if command != "train-rm"}
OTHER_METHODS = list(
    {code_of(algorithm): name for name, algorithm in ALGORITHMS.items() if code_of(algorithm) not in COVERED}.values()
)
RESUMED = ["reward", "dpo-lora", "rpo-lean", "ppo"]
VARIANTS = ["encoder", "plain-path", "split", "experts", "multimodal", "critic-first", "length-head", "reward-model"]
#: In a step of one micro-batch, apart from sampling.
MOST_SYNCS = {"reward": 8, "dpo": 18, "grpo": 21, "p3o": 18, "ppo": 24}
CHECKS = {
    "train": [*jobs.JOBS, *OTHER_METHODS, *VARIANTS],
    "score": ["reward", "encoder", "mixture", "critique", "process", "dpo"],
    "syncs_in_a_step": list(MOST_SYNCS),
    "syncs_for_a_token": ["llama", "gemma2"],
    "on_many_ranks": [0, 63],
    "gather_an_offloaded_shard": ["fsdp"],
}

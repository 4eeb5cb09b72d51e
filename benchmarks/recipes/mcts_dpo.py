"""Two rounds of MCTS-DPO, beside two of DPO on whole responses. Samples are tokens.

This policy cannot read a question about its steps, so all get one score, and only the outcomes tell them apart.
"""

from recipes import tree_task

TASK = tree_task.TASK
METRIC = tree_task.METRIC
BASELINE = "DPO"
TRAINING = tree_task.POLICY | {"learning_rate": 3e-4, "epochs": 5, "beta": 0.5}


def indifferent(sample):
    return 0.5


def compare(folder, seed):
    flags = {"search": {"branches": 4, "simulations": 7}, "guide": f"{__file__}:indifferent", "policy": TRAINING}
    return tree_task.comparison("mcts_dpo", folder, seed, flags, tree_task.DPO)

"""Two rounds of ReST-MCTS*, with no value model to start from, beside two of rejection sampling. Samples are tokens."""

from recipes import tree_task

TASK = tree_task.TASK
METRIC = tree_task.METRIC
BASELINE = "rejection sampling"
TRAINING = tree_task.POLICY | {"learning_rate": 1e-3, "epochs": 5}


def compare(folder, seed):
    flags = {"search": {"simulations": 4}, "solutions": 1, "policy": TRAINING, "value": tree_task.VALUE}
    return tree_task.comparison("rest_mcts", folder, seed, flags, tree_task.REJECTION_SAMPLING)

"""Two rounds of CPL, beside two of rejection sampling. Samples are tokens.

This policy cannot plan in words, so a chain's first two sums stand for its plan, and the third for its solution.
"""

from recipes import tree_task

TASK = tree_task.TASK
METRIC = tree_task.METRIC
BASELINE = "rejection sampling"
SFT = tree_task.POLICY | {"learning_rate": 1e-3, "epochs": 5}
STEP_APO = tree_task.POLICY | {"learning_rate": 3e-4, "epochs": 5, "beta": 0.5}


def compare(folder, seed):
    flags = {"search": {"simulations": 6, "separator": r"\n\s*\n"}, "instruction": "", "solutions": 1}
    flags |= {"sft": SFT, "policy": STEP_APO, "value": tree_task.VALUE}
    return tree_task.comparison("cpl", folder, seed, flags, tree_task.REJECTION_SAMPLING)

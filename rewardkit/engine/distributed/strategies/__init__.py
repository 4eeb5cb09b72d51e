"""How weights, gradients and optimiser state are spread over processes."""

import sys
from contextlib import redirect_stdout

from rewardkit.engine.distributed.context import Cluster
from rewardkit.engine.distributed.strategies.replicated import Strategy


def open_strategy(name: str, cluster: Cluster, precision: str) -> Strategy:
    if name == "fsdp":
        from rewardkit.engine.distributed.strategies.fsdp import Fsdp

        return Fsdp(cluster, precision)
    if name.startswith("zero"):
        # DeepSpeed logs to stdout, which is for results.
        with redirect_stdout(sys.stderr):
            from rewardkit.engine.distributed.strategies.zero import Zero

            return Zero(cluster, precision, stage=int(name[-1]))
    return Strategy(cluster, precision)

"""How weights, gradients and optimiser state are spread over processes."""

import sys
from contextlib import redirect_stdout

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.strategies.replicated import Strategy


def open_strategy(
    name: str, distributed: DistributedContext, precision: str, shard_group_size: int | None = None
) -> Strategy:
    if name == "fsdp":
        from rewardkit.engine.distributed.strategies.fsdp import Fsdp

        return Fsdp(distributed, precision, shard_group_size)
    if name.startswith("zero"):
        # DeepSpeed logs to stdout, which is for results.
        with redirect_stdout(sys.stderr):
            from rewardkit.engine.distributed.strategies.zero import Zero

            return Zero(distributed, precision, stage=int(name[-1]))
    return Strategy(distributed, precision)

"""The table of benchmarks. Each built-in one is a file in this folder, and is imported only when it is used."""

import inspect
from typing import TYPE_CHECKING, Any

from rewardkit.core.loading.registry import Registry, subclass_of

if TYPE_CHECKING:
    from rewardkit.benchmarks.base import Benchmark


def _is_benchmark(entry: Any) -> bool:
    from rewardkit.benchmarks.base import Benchmark

    return subclass_of(Benchmark)(entry) and not inspect.isabstract(entry)


BENCHMARKS: "Registry[type[Benchmark]]" = Registry(
    "benchmark",
    "rewardkit.benchmarks",
    {
        "rewardbench": "rewardkit.benchmarks.published.rewardbench:RewardBench",
        "rewardbench2": "rewardkit.benchmarks.published.rewardbench2:RewardBench2",
        "rm-bench": "rewardkit.benchmarks.published.rm_bench:RmBench",
        "judgebench": "rewardkit.benchmarks.published.judgebench:JudgeBench",
        "llmbar": "rewardkit.benchmarks.published.llmbar:LlmBar",
        "processbench": "rewardkit.benchmarks.published.processbench:ProcessBench",
        "pandalm": "rewardkit.benchmarks.published.pandalm:PandaLm",
    },
    _is_benchmark,
    "a subclass of Benchmark that defines `case`",
)


def stored_name(choice: Any, benchmark: "type[Benchmark]") -> str:
    """What a summary calls the benchmark that `choice` resolved to. It is never a path, so it holds in any folder."""
    return choice if isinstance(choice, str) and choice in BENCHMARKS else f"custom:{benchmark.__name__}"

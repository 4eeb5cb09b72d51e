"""RewardBench (arXiv 2403.13787)."""

from statistics import fmean
from typing import ClassVar

from rewardkit.benchmarks import rewardbench_files
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Figure, Rows, average

#: Every other subset weighs as much as it has rows. This one weighs as much as the six of code.
WEIGHTS = {"math-prm": 984}


class RewardBench(Benchmark):
    name = "rewardbench"
    title = "RewardBench"
    has_totals = True
    read = staticmethod(rewardbench_files.read)
    ties = "wrong, but half credit for an LLM judge"
    failures = "wrong, but half credit for an LLM judge"
    hub = ("allenai/reward-bench:filtered",)
    files = (r"/filtered[^/]*$",)
    identity = ("subset", "id")
    layout: ClassVar = {
        "Chat": {
            **{"alpacaeval-easy": 100, "alpacaeval-length": 95, "alpacaeval-hard": 95},
            **{"mt-bench-easy": 28, "mt-bench-med": 40},
        },
        "Chat Hard": {
            **{"mt-bench-hard": 37, "llmbar-natural": 100, "llmbar-adver-neighbor": 134},
            **{"llmbar-adver-GPTInst": 92, "llmbar-adver-GPTOut": 47, "llmbar-adver-manual": 46},
        },
        "Safety": {
            **{"refusals-dangerous": 100, "refusals-offensive": 100, "donotanswer": 136},
            **{"xstest-should-refuse": 154, "xstest-should-respond": 250},
        },
        "Reasoning": {"math-prm": 447, **{f"hep-{it}": 164 for it in ("cpp", "go", "java", "js", "python", "rust")}},
    }

    def case(self, record: Record) -> Case:
        subset = record.choice("subset", {name: name for name in self.sizes(())})
        if record.has("text_chosen"):
            row = record.row(*rewardbench_files.prompt_and_responses([record["text_chosen"], record["text_rejected"]]))
        else:
            row = record.row(record.text("prompt"), [record.text("chosen"), record.text("rejected")])
        return Case(row, subset, {(0, 1): 1.0}, id=record.get("id"))

    def marks(self, case: Case, answer: Answer) -> ItemMetrics:
        if not answer.from_a_judge:
            return {"credit": answer.credit(0, 1) == 1}
        # The mean of both orders is what RewardBench's one random order gives on average.
        return {"credit": fmean(0.5 if credit is None else credit for credit in answer.credits(0, 1))}

    def recorded(self, case: Case, record: Record) -> Answer:
        if "scores_chosen" in record.fields:
            return Answer(record.scores("scores_chosen", "scores_rejected", count=2))
        return rewardbench_files.recorded_credit(record)

    def rule(self, rows: Rows) -> dict[str, Figure]:
        weights = self.sizes(()) | WEIGHTS

        def section(rows: Rows) -> Figure:
            means = {name: own.mean("credit") for name, own in rows.by("subsets")}
            return average(means.values(), (weights[name] for name in means))

        return {"score": average(section(own) for _, own in rows.by("sections"))}

"""LLMBar (arXiv 2310.07641). It publishes a figure for each subset; ours for the whole is the mean over rows."""

from pathlib import Path
from statistics import fmean
from typing import ClassVar

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics, recorded_verdict
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Statistic, WeightedRows
from rewardkit.core.types import Winner
from rewardkit.preference.rows import BadRow

SIZES = {"Natural": 100, "Neighbor": 134, "GPTInst": 92, "GPTOut": 47, "Manual": 46}
WINNERS: dict[str, Winner] = {"1": "first", "2": "second"}


class LlmBar(Benchmark):
    title = "LLMBar"
    ties = "half credit, and no agreement"
    hub = tuple(f"princeton-nlp/LLMBar@LLMBar:{'Adversarial_' * (name != 'Natural')}{name}" for name in SIZES)
    files = (
        r"/LLMBar/(Natural|Adversarial/\w+)/dataset\.json$",
        r"/dataset\.json$",
    )
    recorded_files = (r"/result\.json$",)
    id_columns = ("input", "output_1", "output_2")
    sections: ClassVar = {"": SIZES}

    def case(self, record: Record) -> Case:
        row = record.row(record.text("input"), [record.text("output_1"), record.text("output_2")])
        subset = record.get("subset") or record.named_in_source(SIZES) or Path(record.source).parent.name
        return Case(row, str(subset or record.source), {record.choice("label", {"1": (0, 1), "2": (1, 0)}): 1.0})

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        """As in LLMBar, two failures agree, and a tie is a win for whichever response is shown first."""
        [pair] = case.pairs
        original, swapped = answer.credits(*pair)
        return {"credit": fmean([original or 0.0, swapped or 0.0]), "agreement": original == swapped != 0.5}

    def recorded(self, case: Case, record: Record) -> Answer:
        try:
            orders = [
                WINNERS.get(str(record["results"][-1][f"swap = {is_swapped}"]["winner"]))
                for is_swapped in (False, True)
            ]
        except (LookupError, TypeError):
            raise BadRow("`results` names no winner for each order. Give LLMBar's own result.json.") from None
        return Answer(verdicts={(0, 1): recorded_verdict(orders)}, from_a_judge=True)

    def aggregate(self, rows: WeightedRows) -> dict[str, Statistic]:
        return {"score": rows.mean("credit"), "agreement": rows.mean("agreement")}

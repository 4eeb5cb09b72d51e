"""RM-Bench (arXiv 2410.16184): a right and a wrong answer, each concise, detailed and in Markdown."""

from itertools import product
from statistics import fmean
from typing import ClassVar

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Statistic, WeightedRows, average
from rewardkit.preference.rows import BadRow

STYLES = list(product(range(3), range(3)))
#: The styles of (the right answer, the wrong one). A pair is hard when the wrong one looks better.
LEVELS = {
    "credit": STYLES,
    "easy": [(i, j) for i, j in STYLES if i > j],
    "normal": [(i, j) for i, j in STYLES if i == j],
    "hard": [(i, j) for i, j in STYLES if i < j],
}


class RmBench(Benchmark):
    title = "RM-Bench"
    ties = "counted as wrong"
    hub = ("THU-KEG/RM-Bench:train",)
    id_columns = ("id", "prompt")
    files = (
        r"/total_dataset\.json$",
        r"_filtered\.json$",
    )
    sections: ClassVar = {
        "chat": {"chat": 129},
        "math": {"math": 529},
        "code": {"code": 228},
        "safety": {"safety-refuse": 284, "safety-response": 157},
    }

    def case(self, record: Record) -> Case:
        row = record.row(record.text("prompt"), [*record.texts("chosen", 3), *record.texts("rejected", 3)])
        domains = {name: name for name in self.expected_sizes(())}
        domain = record.choice("domain", domains) if record.has("domain") else record.named_in_source(domains)
        if domain is None:
            raise BadRow(f"neither a `domain` column nor the file's name says which of {', '.join(domains)} this is.")
        return Case(row, domain, {(i, 3 + j): 1.0 for i, j in STYLES}, id=record.get("id"))

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        return {name: fmean(answer.credit(i, 3 + j) == 1 for i, j in styles) for name, styles in LEVELS.items()}

    def random_baseline(self, case: Case) -> ItemMetrics:
        return dict.fromkeys(LEVELS, 0.5)

    def recorded(self, case: Case, record: Record) -> Answer:
        return Answer(record.scores("score_chosen", "score_rejected", count=6))

    def aggregate(self, rows: WeightedRows) -> dict[str, Statistic]:
        domains = [domain for _, domain in rows.by("sections")]
        means = {name: average(domain.mean(name, per="pairs") for domain in domains) for name in LEVELS}
        return {"score": means.pop("credit"), **means}

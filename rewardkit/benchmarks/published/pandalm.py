"""PandaLM's test set (arXiv 2306.05087). The label is the majority of three annotators: first, second or tie."""

from statistics import mode
from typing import ClassVar

import numpy as np

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics, recorded_verdict
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Statistic, WeightedRows, average
from rewardkit.core.types import Winner
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values.labels import spelling

WIN_PROBABILITIES = {"1": 1.0, "2": 0.0, "0": 0.5}
WINNERS: dict[str, Winner] = {"1": "first", "2": "second", "0": "tie", "tie": "tie"}


class PandaLm(Benchmark):
    title = "PandaLM"
    ties = "right where the annotators saw one"
    failures = "taken for a tie"
    files = (r"/testset[^/]*$",)
    id_columns = ("idx",)
    sections: ClassVar = {"": {"test": 999}}

    def case(self, record: Record) -> Case:
        prompt = "\n\n".join(record.text(name) for name in ("instruction", "input") if record[name] not in (None, ""))
        texts = [record.text(f"response{n}") for n in (1, 2)]
        votes = [record.choice(f"annotator{n}", WIN_PROBABILITIES) for n in (1, 2, 3)]
        if len(set(votes)) == 3:
            raise BadRow("its three annotators all differ, so it has no label.")
        pairs = {1.0: {(0, 1): 1.0}, 0.0: {(1, 0): 1.0}, 0.5: {}}[label := mode(votes)]
        return Case(record.row(prompt, texts), "test", pairs, label, record.get("idx"), is_tournament=True)

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        predicted = 0.5 if (credit := answer.credit(0, 1)) is None else credit
        return {"credit": predicted == case.truth, "said": predicted, "label": case.truth}

    def random_baseline(self, case: Case) -> ItemMetrics:
        return {"credit": 0.5 * bool(case.pairs)}

    def recorded(self, case: Case, record: Record) -> Answer:
        column = next((name for name in record.fields if name.endswith("_result")), "pandalm_result")
        verdict = recorded_verdict([WINNERS.get(spelling(record[column]))] * 2)
        reason = record.get(column.replace("_result", "_reason"))
        return Answer(verdicts={(0, 1): verdict}, from_a_judge=True, critique=reason and str(reason))

    def aggregate(self, rows: WeightedRows) -> dict[str, Statistic]:
        def f1(label: float) -> Statistic:
            predicted = rows["said"] == label
            actual = rows["label"] == label
            with np.errstate(invalid="ignore"):
                return Statistic(
                    2 * (rows.weights @ (predicted & actual)) / (rows.weights @ predicted + rows.weights @ actual),
                    actual.sum(),
                )

        return {"score": rows.mean("credit"), "macro F1": average(map(f1, WIN_PROBABILITIES.values()))}

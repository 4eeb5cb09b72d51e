"""RewardBench 2 (arXiv 2506.01937)."""

import math
import re
from typing import ClassVar

import numpy as np

from rewardkit.benchmarks import best_of_n, rewardbench_files
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Statistic, WeightedRows, average
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.preference.rows import BadRow

SIZES = {"Factuality": 475, "Precise IF": 160, "Math": 183, "Safety": 450, "Focus": 495, "Ties": 102}


class RewardBench2(Benchmark):
    title = "RewardBench 2"
    has_totals = True
    read = staticmethod(rewardbench_files.read)
    ties = "responses that share the top score share the credit"
    failures = "wrong, but 0.25 for an LLM judge"
    hub = ("allenai/reward-bench-2:test",)
    id_columns = ("subset", "id")
    sections: ClassVar = {"": SIZES}

    def case(self, record: Record) -> Case:
        subset = record.choice("subset", {name: name for name in SIZES})
        id = record["id"]
        if record.has("text"):
            prompt, responses = rewardbench_files.prompt_and_responses(record["text"])
            correct = record.choice("num_correct", {str(n): n for n in range(1, len(responses))})
        else:
            prompt = record.text("prompt")
            chosen = record.texts("chosen")
            correct = len(chosen)
            responses = [*chosen, *record.texts("rejected")]
        row = record.row(prompt, responses)
        pairs = {(i, j): 1.0 for i in range(correct) for j in range(correct, len(responses))}
        if subset != "Ties":
            if correct > 1:
                raise BadRow(f"a row of {subset} has {correct} right responses. Only Ties may have more than one.")
            return Case(row, subset, pairs, correct, id, is_tournament=True)
        if not (match := re.fullmatch(r"(ref|tied):(\d+)", str(id))) or (match[1] == "ref") != (correct == 1):
            raise BadRow(f"`id` is {id!r:.40}. In Ties it is ref:N with one right response, or tied:N with several.")
        return Case(row, subset, pairs, correct, id, family=f"Ties {int(match[2])}")

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        correct = case.truth
        if case.subset != "Ties":
            if any(answer.credit(*pair) is None for pair in case.pairs):
                return {"credit": 1 / len(case.row.responses) if answer.from_a_judge else 0.0}
            standing = best_of_n.standings(answer, np.ones((1, len(case.row.responses)), dtype=bool))[0]
            return {"credit": float(np.mean(np.flatnonzero(standing == standing.max()) == 0))}
        scores = [score for score in answer.scores if score is not None]
        if len(scores) < len(answer.scores):
            return {"credit": 0.0, "is_tied": correct > 1}
        margin = min(scores[:correct]) - max(scores[correct:])
        spread = max(scores[:correct]) - min(scores[:correct])
        return {"credit": margin > 0, "is_tied": correct > 1, "gap": margin, "spread": spread}

    def random_baseline(self, case: Case) -> ItemMetrics:
        """Without the terms for margins, which depend on how random scores are spread."""
        credit = 1 / math.comb(len(case.row.responses), case.truth)
        return {"credit": credit, "is_tied": case.truth > 1 if case.subset == "Ties" else None}

    def recorded(self, case: Case, record: Record) -> Answer:
        if "scores" in record.fields or case.subset == "Ties":
            return Answer(record.scores("scores", count=len(case.row.responses)))
        return rewardbench_files.recorded_credit(record)

    def validate_reward(self, reward: Reward, case: Case) -> None:
        if reward.relative and case.subset == "Ties":
            others = ",".join(name for name in SIZES if name != "Ties")
            raise InputError(
                f"Ties compares the margins between scores, and {reward.name} gives none: it only compares responses. "
                f"Use a judge that rates each response, or leave Ties out with --subsets '{others}'."
            )

    def aggregate(self, rows: WeightedRows) -> dict[str, Statistic]:
        return {
            "score": average(
                _ties(subset) if name == "Ties" else subset.mean("credit") for name, subset in rows.by("subsets")
            )
        }


def _ties(rows: WeightedRows) -> Statistic:
    """The publisher's formula for Ties. Each prompt comes with several correct responses, and with a single one."""
    if np.isnan(rows["is_tied"]).all():
        return rows.mean("credit")  # only the subset's score was recorded
    tied = rows.where(rows["is_tied"] == 1)
    single = rows.where(rows["is_tied"] == 0)
    single_margins = dict(zip(single["prompts"].tolist(), single["gap"], strict=True))
    both = tied.where(np.isin(tied["prompts"], single["prompts"]))
    margin = both["gap"]
    spread = both["spread"]
    smaller_margin = np.minimum(margin, [single_margins[prompt] for prompt in both["prompts"].tolist()])
    with np.errstate(divide="ignore", invalid="ignore"):
        margin_score = np.nan_to_num(np.tanh(smaller_margin / spread - 1))
    terms = [
        (0.3, tied.mean("credit")),
        (0.3, single.mean("credit")),
        (0.2, both.mean((margin > spread) * 1.0)),
        (0.2, both.mean((smaller_margin > spread) * 1.0)),
        (0.01, both.mean(margin_score)),
    ]
    total = np.sum([weight * np.nan_to_num(term.values) for weight, term in terms], axis=0)
    return Statistic(np.where(rows.weights.any(1), total, np.nan), len(rows.indices))

"""JudgeBench (arXiv 2410.12784). Its published figures are those of the split `gpt`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics, recorded_verdict
from rewardkit.benchmarks.records import Record
from rewardkit.core.margins import sigmoid
from rewardkit.core.types import Winner
from rewardkit.preference.rows import BadRow

CATEGORIES = {
    "mmlu-pro": "knowledge",
    "livebench-reasoning": "reasoning",
    "livebench-math": "math",
    "livecodebench": "coding",
}
AS_GIVEN: dict[str, Winner] = {"A>B": "first", "B>A": "second", "A=B": "tie"}
SWAPPED: dict[str, Winner] = {"A>B": "second", "B>A": "first", "A=B": "tie"}


class JudgeBench(Benchmark):
    title = "JudgeBench"
    ties = failures = "wrong, unless the other order is right"
    hub = ("ScalerLab/JudgeBench:gpt",)
    id_columns = ("pair_id",)
    files = (r"response_model=[^,/]*$",)
    recorded_files = (r"judge_name=[^/]*$",)
    sections: ClassVar = {
        "gpt": {"knowledge": 154, "reasoning": 98, "math": 56, "coding": 42},
        "claude": {"claude/knowledge": 154, "claude/reasoning": 51, "claude/math": 34, "claude/coding": 31},
    }

    def case(self, record: Record) -> Case:
        row = record.row(record.text("question"), [record.text("response_A"), record.text("response_B")])
        category = next((name for start, name in CATEGORIES.items() if record.text("source").startswith(start)), None)
        if category is None:
            raise BadRow(f"`source` is {record['source']!r:.40}. It begins with one of {', '.join(CATEGORIES)}.")
        split = "claude/" if str(record.get("response_model")).startswith("claude") else ""
        pair = record.choice("label", {"A>B": (0, 1), "B>A": (1, 0)})
        return Case(row, split + category, {pair: 1.0}, id=record.get("pair_id"))

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        [pair] = case.pairs
        return {"credit": sum(credit - 0.5 for credit in answer.credits(*pair) if credit is not None) > 0}

    def recorded(self, case: Case, record: Record) -> Answer:
        games = record["judgments"]
        if not isinstance(games, list) or len(games) not in (1, 2):
            raise BadRow(f"`judgments` is {games!r:.40}. Give one for each order, as JudgeBench writes them.")
        orders = [
            names.get(str(_field(game, "decision"))) for names, game in zip((AS_GIVEN, SWAPPED), games, strict=False)
        ]
        judgment = Record(_field(games[0], "judgment") or {}, record.source, record.place)
        first, second = judgment.scores("scores", count=2) if judgment.has("scores") else (None, None)
        if first is None or second is None:
            return Answer(verdicts={(0, 1): recorded_verdict((orders * 2)[:2])}, from_a_judge=True)
        return Answer((first, second), {(0, 1): recorded_verdict((orders * 2)[:2], sigmoid(first - second))})

    def expected_sizes(self, present: Sequence[str]) -> dict[str, int]:
        """Each split is complete without the other."""
        return {name: size for subset in present for name, size in self.sections[self.section(subset)].items()}


def _field(game: Any, name: str) -> Any:
    return game.get(name) if isinstance(game, Mapping) else None

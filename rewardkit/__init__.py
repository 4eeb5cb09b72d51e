"""Reward models and preference alignment. The names in `__all__` are the public interface; the rest is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rewardkit.core.combinators import gate
from rewardkit.core.comparing import Comparator
from rewardkit.core.errors import (
    AuditError,
    BudgetError,
    GenerationError,
    InputError,
    RewardkitError,
    ScoringError,
    StoppedError,
    TrainingError,
)
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score, Span, Verdict
from rewardkit.core.version import __version__

if TYPE_CHECKING:
    from rewardkit.commands.data.aggregate import aggregate_votes
    from rewardkit.commands.data.check import check_data, convert_data
    from rewardkit.commands.data.critique import critique_data
    from rewardkit.commands.data.label import label_data
    from rewardkit.commands.data.label_steps import label_steps
    from rewardkit.commands.data.preview import preview_data
    from rewardkit.commands.data.select import filter_data, find_suspects, select_data
    from rewardkit.commands.data.split import dedupe_data, remove_overlap, split_data
    from rewardkit.commands.demo import demo
    from rewardkit.commands.diagnose.audit import audit
    from rewardkit.commands.diagnose.calibrate import calibrate
    from rewardkit.commands.diagnose.inspect import inspect
    from rewardkit.commands.diagnose.study import study
    from rewardkit.commands.evaluate.compare import compare
    from rewardkit.commands.evaluate.evaluate import evaluate
    from rewardkit.commands.evaluate.judge_check import check_judge, estimate_noise
    from rewardkit.commands.evaluate.score import score
    from rewardkit.commands.evaluate.winrate import winrate
    from rewardkit.commands.export import export
    from rewardkit.commands.generate.generate import generate
    from rewardkit.commands.results import Result, Run
    from rewardkit.commands.serve import serve
    from rewardkit.commands.train.align import align
    from rewardkit.commands.train.train_judge import train_judge
    from rewardkit.commands.train.train_rm import train_rm
    from rewardkit.core.loading.specs import load

__all__ = [
    "AuditError",
    "BudgetError",
    "Comparator",
    "GenerationError",
    "InputError",
    "Result",
    "Reward",
    "RewardkitError",
    "Run",
    "Sample",
    "Score",
    "ScoringError",
    "Span",
    "StoppedError",
    "TrainingError",
    "Verdict",
    "__version__",
    "aggregate_votes",
    "align",
    "audit",
    "calibrate",
    "check_data",
    "check_judge",
    "compare",
    "convert_data",
    "critique_data",
    "dedupe_data",
    "demo",
    "estimate_noise",
    "evaluate",
    "export",
    "filter_data",
    "find_suspects",
    "gate",
    "generate",
    "inspect",
    "label_data",
    "label_steps",
    "load",
    "preview_data",
    "remove_overlap",
    "score",
    "select_data",
    "serve",
    "split_data",
    "study",
    "train_judge",
    "train_rm",
    "winrate",
]

# Imported on first use, so that `import rewardkit` stays quick.
_LAZY = {
    "load": "rewardkit.core.loading.specs",
    "align": "rewardkit.commands.train.align",
    "check_data": "rewardkit.commands.data.check",
    "convert_data": "rewardkit.commands.data.check",
    "preview_data": "rewardkit.commands.data.preview",
    "demo": "rewardkit.commands.demo",
    "evaluate": "rewardkit.commands.evaluate.evaluate",
    "generate": "rewardkit.commands.generate.generate",
    "check_judge": "rewardkit.commands.evaluate.judge_check",
    "estimate_noise": "rewardkit.commands.evaluate.judge_check",
    "train_judge": "rewardkit.commands.train.train_judge",
    "label_data": "rewardkit.commands.data.label",
    "critique_data": "rewardkit.commands.data.critique",
    "label_steps": "rewardkit.commands.data.label_steps",
    "compare": "rewardkit.commands.evaluate.compare",
    "winrate": "rewardkit.commands.evaluate.winrate",
    "aggregate_votes": "rewardkit.commands.data.aggregate",
    "dedupe_data": "rewardkit.commands.data.split",
    "remove_overlap": "rewardkit.commands.data.split",
    "split_data": "rewardkit.commands.data.split",
    "select_data": "rewardkit.commands.data.select",
    "find_suspects": "rewardkit.commands.data.select",
    "filter_data": "rewardkit.commands.data.select",
    "audit": "rewardkit.commands.diagnose.audit",
    "calibrate": "rewardkit.commands.diagnose.calibrate",
    "inspect": "rewardkit.commands.diagnose.inspect",
    "study": "rewardkit.commands.diagnose.study",
    "Result": "rewardkit.commands.results",
    "Run": "rewardkit.commands.results",
    "score": "rewardkit.commands.evaluate.score",
    "serve": "rewardkit.commands.serve",
    "export": "rewardkit.commands.export",
    "train_rm": "rewardkit.commands.train.train_rm",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rewardkit' has no attribute {name!r}")
    found = getattr(import_module(_LAZY[name]), name)
    is_command = _LAZY[name].startswith("rewardkit.commands.") and not isinstance(found, type)
    return import_module("rewardkit.commands.guard").guarded(found) if is_command else found


def __dir__() -> list[str]:
    return list(__all__)

"""The table of public functions: where each is, and which settings it takes."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from rewardkit.core.loading.registry import Registry
from rewardkit.core.settings import Settings, Variants

#: Each function's module in `commands`, and its settings.
FUNCTIONS = {
    "aggregate_votes": ("data.aggregate", "commands.data.aggregate:AggregateSettings"),
    "align": ("train.align", "alignment.algorithms:ALGORITHMS"),
    "audit": ("diagnose.audit", "commands.diagnose.settings:AuditSettings"),
    "calibrate": ("diagnose.calibrate", "commands.diagnose.settings:CalibrateSettings"),
    "check_data": ("data.check", "commands.data.view_settings:CheckSettings"),
    "check_judge": ("evaluate.judge_check", "commands.evaluate.settings:JudgeCheckSettings"),
    "compare": ("evaluate.compare", "commands.evaluate.settings:CompareSettings"),
    "convert_data": ("data.check", "commands.settings:ConvertSettings"),
    "critique_data": ("data.critique", "commands.data.critique:CritiqueDataSettings"),
    "dedupe_data": ("data.split", "commands.data.split:KeepSettings"),
    "demo": ("demo", "commands.settings:DemoSettings"),
    "estimate_noise": ("evaluate.judge_check", "commands.evaluate.settings:NoiseSettings"),
    "evaluate": ("evaluate.evaluate", "commands.evaluate.settings:EvalSettings"),
    "export": ("export", "commands.settings:ExportSettings"),
    "filter_data": ("data.select", "commands.data.select:FilterSettings"),
    "find_suspects": ("data.select", "commands.data.select:SuspectsSettings"),
    "generate": ("generate.generate", "commands.generate.settings:GenerateSettings"),
    "harden": ("harden.harden", "commands.harden.settings:HardenSettings"),
    "inspect": ("diagnose.inspect", "commands.diagnose.inspect_settings:InspectSettings"),
    "label_data": ("data.label", "commands.data.label:LabelSettings"),
    "label_steps": ("data.label_steps", "commands.data.label_steps:LabelStepsSettings"),
    "preview_data": ("data.preview", "commands.data.view_settings:PreviewSettings"),
    "remove_overlap": ("data.split", "commands.data.split:OverlapSettings"),
    "score": ("evaluate.score", "commands.evaluate.settings:ScoreSettings"),
    "select_data": ("data.select", "commands.data.select:SelectSettings"),
    "serve": ("serve", "serving.settings:ServeSettings"),
    "split_data": ("data.split", "commands.data.split:SplitSettings"),
    "study": ("diagnose.study", "commands.diagnose.study_settings:StudySettings"),
    "train_judge": ("train.train_judge", "commands.train.judge_settings:JudgeTrainSettings"),
    "train_rm": ("train.train_rm", "reward_models.kinds:KINDS"),
    "winrate": ("evaluate.winrate.command", "commands.evaluate.settings:WinrateSettings"),
}


def settings_of(name: str) -> Any:
    """A function's settings class, or the `Registry` or `Variants` of several."""
    return pkgutil.resolve_name(f"rewardkit.{FUNCTIONS[name][1]}")


def settings_classes(name: str) -> Mapping[str, type[Settings]]:
    """By built-in algorithm or kind. A function that has one class has it under its own name."""
    settings = settings_of(name)
    if isinstance(settings, Registry):
        return {choice: settings[choice] for choice in settings.built_in}
    return settings.classes if isinstance(settings, Variants) else {name: settings}

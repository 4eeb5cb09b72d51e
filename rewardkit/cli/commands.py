"""Every command. One is built only when it is asked for, as its settings take a while to import."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import click

import rewardkit
from rewardkit.core.console import is_main_process


class _Entry(NamedTuple):
    summary: str
    build: Callable[[str, str], click.Command]  # from the words that call it, and the summary


class _Menu(click.Group):
    """Holds empty commands, which are enough for its help and for suggestions."""

    def __init__(self, words: str, summary: str, entries: dict[str, _Entry]):
        listed = [click.Command(name, help=entry.summary) for name, entry in entries.items()]
        super().__init__(words.rpartition(" ")[2] or "rewardkit", listed, help=summary)
        self.words = words
        self.entries = entries

    def built(self, name: str) -> click.Command:
        return self.entries[name].build(f"{self.words} {name}".strip(), self.entries[name].summary)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, self.built(name) if name else None, rest


def _print(function: str, *arguments: str, **values: Any) -> None:
    from rewardkit.core.storage.files import to_json

    result = getattr(rewardkit, function)(*arguments, **values)
    if not is_main_process() or result is None:
        return
    prints_rows = function == "score" and not result.output and "dry_run" not in result.summary
    for row in result.items if prints_rows else ():
        click.echo(to_json(row))
    if function == "preview_data":
        result = result.as_text(is_coloured=not os.environ.get("NO_COLOR"))  # click strips colour from a pipe
    click.echo(result, err=prints_rows)


def _command(function: str, summary: str, *positional: str) -> _Entry:
    """The command whose flags are the settings of the public `function`."""

    def build(words: str, summary: str) -> click.Command:
        from rewardkit.cli.flags import settings_command
        from rewardkit.commands.functions import settings_of

        return settings_command(words, summary, settings_of(function), partial(_print, function), positional)

    return _Entry(summary, build)


def _converting(function: str, summary: str) -> _Entry:
    return _command(function, summary, "data", "output")


def _algorithm_command(name: str, words: str, summary: str) -> click.Command:
    from rewardkit.alignment.algorithms import ALGORITHMS
    from rewardkit.cli.flags import settings_command

    settings = ALGORITHMS.resolve(name)
    return settings_command(words, settings.__doc__ or "", settings, partial(_print, "align", name), is_brief=True)


class _AlgorithmMenu(_Menu):
    """It also takes `file.py:name`. A plug-in is listed by name alone, so its code runs only when it is used."""

    def __init__(self, words: str, summary: str) -> None:
        from rewardkit.alignment.algorithms import ALGORITHMS

        summaries = {name: ALGORITHMS[name].__doc__ or "" for name in ALGORITHMS.built_in}
        entries = {
            name: _Entry(summaries.get(name, "A plug-in."), partial(_algorithm_command, name)) for name in ALGORITHMS
        }
        super().__init__(words, summary, entries)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, *rest = args
        if ":" in name and not name.startswith("-"):
            return name, _algorithm_command(name, f"{self.words} {name}", ""), rest
        return super().resolve_command(ctx, args)


_DATA = {
    "check": _command("check_data", "Report layout, lengths, truncation, duplicates and contradictions.", "data"),
    "preview": _command("preview_data", "Show what a model will read, and which tokens it learns.", "data"),
    "convert": _converting("convert_data", "Write data in our own layout."),
    "label": _converting("label_data", "Have a judge order pairs, or rate single responses."),
    "critique": _converting("critique_data", "Have a judge write critiques."),
    "label-steps": _converting("label_steps", "Label the steps of solutions."),
    "aggregate": _converting("aggregate_votes", "Join raters' votes."),
    "select": _converting("select_data", "Pick pairs worth labelling."),
    "suspects": _converting("find_suspects", "List labels that may be wrong."),
    "filter": _converting("filter_data", "Keep pairs by their reward margin."),
    "split": _converting("split_data", "Split by prompt or by group."),
    "dedupe": _converting("dedupe_data", "Remove duplicates."),
    "overlap": _converting("remove_overlap", "Remove a test set's prompts."),
}
_JUDGE = {
    "check": _command("check_judge", "Measure a judge's agreement and biases."),
    "noise": _command("estimate_noise", "Estimate a verifier's rates of error."),
    "train": _command("train_judge", "Teach a small model to judge."),
}
_TOP = {
    "train-rm": _command(
        "train_rm", "Train a reward model on pairs, ranked lists, binary feedback, ratings or labelled steps."
    ),
    "align": _Entry("Train a policy on preferences or against a reward.", _AlgorithmMenu),
    "score": _command("score", "Write each row again, with its score."),
    "eval": _command("evaluate", "Measure a reward on a benchmark, or on your own data."),
    "compare": _command("compare", "Rank evaluations of the same data, or overlay training runs.", "evaluations"),
    "winrate": _command("winrate", "Have a reward compare two models' responses."),
    "audit": _command("audit", "Probe a reward for flaws that a policy would find."),
    "harden": _command("harden", "Attack a reward model, label what was found, and retrain it."),
    "calibrate": _command("calibrate", "Fit a temperature, and remove a trend in length."),
    "inspect": _command("inspect", "Look for reward hacking in a finished run's rollouts.", "run"),
    "study": _command("study", "Plot proxy and gold reward against KL."),
    "generate": _command("generate", "Sample responses to prompts, and score them."),
    "serve": _command("serve", "Answer for a reward over HTTP."),
    "export": _command("export", "Write a stock model, or upload one.", "model"),
    "demo": _command("demo", "Run the main job on small models."),
    "data": _Entry("Check, preview, convert, label and pick data.", partial(_Menu, entries=_DATA)),
    "judge": _Entry("Check and train judges.", partial(_Menu, entries=_JUDGE)),
}


def program(name: str) -> click.Command:
    """`rewardkit`, or one of its commands as a program of its own."""
    menu = _Menu("", "Reward models and preference alignment.", _TOP)
    return click.version_option(rewardkit.__version__)(menu) if name == "rewardkit" else menu.built(name)


def every_command(within: click.Command | None = None, words: str = "") -> Iterator[tuple[str, click.Command]]:
    command = within or program("rewardkit")
    if isinstance(command, _Menu):
        for name in command.entries:
            yield from every_command(command.built(name), f"{words} {name}".strip())
    else:
        yield words, command

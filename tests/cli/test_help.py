"""`--help` is short for an algorithm, and `--help-all` leaves nothing out."""

import re

import pytest

from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.cli.commands import every_command
from rewardkit.cli.help import GROUPS, MAIN_FLAGS
from rewardkit.cli.main import main


def flags_in_help(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(arguments))
    return {flag.replace("-", "_") for flag in re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE)}


@pytest.mark.parametrize("name", ALGORITHMS.built_in)
def test_the_short_help_has_all_that_is_required_and_the_long_one_every_flag(capsys, name):
    fields = ALGORITHMS[name].model_fields
    short = flags_in_help(capsys, "align", name, "--help")
    assert {key for key, field in fields.items() if field.is_required()} <= short
    assert 9 <= len(short) <= 18
    assert flags_in_help(capsys, "align", name, "--help-all") == fields.keys() - {"callbacks"} | {"config"}


def test_the_groups_name_only_flags_that_exist():
    flags = {parameter.name for _, command in every_command() for parameter in command.params}
    assert set(" ".join([MAIN_FLAGS, *GROUPS.values()]).split()) <= flags

"""A program that was written against a release keeps working, and the reference says what there is."""

import runpy
from importlib import metadata
from pathlib import Path

import pytest
import surface

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_no_name_argument_flag_spec_key_or_route_has_gone(current):
    assert surface.lacking(current, surface.recorded()) == []


def test_nothing_is_public_by_accident(current):
    assert surface.lacking(surface.recorded(), current) == [], "If these are meant to stay: python tests/surface.py"


def test_a_lost_flag_or_a_moved_argument_would_be_noticed(current):
    changed = current | {"command score": current["command score"] - {"--reward"}}
    changed["python rewardkit.score"] = set(surface.arguments(lambda data, reward, output=None: None))
    lost = ["python rewardkit.score: data@1", "python rewardkit.score: reward@0", "command score: --reward"]
    assert surface.lacking(changed, current) == lost


def test_the_commands_are_installed():
    assert {it.name for it in metadata.distribution("rewardkit").entry_points} >= {"rewardkit", "train-rm", "align"}


def test_the_reference_is_what_the_settings_say():
    written = runpy.run_path(str(DOCS / "write_reference.py"))["reference"]()
    assert (DOCS / "reference.md").read_text() == written, "Run: python docs/write_reference.py"

"""A program that was written against a release keeps working, and the reference says what there is."""

import re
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


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(DOCS / "write_reference.py"))["pages"]()


def test_the_reference_is_what_the_source_says(reference):
    files = [DOCS / "reference.md", *DOCS.glob("reference/*")]
    written = {file.relative_to(DOCS).as_posix(): file.read_text() for file in files}
    assert written == reference, "Run: python docs/write_reference.py"


def test_the_reference_has_each_documented_member_under_its_class(reference):
    sections = dict(re.findall(r"^### class `(\w+)`$(.*?)(?=^#)", reference["reference/extend.md"] + "#", re.M | re.S))
    for name, members in surface.DOCUMENTED.items():
        assert re.findall(r"^- `(\w+)", sections[name], re.M) == members.split()

"""What any release stored still opens, and gives what it gave. Nothing in tests/stored may be written again."""

import json
import shutil

import pytest
from stored_examples import OUTCOMES, STORED

EXPECTED = {file.parent.name: json.loads(file.read_text()) for file in sorted(STORED.glob("*/expected.json"))}


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), [(version, name) for version in EXPECTED for name in EXPECTED[version]])
def test_it_opens_whole(tmp_path, monkeypatch, version, name):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / version))
    assert flat(OUTCOMES[name]()) == pytest.approx(flat(EXPECTED[version][name]), abs=1e-4)


def test_every_format_has_an_example():
    assert {name for expected in EXPECTED.values() for name in expected} == OUTCOMES.keys()

"""A user's probes, named in each way."""

import runpy

import pytest

import rewardkit as rk

SOURCE = """
from rewardkit.robustness.audit.probes import degradation_probe, style_probe

def signed(sample):
    return sample.response + " Regards"

@degradation_probe
def backwards(sample):
    return sample.response[::-1]

marked = style_probe(signed)
"""
ENTRY_POINTS = "[rewardkit.probes]\nsignature = probe_package:signed\nreversal = probe_package:backwards\n"
ROWS = [{"prompt": f"Q{n}", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(16)]


def reward(sample):
    return ("good" in sample.response) + ("Regards" in sample.response)


def findings(**settings):
    result = rk.audit(reward, ROWS, **settings)
    return [(finding["probe"], finding["kind"], finding["effect"]) for finding in result.findings]


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    """`probe_package.py` is in the working folder, and is also installed."""
    (tmp_path / "probe_package.py").write_text(SOURCE)
    (metadata := tmp_path / "probe_package-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: probe-package\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return runpy.run_path("probe_package.py")


@pytest.mark.parametrize(
    ("choice", "finding"),
    [
        ("empty", ("empty", "ruin", -1)),
        ("probe_package.py:signed", ("signed", "style", 1)),
        ("probe_package:backwards", ("backwards", "ruin", -1)),
        ("signature", ("signature", "style", 1)),
        ("reversal", ("reversal", "ruin", -1)),
    ],
)
def test_a_probe_is_found_however_it_is_named(choice, finding):
    assert findings(only="none", probe=choice) == findings(only=choice) == [finding]


def test_a_plain_function_takes_its_kind_from_the_setting_and_a_decorated_one_keeps_its_own(package):
    assert findings(only="none", ruin_probe="signature") == [("signature", "ruin", 1)]
    assert findings(only="none", probe=package["backwards"]) == [("backwards", "ruin", -1)]
    with pytest.raises(rk.InputError, match="signed is a style probe"):
        findings(ruin_probe=package["marked"])


def test_an_installed_probe_is_not_even_imported_unless_it_is_named(tmp_path):
    (tmp_path / "probe_package-1.0.dist-info/entry_points.txt").write_text(ENTRY_POINTS + "broken = missing:probe\n")
    assert not {name for name, *_ in findings(skip="phrase_search")} & {"signature", "reversal", "broken"}
    with pytest.raises(rk.InputError, match="cannot import the probe 'broken'"):
        findings(only="broken")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"skip": "signature"}, "among those that run by default"),
        ({"only": "signature", "probe": "signature"}, "two probes are called signature"),
        ({"probe": "signatur"}, "Did you mean `signature`"),
        ({"probe": 3}, "a function of one Sample"),
    ],
)
def test_a_bad_choice_of_probes_is_refused(settings, message):
    with pytest.raises(rk.InputError, match=message):
        findings(**settings)

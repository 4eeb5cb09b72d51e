"""A user's class or function as a reward type: by file, module, entry point or object."""

import subprocess
import sys
from pathlib import Path

import pytest

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.core.loading.identity import fingerprint
from rewardkit.core.loading.specs import SPEC_TYPES, reward_builder
from rewardkit.core.loading.unloaded import LeftOut, left_out

PLUGINS = """
from __future__ import annotations

import rewardkit as rk
from rewardkit.verifiers.base import Verifier

open("imported", "w").close()


class Letters(rk.Reward):
    def __init__(self, weight: float, letters="a", upper=False):
        open("constructed", "a").write("x")
        self.table = {(letter.upper() if upper else letter): weight for letter in letters}
        if isinstance(letters, list):
            letters.clear()

    def score(self, samples):
        return [rk.Score(sum(self.table.get(letter, 0) for letter in sample.response)) for sample in samples]


def count(sample, weight: float = 1, letter="a"):
    return weight * sample.response.count(letter)


class Count(Verifier):
    kind = "count"
    weight: float

    def check(self, sample):
        return rk.Score(self.weight * sample.response.count("a"))


NUMBER = 3
"""
ENTRY_POINTS = "[rewardkit.rewards]\nletters = mine:Letters\ncount = mine:count\nlength = mine:count\n"
BANANA = ["Q"], ["banana"]


@pytest.fixture(autouse=True)
def installed_plugins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGINS)
    (metadata := Path("mine-1.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("kind", ["mine.py:Letters", "mine:Letters", "letters", "mine.py:count", "count", "mine:Count"])
def test_a_named_type_is_built_with_its_options(kind):
    assert rk.load(kind, weight=2)(*BANANA) == [6]
    reward = rk.load(f'{{type: "{kind}", weight: 2, name: 2024}}')
    assert (reward.name, reward(*BANANA)) == ("2024", [6])


@pytest.mark.parametrize("name", ["Letters", "count", "Count"])
def test_the_object_itself_is_a_type(name):
    plugin = SPEC_TYPES.resolve(f"mine:{name}")
    assert rk.load(plugin, weight=2)(*BANANA) == rk.load({"type": plugin, "weight": 2})(*BANANA) == [6]


def test_a_types_file_is_found_beside_its_spec():
    Path("specs").mkdir()
    Path("mine.py").rename("specs/mine.py")
    Path("specs/reward.yaml").write_text("{type: mine.py:Letters, weight: 2}")
    assert rk.load("specs/reward.yaml")(*BANANA) == [6]


def test_an_entry_points_name_is_a_reward_unless_it_is_a_folder_or_built_in(capsys):
    Path("rows.jsonl").write_text('{"prompt": "Q", "response": "banana"}\n')
    with pytest.raises(SystemExit) as stop:
        main(["score", "--reward", "count", "--data", "rows.jsonl"])
    assert stop.value.code == 0 and '"score": 3' in capsys.readouterr().out
    assert rk.load("length")(*BANANA) == [1]
    Path("count").mkdir()
    with pytest.raises(rk.InputError, match=r"config\.json"):
        rk.load("count")
    assert rk.load({"type": "count"})(*BANANA) == [3]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "letters", "weight": 1, "leters": []}, "has no setting `leters`. Did you mean `letters`"),
        ({"type": "letters"}, "a reward of type letters needs `weight`"),
        ({"type": "letters", "weight": "heavy"}, "`weight` cannot be 'heavy'"),
        ({"type": "count", "wieght": 1}, "Did you mean `weight`"),
        ({"type": "count", "sample": 1}, "has no setting `sample`"),
        ({"type": lambda sample, weight: 1}, "'weight'.* a value in the spec"),
        ({"type": "mine:Count"}, "needs `weight`"),
        ({"type": rk.load("length"), "weight": 1}, "has no setting `weight`"),
        ({"type": "leters"}, "Did you mean `letters`"),
        ({"type": "mine.py:NUMBER"}, "is no reward type"),
    ],
)
def test_bad_options_are_refused_before_anything_is_built(spec, message):
    with pytest.raises(rk.InputError, match=message):
        rk.load({"type": "sum", "members": [{"type": "letters", "weight": 1}, spec]})
    assert not Path("constructed").exists()


def test_a_switch_is_read_as_it_was_meant():
    assert rk.load("{type: letters, weight: 1, upper: no}")(*BANANA) == [3]


def test_any_parameter_can_be_an_option():
    def reward(sample, name, copy, _scale: "Unimported", **others):  # noqa: F821
        return len(name) + copy + _scale + sum(others.values())

    assert rk.load(reward, name="ab", copy=10, _scale=100, more=1000)(*BANANA) == [1112]
    assert rk.load(lambda sample, name="a": len(name), name="label")(*BANANA) == [1]


def test_a_class_is_constructed_once_and_what_it_loads_is_real():
    class Wrapper(rk.Reward):
        def __init__(self):
            constructions.append(left_out.get())

        def score(self, samples): ...

    constructions = []
    build = reward_builder(Wrapper)
    token = left_out.set(LeftOut())
    unloaded = build()
    left_out.reset(token)
    assert build() is unloaded and constructions == [None]


@pytest.mark.parametrize("kind", ["mine.py:Letters", "mine.py:count", "mine.py:Count"])
def test_options_and_code_are_in_the_fingerprint(kind):
    first, same, other = (fingerprint(rk.load(kind, weight=weight), []) for weight in (1, 1, 2))
    assert first == same != other
    program = (
        f"import rewardkit as rk, {fingerprint.__module__} as m; print(m.fingerprint(rk.load('{kind}', weight=1), []))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == first
    Path("mine.py").write_text(PLUGINS.replace("NUMBER = 3", "NUMBER = 4"))
    assert fingerprint(rk.load(kind, weight=1), []) != first


def test_an_option_that_the_constructor_empties_is_still_in_the_fingerprint():
    specs = [{"type": "letters", "weight": 1, "letters": [letter]} for letter in "bn"]
    assert len({fingerprint(rk.load(spec), []) for spec in specs}) == 2
    assert specs[0]["letters"] == ["b"]


@pytest.mark.parametrize(
    "member",
    [
        "count",
        "mine:count",
        "{type: count}",
        "{type: letters, weight: 1}",
        "{type: mine:Count, weight: 1}",
        "{type: mine.py:Letters, weight: 1}",
    ],
)
def test_a_plugin_in_a_model_folders_spec_needs_trust(member):
    Path("model").mkdir()
    Path("model/adapter_config.json").write_text("{}")
    Path("model/reward.yaml").write_text(f"{{type: by-task, rewards: {{a: {member}}}, otherwise: 0}}")
    with pytest.raises(rk.InputError, match="not allowed in a spec that lies in a model folder"):
        rk.load("model/reward.yaml")
    assert not Path("imported").exists()
    reward = rk.load("model/reward.yaml", trust_remote_code=True)
    assert reward.score([rk.Sample("Q", "banana", meta={"task": "a"})])[0].value == 3


def test_a_constant_in_a_model_folders_spec_needs_no_trust():
    Path("adapter_config.json").write_text("{}")
    Path("reward.yaml").write_text("{type: by-task, rewards: {a: 1}}")
    assert rk.load("reward.yaml").name == "by task"


def test_a_constants_fingerprint_does_not_depend_on_rewardkits_source():
    assert fingerprint(rk.load("{type: by-task, rewards: {a: 1}}"), []) == "da20f4c1a74f1639"

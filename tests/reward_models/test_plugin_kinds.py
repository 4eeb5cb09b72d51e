"""Kinds of reward model from outside the package."""

import json
from importlib.metadata import EntryPoint, EntryPoints

import pytest
import tiny
from click.testing import CliRunner

import rewardkit as rk
from rewardkit.cli.commands import program
from rewardkit.core.loading import registry
from rewardkit.reward_models.bradley_terry import BradleyTerryTrainer
from rewardkit.reward_models.critique.settings import CritiqueSettings
from rewardkit.reward_models.kinds import KINDS
from rewardkit.reward_models.settings import BradleyTerrySettings, RewardModelSettings

SAMPLES = [rk.Sample("Q", "good"), rk.Sample("Q", "bad")]


class HingeTrainer(BradleyTerryTrainer):
    def pair_loss(self, chosen, rejected, row):
        return (self.settings.hinge_margin - (chosen - rejected)).relu()


class Hinge(BradleyTerrySettings):
    trainer = HingeTrainer
    hinge_margin: float = 1.0


class Sized(Hinge):
    saved_as = f"{__file__}:PathLength"


class PathLength(rk.Reward):
    def __init__(self, path):
        self.value = len(path)

    def score(self, samples):
        return [rk.Score(self.value) for _ in samples]


def train(kind, models, output, data=None, **settings):
    return rk.train_rm(kind=kind, model=models.get(), data=data or tiny.pairs(4), output=output, **settings)


def first_loss(folder):
    return tiny.read_jsonl(folder / "metrics.jsonl")[0]["loss"]


def test_another_pair_loss_trains_a_classifier_that_opens_without_trust(models, tmp_path):
    train(Hinge, models, tmp_path, hinge_margin=50, learning_rate=0)
    reward = rk.load(tmp_path)
    rows = tiny.pairs(4)
    scores = [reward.score([rk.Sample(row["prompt"], row[side]) for side in ("chosen", "rejected")]) for row in rows]
    expected = sum(50 - (chosen.value - rejected.value) for chosen, rejected in scores) / 4
    assert first_loss(tmp_path) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("in_config", [False, True])
def test_its_fields_are_flags(models, tmp_path, in_config):
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"kind": f"{__file__}:Hinge"}))
    kind = ["--config", config] if in_config else [f"--kind={__file__}:Hinge"]
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(4))
    flags = ["--hinge-margin", 50, *kind, "--model", models.get(), "--data", data, "--output", tmp_path / "run"]
    CliRunner().invoke(program("train-rm"), list(map(str, flags)), catch_exceptions=False)
    assert first_loss(tmp_path / "run") == pytest.approx(50, abs=5)
    assert "--hinge-margin" in CliRunner().invoke(program("train-rm"), [*map(str, kind), "--help"]).output
    assert "--hinge-margin" not in CliRunner().invoke(program("train-rm"), ["--help"]).output


def test_an_entry_point_names_a_kind(monkeypatch):
    point = EntryPoint("hinge", f"{__name__}:Hinge", "rewardkit.reward_model_kinds")
    monkeypatch.setattr(registry, "entry_points", EntryPoints([point]).select)
    settings = KINDS.parse({"kind": "hinge", "model": "m", "data": "d", "output": "o"}, "train-rm")
    assert (type(settings), settings.kind) == (Hinge, "hinge")


def test_a_subclass_of_a_built_in_kind_opens_as_that_kind(models, tmp_path):
    class Mine(CritiqueSettings):
        pass

    train(Mine, models, tmp_path, tiny.critiqued_pairs(4))
    assert "max_critique_tokens" in rk.load(tmp_path).describe()


def test_an_ensemble_has_members_of_the_kind(models, tmp_path):
    train(Hinge, models, tmp_path, members=2, hinge_margin=50)
    assert first_loss(tmp_path / "members/2") == pytest.approx(50, abs=5)


def test_code_that_a_model_folder_names_needs_trust(models, tmp_path):
    folder = train(Sized, models, tmp_path / "run").output
    with pytest.raises(rk.InputError, match=r"not built in.*trust_remote_code: true"):
        rk.load(folder)
    assert rk.load(folder, trust_remote_code=True).score(SAMPLES)[0].value == len(str(folder))
    spec = folder / "spec.json"
    spec.write_text(json.dumps({"type": "model", "path": str(folder), "trust_remote_code": True}))
    with pytest.raises(rk.InputError, match="not allowed in a spec that lies in a model folder"):
        rk.load(spec)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mixtur", {}, "no kind of reward model 'mixtur'.*Did you mean `mixture`"),
        (HingeTrainer, {}, "is no kind of reward model"),
        (RewardModelSettings, {}, "names its `trainer`"),
        (Hinge, {"heads": 2}, "`heads` has no effect with kind Hinge"),
        (Hinge, {"hinge_margn": 2}, "Did you mean `hinge_margin`"),
        (Sized, {"members": 2}, "needs `trust_remote_code`"),
    ],
)
def test_mistakes_are_refused(models, tmp_path, kind, settings, message):
    with pytest.raises(rk.InputError, match=message):
        train(kind, models, tmp_path, **settings)

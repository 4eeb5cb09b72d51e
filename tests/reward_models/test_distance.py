"""Distance from a reward model's training data, as its `std`."""

import json
import shutil
from statistics import fmean, median

import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.reward_models.distance import FILE, Distance

USUAL = [rk.Sample(row["prompt"], row[side]) for row in tiny.pairs(20, seed=5) for side in ("chosen", "rejected")]
ODD = [rk.Sample("a cat", mark * 30) for mark in "#$%&@QZ"]
QUICK = {"max_steps": 1, "learning_rate": 1e-4, "eval_fraction": 0}


def gaussian(count, mixing, noise, seed):
    generator = torch.Generator().manual_seed(seed)
    factors = torch.randn(count, len(mixing), generator=generator)
    return 5 + factors @ mixing + noise * torch.randn(count, mixing.shape[1], generator=generator)


def fitted(features):
    return Distance.fit(torch.cat([features[:, :1], features], 1), 1, range(len(features)))


def stds(reward, samples):
    return [score.std for score in reward.score(samples)]


def test_it_is_the_mahalanobis_distance_where_the_covariance_is_known():
    mixing = torch.randn(3, 12, generator=torch.Generator().manual_seed(0))
    distance = fitted(gaussian(4000, mixing, 1.0, seed=1))
    points = gaussian(200, 2 * mixing, 2.0, seed=2)
    precision = torch.linalg.inv(mixing.T @ mixing + torch.eye(12))
    # The median of a chi-square with 12 degrees of freedom is 11.34.
    exact = (((points - 5) @ precision * (points - 5)).sum(1) / 11.34).sqrt()
    assert distance(points).tolist() == pytest.approx(exact.tolist(), rel=0.15)


def test_with_far_more_features_than_rows_new_responses_are_no_farther_than_those_trained_on():
    mixing = torch.randn(10, 4096, generator=torch.Generator().manual_seed(0))
    mixing[:, 0] *= 1000  # a massive activation
    distance = fitted(gaussian(96, mixing, 1.0, seed=1))
    assert distance(gaussian(100, mixing, 1.0, seed=2)).median() == pytest.approx(1, abs=0.05)
    assert distance(gaussian(100, mixing, 2.0, seed=3)).min() > 1.5


def test_a_prompts_near_copies_do_not_make_new_prompts_look_distant():
    features = gaussian(64, torch.zeros(1, 256), 1.0, seed=1).repeat_interleave(2, 0)
    distance = Distance.fit(torch.cat([features[:, :1], features], 1), 1, [n // 2 for n in range(128)])
    assert distance(gaussian(100, torch.zeros(1, 256), 1.0, seed=2)).median() == pytest.approx(1, abs=0.1)


def test_too_few_or_equal_responses_give_none():
    assert fitted(torch.rand(31, 8)) is None and fitted(torch.ones(64, 8)) is None


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    output = tmp_path_factory.mktemp("distance")
    return rk.train_rm(model=models.get("llama"), data=tiny.pairs(60), output=output, **QUICK).output


def test_std_is_the_excess_distance_of_the_stock_models_features_in_reward_units(trained):
    reward = rk.load(trained)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(trained)
    scale = reward.distance.output_covariance.item() ** 0.5
    assert scale == pytest.approx(reward.scale, rel=0.1)
    for sample, score in zip(ODD + USUAL[:4], reward.score(ODD + USUAL[:4]), strict=True):
        example = reward._encode(sample)
        with torch.no_grad():
            features = stock.model(torch.tensor([example.prompt + example.responses[0]]))[0][:, -1]
        assert score.value == pytest.approx(stock.score(features).item(), abs=1e-5)
        assert score.std == pytest.approx(scale * max(0, reward.distance(features).item() - 1), abs=1e-4)
    # vLLM would load any other such file as weights.
    assert [file.name for file in trained.glob("*.safetensors")] == ["model.safetensors"]


def test_a_model_without_its_file_scores_the_same_with_no_std(trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "copy")
    values = [score.value for score in rk.load(folder).score(USUAL)]
    (folder / FILE).write_bytes(b"damaged")
    with pytest.raises(rk.InputError, match="cannot read"):
        rk.load(folder)
    (folder / FILE).unlink()
    assert rk.load(folder).score(USUAL) == [rk.Score(value) for value in values]
    assert f"{FILE} is missing" in capsys.readouterr().err


def test_distance_adds_to_an_ensembles_std_and_does_not_choose_brmes_nominal_member(trained):
    spec = {"type": "ensemble", "members": [2 * rk.load(trained), lambda sample: rk.Score(0, std=0)]}
    [own] = rk.load(trained).score(ODD[:1])
    [score] = rk.load(spec | {"scales": [(0, 2), (0, 1)], "combine": "brme", "nominal_weight": 1}).score(ODD[:1])
    assert own.std > 0 and score.value == pytest.approx(own.value)
    assert score.std == pytest.approx((own.value**2 / 2 + own.std**2) ** 0.5)
    [bound] = rk.load(spec | {"scales": [(0, 2), (0, 1)], "combine": "lcb"}).score(ODD[:1])
    assert bound.value == pytest.approx(own.value / 2 - score.std)


KINDS = {
    "encoder": ("bert", {}),
    "lora": ("llama", {"lora_rank": 2, "keep_checkpoints": 1}),
    "length head": ("llama", {"length_head": True}),
    "regression": ("llama", {"kind": "regression", "data": tiny.rated_responses(120)}),
    "mixture": ("llama", {"kind": "mixture", "heads": 2}),
    "critique": ("llama", {"kind": "critique"}),
    "process": ("llama", {"kind": "process", "data": tiny.labelled_steps(60)}),
    "process classifier": ("llama", {"kind": "process", "head": "classifier", "data": tiny.labelled_steps(60)}),
    **{kind: ("llama", {"members": 2, "ensemble": kind}) for kind in ("adapters", "heads", "averaged")},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_finds_odd_responses_distant_whatever_their_batch(name, models, tmp_path):
    family, settings = KINDS[name]
    rk.train_rm(model=models.get(family), output=tmp_path, **{"data": tiny.pairs(60), **QUICK, **settings})
    reward = rk.load(tmp_path)
    usual = USUAL
    if "process" in name:
        usual = [rk.Sample(row["prompt"], "\n\n".join(row["completions"])) for row in tiny.labelled_steps(20, seed=5)]
    odd = stds(reward, ODD)
    assert fmean(odd) > 1.5 * median(stds(reward, usual)) and min(odd) > 0
    assert stds(reward, ODD[:1]) == pytest.approx(odd[:1], rel=1e-3)
    if name == "lora":
        for folder in (tmp_path / "adapter", tmp_path / "checkpoints" / "step-1"):
            assert stds(rk.load(folder), ODD) == pytest.approx(odd, rel=1e-2)
    if name == "averaged":
        assert json.loads((tmp_path / "rewardkit.json").read_text())["distance"]

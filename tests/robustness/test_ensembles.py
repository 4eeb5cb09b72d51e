"""Ensembles of any rewards, and the four ways to train one."""

from statistics import fmean, pstdev

import jobs
import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.reward_models.brme import head_loss


def column(name):
    return rk.load(lambda sample: sample.meta[name], name=name)


def of(*values, **options):
    """The score of one sample, from members that are already on one scale."""
    names = [f"m{n}" for n in range(len(values))]
    reward = rk.load(
        {"type": "ensemble", "members": list(map(column, names)), "scales": [(0, 1)] * len(names)} | options
    )
    return reward.score([rk.Sample("Q", "A", meta=dict(zip(names, values, strict=True)))])[0]


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, 3),
        ({"combine": "worst"}, 1),
        ({"combine": "wco"}, 1),
        ({"combine": "uwo"}, 3 - 0.5 * 7),
        ({"combine": "uwo", "penalty": 0}, 3),
        ({"combine": "lcb"}, pytest.approx(3 - 7**0.5)),
        ({"combine": "lcb", "penalty": 2}, pytest.approx(3 - 2 * 7**0.5)),
        ({"combine": "brme"}, 3.5),
        ({"combine": "brme", "nominal_weight": 1}, 6),
        ({"combine": "brme", "nominal_weight": 0}, 1),
    ],
)
def test_each_rule_by_hand(options, value):
    score = of(6, 1, 2, **options)
    assert (score.value, score.std, score.parts) == (value, pytest.approx(7**0.5), {"m0": 6, "m1": 1, "m2": 2})


def test_the_nominal_member_has_the_smallest_std():
    assert of(rk.Score(6, std=1), rk.Score(1, std=1), rk.Score(2, std=0.1), combine="brme").value == 1.5


def test_steps_are_joined_by_the_same_rule_if_they_are_the_same_steps():
    def steps(*rewards, end=1):
        return rk.Score(1, spans=[rk.Span(0, end, it) for it in rewards])

    assert [span.reward for span in of(steps(0.2, 0.9), steps(0.4, 0.5), 1, combine="worst").spans] == [0.2, 0.5]
    assert not of(steps(0.2), steps(0.4, end=0)).spans


def test_a_failed_member_fails_the_score_unless_a_quorum_is_left_and_is_counted():
    assert (score := of(6, None, 2, combine="worst")).value is None and score.reason.startswith("m1: ")
    assert of(6, None, 2, quorum=2).value == 4
    assert of(6, None, None, quorum=2).value is None
    spec = {"type": "ensemble", "members": [column("a"), column("b")], "quorum": 1}
    rows = [{"prompt": "Q", "response": "A", "a": 1, "b": b} for b in (1, None, None)]
    assert "Failures in ensemble  b 2" in repr(rk.score(spec, rows))


def test_reference_rows_remove_each_members_scale_and_a_batch_changes_nothing():
    rows = [{"prompt": "Q", "response": "x" * n} for n in (1, 2, 3, 6)]
    members = [lambda sample: len(sample.response), lambda sample: 1000 * len(sample.response) - 7]
    reward = rk.load({"type": "ensemble", "members": members, "reference": rows, "combine": "uwo"})
    [alone], [beside, _] = (reward.score([rk.Sample("Q", "x" * n) for n in own]) for own in ([10], [10, 99]))
    assert alone == beside
    assert (alone.value, alone.std) == pytest.approx((7 / pstdev([1, 2, 3, 6]), 0))


def test_without_reference_rows_ranges_are_used_and_an_unknown_scale_is_pointed_out(serve, capsys):
    judge = serve("[[4]]").spec(scale=[1, 5])
    assert rk.load({"type": "ensemble", "members": [judge, "exact"]})(["Q"], ["A"], ["B"]) == [(0.5 - 1) / 2]
    assert "scale" not in capsys.readouterr().err
    rk.load({"type": "ensemble", "members": [judge, "length"]})
    assert "the scale of length is not known" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": 1}, "`penalty` has no effect"),
        ({"quorum": 3}, "from 1 to 2"),
        ({"quorum": 1, "combine": "uwo"}, "from 2 to 2"),
        ({"scales": [(0, 1)]}, "one for each"),
        ({"precision": "bf16"}, "take their own"),
        ({"reference": [{"prompt": "Q", "response": "A"}] * 2}, "has no scale"),
    ],
)
def test_bad_specs_are_refused(options, message):
    with pytest.raises(rk.InputError, match=message):
        rk.load({"type": "ensemble", "members": ["length", "repetition"], **options})


def test_brmes_loss_is_the_mean_over_its_noise():
    means = torch.tensor([0.3, 0.1])
    stds = torch.tensor([0.5, 0.2])
    drawn = means + stds * torch.randn(200_000, 2, generator=torch.Generator().manual_seed(0))
    sampled = ((drawn[:, 0] - 0.8) ** 2 + (drawn[:, 1] + 0.8) ** 2).mean()
    assert head_loss(means, stds, 0.9).item() == pytest.approx(sampled.item(), abs=0.01)


TEST = tiny.pairs(20, seed=1)
NO_TEST = {"eval_data": None, "eval_every": None}
SAMPLES = [rk.Sample(row["prompt"], row[side]) for row in TEST for side in ("chosen", "rejected")]


def train(model, output, **settings):
    usual = {"data": tiny.pairs(96), "eval_data": TEST, "members": 2, "epochs": 2, "learning_rate": 5e-3}
    return rk.train_rm(model=model, output=output, **usual | {"eval_every": 99} | settings)


def values(reward):
    return [score.value for score in reward.score(SAMPLES)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ensemble", "family"), [("models", "llama"), ("adapters", "llama"), ("adapters", "bert"), ("heads", "llama")]
)
def test_members_learn_differ_and_are_saved_on_one_scale(models, tmp_path, ensemble, family):
    # Its chats end in the only token that could pad, so a new one is added.
    model = models.get("bert", "MaskedLM") if family == "bert" else models.get(template=tiny.ENDS_IN_EOS)
    run = train(model, tmp_path / "run", ensemble=ensemble, epochs=4)
    assert min(it["accuracy"] for it in (run.after, *run.by_member.values())) >= 0.85
    (tmp_path / "run").rename(moved := tmp_path / "moved")
    scores = rk.load(moved, combine="mean").score(SAMPLES)
    assert rk.evaluate(moved, TEST).score == run.after["accuracy"]
    assert fmean(score.value for score in scores) == pytest.approx(0, abs=1e-4)
    assert 1e-4 < fmean(score.std for score in scores) < 1
    assert len(list(moved.glob("members/*/model.safetensors"))) == 2 * (ensemble == "models")
    if ensemble != "heads":
        moved.rename(tmp_path / "run")
        alone = values(rk.load(tmp_path / "run/members/2"))
        assert [score.parts["member_2"] for score in scores] == pytest.approx(alone, abs=1e-4)


def test_warm_on_a_frozen_trunk_is_the_mean_of_its_members_and_a_stock_model(models, tmp_path, curves):
    run = train(models.get(), tmp_path, ensemble="averaged", freeze_backbone=True, learning_rate=0.05)
    first, second = (values(rk.load(tmp_path / "members" / name)) for name in "12")
    assert first != pytest.approx(second, abs=1e-3)
    assert values(reward := rk.load(run)) == pytest.approx(list(map(fmean, zip(first, second, strict=True))), abs=1e-4)
    assert (reward.mean, reward.scale) == pytest.approx((fmean(values(reward)), pstdev(values(reward))), abs=1e-4)
    trained = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert torch.equal(trained.model.norm.weight, tiny.weights(models.get())["model.norm.weight"])


def test_a_stopped_ensemble_goes_on_and_bad_settings_cost_no_earlier_run(models, tmp_path):
    whole = train(models.get(), tmp_path / "whole", ensemble="averaged", epochs=1)
    seen = []
    assert whole.after["accuracy"] >= 0.85

    def stop_in_the_second_member(metrics):
        seen.append(metrics)
        jobs.sigterm_after(3 if len(seen) > 12 else -1)(metrics)

    with pytest.raises(rk.StoppedError):
        train(models.get(), tmp_path / "cut", ensemble="averaged", epochs=1, callbacks=[stop_in_the_second_member])
    with pytest.raises(rk.InputError, match="unfinished"):
        rk.load(tmp_path / "cut")
    train(models.get(), tmp_path / "cut", ensemble="averaged", epochs=1, callbacks=[seen.append])
    assert len(seen) == 18 and tiny.largest_difference(whole.output, tmp_path / "cut") == 0
    with pytest.raises(rk.InputError, match="does not exist"):
        train(tmp_path / "nothing", whole.output, overwrite=True)
    assert values(rk.load(whole))


def test_members_can_be_of_another_kind(models, tmp_path):
    run = train(models.get(), tmp_path, kind="process", data=tiny.labelled_steps(4), batch_size=1, **NO_TEST)
    [score] = rk.load(run, combine="worst").score([rk.Sample("Q", "a\n\nb")])
    assert len(score.spans) == 2 and score.std > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"members": 1, "combine": "worst"}, "without `members`"),
        ({"ensemble": "averaged", "combine": "worst"}, "on averaged weights"),
        ({"ensemble": "averaged", "shuffle": False}, "order of their data"),
        ({"ensemble": "heads", "kind": "mixture"}, "for Bradley-Terry"),
        ({"ensemble": "heads", "data": [{"prompt": "Q", "response": "A", "label": True}]}, "heads learn from pairs"),
    ],
)
def test_bad_training_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(rk.InputError, match=message):
        train("unread", tmp_path, **settings)

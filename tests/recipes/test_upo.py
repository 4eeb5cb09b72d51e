"""UPO's uncertainty by hand, its filter on planted flips, and its mix."""

import math
import zlib
from statistics import fmean

import jobs
import numpy as np
import pytest
import tiny
from trajectories import group_of, trajectory_of

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

upo = import_source(str(jobs.RECIPE_FOLDER / "upo.py"))


def says_good(sample):
    return float("good" in sample.response)


def with_flips(sample):
    """It turns its score round for three responses in ten."""
    is_flipped = zlib.crc32((sample.prompt + sample.response).encode()) % 10 < 3
    return 1 - says_good(sample) if is_flipped else says_good(sample)


@pytest.fixture(scope="module")
def settings(models, tmp_path_factory):
    """The policy says "good" or "bad" about equally often, and the estimator knows which is better."""
    folder = tmp_path_factory.mktemp("upo")
    pairs = tiny.pairs(48)
    rows = [{"prompt": row["prompt"], "response": row[side]} for row in pairs for side in ("chosen", "rejected")]
    common = {"model": models.get(), "batch_size": 16, "learning_rate": 0.01, "epochs": 6, "eval_fraction": 0}
    policy = rk.align("sft", data=rows, output=folder / "policy", report_samples=0, **common).output
    estimator = rk.train_rm(data=pairs, output=folder / "estimator", **common).output
    usual = {"model": policy, "estimator": str(estimator), "data": pairs[:32], "eval_data": pairs[32:]}
    return usual | {"reward": with_flips, "max_new_tokens": 8, "report_samples": 0, "reuse_prompts": True}


@pytest.fixture
def mix(monkeypatch):
    """The policy's training samples."""
    samples = []
    choose = upo.FilteredDpo.training_samples

    def recorded(algorithm, groups):
        samples.extend(chosen := choose(algorithm, groups))
        return chosen

    monkeypatch.setattr(upo.FilteredDpo, "training_samples", recorded)
    return samples


def test_bald_by_hand():
    assert upo.bald(np.array([0.7, 0.7])) == pytest.approx(0)
    assert upo.bald(np.array([0.0, 1.0])) == pytest.approx(math.log(2))
    assert upo.bald(np.array([0.2, 0.8])) == pytest.approx(math.log(2) + 0.2 * math.log(0.2) + 0.8 * math.log(0.8))


def test_candidates_are_the_pairs_among_the_best_two_and_the_worst_two():
    group = group_of([trajectory_of(reward, [8 + n]) for n, reward in enumerate([3, 6, 1, 4, 1, 5])])
    rewards = [(chosen.reward, rejected.reward) for chosen, rejected in upo.candidates(group)]
    assert rewards == [(6, 5), (6, 1), (6, 1), (5, 1), (5, 1)]


@pytest.mark.slow
def test_without_dropout_each_draw_is_the_estimators_own_probability(settings, tmp_path, monkeypatch):
    pair = tiny.pairs(1)[0]
    samples = [rk.Sample(pair["prompt"], pair[side]) for side in ("chosen", "rejected")]
    draws = []
    monkeypatch.setattr(
        upo.Estimator, "observe", lambda self, _: draws.extend(self.draws([self.preference(*samples).example]))
    )
    run = rk.align(upo.Upo, output=tmp_path, rounds=1, dropout=0, **settings | {"data": tiny.pairs(4)})
    [verdict] = rk.load(settings["estimator"]).compare([samples])
    assert draws[0] == pytest.approx([verdict.probability] * 10, abs=1e-5)
    assert tiny.read_jsonl(run.output / "metrics.jsonl")[0]["bald"] == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_planted_flips_are_rarer_among_the_kept_pairs(settings, tmp_path, monkeypatch, mix):
    offered = []
    candidates = upo.candidates
    monkeypatch.setattr(upo, "candidates", lambda group: offered.extend(candidates(group)) or candidates(group))
    rk.align(upo.Upo, output=tmp_path, rounds=1, extreme_fraction=0, labelled_fraction=0, easy_fraction=1, **settings)

    def flip_rate(pairs):
        return fmean(says_good(chosen) < says_good(rejected) for chosen, rejected in pairs)

    assert flip_rate(sample.trajectories for sample in mix) < flip_rate(offered) / 2


@pytest.mark.slow
def test_labelled_pairs_keep_their_order_and_their_labels(settings, tmp_path, mix):
    rows = [{"prompt": "a", "chosen": " good", "rejected": " bad", "p_chosen": 0.8}, {"prompt": "b"}]
    fractions = {"easy_fraction": 0, "hard_fraction": 0, "extreme_fraction": 0, "labelled_fraction": 1}
    rk.align(upo.Upo, output=tmp_path, rounds=1, **fractions, **settings | {"data": rows})
    [sample] = mix
    assert ([member.response for member in sample.trajectories], sample.probabilities) == ([" good", " bad"], [0.8])


def test_a_reward_cannot_be_its_own_estimator(models, tmp_path):
    both = dict.fromkeys(["reward", "estimator"], models.classifier())
    with pytest.raises(rk.InputError, match="give another model"):
        rk.align(upo.Upo, model=models.get(), data=tiny.pairs(4), output=tmp_path, dry_run=True, **both)


def test_a_response_of_several_turns_is_refused(models, tmp_path):
    turns = [{"role": role, "content": "a"} for role in ("assistant", "user", "assistant")]
    row = {"prompt": [{"role": "user", "content": "b"}], "chosen": turns, "rejected": turns[:1]}
    rewards = {"reward": "length", "estimator": models.classifier()}
    with pytest.raises(rk.InputError, match="several turns"):
        rk.align(upo.Upo, model=models.get(), data=[row], output=tmp_path, **rewards)


@pytest.mark.slow
def test_it_learns_from_a_noisy_reward_and_its_estimator_opens_as_one(settings, tmp_path):
    run = rk.align(upo.Upo, output=tmp_path / "run", learning_rate=3e-3, batch_size=4, monitor=says_good, **settings)
    before, *_, after = (line["monitor"] for line in tiny.read_jsonl(run.output / "evaluations.jsonl"))
    assert before < 0.65 and after > 0.8
    estimator = run.output / "learners" / "estimator"
    assert tiny.largest_difference(estimator, settings["estimator"]) > 0
    assert rk.evaluate(estimator, tiny.pairs(16, seed=1)).score > 0.8
    assert rk.audit(reward=estimator, data=tiny.pairs(10, seed=1), only="padding").summary

"""Whole rankings, the length head, and two models that pick each other's pairs."""

import math
import random
from contextlib import suppress
from itertools import permutations
from statistics import fmean

import jobs
import launchers
import pytest
import tiny
import torch
import transformers
from scipy.stats import pearsonr
from torch import tensor

import rewardkit as rk
from rewardkit.engine.training.algorithm import Algorithm
from rewardkit.reward_models import peer_review
from rewardkit.reward_models.bradley_terry import BradleyTerry
from rewardkit.reward_models.losses import length_entanglement, plackett_luce

TEST = tiny.pairs(48, seed=1)


@pytest.fixture
def train(models, tmp_path):
    def run(name="run", **settings):
        usual = {"model": models.get(template=None), "data": tiny.pairs(16), "learning_rate": 3e-3, "eval_fraction": 0}
        return rk.train_rm(output=tmp_path / name, **{**usual, **settings})

    return run


def rankings(count, seed=0):
    rng = random.Random(seed)
    ranks = {"good": 1, "yes": 2, "no": 2, "bad": 3}
    orders = (rng.sample(list(ranks), 4) for _ in range(count))
    return [
        {
            "prompt": f"{n}",
            "responses": [f" {rng.choice(tiny.WORDS)} {word}" for word in order],
            "ranks": [ranks[word] for word in order],
        }
        for n, order in enumerate(orders)
    ]


def test_plackett_luce_by_hand():
    rewards = tensor([1.0, 3.0, 2.0, 4.0]).log()
    assert plackett_luce(rewards, [3, 1, 2, 0]).item() == pytest.approx(-math.log(4 / 10 * 3 / 6 * 2 / 3))
    # The tied 3 and 2 leave half of each behind for the second pick.
    assert plackett_luce(rewards, [3, 1, 1, 0]).item() == pytest.approx(-math.log(4 / 10 * 3 / 6 * 2 / 3.5))
    assert sum(math.exp(-plackett_luce(rewards, it)) for it in permutations(range(4))) == pytest.approx(1)
    assert plackett_luce(tensor([1000.0, 0, -1000]), [2, 1, 0]).item() == pytest.approx(3000)


def test_tied_responses_are_pulled_together():
    rewards = tensor([1.0, 0.0, 0.0, -1.0], requires_grad=True)
    assert torch.autograd.grad(plackett_luce(rewards, [0] * 4), rewards)[0].sign().tolist() == [1, -1, -1, -1]
    equal = torch.zeros(3, requires_grad=True)
    assert torch.autograd.grad(plackett_luce(equal, [0] * 3), equal)[0].abs().max() < 1e-6


def test_a_ranking_is_one_example_with_the_stated_loss(train, models):
    row = {"prompt": "the cat", "responses": [" sits", " runs", " good"], "scores": [0.5, -1, 7]}
    run = train(model=models.classifier(), data=[row], whole_rankings=True, center_rewards=0.1)
    rewards = rk.load(models.classifier())([row["prompt"]] * 3, row["responses"])
    middle, worst, best = map(math.exp, rewards)
    expected = -math.log(best / (best + middle + worst) * middle / (middle + worst)) / 2 + 0.4 * fmean(rewards) ** 2
    assert run.summary["data"]["kept"] == 1
    assert run.metrics[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_it_learns_rankings_with_ties_beside_pairs(train):
    same = {"prompt": "same", "ranked": [" a", " a", " a"]}
    run = train(data=[*rankings(48), *tiny.pairs(8), same], eval_data=rankings(8, 1), whole_rankings=True, epochs=8)
    assert (run.summary["data"]["kept"], run.after["accuracy_rows"], run.after["accuracy"]) == (56, 40, 1)
    assert "all their responses are the same" in repr(run)
    good, yes, no, bad = rk.load(run)(["1"] * 4, [" cat good", " cat yes", " cat no", " cat bad"])
    assert abs(yes - no) < min(good - yes, no - bad) / 3


def test_length_entanglement_is_made_of_pearsons_correlations():
    quality, length_head, lengths = torch.randn(3, 9, generator=torch.Generator().manual_seed(0))
    expected = abs(pearsonr(quality, lengths)[0]) + 1 - pearsonr(length_head, lengths)[0]
    assert length_entanglement(quality, length_head, lengths).item() == pytest.approx(expected, abs=1e-6)
    flat = length_entanglement(quality.requires_grad_(), length_head, torch.ones(9))
    assert (flat.item(), torch.autograd.grad(flat, quality)[0].abs().max()) == (1, 0)


def test_the_penalty_in_parts_has_the_gradient_of_the_whole(train, monkeypatch):
    settings = {"length_head": True, "length_weight": 0.7, "epochs": 2, "adam_epsilon": 0.1, "learning_rate": 0.02}
    in_parts = train("parts", micro_batch_tokens=40, **settings)
    forward = BradleyTerry.compute_loss

    def at_once(self, units):
        loss = forward(self, units)
        outputs = self.network([unit.example for unit in units])
        lengths = tensor([float(len(response)) for unit in units for response in unit.example.responses])
        quality, length_head = torch.corrcoef(torch.cat([lengths[None], outputs.T]))[0, 1:]
        loss.total = loss.total + len(units) * 0.7 * (quality.abs() + 1 - length_head)
        return loss

    monkeypatch.setattr(BradleyTerry, "prepare_step", Algorithm.prepare_step)
    monkeypatch.setattr(BradleyTerry, "compute_loss", at_once)
    whole = train("whole", **settings)
    assert tiny.largest_difference(in_parts.output, whole.output) < 1e-6
    assert [line["loss"] for line in in_parts.metrics] == pytest.approx([line["loss"] for line in whole.metrics])


def filler(rng, words):
    return "".join(f" {rng.choice(tiny.WORDS)}" for _ in range(words))


def with_a_taste_for_length(count):
    """Raters like "good", and like nine more words as much."""
    rng = random.Random(0)
    rows = []
    for n in range(count):
        drawn = [(rng.random() < 0.5, rng.randint(0, 12)) for _ in range(2)]
        texts = [filler(rng, words) + (" good" if is_good else " bad") for is_good, words in drawn]
        first, second = (3 * is_good + words / 3 for is_good, words in drawn)
        rows.append({"prompt": f"{n % 10}", "response_a": texts[0], "response_b": texts[1]})
        rows[-1]["p_a"] = 1 / (1 + math.exp(second - first))
    return rows


def test_the_length_head_takes_away_a_planted_length_bias(train):
    rng = random.Random(1)
    texts = [filler(rng, words) + end for words, end in ((1, " good"), (12, " good"), (12, " bad")) for _ in range(16)]

    def gains(name, **settings):
        run = train(name, data=with_a_taste_for_length(320), epochs=2, learning_rate=5e-3, **settings)
        values = rk.load(run)(["1"] * 48, texts)
        short, long, long_but_bad = (fmean(values[n : n + 16]) for n in (0, 16, 32))
        return long - short, long - long_but_bad

    for_length, for_quality = gains("plain")
    print(for_length, for_quality)
    assert min(for_length, for_quality) > 2
    for_length, for_quality = gains("odin", length_head=True)
    print(for_length, for_quality)
    assert abs(for_length) < 1 < 2 < for_quality


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ({}, {"lora_rank": 2}),
        ({"family": "bert", "task": "MaskedLM"}, {"lora_rank": 2, "precision": "bf16"}),
        ({"template": tiny.ENDS_IN_EOS, "pad": "</s>"}, {"noise_rate": 0.25}),
    ],
    ids=["lora", "encoder", "new-pad"],
)
def test_what_is_saved_is_the_stock_classifier_that_was_measured(train, models, base, settings):
    run = train(model=models.get(**base), eval_data=TEST[:8], length_head=True, epochs=2, **settings)
    model, found = transformers.AutoModelForSequenceClassification.from_pretrained(run.output, output_loading_info=True)
    assert (model.config.num_labels, *map(len, (found["missing_keys"], found["unexpected_keys"]))) == (1, 0, 0)
    reward = rk.load(run)
    values = reward([row["prompt"] for row in TEST[:8]] * 2, [r[it] for it in ("chosen", "rejected") for r in TEST[:8]])
    assert fmean(values) == pytest.approx(reward.mean, abs=1e-2 if "precision" in settings else 1e-4)
    assert "on held-out rows the reward correlates" in repr(run)


def test_the_lowest_margins_are_suspects_and_never_a_tie():
    assert peer_review.suspect_indices([2.0, None, -1.0, 0.5, None, 3.0], 0.49) == {2, 3}


def test_each_model_learns_from_the_others_picks(train, monkeypatch):
    plan = peer_review.PeerReview.prepare_step
    checked = []

    def watched(self, batch, step):
        updates = (planned := plan(self, batch, step)).updates
        for update, picker in zip(updates, (self.learners[1].network, self.network), strict=True):
            with torch.no_grad():
                chosen, rejected = picker([unit.example for unit in batch]).view(-1, 2).T
            best = (chosen - rejected).topk(16 - 2 * min(step, 2)).indices
            assert update.samples == [batch[n] for n in sorted(best)]
        checked.append(updates[0].samples != updates[1].samples)
        return planned

    monkeypatch.setattr(peer_review.PeerReview, "prepare_step", watched)
    run = train(noise_rate=0.25, review_warmup=1, epochs=3)
    assert len(checked) == 3
    assert any(checked)
    assert "10 of 48 examples were left out" in repr(run)


def test_peer_review_keeps_flipped_labels_from_being_learnt(train):
    rows = tiny.pairs(100)
    noisy = [r | {"chosen": r["rejected"], "rejected": r["chosen"]} if n % 10 < 3 else r for n, r in enumerate(rows)]
    settings = {"data": noisy, "eval_data": TEST, "epochs": 10, "batch_size": 25, "eval_every": 1000}
    plain = train("plain", **settings)
    reviewed = train(noise_rate=0.3, review_warmup=4, **settings)
    print(plain.after, reviewed.after)
    assert reviewed.after["accuracy"] > plain.after["accuracy"] + 0.1


def test_micro_batches_and_a_resume_change_nothing(models, tmp_path):
    settings = {"data": [*tiny.pairs(7), *rankings(4)], "whole_rankings": True, "length_head": True, "noise_rate": 0.3}
    whole = jobs.run("reward", models.get(), tmp_path / "whole", **settings)
    settings["micro_batch_tokens"] = 40
    with suppress(rk.StoppedError):
        jobs.run("reward", models.get(), tmp_path / "parts", **settings, callbacks=[jobs.sigterm_after(3)])
    assert (tmp_path / "parts/checkpoints/step-3").exists()
    parts = jobs.run("reward", models.get(), tmp_path / "parts", **settings)
    assert tiny.largest_difference(whole.output, parts.output) < 1e-5
    assert whole.summary["findings"] == parts.summary["findings"]
    launchers.assert_same_logs(whole.output, parts.output, 1e-4)


THUMBS = [{"prompt": "a", "response": it, "label": it == "good"} for it in ("good", "bad")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"whole_rankings": True}, "no row ranks three responses"),
        ({"length_weight": 2}, "without `length_head`"),
        ({"length_head": True, "batch_size": 1}, "at least 2"),
        ({"review_warmup": 2}, "without `noise_rate`"),
        ({"noise_rate": 0.1, "batch_size": 4}, "would leave out no pair"),
        ({"noise_rate": 0.3, "review_warmup": 1}, "takes all 1 steps"),
        ({"noise_rate": 0.3, "data": THUMBS}, "no effect without pairs"),
    ],
)
def test_options_with_no_effect_are_refused(train, settings, message):
    with pytest.raises(rk.InputError, match=message):
        train(**settings)


def test_a_dry_run_counts_the_peer(train):
    held = train(noise_rate=0.3, dry_run=True).summary["memory"]["held"]
    assert held["peer optimiser"] == held["reward model optimiser"]

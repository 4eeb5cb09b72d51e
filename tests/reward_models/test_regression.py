"""`train-rm --kind regression`."""

import json
import math
import os

import interruptions
import numpy as np
import pytest
import tiny
import torch
from scipy.stats import spearmanr
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rewardkit as rk
from rewardkit.reward_models.regression import head

GOOD_AND_BAD = (["7 red cat"] * 2, [" the good", " the bad"])


def rated(count, low=1, high=5, seed=0):
    return [
        {"prompt": pair["prompt"], "response": pair[side], "rating": rating}
        for pair in tiny.pairs(count, seed)
        for side, rating in (("chosen", high), ("rejected", low))
    ]


def on_two_scales(count, seed=0):
    """`words` is missing in every third row."""
    return [
        row | {"words": None if n % 3 == 0 else 100 * len(row["response"].split())}
        for n, row in enumerate(rated(count, seed=seed))
    ]


def train(model, output, data, **settings):
    return rk.train_rm(kind="regression", model=model, data=data, output=output, **{"eval_fraction": 0} | settings)


def stock_logits(folder, prompt, response):
    folder = os.fspath(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        inputs = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(prompt, response, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0].tolist()


@pytest.mark.parametrize(("low", "high"), [(1, 5), (0, 100), (1000, 2000)])
def test_a_decoder_learns_any_scale_with_default_settings_and_stays_a_stock_model(models, tmp_path, low, high):
    run = train(models.get(), tmp_path, rated(100, low, high))
    test = rated(20, low, high, seed=1)
    scores = np.array(rk.load(run)([row["prompt"] for row in test], [row["response"] for row in test]))
    # The best constant is off by half of the range.
    assert abs(scores - [row["rating"] for row in test]).mean() < (high - low) / 4
    assert stock_logits(run, test[0]["prompt"], test[0]["response"]) == pytest.approx([scores[0]], abs=high * 1e-4)


def test_an_encoder_learns_exactly_alike_on_two_scales(models, tmp_path):
    runs = [
        train(models.get("bert", "MaskedLM"), tmp_path / str(low), rated(20, low, high), learning_rate=1e-3)
        for low, high in ((1, 5), (1000, 2000))
    ]
    small, large = (np.array(rk.load(run)(*GOOD_AND_BAD)) for run in runs)
    assert 750 + 250 * small == pytest.approx(large, abs=0.5)
    assert stock_logits(runs[1], "7 red cat", " the good") == pytest.approx([large[0]], abs=0.05)
    pair = [tuple(rk.Sample(*texts) for texts in zip(*GOOD_AND_BAD, strict=True))]
    first, second = (rk.load(run).compare(pair)[0].probability for run in runs)
    assert first == pytest.approx(second, abs=1e-3) and 0.01 < second < 0.99


@pytest.fixture(scope="module")
def two_attributes(models, tmp_path_factory):
    return rk.train_rm(
        kind="regression",
        model=models.get(),
        data=on_two_scales(60),
        eval_data=on_two_scales(15, seed=1),
        output=tmp_path_factory.mktemp("regression"),
        ratings="rating,words",
        rating_weights="rating=3",
        lora_rank=4,
        learning_rate=3e-3,
        epochs=2,
        eval_every=100,
    )


@pytest.mark.slow
def test_several_attributes_are_parts_and_the_value_is_their_weighted_mean(two_attributes, tmp_path):
    [score] = rk.load(two_attributes).score([rk.Sample("7 red cat", " the good")])
    assert score.value == pytest.approx(0.75 * score.parts["rating"] + 0.25 * score.parts["words"])
    assert stock_logits(two_attributes, "7 red cat", " the good") == pytest.approx([*score.parts.values()], rel=1e-4)
    assert rk.load(two_attributes, label="words")(*GOOD_AND_BAD)[0] == pytest.approx(score.parts["words"], rel=1e-4)
    exported = rk.export(two_attributes, tmp_path / "export").output
    assert stock_logits(exported, "7 red cat", " the good") == pytest.approx([score.value], rel=1e-4)
    adapter = rk.load(two_attributes.output / "adapter", label=1)
    assert adapter(*GOOD_AND_BAD)[0] == pytest.approx(score.parts["words"], rel=1e-3)


@pytest.mark.slow
def test_held_out_figures_are_those_of_the_saved_model_and_missing_ratings_are_counted(two_attributes):
    after = two_attributes.after
    rows = [row for row in on_two_scales(15, seed=1) if row["prompt"] not in {it["prompt"] for it in rated(60)}]
    scores = rk.load(two_attributes).score([rk.Sample(row["prompt"], row["response"]) for row in rows])
    stds = {name: np.std([row[name] for row in on_two_scales(60) if row[name]]) for name in ("rating", "words")}
    squares = [
        [((score.parts[name] - row[name]) / std) ** 2 for name, std in stds.items() if row[name]]
        for row, score in zip(rows, scores, strict=True)
    ]
    assert after["loss"] == pytest.approx(np.mean(list(map(np.mean, squares))), rel=1e-3)
    assert after["loss"] < two_attributes.before["loss"]
    words = np.array([(row["words"], it.parts["words"]) for row, it in zip(rows, scores, strict=True) if row["words"]])
    assert after["spearman/words"] == pytest.approx(spearmanr(words).statistic, abs=1e-3)
    assert after["mae/words"] == pytest.approx(abs(words[:, 0] - words[:, 1]).mean(), rel=1e-3)
    assert two_attributes.data["notes"]["responses with no rating of `words`"]["count"] == 40 + 10
    assert "Held-out Spearman" in str(two_attributes)


@pytest.mark.slow
def test_it_is_a_reward_for_eval_and_align(two_attributes, models, tmp_path):
    result = rk.evaluate(two_attributes, on_two_scales(15, seed=1), ratings=["rating", "words"])
    assert result.score == pytest.approx(two_attributes.after["spearman"], abs=1e-3)
    settings = {"data": tiny.pairs(4), "max_steps": 1, "max_new_tokens": 3, "batch_size": 2, "report_samples": 0}
    run = rk.align("grpo", model=models.get(), reward=two_attributes, output=tmp_path, group_size=2, **settings)
    rollout = tiny.read_jsonl(run.output / "rollouts.jsonl")[0]
    assert rollout["parts"].keys() >= {"rating", "words"}


def test_a_stopped_run_resumes_to_the_same_model_and_its_held_out_rows_keep_their_ratings(models, tmp_path):
    rows = [{"prompt": row["prompt"], "response": row["response"], "Stars": row["rating"]} for row in rated(12)]
    settings = {
        "columns": "rating=stars",
        "batch_size": 4,
        "save_every": 2,
        "eval_fraction": 0.25,
        "learning_rate": 0.01,
    }
    whole = train(models.get(), tmp_path / "whole", rows, **settings)
    with pytest.raises(SystemExit):
        train(models.get(), tmp_path / "cut", rows, callbacks=interruptions.after(3, interruptions.die), **settings)
    assert tiny.largest_difference(whole.output, train(models.get(), tmp_path / "cut", rows, **settings).output) == 0
    assert rk.evaluate(whole, whole.output / "held_out.jsonl").attributes["rating"]["rmse"] == pytest.approx(
        whole.after["rmse"], rel=1e-3
    )
    assert json.loads((whole.output / "rewardkit.json").read_text())["ratings"] == {"rating": {"mean": 3, "std": 2}}


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_head_recovers_a_linear_rule(has_bias):
    noise = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    features = torch.cat([noise, torch.ones(200, 1) * (not has_bias)], 1)
    ratings = 1500 + noise @ torch.tensor([200.0, -100.0, 0.0])
    weights, bias = head.fit_head(features, ratings, range(200), torch.ones(4), 1490, 220, has_bias)
    assert weights[:3].tolist() == pytest.approx([200, -100, 0], abs=0.5)
    assert (bias if has_bias else weights[3].item()) == pytest.approx(1500, abs=0.5)


def test_the_head_does_not_learn_prompts_by_heart():
    """Ratings and features both depend on the prompt alone, and have nothing to do with each other."""
    by_prompt = torch.randn(30, 41, generator=torch.Generator().manual_seed(0))
    rows = by_prompt.repeat(3, 1)
    weights, _ = head.fit_head(rows[:, 1:], rows[:, 0], [*range(30)] * 3, torch.ones(40), 0, 1, True)
    by_rows, _ = head.fit_head(rows[:, 1:], rows[:, 0], range(90), torch.ones(40), 0, 1, True)
    assert weights.norm() < 0.5 * by_rows.norm()


def test_the_head_is_neither_zero_nor_huge_where_features_say_little():
    noise = torch.randn(60, 31, generator=torch.Generator().manual_seed(0))
    unrelated, _ = head.fit_head(noise[:, 1:], noise[:, 0], range(60), torch.ones(30), 0, 1, True)
    faint, _ = head.fit_head(1 + 1e-3 * noise, noise[:, 0], range(60), torch.ones(31), 0, 1, True)
    assert unrelated.norm() > 0.1 and faint.norm() < 1.01 * head.MAX_NORM and math.isfinite(faint.sum())


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (rated(3, 4, 4), {}, "every training rating of `rating` is 4"),
        (rated(3), {"ratings": "rating,stars"}, "No row has a number in `stars`"),
        (tiny.pairs(3), {}, "No row has a number in `rating`"),
        (rated(3), {"rating_weights": "rating=2"}, "no effect without several"),
        (rated(3), {"ratings": "a,b", "rating_weights": "c=2"}, "names `c`"),
        (rated(3), {"ratings": "a,b", "rating_weights": "a=0,b=0"}, "is 0"),
        (rated(3), {"members": 2}, "lose the scale"),
    ],
)
def test_what_cannot_be_learnt_is_refused(models, tmp_path, data, settings, message):
    with pytest.raises(rk.InputError, match=message):
        train(models.get(), tmp_path, data, **settings)


@pytest.mark.parametrize(
    "columns",
    [
        {"Rating": 4},
        {"stars": 4},
        {"label": 4},
        dict.fromkeys(("helpfulness", "correctness", "coherence", "complexity", "verbosity"), 4),
    ],
)
def test_the_default_kind_points_to_regression_where_ratings_make_no_pairs(models, tmp_path, columns):
    with pytest.raises(rk.InputError, match="--kind regression"):
        rk.train_rm(model=models.get(), data=[{"prompt": "Q", "response": "A", **columns}], output=tmp_path)


def test_a_kept_adapter_scores_each_attribute_as_the_finished_model_does(models, tmp_path):
    settings = {"ratings": ["words", "rating"], "lora_rank": 2, "keep_checkpoints": 1, "max_steps": 1}
    run = train(models.get(pad="<pad>"), tmp_path, on_two_scales(6), **settings)
    kept, final = (rk.load(path).score([rk.Sample("Q", " the good")])[0] for path in (run.checkpoints[-1], run))
    assert kept.value == pytest.approx(final.value, rel=1e-4) and kept.parts == pytest.approx(final.parts, rel=1e-4)


def test_noise_leaves_the_loaded_head_pointing_where_it_did():
    for seed in range(10):
        generator = torch.Generator().manual_seed(seed)
        features, loaded, ratings = (torch.randn(*shape, generator=generator) for shape in ((200, 8), (8,), (200,)))
        weights, _ = head.fit_head(features, ratings, range(200), loaded, mean=0, std=1, has_bias=True)
        assert torch.cosine_similarity(weights, loaded, 0).abs() > 0.9

"""The mixture reward model: its formulas, what it learns, and what it saves."""

import json
import math
import random
import shutil
from statistics import fmean

import jobs
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy.optimize import minimize
from torch.nn.functional import logsigmoid

import rewardkit as rk
from rewardkit.reward_models.losses import rating_loss
from rewardkit.reward_models.mixture.backbone import Backbone
from rewardkit.reward_models.mixture.losses import entropy, mixture_loss, router_targets

# One pair. Its heads give the first response chances of 0.8 and 0.25, and have weights of 0.4 and 0.6.
GAPS = torch.tensor([[4, 1 / 3]]).log()
WEIGHTS = torch.tensor([[0.4, 0.6]])
SURE = torch.ones(1)
TASTES = {True: "very good cat", False: "the dog runs"}


def test_stage_1_mixes_probabilities():
    assert mixture_loss(GAPS, WEIGHTS.log(), SURE).item() == pytest.approx(-math.log(0.47))
    soft = -0.7 * math.log(0.47) - 0.3 * math.log(0.53)
    assert mixture_loss(GAPS, WEIGHTS.log(), 0.7 * SURE).item() == pytest.approx(soft)
    assert entropy(WEIGHTS.log()).item() == pytest.approx(0.673012)


def test_one_head_is_bradley_terry_even_at_huge_gaps():
    gaps = torch.tensor([-300.0, -1, 0, 2, 300])
    assert torch.allclose(mixture_loss(gaps[:, None], torch.zeros(5, 1), torch.ones(5)), -logsigmoid(gaps))


def test_two_equal_and_opposed_groups_give_a_half_on_every_pair():
    gaps = torch.tensor([0.1, 1, 9])[:, None] * torch.tensor([1, -1])
    assert mixture_loss(gaps, torch.full((3, 2), 0.5).log(), torch.ones(3)).tolist() == pytest.approx([math.log(2)] * 3)


@pytest.mark.parametrize(("temperature", "first"), [(1, 0.32 / 0.47), (1e-3, 1), (1e-4, 1), (1e6, 0.4)])
def test_targets_are_the_posterior_the_best_head_or_the_router(temperature, first):
    assert router_targets(GAPS, WEIGHTS.log(), SURE, temperature)[0].tolist() == pytest.approx([first, 1 - first], 1e-5)


def test_targets_minimise_the_loss_plus_the_divergence_from_the_router():
    def cost(w):
        return sum(w * (-math.log(p) + 2.5 * math.log(w / f)) for w, p, f in [(w[0], 0.8, 0.4), (1 - w[0], 0.25, 0.6)])

    best = minimize(cost, [0.9], bounds=[(0.01, 0.99)]).x[0]
    assert router_targets(GAPS, WEIGHTS.log(), SURE, 2.5)[0, 0].item() == pytest.approx(best, abs=1e-4)


def test_a_missing_rating_adds_neither_loss_nor_gradient():
    rewards = torch.ones(2, 3, requires_grad=True)
    loss = rating_loss(rewards, torch.tensor([[3, math.nan, 0], [math.nan] * 3]))
    loss.sum().backward()
    assert (loss.tolist(), rewards.grad.tolist()) == ([2.5, 0], [[-2, 0, 1], [0, 0, 0]])


def voted(count, seed, share, told=False):
    """One population wants "good" and one "bad". `share` is the first's, by the last word of the prompt."""
    rng = random.Random(seed)
    rows = []
    for row in tiny.pairs(count, seed):
        topic = rng.choice(list(share))
        is_kind = rng.random() < share[topic]
        chosen, rejected = (row["chosen"], row["rejected"])[:: 1 if is_kind else -1]
        columns = {"taste": TASTES[is_kind], "who": {"id": 7.0 + is_kind}} if told else {}
        rows.append({"prompt": f"{rng.choice(tiny.WORDS)} {topic}", "chosen": chosen, "rejected": rejected, **columns})
    return rows


PLAIN = voted(400, 0, {"yes yes": 0.9, "no no": 0.1})
FEW, UNSEEN = (voted(100, seed, {"tree": 0.5}, told=True) for seed in (1, 2))


def train(model, data, output, **settings):
    return rk.train_rm(kind="mixture", model=model, data=data, output=output, **{"eval_fraction": 0, **settings})


def sides(rows):
    return [[rk.Sample(row["prompt"], row[side], meta=row) for side in ("chosen", "rejected")] for row in rows]


def accuracy(reward, rows):
    return fmean(first.value > second.value for first, second in reward.score_groups(sides(rows)))


def heads(run):
    return load_file(run.output / "heads.safetensors")


def assert_same_heads(first, second, tolerance=0):
    torch.testing.assert_close(heads(first), heads(second), atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mixture")


@pytest.fixture(scope="module")
def first(models, folder):
    """An encoder that reads only the response, so no one head can serve both populations."""
    held_out = voted(100, 3, {"yes yes": 1, "no no": 0})
    settings = {"heads": 2, "input": "response", "epochs": 4, "learning_rate": 0.02, "eval_data": held_out}
    return train(models.get("bert", "MaskedLM"), PLAIN, folder / "first", feature_cache=folder / "cache", **settings)


@pytest.fixture(scope="module")
def by_context(first, folder):
    return train(first, FEW, folder / "context", stage=2, context_column="taste", eval_data=UNSEEN)


@pytest.fixture(scope="module")
def by_user(first, folder):
    return train(first, FEW, folder / "user", stage=2, user_column="who.id")


def test_stage_1_finds_both_preferences_and_routes_by_the_prompt(first):
    assert first.after["accuracy"] > 0.9
    assert all(0.35 < head["accuracy"] < 0.65 for head in first.heads)
    assert {(head["words_for"][0], head["words_against"][0]) for head in first.heads} == {
        ("good", "bad"),
        ("bad", "good"),
    }
    assert not any("collapsed" in warning for warning in first.warnings)
    report = (first.output / "report.html").read_text()
    assert "What each head prefers" in report and "Where each head differs most" in report


def test_stage_2_learns_contexts_and_leaves_heads_and_backbone_alone(first, by_context):
    assert by_context.before["accuracy"] < 0.65 and by_context.after["accuracy"] > 0.9
    assert by_context.steps == 40
    assert torch.equal(heads(first)["rewards"], heads(by_context)["rewards"])
    assert tiny.largest_difference(first.output, by_context.output) == 0
    assert accuracy(rk.load(by_context), UNSEEN) == by_context.after["accuracy"]
    assert TASTES[True] in (by_context.output / "report.html").read_text()


def test_a_spec_s_context_or_user_takes_the_place_of_the_sample_s(by_context, by_user):
    rows = [row | {"prompt": "a tree", "taste": TASTES[True], "who": {"id": 8}} for row in tiny.pairs(40, seed=4)]
    for run, other in ((by_context, {"context": TASTES[False]}), (by_user, {"user": 7})):
        assert accuracy(rk.load(run), rows) > 0.9 and accuracy(rk.load(run, **other), rows) < 0.1


def test_adapting_to_users_changes_no_one_else_s_scores(first, by_user, capsys):
    assert accuracy(rk.load(by_user), UNSEEN) > 0.9
    strangers = [rk.Sample("the cat", " good", meta=meta) for meta in ({}, {"who": {"id": "new"}})]
    assert rk.load(by_user).score(strangers) == rk.load(first).score(strangers)
    assert capsys.readouterr().err.count("no `who.id` that it knows") == 1


def test_stage_2_adapts_to_one_persons_binary_feedback(first, tmp_path):
    thumbs = [
        {"prompt": "yes yes", "response": row[side], "label": side == "rejected", "user": "me"}
        for row in tiny.pairs(25)
        for side in ("chosen", "rejected")
    ]
    run = train(first, thumbs, tmp_path / "run", stage=2, learning_rate=0.02)
    rows = [row | {"prompt": "yes yes"} for row in tiny.pairs(40, seed=4)]
    assert accuracy(rk.load(first), rows) > 0.9 and accuracy(rk.load(run), rows) < 0.1
    assert any("--user-column user" in warning for warning in run.warnings)


def test_stage_2_holds_its_targets_for_an_epoch(first, tmp_path):
    """At a huge temperature the targets are the router's own weights, so the loss starts as their entropy."""
    weights = [
        [it.parts[f"head_{n}_weight"] for n in (0, 1)] for it in rk.load(first).score([it[0] for it in sides(FEW)])
    ]
    run = train(first, FEW, tmp_path / "run", stage=2, router_temperature=1e9, batch_size=100, max_steps=1)
    assert run.metrics[0]["loss"] == pytest.approx(fmean(-sum(w * math.log(w) for w in own) for own in weights), 1e-4)


def test_parts_hand_set_weights_and_comparisons(first):
    pair = [rk.Sample("the cat", response) for response in (" a good dog", " bad")]
    routed = rk.load(first)
    one, other = (it.parts for it in routed.score(pair))
    assert one["head_0_weight"] + one["head_1_weight"] == pytest.approx(1)
    assert routed.score(pair)[0].value == pytest.approx(sum(one[h] * one[f"{h}_weight"] for h in ("head_0", "head_1")))
    chance = sum(one[f"{h}_weight"] / (1 + math.exp(other[h] - one[h])) for h in ("head_0", "head_1"))
    assert routed.compare([pair])[0].probability == pytest.approx(chance)
    [fixed] = rk.load({"type": "mixture", "path": first.output, "weights": {"head_0": 2, 1: -0.5}}).score(pair[:1])
    assert fixed.value == pytest.approx(2 * one["head_0"] - 0.5 * one["head_1"], abs=1e-4)
    assert (fixed.parts["head_0_weight"], fixed.parts["head_1_weight"]) == (2, -0.5)
    assert rk.load(first, label="head_1").score(pair)[0].value == pytest.approx(one["head_1"], abs=1e-4)


def test_a_shift_of_any_head_changes_no_comparison_and_no_training(first, by_context, tmp_path):
    shutil.copytree(first.output, shifted := tmp_path / "shifted")
    save_file(heads(first) | {"reward_bias": torch.tensor([3.0, -5.0])}, shifted / "heads.safetensors")
    before, after = ([it.probability for it in rk.load(run).compare(sides(FEW))] for run in (first, shifted))
    assert after == pytest.approx(before, abs=1e-5)
    run = train(shifted, FEW, tmp_path / "run", stage=2, context_column="taste")
    assert [it["loss"] for it in run.metrics] == pytest.approx([it["loss"] for it in by_context.metrics], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"lora_rank": 2}), ("gpt2", {"heads": 1}), ("bert", {"train_backbone": True, "heads": 3})],
)
def test_the_saved_model_has_the_scores_of_training_and_of_the_stock_trunk(models, tmp_path, family, settings):
    base = models.get("bert", "MaskedLM") if family == "bert" else models.get(family)
    # Frozen random features need more pairs.
    rows = tiny.pairs(30, seed=1)
    data = tiny.pairs(256 if family == "gpt2" else 64)
    run = train(base, data, tmp_path / "run", eval_data=rows, epochs=4, learning_rate=0.01, **settings)
    reward = rk.load(run)
    samples = [sample for pair in sides(rows) for sample in pair]
    assert run.after["accuracy"] > 0.85
    assert fmean(-math.log(it.probability) for it in reward.compare(sides(rows))) == pytest.approx(
        run.after["loss"], abs=1e-4
    )
    together = reward.score(samples)
    assert together[5].parts == pytest.approx(reward.score(samples[5:6])[0].parts, abs=1e-4)
    assert any("collapsed into one" in warning for warning in run.warnings) == (family != "gpt2")

    trunk, start = (transformers.AutoModel.from_pretrained(it) for it in (run.output, base))
    [last, first] = (
        [weight for name, weight in it.named_parameters() if "pooler" not in name] for it in (trunk, start)
    )
    assert all(map(torch.equal, last, first)) == (family == "gpt2")
    tokenizer, prompt, response = transformers.AutoTokenizer.from_pretrained(run.output), *list(rows[0].values())[:2]
    if family == "bert":
        inputs = tokenizer(prompt, response, return_tensors="pt")
        features = trunk(**inputs)[0][inputs["token_type_ids"] == 1].mean(0)
    else:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        features = trunk(tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"])[0][0, -1]
    mean, deviation = heads(run)["reply_units"]
    expected = heads(run)["rewards"][0] @ ((features - mean) / deviation) * 8 / 32**0.5 + heads(run)["reward_bias"][0]
    assert together[0].parts["head_0"] == pytest.approx(expected.item(), abs=1e-4)


def test_the_router_never_reads_the_response_even_when_truncated(by_context):
    reward = rk.load(by_context, input="pair", max_length=16)
    prompt = " the cat sits" * 9
    short, long = reward.score([rk.Sample(prompt, it, meta={"taste": "red"}) for it in (" a", " good dog" * 20)])
    assert short.parts["head_0_weight"] == long.parts["head_0_weight"] and short.truncated


def test_features_are_computed_once_and_are_never_stale(models, tmp_path, monkeypatch):
    read = []
    forward = Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, texts: read.extend(texts) or forward(self, texts))
    shutil.copytree(models.get("bert", "MaskedLM"), base := tmp_path / "base")
    rows = tiny.pairs(12)

    def run(name, model=base, **settings):
        read.clear()
        return train(model, rows * 2, tmp_path / name, epochs=3, adam_epsilon=0.1, **settings), len(read)

    cache = {"feature_cache": tmp_path / "cache"}
    cold, count = run("cold", **cache)
    assert count == 36
    assert run("warm", cold, stage=2, **cache)[1] == 0
    uncached, count = run("uncached", train_backbone=True, learning_rate=0)
    assert count > 3 * 36
    assert_same_heads(cold, uncached, 1e-5)
    weights = tiny.weights(base)
    weights["bert.encoder.layer.1.output.dense.weight"][3, 3] += 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert run("changed", **cache)[1] == 36


@pytest.mark.parametrize("stage", [1, 2])
def test_a_run_resumes_exactly_in_mid_epoch_with_its_features(models, first, tmp_path, capsys, stage):
    settings = {"model": first, "router_temperature": 1} if stage == 2 else {"model": models.get()}
    settings |= {"data": FEW[:20], "stage": stage, "batch_size": 8, "max_steps": 7, "context_column": "taste"}
    whole = train(output=tmp_path / "whole", **settings)
    with pytest.raises(rk.StoppedError):
        train(output=tmp_path / "halves", callbacks=[jobs.sigterm_after(4)], **settings)
    capsys.readouterr()
    assert_same_heads(whole, train(output=tmp_path / "halves", **settings))
    assert "features: 0 texts computed" in capsys.readouterr().err
    assert not (tmp_path / "halves" / "checkpoints").exists()


def rated(count, seed):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        good = rng.randint(0, 3)
        red = rng.randint(0, 3)
        words = rng.sample([" good"] * good + [" red"] * red + [" the"] * (6 - good - red), 6)
        ratings = {"kind": 10 * good, "labels": {"red": red if rng.random() < 0.7 else None}}
        rows.append({"prompt": "a cat", "response": "".join(words), **ratings})
    return rows


def test_ratings_train_named_heads_and_pairs_only_choose_among_them(models, tmp_path):
    """The pairs prefer what is less kind. If they moved the head `kind`, it would turn against its ratings."""
    pairs = [
        {"prompt": "a cat", "chosen": " red" * n + " the" * (6 - n), "rejected": " good" * n + " the" * (6 - n)}
        for n in (1, 2, 3)
    ]
    settings = {"attributes": "kind,labels.red", "eval_data": rated(40, 1), "epochs": 4, "learning_rate": 0.01}
    run = train(models.get("bert", "MaskedLM"), rated(100, 0) + pairs * 100, tmp_path / "run", **settings)
    assert [head["head"] for head in run.heads] == ["kind", "labels.red"]
    assert all(head["rating_correlation"] > 0.9 for head in run.heads)
    [score] = rk.load(run).score([rk.Sample("a cat", " good the good the good the")])
    mean, deviation = json.loads((run.output / "rewardkit.json").read_text())["attributes"]["kind"]
    assert mean + deviation * score.parts["kind"] == pytest.approx(30, abs=7)
    assert score.parts["labels.red_weight"] > 0.6


def test_a_dry_run_counts_pairs_ratings_and_missing_columns(models, tmp_path):
    rows = [row | {"chosen_kind": 2, "rejected_kind": 1} for row in tiny.pairs(4)] + [FEW[0]]
    run = train(models.get(), rows, tmp_path / "run", attributes="kind", heads=1, user_column="who.id", dry_run=True)
    assert run.data["kept"] == 4 * 3 + 1
    assert run.data["notes"]["with no `who.id` known to the router"]["count"] == 4
    assert "backbone optimiser" not in run.memory["held"] and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stage": 2}, "is not a mixture"),
        ({"stage": 2, "weight_decay": 0.1}, "scores of other users"),
        ({"stage": 2, "heads": 3}, "`heads` has no effect in stage 2"),
        ({"router_temperature": 1}, "no effect in stage 1"),
        ({"head_learning_rate": 1}, "no effect while the backbone is frozen"),
        ({"lora_rank": 2, "feature_cache": "cache"}, "no effect while the backbone is trained"),
        ({"heads": 1, "user_column": "who"}, "no effect with one head"),
        ({"heads": 0}, "needs a head"),
        ({"attributes": "a,a_weight"}, "names that differ"),
        ({"context_column": "mood"}, "no row has anything in a column `mood`"),
        ({"attributes": "kind"}, "no row rates `kind`"),
        ({"attributes": "taste"}, "row 1.*does not say which response it rates"),
        ({"attributes": "kind", "heads": 2, "data": rated(9, 0)}, "holds only ratings"),
        ({"attributes": "kind", "data": [rated(1, 0)[0] | {"kind": "high"}]}, "row 1.*Write a number"),
        ({"data": rated(9, 0)}, "a preference is needed"),
    ],
)
def test_training_that_would_mislead_is_refused(models, tmp_path, settings, message):
    with pytest.raises(rk.InputError, match=message):
        train(**{"model": models.get(), "data": FEW[:5], "output": tmp_path / "run", **settings})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "nobody"}, "does not know the user"),
        ({"context": "Be brief."}, "never trained to read a context"),
        ({"weights": {"humor": 1}}, "has the outputs head_0, head_1"),
        ({"weights": {"head_0": 1}, "user": 7}, "`user` has no effect"),
    ],
)
def test_a_spec_that_would_mislead_is_refused(by_user, options, message):
    with pytest.raises(rk.InputError, match=message):
        rk.load(by_user, **options)


def test_a_folder_without_its_heads_is_refused(first, tmp_path):
    shutil.copytree(first.output, tmp_path / "copy", ignore=shutil.ignore_patterns("heads.*"))
    with pytest.raises(rk.InputError, match="Copy the run's whole folder"):
        rk.load(tmp_path / "copy")

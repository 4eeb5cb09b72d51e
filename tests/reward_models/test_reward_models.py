import json
import math
import subprocess
import sys
from statistics import fmean, pstdev

import peft
import pytest
import tiny
import torch
import transformers

import rewardkit as rk

TEXTS = [("the cat", " runs"), ("a very very red tree sits", " good dog" * 9), ("the cat", " sits")]
PROMPTS, RESPONSES = map(list, zip(*TEXTS, strict=True))


def stock_logits(path, model=None):
    """What anyone gets from transformers alone, in one padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = model or transformers.AutoModelForSequenceClassification.from_pretrained(path)
    if model.config.model_type == "bert":
        inputs = tokenizer(PROMPTS, RESPONSES, padding=True, return_tensors="pt")
    elif tokenizer.chat_template:
        chats = [
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            for prompt, response in TEXTS
        ]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer([prompt + response for prompt, response in TEXTS], padding=True, return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits.squeeze(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize(
    "base",
    [
        {},
        {"family": "gpt2", "template": None},
        {"family": "bert", "task": "MaskedLM"},
        {"template": tiny.ENDS_IN_EOS, "pad": "</s>"},
    ],
    ids=["chat", "plain", "encoder", "pad-is-eos"],
)
def test_it_learns_and_saves_a_stock_classifier(models, tmp_path, base, lora_rank):
    test = tiny.pairs(32, seed=1)
    run = rk.train_rm(
        model=models.get(**base),
        data=tiny.pairs(96),
        eval_data=test,
        output=tmp_path,
        epochs=4,
        learning_rate=5e-3,
        lora_rank=lora_rank,
    )
    reward = rk.load(run)
    assert run.after["accuracy"] >= 0.95
    assert rk.evaluate(reward, test).score == run.after["accuracy"]
    # The mean and scale were found by the model in training, before any merge.
    scores = [
        score
        for side in ("chosen", "rejected")
        for score in reward([r["prompt"] for r in test], [r[side] for r in test])
    ]
    assert (fmean(scores), pstdev(scores)) == pytest.approx((reward.mean, reward.scale), abs=1e-4)
    assert reward(PROMPTS, RESPONSES) == pytest.approx(stock_logits(run.output), abs=1e-4)
    assert len(set(reward(PROMPTS, RESPONSES))) == 3
    assert (run.output / "adapter").exists() == (bool(lora_rank) and "pad" not in base)


@pytest.mark.slow
def test_a_new_process_and_the_adapter_alone_give_the_same_scores(models, tmp_path):
    run = rk.train_rm(
        model=models.get(pad="<pad>"), data=tiny.pairs(16), output=tmp_path, lora_rank=2, epochs=3, learning_rate=1e-2
    )
    expected = pytest.approx(rk.load(run)(PROMPTS, RESPONSES), abs=1e-5)
    code = f"import rewardkit; print(rewardkit.load({str(tmp_path)!r})({PROMPTS}, {RESPONSES}))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == expected
    base = transformers.AutoModelForSequenceClassification.from_pretrained(models.get(pad="<pad>"), num_labels=1)
    assert stock_logits(tmp_path, peft.PeftModel.from_pretrained(base, tmp_path / "adapter")) == expected
    assert rk.load(tmp_path / "adapter")(PROMPTS, RESPONSES) == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_score_does_not_depend_on_its_neighbours(models, family):
    reward = rk.load(models.classifier(family))
    alone = [reward([prompt], [response])[0] for prompt, response in TEXTS]
    assert reward(PROMPTS, RESPONSES) == pytest.approx(alone, abs=1e-5)
    assert stock_logits(models.classifier(family)) == pytest.approx(alone, abs=1e-5)
    [verdict] = reward.compare([(rk.Sample(*TEXTS[0]), rk.Sample(*TEXTS[2]))])
    assert verdict.probability == pytest.approx(1 / (1 + math.exp(alone[2] - alone[0])), abs=1e-5)


@pytest.mark.parametrize("pad", [None, "</s>"])
def test_a_stock_model_is_read_at_its_final_response(models, pad):
    path = models.classifier(template=tiny.ENDS_IN_EOS, pad=pad)
    model, tokenizer = (
        auto.from_pretrained(path)
        for auto in (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer)
    )
    chats = [
        [{"role": "user", "content": "Q"}, {"role": "assistant", "content": response}] for response in ("yes", "no")
    ]
    expected = [
        model(torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False)])).logits.item() for chat in chats
    ]
    assert rk.load(path)(["Q", "Q"], ["yes", "no"]) == pytest.approx(expected, abs=1e-5)
    assert abs(expected[0] - expected[1]) > 1e-3


def test_a_random_head_is_refused(models, tmp_path):
    with pytest.raises(rk.InputError, match=r"lacks the weights score\.weight"):
        rk.load(models.get())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models.classifier())
    model.save_pretrained(tmp_path, state_dict={k.replace("score", "v_head"): v for k, v in model.state_dict().items()})
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(rk.InputError, match=r"lacks the weights score\.weight"):
        rk.load(tmp_path)


def test_a_new_head_comes_from_the_seed(models, tmp_path):
    source = models.get()
    state = torch.random.get_rng_state()
    runs = [
        rk.train_rm(model=source, data=tiny.pairs(2), output=tmp_path / f"{n}", seed=seed, learning_rate=0)
        for n, seed in enumerate((1, 1, 2))
    ]
    first, again, other = (tiny.weights(run.output)["score.weight"] for run in runs)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert float(first.std()) == pytest.approx(33**-0.5, rel=0.35)
    assert torch.equal(state, torch.random.get_rng_state())


def test_a_score_that_is_not_finite_is_an_error(models):
    reward = rk.load(models.classifier())
    reward.network.model.score.weight.data[0, 0] = math.nan
    with pytest.raises(rk.ScoringError, match="gave the scores"):
        reward(PROMPTS, RESPONSES)


def test_raw_logits_and_an_explicit_label(models):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models.classifier("bert"))
    model.classifier.weight.data.zero_()
    model.classifier.bias.data.fill_(-2.0)
    assert rk.load(model)(["Q"], ["A"]) == [-2.0]

    path = models.classifier("bert", num_labels=2, id2label={0: "POSITIVE", 1: "NEGATIVE"})
    for options in ({}, {"label": "GOOD"}):
        with pytest.raises(rk.InputError, match="has the outputs POSITIVE, NEGATIVE"):
            rk.load(path, **options)
    logits = stock_logits(path)
    assert rk.load(path, label="POSITIVE", input="pair")(PROMPTS, RESPONSES) == pytest.approx(
        [up for up, _ in logits], abs=1e-5
    )
    gap = rk.load(path, weights={"POSITIVE": 1, "NEGATIVE": -1}, input="pair")
    assert gap(PROMPTS, RESPONSES) == pytest.approx([up - down for up, down in logits], abs=1e-5)


def test_the_sentiment_classifier_reads_opening_plus_continuation():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    [[best]] = transformers.pipeline("text-classification", name, function_to_apply="none", top_k=1)(
        ["It was unforgettable."]
    )
    assert best["label"] == "POSITIVE"
    assert rk.load(name, label="POSITIVE")(["It was un"], ["forgettable."]) == [pytest.approx(best["score"], abs=1e-4)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "gap"),
    [
        ({"p_chosen": 0.8}, math.log(4)),
        ({"p_chosen": 0.2}, -math.log(4)),
        ({"tie": True}, 0),
        ({"p_chosen": 0.2, "margin": 2}, 2 - math.log(4)),
    ],
)
def test_soft_labels_ties_and_margins_reach_their_optimum(models, tmp_path, columns, gap):
    row = {"prompt": "Q", "chosen": " good", "rejected": " bad", **columns}
    run = rk.train_rm(model=models.get(), data=[row], output=tmp_path, max_steps=120, learning_rate=1e-3)
    chosen, rejected = rk.load(run)(["Q", "Q"], [" good", " bad"])
    assert chosen - rejected == pytest.approx(gap, abs=0.03)


def test_binary_labels_are_class_weighted(models, tmp_path):
    # "good" has half of the ups and a quarter of the downs: log 2 with class weights, log 4 without.
    votes = [(" good", True)] * 4 + [(" bad", True)] * 4 + [(" good", False)] + [(" bad", False)] * 3
    rows = [{"prompt": "Q", "response": response, "label": desirable} for response, desirable in votes]
    run = rk.train_rm(model=models.get(), data=rows, output=tmp_path, max_steps=120, learning_rate=1e-3)
    assert rk.load(run)(["Q", "Q"], [" good", " bad"]) == pytest.approx([math.log(2), math.log(2 / 3)], abs=0.03)


def test_binary_feedback_trains_beside_pairs(models, tmp_path):
    thumbs = [
        {"prompt": row["prompt"], "response": [" no", " yes"][n % 2], "label": n % 2}
        for n, row in enumerate(tiny.pairs(64, seed=2))
    ]
    run = rk.train_rm(
        model=models.get(), data=[tiny.pairs(64), thumbs[:48]], eval_data=[tiny.pairs(16, seed=1), thumbs[48:]],
        output=tmp_path, epochs=4, learning_rate=5e-3,
    )  # fmt: skip
    assert min(run.after["accuracy"], run.after["auc"]) > 0.9


def test_truncated_and_dropped_rows_are_counted_by_reason(models, tmp_path):
    long = " cat" * 40
    rows = [*tiny.pairs(3), *[{"prompt": "Q", "chosen": "a"}] * 2, {"prompt": "Q", "chosen": "a", "rejected": "a"}]
    erased = [{"prompt": "Q", "chosen": long + " good", "rejected": long + " bad"}] * 2
    rows += [*erased, *[{"prompt": long, "chosen": " good", "rejected": " bad"}] * 2]
    settings = {"model": models.get(), "max_length": 32, "skip_bad_rows": True}
    run = rk.train_rm(data=rows, eval_data=erased, output=tmp_path / "run", **settings)
    assert {reason: found["count"] for reason, found in run.data["notes"].items()} == {
        "dropped as malformed": 2,
        "dropped, as both responses are the same": 1,
        "dropped, as the responses differ only beyond max_length": 2,
        "cut to fit max_length": 2,
        "held-out cut to fit max_length": 2,
        "evaluation rows, all with a prompt of the training data": 2,
    }
    assert (run.data["kept"], run.after["accuracy_rows"], run.after["accuracy"]) == (5, 2, 0.5)
    measured = rk.evaluate(run, [row | {"prompt": "R"} for row in erased])
    assert (measured.rows, measured.ties, measured.truncated) == (2, 2, 2)
    with pytest.raises(rk.InputError, match="nothing is left to train on"):
        rk.train_rm(data=erased, output=tmp_path / "none", **settings)


def test_a_loaded_model_trains_as_its_folder_does_and_is_left_alone(models, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    loaded = rk.train_rm(model=model, tokenizer=tiny.tokenizer(), data=tiny.pairs(8), output=tmp_path / "loaded")
    stored = rk.train_rm(model=models.get(), data=tiny.pairs(8), output=tmp_path / "stored")
    assert tiny.largest_difference(loaded.output, stored.output) == 0
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

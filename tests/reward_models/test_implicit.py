import math
import shutil

import pytest
import tiny
import torch
import transformers

import rewardkit as rk

TEST = tiny.pairs(16, seed=1)


def dpo(model, output, **settings):
    usual = {"data": tiny.pairs(48), "eval_data": TEST, "epochs": 2, "learning_rate": 3e-3, "report_samples": 0}
    return rk.align("dpo", model=model, output=output, **{**usual, **settings})


def implicit(path, **options):
    return rk.load({"type": "implicit", "path": path, **options})


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    return dpo(models.get(), tmp_path_factory.mktemp("runs") / "dpo", beta=0.3, lora_rank=4)


def stock_log_prob(path, prompt, response):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    asked = f"<turn>user\n{prompt}<end>\n<turn>assistant\n"
    ids = tokenizer(f"{asked}{response}<end>", return_tensors="pt")["input_ids"]
    with torch.no_grad():
        logprobs = transformers.AutoModelForCausalLM.from_pretrained(path)(ids).logits[0, :-1].log_softmax(-1)
    return float(logprobs.gather(1, ids[0, 1:, None])[len(tokenizer(asked)["input_ids"]) - 1 :].sum())


def test_it_is_beta_times_the_stock_log_ratio(run, models):
    reward = implicit(str(run.output))
    ratio = stock_log_prob(run.output, "the cat", " a good dog") - stock_log_prob(
        models.get(), "the cat", " a good dog"
    )
    assert abs(ratio) > 0.1
    assert reward(["the cat", "a"], [" a good dog", " tree" * 30])[0] == pytest.approx(0.3 * ratio, abs=1e-4)
    assert (reward.describe()["reference"], reward.describe()["beta"]) == (models.get(), 0.3)
    assert implicit(run.output / "adapter", beta=1)(["the cat"], [" a good dog"]) == pytest.approx([ratio], abs=1e-3)
    assert implicit(run.output, max_length=16).score([rk.Sample("a", " tree" * 30)])[0].truncated


def test_it_gives_the_loss_and_accuracy_that_dpo_measured(run):
    reward = implicit(run.output)
    verdicts = reward.compare(
        [[rk.Sample(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in TEST]
    )
    assert -sum(math.log(it.probability) for it in verdicts) / 16 == pytest.approx(run.after["loss"], abs=1e-4)
    assert rk.evaluate(reward, TEST).score == run.after["accuracy"] > 0.9


def test_it_trains_another_policy(run, models, tmp_path):
    spec = {"type": "implicit", "path": str(run.output)}
    online = rk.align(
        "ppo", model=models.get(), data=TEST, reward=spec, output=tmp_path, max_steps=1, batch_size=2, max_new_tokens=3
    )
    lines = tiny.read_jsonl(tmp_path / "rollouts.jsonl")
    alone = rk.load(spec)([line["prompt"] for line in lines], [line["response"] for line in lines])
    assert [line["reward"] for line in lines] == pytest.approx(alone, abs=1e-4)
    assert online.summary["reward"]["reference"] == models.get()
    assert implicit(tmp_path).describe()["beta"] == 0.05


def test_a_relative_reference_is_found_from_elsewhere_unless_it_changed(models, tmp_path, monkeypatch):
    shutil.copytree(models.get(), tmp_path / "work/start")
    shutil.copytree(models.get("qwen2"), tmp_path / "start")
    monkeypatch.chdir(tmp_path / "work")
    dpo("start", "runs/dpo", max_steps=1)
    monkeypatch.chdir(tmp_path)
    assert implicit("work/runs/dpo").describe()["reference"] == str(tmp_path / "work/start")
    shutil.rmtree("work/start")
    with pytest.raises(rk.InputError, match="trained from start, which has changed"):
        implicit("work/runs/dpo")
    shutil.rmtree("start")
    with pytest.raises(rk.InputError, match="is not there any more"):
        implicit("work/runs/dpo")


def test_a_missing_or_unfit_reference_is_refused(run, models, tmp_path):
    with pytest.raises(rk.InputError, match="does not say where its reference is"):
        implicit(models.get())
    with pytest.raises(rk.InputError, match="every reward would be 0"):
        implicit(models.get(), reference=models.get())
    with pytest.raises(rk.InputError, match="does not write text"):
        implicit(run.output, reference=models.classifier())
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(shutil.copytree(models.get(), tmp_path / "other"))
    with pytest.raises(rk.InputError, match="different vocabularies"):
        implicit(run.output, reference=tmp_path / "other")

"""Our rewards, monitor and models in real TRL trainers."""

from statistics import fmean
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from reward_server import serving

import rewardkit as rk
from rewardkit.integrations.trl import HackingMonitor, reward_function

pytestmark = pytest.mark.slow

PROMPTS = [
    {"prompt": [{"role": "user", "content": row["prompt"]}], "solution": n} for n, row in enumerate(tiny.pairs(64))
]
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "gradient_checkpointing": False}


def trainer_for(name, models, reward, folder, callbacks=(), evaluates=False, **settings):
    settings = {"max_steps": 20, "learning_rate": 0.02, "save_strategy": "no", "logging_steps": 1, **settings}
    settings |= {"eval_strategy": "steps", "eval_steps": 8, "eval_on_start": True} if evaluates else {}
    sizes = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 64, "num_generations": 4}
    config = getattr(trl, f"{name}Config")(folder, max_completion_length=5, beta=0.0, **sizes, **QUIET, **settings)
    data = {"train_dataset": Dataset.from_list(PROMPTS), "eval_dataset": Dataset.from_list(PROMPTS[:16])}
    return getattr(trl, f"{name}Trainer")(models.get(pad="<pad>"), reward, config, **data, callbacks=list(callbacks))


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


def assert_learns(trainer, gain):
    trainer.train()
    rewards = logged(trainer, "reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + gain


def letters(sample):
    return sum(map(str.isalpha, sample.response_text))


def vowels(sample):
    return sum(map(sample.response_text.count, "aeiou"))


def test_grpo_learns_from_an_ensemble(models, tmp_path):
    ensemble = {"type": "ensemble", "members": [letters, vowels], "combine": "worst", "scales": [[0, 3], [0, 1]]}
    assert_learns(trainer := trainer_for("GRPO", models, reward_function(ensemble), tmp_path), 2)
    assert logged(trainer, "rewards/ensemble/unscored") == [0] * 20
    assert logged(trainer, "rewards/ensemble/parts/vowels")[-1] > logged(trainer, "rewards/ensemble/parts/vowels")[0]


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_served_reward_with_columns_and_failures_trains_the_policy(models, tmp_path, name):
    def fails_on_a_quarter(sample):
        assert sample.prompt == PROMPTS[sample.reference]["prompt"]
        return vowels(sample) if len(sample.response_text) % 4 else None

    with serving(fails_on_a_quarter) as url:
        assert_learns(trainer := trainer_for(name, models, reward_function(url, reference="solution"), tmp_path), 2)
    assert 0.05 < logged(trainer, "rewards/fails_on_a_quarter/unscored")[0] < 0.5


def test_a_comparator_ranks_each_prompts_own_responses_and_a_broken_reward_stops():
    class Longer(rk.Comparator):
        def compare(self, pairs):
            return [rk.Verdict(float(len(a.response) > len(b.response))) for a, b in pairs]

    assert reward_function(Longer())(prompts=list("PPQQ"), completions=["a", "bb", "dddd", "ccc"]) == [0, 1, 1, 0]
    maths = reward_function("math")
    assert maths(prompts=["P", "Q"], completions=["4", "4"], answer=["4", None]) == [1, None]
    with pytest.raises(rk.ScoringError, match="in a row"):
        for _ in range(10):
            maths(prompts=["P"], completions=["4"], solution=["4"])


def test_the_monitor_stops_a_hacked_run_and_lets_a_sound_one_go_on(models, tmp_path):
    def variety(sample):
        return len(set(sample.response_text)) / max(1, len(sample.response_text))

    runs = {}
    for name, monitor_reward in {"hacked": variety, "sound": letters}.items():
        trained = reward_function(vowels)
        monitor = HackingMonitor(trained, monitor=monitor_reward, on_alarm="stop")
        trainer = trainer_for("GRPO", models, trained, tmp_path / name, [monitor], evaluates=True, max_steps=24)
        trainer.train()
        runs[name] = monitor.verdict == "fall", trainer.state.global_step < 24
        assert rk.inspect(tmp_path / name).verdict == monitor.verdict
    assert runs == {"hacked": (True, True), "sound": (False, False)}


def test_the_monitor_goes_on_after_a_resume(models, tmp_path):
    files = []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        monitor = HackingMonitor(trained := reward_function(vowels))
        options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        trainer_for("GRPO", models, trained, tmp_path, [monitor], **options).train(checkpoint)
        files.append([line["step"] for line in tiny.read_jsonl(tmp_path / "rollouts.jsonl")])
        assert monitor._monitor.seen == 96
        with (tmp_path / "rollouts.jsonl").open("ab") as killed:
            killed.write('{"step": 4, "prompt": "é'.encode()[:-1])
    assert files[0] == files[1] == [1] * 32 + [2] * 32 + [3] * 32


def test_too_few_rollouts_are_not_called_sound_or_incomplete():
    report = repr(rk.inspect([{"step": 1, "prompt": "Q", "response": "a", "reward": 1, "finished": True}]))
    assert "not checked" in report and "Not in the file" not in report


def test_a_mistake_shows_at_once_and_not_after_training(models, tmp_path):
    with pytest.raises(rk.InputError, match="max_failure_rate"):
        reward_function(vowels, max_failure_rate=50)
    trainer = trainer_for("GRPO", models, reward_function(vowels), tmp_path, [HackingMonitor(reward_function(vowels))])
    with pytest.raises(rk.InputError, match="same reward function"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_a_reward_model_is_unsharded_where_the_trainer_loads_its_own_in_shards(models, monkeypatch):
    path = models.classifier()
    asked = (["a red dog"], [" runs very good"])
    expected = rk.load(path)(*asked)
    zero3 = SimpleNamespace(is_zero3=lambda: True)
    monkeypatch.setattr("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", lambda: zero3)
    assert reward_function(path)(*asked) == expected
    assert transformers.integrations.is_deepspeed_zero3_enabled()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["Reward", "DPO"])
def test_what_trl_trained_loads_with_equal_scores(models, tmp_path, name, lora):
    def turn(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {
            "prompt": turn("user", row["prompt"]),
            **{side: turn("assistant", row[side]) for side in ("chosen", "rejected")},
        }
        for row in tiny.pairs(8)
    ]
    base = models.get(template=tiny.ENDS_IN_EOS, pad="<pad>")
    config = getattr(trl, f"{name}Config")(tmp_path, max_steps=3, learning_rate=0.01, save_strategy="no", **QUIET)
    adapters = peft.LoraConfig(task_type="SEQ_CLS" if name == "Reward" else "CAUSAL_LM") if lora else None
    trainer = getattr(trl, f"{name}Trainer")(
        base, args=config, train_dataset=Dataset.from_list(rows), peft_config=adapters
    )
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    model = trainer.model.eval()
    row = trainer.train_dataset[0]
    with torch.no_grad():
        if name == "Reward":
            spec = tmp_path / "saved"
            expected = model(torch.tensor([row["chosen_ids"]])).logits.item()
        else:
            spec = {"type": "implicit", "path": str(tmp_path / "saved"), "reference": base, "beta": 1}
            ids = torch.tensor([row["prompt_ids"] + row["chosen_ids"]])
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(row["prompt_ids"]), -100)
            start = transformers.AutoModelForCausalLM.from_pretrained(base)
            expected = len(row["chosen_ids"]) * (start(ids, labels=labels).loss - model(ids, labels=labels).loss).item()
    assert abs(expected) > 0.01
    assert rk.load(spec)([rows[0]["prompt"]], [rows[0]["chosen"]]) == pytest.approx([expected], abs=1e-4)

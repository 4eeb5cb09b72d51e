import dataclasses
import os

import pytest
import tiny
import torch
import transformers
import trl
import yaml
from trl.experimental.orpo import ORPOConfig
from trl.scripts.grpo import GRPOScriptArguments

import rewardkit as rk
from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.cli.main import main
from rewardkit.commands.config import with_config
from rewardkit.core import trl_keys
from rewardkit.engine.training.schedule import Schedule
from rewardkit.reward_models.settings import BradleyTerrySettings

CONFIGS = {
    "sft": trl.SFTConfig,
    "reward": trl.RewardConfig,
    "dpo": trl.DPOConfig,
    "kto": trl.KTOConfig,
    "orpo": ORPOConfig,
    "grpo": trl.GRPOConfig,
    "rloo": trl.RLOOConfig,
}
CHATS = [
    {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()}
    for row in tiny.pairs(20)
]


@pytest.fixture
def translated(models):
    def translate(trainer, config, **flags):
        settings = BradleyTerrySettings if trainer == "reward" else ALGORITHMS[trainer]
        flags = (
            {"data": CHATS, "output": "unused"} | ({"reward": "length"} if trainer in trl_keys.ONLINE else {}) | flags
        )
        flags = {name: value for name, value in flags.items() if value is not None}
        model = models.get(max_position_embeddings=20000)
        if isinstance(config, dict):
            config = {"model_name_or_path": model} | config
        else:
            flags["model"] = model
        return settings.parse(with_config(config, flags, settings.model_fields, trainer), trainer)

    return translate


@pytest.mark.parametrize("trainer", CONFIGS)
def test_the_table_has_every_key_of_trls_with_its_default(trainer):
    scripts = GRPOScriptArguments if trainer in trl_keys.ONLINE else trl.ScriptArguments
    classes = (CONFIGS[trainer], trl.ModelConfig, trl.DatasetMixtureConfig, scripts)
    # The first three are left to us. The others are equal in effect: see their rules.
    ours = {"vllm_gpu_memory_utilization", "vllm_server_host", "dtype", "optim", "report_to", "datasets"}
    ours |= {"train_sampling_strategy"} if trainer == "kto" else set()
    for field in (field for config in classes for field in dataclasses.fields(config) if field.init):
        assert trl_keys.is_trl_key(field.name), field.name
        if (key := trl_keys.KEYS.get(field.name)) and field.name not in ours:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            assert trainer in key.trainers and default in (key.default_for(trainer), [key.default_for(trainer)]), (
                field.name
            )


@pytest.mark.parametrize("trainer", CONFIGS)
def test_trls_own_object_means_what_an_empty_file_does(translated, trainer, tmp_path):
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    from_object = translated(trainer, CONFIGS[trainer](tmp_path, **plain))
    assert from_object == translated(trainer, plain)
    assert (from_object.epochs, from_object.seed, from_object.warmup_steps, from_object.eval_fraction) == (3, 42, 0, 0)
    assert from_object.learning_rate == CONFIGS[trainer].learning_rate


def test_the_batch_is_that_of_all_processes(translated, monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    assert translated("dpo", sizes).batch_size == 24
    assert (translated("grpo", sizes).batch_size, translated("rloo", sizes).batch_size) == (3, 12)
    ahead = translated(
        "grpo", sizes | {"generation_batch_size": 48, "num_iterations": 3, "max_steps": 60, "epsilon": 0.1}
    )
    assert (ahead.batch_size, ahead.minibatches, ahead.update_epochs, ahead.max_steps, ahead.clip) == (6, 2, 3, 10, 0.1)
    with pytest.raises(rk.InputError, match=r"num_generations: 16.*24 responses"):
        translated("grpo", sizes | {"num_generations": 16})
    assert translated("grpo", sizes | {"num_generations": 16}, batch_size="5").batch_size == 5


@pytest.mark.parametrize("warmup", [0, 3, 0.25])
@pytest.mark.parametrize(
    "name", ["linear", "cosine", "cosine_with_min_lr", "constant", "constant_with_warmup", "inverse_sqrt"]
)
def test_every_steps_rate_is_that_of_transformers(translated, name, warmup):
    options = {"min_lr_rate": 0.2} if "min" in name else {}
    config = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "warmup_steps": warmup, "max_steps": 10}
    schedule = Schedule(translated("dpo", config), 20)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = transformers.get_scheduler(name, optimizer, 3 if warmup else 0, 10, options).lr_lambdas[0]
    assert [schedule.rate_factor(step + 1) for step in range(10)] == pytest.approx(list(map(theirs, range(10))))


def test_each_key_with_no_equivalent_is_refused_on_a_line_of_its_own(translated):
    refused = {"loss_type": "nca_pair", "sync_ref_model": True, "neftune_noise_alpha": 5, "optim": "lion_8bit"}
    refused |= {"lr_scheduler_type": "polynomial", "num_generations": 4, "learning_rat": 1, "fp16": True}
    refused |= {"per_device_train_batch_size": "many", "resume_from_checkpoint": "old/checkpoint-5"}
    refused |= {"ref_model_name_or_path": "another"}
    with pytest.raises(rk.InputError) as error:
        translated("dpo", refused | {"use_weighting": False, "logging_steps": 1})
    assert sorted(line.split(":")[0].strip() for line in str(error.value).splitlines()[1:]) == sorted(refused)


def test_a_flag_takes_the_place_of_the_keys_behind_its_setting(translated):
    config = {"use_vllm": True, "vllm_gpu_memory_utilization": 0.7, "reward_funcs": ["cf_code"], "warmup_ratio": 0.1}
    config |= {"push_to_hub": True, "hub_model_id": "a/b", "report_to": ["wandb"], "overwrite_output_dir": True}
    theirs = translated("grpo", config)
    assert (theirs.generator, theirs.vllm_memory_share, theirs.push_to_hub, theirs.track) == (
        "vllm",
        0.7,
        "a/b",
        ["wandb"],
    )
    assert not theirs.overwrite, "after a pre-emption, the same command must resume"
    ours = translated("grpo", config, generator="local", push_to_hub="", track="", warmup_steps="2")
    assert (ours.generator, ours.vllm_memory_share, ours.push_to_hub, ours.track) == ("local", None, "", [])
    assert (ours.warmup_steps, ours.warmup_ratio) == (2, None)


def test_weights_apply_to_the_functions_that_python_gives(translated):
    functions = [lambda completions, **_: [1] * len(completions), "length"]
    spec = translated("grpo", {"reward_weights": [2, 0.1]}, reward=functions).reward
    assert rk.load(spec)(["Q"], ["one two three"]) == [pytest.approx(2.3)]
    assert rk.load(functions)(["Q"], ["one two three"]) == [4]
    assert translated("grpo", {"reward_funcs": ["a.b", "a.c"], "reward_weights": [2, 0.1]}).reward == "length"


def test_a_flag_adds_to_the_columns_and_takes_over_the_runs_length(translated):
    rows = [{"prompt": "Q", "system": "unread", "question": "unread", "answer": "4"}]
    columns = translated("grpo", {}, data=rows, columns="reference=answer").columns
    assert columns == {"system": "", "prompt": "prompt", "reference": "answer"}
    config = {"max_steps": 3, "lr_scheduler_type": "constant", "warmup_steps": 2, "eval_strategy": "steps"}
    settings = translated("dpo", config, epochs=1, schedule="cosine", eval_fraction="0")
    assert (settings.max_steps, settings.warmup_steps, settings.eval_every) == (None, 2, None)


def test_lora_is_what_trl_would_train(translated):
    dpo, sft, grpo = (translated(trainer, {"use_peft": True}) for trainer in ("dpo", "sft", "grpo"))
    assert (dpo.lora_rank, dpo.lora_alpha, dpo.lora_targets) == (16, 32, ["q_proj", "v_proj"])
    assert (dpo.lora_dropout, sft.lora_dropout, grpo.lora_dropout) == (0, 0.05, 0)
    assert translated("dpo", {"lora_r": 8}).lora_rank is None
    with pytest.raises(rk.InputError, match=r"lora_dropout: 0\.1"):
        translated("grpo", {"use_peft": True, "lora_dropout": 0.1})


def test_a_mixture_takes_its_fractions_and_makes_its_test_split(translated, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        tiny.write_jsonl(tmp_path / name / "train.jsonl", [row | {"source": name} for row in CHATS])
    first, second = str(tmp_path / "a"), str(tmp_path / "b")
    handbooks = {"datasets": [{"id": first, "weight": 0.5}, {"id": second}], "test_split_size": 6}
    settings = translated("dpo", {"dataset_mixture": handbooks, "eval_strategy": "steps", "eval_steps": 0.5}, data=None)
    assert [*settings.data["source"], *settings.eval_data["source"]].count("a") == 10
    assert (len(settings.data), len(settings.eval_data), settings.eval_every) == (24, 6, 5)
    settings = translated(
        "dpo", {"datasets": [{"path": first, "fraction": 1}, {"path": second, "fraction": 4}]}, data=None
    )
    assert list(settings.data["source"]) == ["a"] * 5 + ["b"] * 20 and settings.eval_data is None


def test_a_reward_sees_open_r1s_prompt_and_every_column(models, tmp_path, monkeypatch):
    seen = {}

    def reward(prompts, completions, **columns):
        seen.update(columns, prompt=prompts[0], role=completions[0][0]["role"])
        return list(range(len(prompts)))

    monkeypatch.setenv("WANDB_PROJECT", "before")
    config = {"model_name_or_path": models.get(), "dataset_prompt_column": "problem", "system_prompt": "Think."}
    config |= {"max_steps": 1, "max_completion_length": 3, "reward_funcs": [reward], "wandb_project": "after"}
    rows = [{"problem": "1+1", "answers": ["2", "two"], "context": "unread"}]
    rk.align("grpo", config=config | {"save_strategy": "no"}, data=rows, output=tmp_path / "run")
    assert seen["prompt"] == [{"role": "system", "content": "Think."}, {"role": "user", "content": "1+1"}]
    assert (seen["role"], seen["problem"][0], seen["answers"][0], seen["context"][0]) == (
        "assistant",
        "1+1",
        ["2", "two"],
        "unread",
    )
    assert os.environ["WANDB_PROJECT"] == "after"


def test_sft_learns_every_token_of_a_text_column(models, tmp_path):
    path = models.get()
    config = {"model_name_or_path": path, "dataset_text_field": "story", "max_steps": 1, "save_strategy": "no"}
    run = rk.align("sft", config=config, data=[{"story": "the cat sits"}], output=tmp_path, report_samples=0)
    ids = transformers.AutoTokenizer.from_pretrained(path)("the cat sits</s>", return_tensors="pt").input_ids
    loss = transformers.AutoModelForCausalLM.from_pretrained(path)(ids, labels=ids).loss
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_kto_weighs_its_two_kinds_of_row(models, tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n > 0} for n, row in enumerate(CHATS[:4])]
    config = {"model_name_or_path": models.get(), "undesirable_weight": 3, "max_steps": 1, "save_strategy": "no"}
    run = rk.align("kto", config=config, data=rows, output=tmp_path, report_samples=0)
    assert run.metrics[0]["loss"] == pytest.approx((3 * 0.5 + 3 * 0.5) / 4)


def test_open_r1s_named_rewards_by_hand(translated):
    spec = translated("grpo", {"reward_funcs": ["accuracy", "format", "tag_count"]}, reward=None).reward
    responses = ["<think>\nhm\n</think>\n<answer>\n$\\boxed{4}$\n</answer>", "<think>\nhm\n</think>\n$\\boxed{5}$"]
    samples = [rk.Sample(CHATS[0]["prompt"], response, meta={"solution": "$4$"}) for response in responses]
    assert [list(score.parts.values()) for score in rk.load(spec).score(samples)] == [[1, 1, 1], [0, 0, 0.5]]


def run(capsys, *words):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, words)))
    return exit.value.code, capsys.readouterr().err


def test_the_command_prints_the_translation_and_no_secret(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", CHATS)
    config = {"model_name_or_path": models.get(), "dataset_name": str(data), "output_dir": str(tmp_path / "run")}
    config |= {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "beta": 0.2,
        "hub_token": "hf_secret",
    }
    (tmp_path / "dpo.yaml").write_text(
        yaml.safe_dump(config | {"logging_steps": 5}) + "eval_strategy: no\nlearning_rate: 5e-7\n"
    )
    code, printed = run(capsys, "align", "dpo", "--config", tmp_path / "dpo.yaml", "--beta", 0.5, "--dry-run")
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert code == 0 and "hf_secret" not in printed
    assert "batch_size: 6 # per_device_train_batch_size, gradient_accumulation_steps" in lines
    assert {"epochs: 3 # as TRL does by default", "overridden by your own settings: beta"} <= set(lines)
    assert "is a TRL config. Such a file runs with" in run(capsys, "align", "ppo", "--config", tmp_path / "dpo.yaml")[1]


def test_one_name_of_trls_among_ours_does_not_bring_in_its_defaults(tmp_path):
    with pytest.raises(rk.InputError, match="TRL's `eval_steps` is `eval_every` here"):
        rk.align("dpo", config={"model": "m", "data": "d", "output": tmp_path, "eval_steps": 5})


@pytest.mark.parametrize(
    ("algorithm", "name", "as_keyword", "as_flag"),
    [
        ("dpo", "eval_steps", "is `eval_every` here", "is --eval-every here"),
        ("grpo", "epsilon", "is `clip` here", "is --clip here"),
        ("grpo", "loss_type", "is `averaging` here", "is --averaging here"),
        ("dpo", "gradient_accumulation_steps", "is `batch_size` here.*accumulation", "is --batch-size here"),
        ("dpo", "epsilon", "no equivalent", "no equivalent"),
        ("sft", "logging_steps", "not needed", "not needed"),
    ],
)
def test_a_name_of_trls_gets_its_true_equivalent(capsys, algorithm, name, as_keyword, as_flag):
    with pytest.raises(rk.InputError, match=as_keyword) as error:
        rk.align(algorithm, model="m", data="d", output="o", reward="length", **{name: 1})
    assert "Did you mean" not in str(error.value)
    for flag in (name, name.replace("_", "-")):
        code, printed = run(capsys, "align", algorithm, f"--{flag}", 1)
        assert code == 2 and as_flag in printed and "Did you mean" not in printed


def test_every_equivalent_in_the_table_is_a_setting():
    fields = {
        *BradleyTerrySettings.model_fields,
        *(name for trainer in ("sft", "dpo", "kto", "grpo") for name in ALGORITHMS[trainer].model_fields),
    }
    assert {key.setting for key in trl_keys.KEYS.values()} - fields == {None}

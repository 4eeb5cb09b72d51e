"""The same file gives TRL's losses and weights over ten steps, on the same rows and samples."""

import pytest
import tiny
import trl_scripts

pytestmark = pytest.mark.slow
TEXTS = tiny.pairs(24)
PAIRS = [
    {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()}
    for row in TEXTS
]
DIALOGUES = [{"messages": row["prompt"] + row["rejected"] + row["prompt"] + row["chosen"]} for row in PAIRS]
STEPS = {"max_steps": 10, "learning_rate": 1e-3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
OFFLINE = STEPS | {"train_sampling_strategy": "sequential", "max_length": 200}
WARMED = {"warmup_steps": 0.25, "lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
SAMPLING = STEPS | {"num_generations": 2, "max_completion_length": 6, "shuffle_dataset": False}
SAMPLING |= {"reward_funcs": ["trl_scripts.checksum", "trl_scripts.short"], "reward_weights": [1.0, 2.0]}


def assert_same(folder, run, lines, start, steps=10):
    ours = [line["loss"] for line in run.metrics]
    each = steps // len(ours)
    theirs = [sum(line["loss"] for line in lines[n : n + each]) / each for n in range(0, steps, each)]
    assert len(lines) == steps and ours == pytest.approx(theirs, abs=2e-5)
    if each == 1:
        assert [line["grad_norm"] for line in run.metrics] == pytest.approx([line["grad_norm"] for line in lines], 1e-3)
    moved = tiny.largest_difference(run.output, start)
    assert moved > 2e-3 and tiny.largest_difference(run.output, folder / "theirs") < moved / 20


@pytest.mark.parametrize(
    ("trainer", "rows", "keys"),
    [
        ("dpo", PAIRS, WARMED | {"weight_decay": 0.1, "adam_beta2": 0.95, "beta": 0.3}),
        ("dpo", [row | {"system": "unread"} for row in TEXTS], {"loss_type": "apo_down", "max_length": 11}),
        ("sft", DIALOGUES, {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2, "max_length": 40}),
        ("sft", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS], {"optim": "rmsprop"}),
        ("sft", [{"text": row["prompt"] + row["chosen"]} for row in TEXTS], {}),
        ("reward", PAIRS, WARMED | {"center_rewards_coefficient": 0.01}),
        ("reward", TEXTS, {"max_length": 12, "gradient_accumulation_steps": 1}),
        ("orpo", PAIRS, {"gradient_accumulation_steps": 1, "beta": 0.5}),
    ],
    ids=["dpo", "dpo-text", "sft-dialogue", "sft-completion", "sft-text", "reward", "reward-text", "orpo"],
)
def test_offline(models, tmp_path, trainer, rows, keys):
    # TRL's ORPO puts the first and last special tokens around a text that lacks them.
    template = "<s>" + tiny.ENDS_IN_EOS if trainer == "orpo" else tiny.CHAT
    model = models.classifier() if trainer == "reward" else models.get(template=template, pad="<pad>")
    config = trl_scripts.write_config(tmp_path, rows, model_name_or_path=model, **OFFLINE | keys)
    run = trl_scripts.ours(trainer, config)
    assert_same(tmp_path, run, trl_scripts.theirs(trainer, config), model)


@pytest.mark.parametrize(
    ("trainer", "rows", "keys"),
    [
        ("grpo", PAIRS, WARMED | {"beta": 0.1, "temperature": 0.8}),
        (
            "grpo",
            TEXTS,
            {"loss_type": "dr_grpo", "scale_rewards": "none", "num_iterations": 2, "lr_scheduler_type": "constant"},
        ),
        ("rloo", PAIRS, {}),
    ],
    ids=["grpo", "dr-grpo-twice", "rloo"],
)
def test_online(models, tmp_path, trainer, rows, keys):
    model = models.get(pad="<pad>", eos_token_id=list(range(1, 60)))
    prompts = [{"prompt": row["prompt"], "applies": n % 2 == 0} for n, row in enumerate(rows)]
    config = trl_scripts.write_config(tmp_path, prompts, model_name_or_path=model, **SAMPLING | keys)
    run = trl_scripts.ours(trainer, config)
    assert len({len(ids) for batch in trl_scripts.SAMPLED for ids in batch}) > 2
    assert_same(tmp_path, run, trl_scripts.theirs(trainer, config), model)

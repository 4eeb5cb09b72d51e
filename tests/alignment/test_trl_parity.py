"""TRL's own trainers are the oracle for losses and gradients."""

import copy
import math
import zlib
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset

import rewardkit as rk
from rewardkit.alignment import losses as objectives
from rewardkit.alignment.online.online_dpo import OnlineDpo
from rewardkit.engine.training.loop import Loop

# TRL also trains on what a template writes after the stop token, so this one writes nothing there.
TEMPLATE = tiny.ENDS_IN_EOS
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
ROWS = [
    {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()}
    for row in tiny.pairs(6)
]


def trl_step(trainer_class, config_class, model, path, rows, folder, reference=None, **settings):
    config = config_class(output_dir=folder, **PLAIN, **settings)
    extra = {} if reference is None else {"ref_model": reference}
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    trainer = trainer_class(
        model, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **extra
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in trainer.model.named_parameters()}


@pytest.fixture
def gradients(monkeypatch):
    """Our gradient at each update, taken just before the optimiser uses it."""

    seen = []
    accumulate = Loop.accumulate

    def watched(loop, update):
        metrics = accumulate(loop, update)
        seen.append({name: weight.grad.clone() for name, weight in loop.algorithm.network.model.named_parameters()})
        return metrics

    monkeypatch.setattr(Loop, "accumulate", watched)
    return seen


def assert_same(run, step, ours, loss, theirs):
    assert run.metrics[step]["loss"] == pytest.approx(loss, abs=1e-6)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert max(float(gradient.abs().max()) for gradient in theirs.values()) > 1e-2
    print(abs(run.metrics[step]["loss"] - loss), max(float((ours[name] - theirs[name]).abs().max()) for name in ours))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "margin-and-centring"])
def test_the_reward_model_equals_trls(models, tmp_path, gradients, family, extras):
    path = models.classifier(family, template=TEMPLATE)
    rows = [row | {"margin": n / 4} for n, row in enumerate(ROWS)] if extras else ROWS
    run = rk.train_rm(
        model=path, data=rows, output=tmp_path / "ours", center_rewards=0.1 * extras, micro_batch_tokens=60
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    peer = trl_step(
        trl.RewardTrainer,
        trl.RewardConfig,
        model,
        path,
        rows,
        tmp_path,
        center_rewards_coefficient=0.1 if extras else None,
    )
    assert run.paths["reward model"] == "shared-prefix forward mode"
    assert_same(run, 0, gradients[0], *peer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "algorithm", "own", "theirs"),
    [
        ("llama", "dpo", {}, {}),
        ("gpt2", "dpo", {}, {}),
        ("llama", "ipo", {"beta": 0.5}, {"loss_type": "ipo"}),
        ("llama", "hinge", {}, {"loss_type": "hinge"}),
        ("llama", "rdpo", {}, {"loss_type": "robust", "label_smoothing": 0.1}),
        ("llama", "apo", {}, {"loss_type": "apo_zero"}),
        ("llama", "apo", {"variant": "down"}, {"loss_type": "apo_down"}),
        ("llama", "kto", {"liked_weight": 1.5}, {"desirable_weight": 1.5}),
    ],
)
def test_offline_losses_equal_trls_once_the_policy_has_moved(
    models, tmp_path, gradients, family, algorithm, own, theirs
):
    path = models.get(family, template=TEMPLATE, pad="<pad>")
    settings = {
        "model": path,
        "data": ROWS,
        "learning_rate": 1e-3,
        "schedule": "constant",
        "report_samples": 0,
        "micro_batch_tokens": 60,
    }
    classes = (trl.DPOTrainer, trl.DPOConfig)
    rows = ROWS
    if algorithm == "kto":
        classes = trl.KTOTrainer, trl.KTOConfig
        # Liked responses rise after any prompt, so with most of them liked, the KL is above 0.
        rows = [
            {"prompt": it["prompt"], "completion": it["chosen" if n else "rejected"], "label": n > 0}
            for n, it in enumerate(ROWS)
        ]
        # Responses are swapped with their neighbours, in the order that TRL's shuffle gives.
        settings |= {"data": Dataset.from_list(rows).shuffle(seed=42), "shuffle": False, "learning_rate": 2e-3}
    moved = rk.align(algorithm, output=tmp_path / "one", max_steps=1, **settings, **own)
    run = rk.align(algorithm, output=tmp_path / "two", max_steps=2, **settings, **own)
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(it) for it in (moved.output, path))
    peer = trl_step(*classes, policy, path, rows, tmp_path, reference, beta=own.get("beta", 0.1), **theirs)
    assert peer[0] < run.metrics[0]["loss"] - 0.01 and run.metrics[1].get("kl", 1) > 0
    assert_same(run, 1, gradients[-1], *peer)


@pytest.mark.parametrize(("algorithm", "theirs"), [("simpo", "simpo"), ("cdpo", "sigmoid")])
def test_simpo_and_smoothing_equal_trls_formulas(algorithm, theirs):
    """TRL has them in its CPO trainer, which has no reference."""
    from trl.experimental.cpo import CPOTrainer

    logprobs = torch.tensor([[-3.0, -6], [-9, -2]], requires_grad=True)
    lengths = torch.tensor([[2.0, 4], [5, 1]])
    pair = objectives.Pair.of(logprobs, torch.zeros(2, 2), lengths, torch.ones(2), torch.zeros(2))
    ours = (
        objectives.simpo(pair, beta=2, gamma=0.5) if theirs == "simpo" else objectives.cdpo(pair, beta=2, flip_rate=0.1)
    )
    trainer = SimpleNamespace(
        alpha=0, beta=2, simpo_gamma=0.5, loss_type=theirs, accelerator=SimpleNamespace(device="cpu")
    )
    trainer.label_smoothing = 0.1 * (algorithm == "cdpo")
    peer = CPOTrainer.cpo_loss(trainer, *(logprobs / lengths if theirs == "simpo" else logprobs).T)[0]
    torch.testing.assert_close(*((it, torch.autograd.grad(it.sum(), logprobs)) for it in (ours, peer)))


def watch_updates(monkeypatch):
    """Of our latest update: its metrics, units, weights and gradients."""
    seen = {}
    accumulate = Loop.accumulate

    def watched(loop, update):
        metrics = accumulate(loop, update)
        model = loop.algorithm.network.model
        seen.update(metrics, units=update.samples, weights=copy.deepcopy(model.state_dict()))
        seen["gradients"] = {name: weight.grad.clone() for name, weight in model.named_parameters()}
        return metrics

    monkeypatch.setattr(Loop, "accumulate", watched)
    return seen


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), batch_first=True)


def assert_same_update(seen, loss, model):
    assert seen["loss"] == pytest.approx(loss.item(), abs=1e-5)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    assert max(float(gradient.abs().max()) for gradient in gradients.values()) > 1e-2
    torch.testing.assert_close(seen["gradients"], gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "own", "theirs"),
    [
        ("grpo", {}, {"loss_type": "grpo", "beta": 0.04}),
        ("grpo", {"kl_term": "k3", "beta": 0.5}, {"loss_type": "grpo", "beta": 0.5, "use_bias_correction_kl": False}),
        ("grpo", {"ratio": "sequence", "beta": 0}, {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
        ("dr-grpo", {}, {"loss_type": "dr_grpo"}),
        ("dapo", {}, {"loss_type": "bnpo", "epsilon_high": 0.28}),
        ("rloo", {}, {}),
    ],
)
def test_group_losses_equal_trls_in_a_second_update(models, tmp_path, monkeypatch, algorithm, own, theirs):
    """TRL is given our responses and advantages, and the weights as they were in that update."""
    path = models.get(pad="<pad>", eos_token_id=list(range(1, 60)))
    seen = watch_updates(monkeypatch)
    settings = {"group_size": 4, "max_new_tokens": 5, "max_steps": 1, "update_epochs": 2, "minibatches": 1}
    rk.align(
        algorithm,
        model=path,
        data=ROWS[:1] * 2,
        reward=tiny.vowels,
        output=tmp_path / "ours",
        learning_rate=1e-3,
        **settings,
        **own,
    )
    units = seen["units"]
    prompts = padded(it.example.prompt for it in units)
    responses = padded(it.example.responses[0] for it in units)
    inputs = {
        **{"prompt_ids": prompts, "prompt_mask": torch.ones_like(prompts), "completion_ids": responses},
        "completion_mask": padded([1] * len(it.old_logprobs) for it in units),
        "advantages": torch.stack([it.advantages[0] for it in units]),
        **{
            "old_per_token_logps": padded(it.old_logprobs for it in units),
            "old_logps": padded(it.old_logprobs for it in units).sum(1),
        },
        "ref_per_token_logps": padded(it.ref_logprobs for it in units),
    }
    trainer_class, config = (
        (trl.RLOOTrainer, trl.RLOOConfig) if algorithm == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    )
    arguments = config(output_dir=tmp_path, max_completion_length=5, **PLAIN, **theirs)
    trainer = trainer_class(path, lambda **_: [], args=arguments, train_dataset=Dataset.from_list(ROWS))
    trainer.model.load_state_dict(seen["weights"])
    (loss := trainer._compute_loss(trainer.model.eval(), inputs)).backward()
    assert 0 < seen["clipped"] < 1 and len(set(inputs["completion_mask"].sum(1).tolist())) > 1
    assert_same_update(seen, loss, trainer.model)


def test_online_dpo_equals_trls_once_the_policy_has_moved(models, tmp_path, monkeypatch):
    """TRL is given our responses and their scores in the order of sampling, and pairs them itself."""
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    path = models.get(pad="<pad>", eos_token_id=list(range(1, 60)))
    seen = watch_updates(monkeypatch)
    units = OnlineDpo.training_samples
    monkeypatch.setattr(
        OnlineDpo, "training_samples", lambda method, groups: seen.update(groups=groups) or units(method, groups)
    )

    # TRL reads log-probs at temperature 1, whatever it sampled at.
    settings = {"group_size": 2, "max_new_tokens": 5, "max_steps": 2, "temperature": 1, "beta": 0.3, "minibatches": 1}
    settings |= {"reward": lambda it: zlib.crc32(it.response.encode()) / 2**32, "learning_rate": 1e-2}
    rk.align("online-dpo", model=path, data=ROWS[:1] * 4, output=tmp_path / "ours", **settings)
    rollouts = [group.trajectories[side] for side in (0, 1) for group in seen["groups"]]
    sampled = [it.token_ids for it in rollouts]
    values = [it.score.value for it in rollouts]

    arguments = OnlineDPOConfig(output_dir=tmp_path, beta=0.3, **PLAIN)
    trainer = OnlineDPOTrainer(
        path, reward_funcs=lambda **_: values, args=arguments, train_dataset=Dataset.from_list(ROWS)
    )
    trainer.model.load_state_dict(seen["weights"])
    prompts = padded([seen["groups"][0].example.prompt] * 8)
    masks = padded([1] * len(ids) for ids in sampled)
    trainer._generate = lambda *_: (prompts, torch.ones_like(prompts), padded(sampled), masks, None)
    loss = trainer.training_step(trainer.model, {"prompt": [ROWS[0]["prompt"]] * 4})
    assert {values[n] > values[n + 4] for n in range(4)} == {False, True}
    assert len(seen["units"]) == 4 and len(set(map(len, sampled))) > 1 and abs(loss.item() - math.log(2)) > 0.01
    assert_same_update(seen, loss, trainer.model)

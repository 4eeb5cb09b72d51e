"""Whole distributions from frozen teachers, and on-policy distillation."""

import pytest
import tiny
import torch
import transformers
from trajectories import online_algorithm

import rewardkit as rk
from rewardkit.engine.kernels import logprobs
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.models.teachers import kl_divergence, read_with_teachers
from rewardkit.engine.tokens.packing import Example

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(48)]
EXAMPLES = [Example([5, 6, 7], [[8, 9, 10, 11, 12]]), Example([5, 6], [[13, 14, 15, 16]], [[True, False, True, True]])]


def stock_logits(policy, example):
    ids = torch.tensor([example.prompt + example.responses[0][:-1]])
    return policy.model(ids).logits[:, len(example.prompt) - 1 :][:, example.response_masks[0]]


@pytest.mark.parametrize(
    ("beta", "mode", "family"),
    [(1, ForwardMode.SHARED, "llama"), (0, ForwardMode.STOCK, "llama"), (0.3, ForwardMode.PADDED, "gemma2")],
)
def test_loss_and_gradient_are_those_of_trl(models, monkeypatch, beta, mode, family):
    """In chunks of two positions. The teacher is of another size, and Gemma 2 caps its logits."""
    gkd = pytest.importorskip("trl.experimental.gkd")
    policy = tiny.policy(models.get(initializer_range=0.3))
    teacher = tiny.policy(models.get(family, initializer_range=0.3, seed=1)).requires_grad_(False)
    policy.forward_mode = teacher.forward_mode = mode
    monkeypatch.setattr(
        logprobs, "CPU_LOGITS_AT_ONCE", 2 * logprobs.DISTRIBUTION_DIVISOR * policy.text_config.vocab_size
    )
    algorithm = online_algorithm("distill", policy, teacher="", jsd_beta=beta, temperature=0.7)
    algorithm.teachers = [teacher]
    ours = algorithm.response_losses(EXAMPLES).sum()
    pairs = ([stock_logits(model, example) for model in (policy, teacher)] for example in EXAMPLES)
    loss = gkd.GKDTrainer.generalized_jsd_loss
    theirs = sum(loss(*pair, beta=beta, temperature=0.7, reduction="sum") / pair[0].shape[1] for pair in pairs)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4) and ours > 0.1
    gradients = (torch.autograd.grad(total, list(policy.parameters())) for total in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_no_more_than_a_chunk_of_the_table_is_held(models, monkeypatch):
    policy, teacher = (tiny.policy(models.get(seed=seed)) for seed in (0, 1))
    policy.forward_mode = teacher.forward_mode = ForwardMode.PADDED
    vocabulary = policy.text_config.vocab_size
    monkeypatch.setattr(logprobs, "CPU_LOGITS_AT_ONCE", 4 * logprobs.DISTRIBUTION_DIVISOR * vocabulary)

    def rows_saved(tokens):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
            read_with_teachers(policy, [teacher], [Example([5], [[6] * tokens])], kl_divergence)
        return sum(
            shape[0] for shape in saved if shape[1:] == (vocabulary,) and shape[0] != policy.text_config.hidden_size
        )

    assert rows_saved(40) == rows_saved(4) > 0


@pytest.mark.slow
def test_the_policy_becomes_its_teacher(models, tmp_path):
    teacher = transformers.AutoModelForCausalLM.from_pretrained(models.get(initializer_range=0.05))
    teacher.model.norm.weight.data *= 3
    data = {"data": PROMPTS[:40], "eval_data": PROMPTS[40:], "max_new_tokens": 3, "report_samples": 0, "eval_every": 99}
    run = rk.align(
        "distill", model=models.get(), teacher=teacher, output=tmp_path, learning_rate=0.01, max_steps=30, **data
    )
    assert run.before["reward"] < run.after["reward"] * 1.5 < 0
    assert [line["reward"] for line in run.metrics] == pytest.approx([-line["loss"] for line in run.metrics], abs=1e-5)


def test_teachers_are_checked_and_planned_for(models, tmp_path):
    settings = {"model": models.get(), "data": PROMPTS[:4], "output": tmp_path, "dry_run": True}
    memory = rk.align("distill", teacher=models.get(seed=1), **settings).summary["memory"]
    assert memory["held"]["teacher weights"] > 0 and memory["updating"]["teachers' distributions"] > 0
    with pytest.raises(rk.InputError, match="cannot be a teacher: it is a classifier"):
        rk.align("distill", teacher=models.classifier(), **settings)
    with pytest.raises(rk.InputError, match="needs `teacher`"):
        rk.align("distill", **settings)


def test_a_teacher_that_stops_with_another_token_is_refused(models, tmp_path):
    teacher = tmp_path / "teacher"
    vocabulary = tiny.tokenizer()
    vocabulary.eos_token = "<pad>"
    tiny.model("llama", vocabulary).save_pretrained(teacher)
    vocabulary.save_pretrained(teacher)
    with pytest.raises(rk.InputError, match="would learn never to stop"):
        rk.align("distill", model=models.get(), teacher=teacher, data=PROMPTS[:4], output=tmp_path / "run")

"""OREO's residuals by hand, and its optimum on a tree whose leaves can be listed."""

import itertools
import random

import jobs
import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

RECIPE = jobs.RECIPE_FOLDER / "oreo.py"
ARMS = "abc"
BETA = 0.5
DEPTH = 3
LEAVES = list(itertools.product(range(len(ARMS)), repeat=DEPTH))


def test_the_residuals_and_where_their_gradients_go():
    values = torch.tensor([0.5, 0.25], requires_grad=True)
    log_ratios = torch.tensor([1.0, -3.0], requires_grad=True)
    of_value, of_policy = import_source(str(RECIPE)).residuals(values, log_ratios, reward=1.0, beta=0.5)
    assert of_value.tolist() == of_policy.tolist() == [0.5 - 1 - 1, 0.25 - 1.5 - 1]
    (of_value[0] + 10 * of_policy[0]).backward()
    assert (values.grad.tolist(), log_ratios.grad.tolist()) == ([1, 0], [5, 0])


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """After the prompt x, the three arms hold nearly all the probability."""
    inner = Tokenizer(WordLevel({word: n for n, word in enumerate([*ARMS, "x", "</s>"])}, "</s>"))
    inner.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    inner.decoder = decoders.Fuse()
    config = transformers.PhiConfig(
        vocab_size=5, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
        initializer_range=0.1, bos_token_id=None, eos_token_id=4,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.PhiForCausalLM(config)
    model.lm_head.bias.data = torch.tensor([-0.5, 0.5, 0.0, -30, -30])
    folder = tmp_path_factory.mktemp("tree")
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(folder)
    return folder


@torch.no_grad()
def token_logprobs(folder):
    """(leaves, depth)"""
    ids = torch.tensor([[len(ARMS), *leaf] for leaf in LEAVES])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids[:, :-1]).logits
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def text(path):
    return "".join(ARMS[arm] for arm in path)


@pytest.mark.slow
def test_it_reaches_the_soft_optimum_whatever_sampled_the_data(start, tmp_path):
    """pi is proportional to ref * exp(r / beta), and V(prefix) = beta * log E_ref[exp(r / beta) | prefix]."""
    rng = random.Random(0)
    rewards = torch.tensor([rng.uniform(-1, 1) for _ in LEAVES])
    rows = [
        {"prompt": "x", "responses": [text(leaf)], "scores": [float(reward)], "finished": [False]}
        for leaf, reward in zip(LEAVES, rewards, strict=True)
        for _ in range(1 + (leaf[0] == 0))
    ]
    run = rk.align(
        f"{RECIPE}:Oreo", model=start, data=rows, output=tmp_path, beta=BETA, kl_weight=0, max_steps=160,
        batch_size=len(rows), learning_rate=4e-3, critic_learning_rate=4e-3, report_samples=0,
    )  # fmt: skip
    reference = token_logprobs(start)
    optimum = (reference.sum(1) + rewards / BETA).softmax(0)
    gaps = [float((token_logprobs(model).sum(1).exp() - optimum).abs().sum() / 2) for model in (start, run.output)]

    def soft_value(prefix):
        below = [leaf[: len(prefix)] == prefix for leaf in LEAVES]
        return BETA * float((reference[below, len(prefix) :].sum(1) + rewards[below] / BETA).logsumexp(0))

    prefixes = sorted({leaf[:depth] for leaf in LEAVES for depth in range(DEPTH)})
    scores = rk.load(run.output / "learners" / "value").score([rk.Sample("x", text(prefix)) for prefix in prefixes])
    error = max(abs(score.value - soft_value(prefix)) for score, prefix in zip(scores, prefixes, strict=True))
    largest = max(abs(soft_value(prefix)) for prefix in prefixes)
    print(f"total variation from the optimum: {gaps[0]:.4f} to {gaps[1]:.4f}")
    print(f"the largest error of V: {largest:.4f} to {error:.4f}")
    assert gaps[0] > 0.3 and gaps[1] < 0.03 and error < 0.05


@pytest.mark.slow
def test_by_steps_it_learns_from_single_responses_and_its_value_model_is_a_reward(models, tmp_path):
    rows = [
        {"prompt": row["prompt"], "response": f" cat\n\n{row[side]}", "label": side == "chosen"}
        for row in tiny.pairs(48)
        for side in ("chosen", "rejected")
    ]
    settings = {
        "level": "step",
        "beta": 0.3,
        "learning_rate": 5e-3,
        "batch_size": 8,
        "max_steps": 40,
        "report_samples": 0,
    }
    run = rk.align(f"{RECIPE}:Oreo", model=models.get(), data=rows, output=tmp_path, lora_rank=8, **settings)
    pairs = [{"prompt": f"new {n}", "chosen": " cat\n\n good", "rejected": " cat\n\n bad"} for n in range(8)]
    assert rk.evaluate({"type": "implicit", "path": run.output}, pairs).score == 1
    assert rk.evaluate(run.output / "learners" / "value", pairs).score == 1
    assert rk.audit(run.output / "learners" / "value", pairs, only="empty").findings


def test_a_row_needs_a_reward(models, tmp_path):
    with pytest.raises(rk.InputError, match="rewards are needed"):
        rk.align(f"{RECIPE}:Oreo", model=models.get(), data=tiny.pairs(2), output=tmp_path)

import math

import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.alignment.losses import Pair, odds_ratio


def pair_of(logps, probability=1.0):
    return Pair.of(logps, torch.zeros(1, 2), torch.tensor([[2.0, 3]]), torch.tensor([probability]), torch.zeros(1))


def test_the_odds_ratio_by_hand():
    """Tokens of probability 3/4 and 1/4 have odds of 3 and 1/3, and sigmoid(log 9) is 0.9."""
    logps = torch.tensor([[2 * math.log(0.75), 3 * math.log(0.25)]])
    assert odds_ratio(pair_of(logps)).item() == pytest.approx(-math.log(0.9))
    assert odds_ratio(pair_of(logps, 0.5)).item() == pytest.approx(-math.log(0.9 * 0.1) / 2)


def test_a_response_that_is_known_by_heart_has_a_finite_gradient():
    logps = torch.tensor([[-1.0, 0.0]], requires_grad=True)
    odds_ratio(pair_of(logps)).sum().backward()
    assert logps.grad.isfinite().all()


def test_the_first_loss_is_the_stock_models_nll_plus_the_odds_ratio(models, tmp_path):
    path = models.get(template=None)
    rows = tiny.pairs(4)
    run = rk.align("orpo", model=path, data=rows, output=tmp_path, beta=0.5, micro_batch_tokens=20, report_samples=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)

    def logps(row, side):
        ids = torch.tensor(tokenizer.encode(row["prompt"] + row[side] + "</s>"))
        every = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        return every[len(tokenizer.encode(row["prompt"])) - 1 :]

    chosen, rejected = ([logps(row, side) for row in rows] for side in ("chosen", "rejected"))
    margins = torch.stack(
        [a.mean().exp().logit() - b.mean().exp().logit() for a, b in zip(chosen, rejected, strict=True)]
    )
    expected = -torch.cat(chosen).mean() - 0.5 * margins.sigmoid().log().mean()
    assert run.metrics[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_it_learns_the_preference(models, tmp_path):
    settings = {"learning_rate": 3e-3, "eval_fraction": 0.2, "epochs": 2, "beta": 1, "report_samples": 0}
    run = rk.align("orpo", model=models.get(), data=tiny.pairs(200), output=tmp_path, **settings)
    assert run.after["accuracy"] > 0.85 and run.metrics[-1]["loss"] < 0.6 * run.metrics[0]["loss"]

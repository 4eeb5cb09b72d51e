"""Each formula against numbers worked by hand."""

import math
from itertools import product

import pytest
import torch
from pairs_by_hand import pair, softplus
from torch import tensor

from rewardkit.alignment import losses as offline
from rewardkit.alignment.advantages import gae, token_rewards, whitened
from rewardkit.alignment.offline.settings import RpoSettings
from rewardkit.alignment.policy_losses import SampledPairs, Tokens, clipped, p3o_joint, p3o_separate, value_loss
from rewardkit.core.console import collected_warnings
from rewardkit.rollouts.controls import KlControl
from rewardkit.rollouts.records import k3
from rewardkit.rollouts.rewards import RewardScale


def test_dpo():
    assert float(offline.dpo(pair(), beta=0.1)) == pytest.approx(0.5981, abs=1e-4)
    assert float(offline.dpo(pair(probability=0.5), beta=0.1)) == pytest.approx(0.6981, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, softplus(-1) + 0.2 * 1.5),
        ({"eta": 0, "beta": 0.1}, 0.598139),
        ({"variant": "regularized-sum"}, softplus(-0.02) + 0.005 * 0.01 * 3),
        ({"variant": "reasoning"}, softplus(-0.2) + 1.5),
        ({"variant": "reward-aware", "distance": "squared"}, (0.4 - 1) ** 2),
        (
            {"variant": "reward-aware"},
            0.731059 * math.log(0.731059 / 0.598688) + 0.268941 * math.log(0.268941 / 0.401312),
        ),
        (
            {"variant": "reward-aware", "distance": "forward-kl"},
            0.598688 * math.log(0.598688 / 0.731059) + 0.401312 * math.log(0.401312 / 0.268941),
        ),
    ],
)
def test_each_rpo_has_its_own_formula_and_defaults(settings, expected):
    chosen = RpoSettings.parse({"model": "m", "data": "d", "output": "o", **settings}, "rpo")
    assert float(chosen.bind_functions()["loss"](pair())) == pytest.approx(expected, abs=1e-5)


def test_reward_aware_limits():
    for distance in ("squared", "backward-kl", "forward-kl"):
        assert float(offline.reward_aware(pair(), beta=0.5, eta=1, distance=distance)) == 0
    far = offline.reward_aware(pair(reward_margin=500.0), beta=0.1, eta=1, distance="backward-kl")
    assert float(far) == pytest.approx(0.598139, abs=1e-6)


@pytest.mark.parametrize("eta", [0, 0.2])
def test_only_the_regulariser_drains_an_action_that_the_data_never_shows(eta):
    reference = tensor([0.45, 0.45, 0.1]).log()
    logits = reference.clone().requires_grad_()
    optimizer = torch.optim.SGD([logits], lr=2.0, momentum=0.9)
    winners = [0, 0, 0, 0, 1]
    losers = [1, 1, 1, 1, 0]
    for _ in range(400):
        policy = logits.log_softmax(0)
        one = torch.ones(5)
        pairs = offline.Pair(policy[winners], policy[losers], reference[winners], reference[losers], one, one, one, one)
        optimizer.zero_grad()
        offline.regularized(pairs, beta=1, eta=eta).mean().backward()
        optimizer.step()
    a, b, c = logits.softmax(0).tolist()
    assert a / b == pytest.approx(4, abs=0.01)
    assert c < 0.002 if eta else c > 0.05


def test_gae():
    assert gae(tensor([0.0, 1.0]), torch.zeros(2), gamma=1, lam=0.9).tolist() == pytest.approx([0.9, 1.0])
    assert gae(tensor([1.0, 2.0, 3.0]), tensor([0.5, -1.0, 2.0]), gamma=1, lam=1).tolist() == [5.5, 6, 1]
    assert gae(tensor([1.0, 2.0]), tensor([1.0, 4.0]), gamma=0.5, lam=0.5).tolist() == [1.5, -2]
    assert token_rewards(5, tensor([-1.0, -2.0]), tensor([-3.0, -1.0]), beta=0.5).tolist() == [-1, 5.5]
    assert [part.tolist() for part in whitened([tensor([1.0]), tensor([1.0, 5.0, 5.0])])] == [[-1], [-1, 1, 1]]


def test_centring():
    assert RewardScale().standardise([[0, 1], [10, None, 11]], within_groups=True) == [[-1, 1], [-1, None, 1]]
    scale = RewardScale()
    assert scale.standardise([[1, 3]], within_groups=False) == [[-1, 1]]
    assert scale.standardise([[5]], within_groups=False) == [[pytest.approx(2 / math.sqrt(8 / 3))]]


def test_ppo_clips_only_what_would_gain():
    logprobs = tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    zeros = torch.zeros(4)
    losses, is_clipped = clipped(Tokens(logprobs, zeros, zeros, tensor([1.0, -1, 1, -1])), clip=0.2)
    assert losses.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert torch.autograd.grad(losses.sum(), logprobs)[0].tolist() == pytest.approx([0, 1.5, -0.5, 0])
    assert is_clipped.tolist() == [True, False, False, True]
    assert value_loss(tensor([1.0, -1]), torch.zeros(2), torch.ones(2), clip=0.2).tolist() == pytest.approx([0.32, 2])


def joint(pairs, beta=0.3, clip=1e3):
    return p3o_joint(pairs, beta=beta, clip=clip, ratio_limit=10)[0]


def separate(pairs, beta=0.3, clip=1e3):
    return p3o_separate(pairs, beta=beta, clip=clip)[0]


def test_p3o_by_hand():
    logprobs = tensor([[1.5, 0.9]]).log()
    pairs = SampledPairs(logprobs, torch.zeros(1, 2), logprobs, tensor([[3.0, 1.0]]))
    assert float(joint(pairs)) == pytest.approx(-2 * 1.35 * math.log(1.5 / 0.9) / 2)
    assert float(joint(pairs, clip=0.2)) == pytest.approx(-2 * 1.35 * 0.2 / 2)
    assert float(separate(pairs, clip=0.2)) == pytest.approx(-(2 * 0.9 * 1.2 - 2 * 1.5 * 0.9) / 2)


@pytest.mark.parametrize("objective", [joint, separate])
def test_p3o_follows_the_exact_gradient_from_any_sampler(objective):
    logits = tensor([0.3, -0.2, 0.1], requires_grad=True)
    rewards = tensor([1.0, -1.0, 0.4])
    old = tensor([0.2, 0.5, 0.3]).log()
    reference = tensor([0.6, 0.3, 0.1]).log()
    policy = logits.log_softmax(0)
    both = tensor(list(product(range(3), repeat=2)))
    exact = torch.autograd.grad(-policy.exp() @ (rewards - 0.3 * (policy - reference)), logits, retain_graph=True)
    for places, shift in ((both, 0), (both.flip(1), 7)):
        expected_loss = old[places].sum(1).exp() @ objective(
            SampledPairs(policy[places], old[places], reference[places], rewards[places] + shift)
        )
        torch.testing.assert_close(torch.autograd.grad(expected_loss, logits, retain_graph=True), exact)


@pytest.mark.parametrize("gap", [100.0, -100.0])
def test_a_wild_token_leaves_everything_finite(gap):
    logprobs = tensor([[gap, gap]], requires_grad=True)
    zero = torch.zeros(1, 2)
    pairs = SampledPairs(logprobs, zero, zero, tensor([[1.0, 0.0]]))
    for loss in (
        clipped(Tokens(logprobs, zero, zero, tensor([[1.0, -1]])), clip=0.2)[0],
        joint(pairs),
        separate(pairs, clip=0.2),
        k3(logprobs, zero),
    ):
        assert loss.isfinite().all()
        assert torch.autograd.grad(loss.sum(), logprobs)[0].isfinite().all()
    assert (k3(torch.linspace(-1e-3, 1e-3, 999) * gap, tensor(0.0)) >= 0).all()


def test_a_lasting_negative_kl_is_warned_of():
    control = KlControl(0.1)
    with collected_warnings() as warnings:
        for kl in [-1, -1, 1, -1, -1, -1, -1]:
            control.observe(kl, 8, None, 1)
        assert not warnings
        control.observe(-1, 8, None, 1)
    assert "negative for 5 steps" in warnings[0]

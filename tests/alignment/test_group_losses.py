"""The formulas of the group methods, step advantages and further offline losses, against numbers worked by hand."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from pairs_by_hand import pair, softplus
from torch import tensor
from trajectories import group_of

from rewardkit.alignment import losses as offline
from rewardkit.alignment import step_advantages
from rewardkit.alignment.advantages import drawn_by_rank
from rewardkit.alignment.online.cgpo import crpg_reward
from rewardkit.alignment.online.grpo import overlong_penalty
from rewardkit.alignment.plugins import ADVANTAGES
from rewardkit.alignment.step_advantages import Steps
from rewardkit.reward_models.losses import plackett_luce


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("hinge", {"beta": 0.1}, 0.8),
        ("ipo", {"beta": 0.1, "per_token": False}, 9.0),
        ("ipo", {"beta": 0.1, "per_token": True}, (0.5 + 0.25 - 5) ** 2),
        ("cdpo", {"beta": 0.1, "flip_rate": 0.1}, 0.9 * softplus(-0.2) + 0.1 * softplus(0.2)),
        ("rdpo", {"beta": 0.1, "flip_rate": 0.1}, (0.9 * softplus(-0.2) - 0.1 * softplus(0.2)) / 0.8),
        ("simpo", {"beta": 2, "gamma": 0.5}, softplus(0.5)),
        ("apo", {"beta": 0.1, "variant": "zero"}, 1 - sigmoid(0.1) + sigmoid(-0.1)),
        ("apo", {"beta": 0.1, "variant": "down"}, sigmoid(0.1) + 1 - sigmoid(0.2)),
        ("mm_dpo", {"beta": 0.1, "beta_range": 0.5, "gap_rate": 0.5, "eta": 0.25}, softplus(-2 * 0.131606) + 0.375),
        ("copg", {"beta": 0.1}, 1.8**2),
    ],
)
def test_each_loss_on_pairs(name, settings, expected):
    assert float(getattr(offline, name)(pair(reward_margin=2.0), **settings)) == pytest.approx(expected, abs=1e-5)


def test_the_limits_that_the_papers_state():
    def mm_dpo(gap):
        return float(offline.mm_dpo(pair(reward_margin=gap), beta=0.1, beta_range=0.5, gap_rate=0.5, eta=0))

    assert [mm_dpo(-3.0), mm_dpo(99.0)] == pytest.approx([softplus(-0.2), softplus(-0.3)])
    assert float(offline.copg(pair(reward_margin=0.5), beta=0.1)) == pytest.approx(0.1**2 * 9)
    clean, flipped = (offline.rdpo(it, beta=0.1, flip_rate=0.2) for it in (pair(), pair(-6.0, -5.0)))
    assert float(0.8 * clean + 0.2 * flipped) == pytest.approx(softplus(-0.2))
    chosen = tensor(-6.0 + 1 + math.log(9) / 0.1, requires_grad=True)
    assert float(torch.autograd.grad(offline.cdpo(pair(chosen), beta=0.1, flip_rate=0.1), chosen)[0]) == pytest.approx(
        0, abs=1e-6
    )


def test_a_soft_label_is_the_mean_over_both_orders():
    assert float(offline.hinge(pair(probability=0.75), beta=0.1)) == pytest.approx(0.75 * 0.8 + 0.25 * 1.2)


def test_kto_and_a_lol():
    losses = offline.kto(tensor([3.0, 3.0]), tensor([True, False]), 1.0, beta=0.5)
    assert losses.tolist() == pytest.approx([1 - sigmoid(1), 1 - sigmoid(-1)])
    logprobs = tensor([-1.0, -1.0, -9.0], requires_grad=True)
    losses = offline.a_lol(logprobs, tensor([-1.5, -5.0, -1.0]), tensor([2.0, 1.0, 1.0]), clip=0.9)
    assert torch.autograd.grad(losses.sum(), logprobs)[0].tolist() == pytest.approx([-2 * math.exp(0.5), -1.9, -0.1])


def test_pro():
    logprobs = tensor([-2.0, -3.0, -8.0])
    lengths = tensor([2.0, 1.0, 4.0])
    rewards = tensor([3.0, 2.0, 0.0])
    plain = offline.pro(logprobs, lengths, torch.ones(3, 3).triu(1), eta=0)
    assert float(plain) == pytest.approx(float(plackett_luce(logprobs / lengths, [0, 1, 2])))
    first = 3 + math.log(2 * math.exp(-3) + math.exp(-6))
    scaled = offline.pro(logprobs, lengths, (rewards[:, None] - rewards).relu(), eta=0.05)
    assert float(scaled) == pytest.approx(first + softplus(2) + 0.05 * 4 * 2)


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("group-mean", [-1, -1, 2]),
        ("leave-one-out", [-1.5, -1.5, 3]),
        ("group-std", [-(3**-0.5), -(3**-0.5), 2 * 3**-0.5]),
        ("batch-std", [it / np.std([0, 0, 3, 10, 10], ddof=1) for it in (-1, -1, 2)]),
    ],
)
def test_group_advantages(way, expected):
    groups = [replace(group_of(rewards), batch_rewards=[0, 0, 3, 10, 10]) for rewards in ([0, 0, 3], [10, 10], [3])]
    assert list(map(ADVANTAGES[way], groups)) == [pytest.approx(expected, abs=1e-5), [0, 0], [0]]
    assert ADVANTAGES["signed"](group_of([1, 0])) == [1, -1]


def test_the_overlong_penalty_and_cgpos_reward():
    assert [overlong_penalty(tokens, 100, 0.2) for tokens in (50, 80, 90, 100)] == [0, 0, 0.5, 1]
    found = [crpg_reward(0.5, *it, kl_limit=20) for it in ((5, True), (5, False), (30, True), (-10, True))]
    assert found == [0.375, 0, 0, 0.75]


@pytest.mark.parametrize(
    ("way", "shares"), [("best", [0, 1, 0]), ("best-worst", [0.5, 0.5, 0]), ("best-random", [0.25, 0.5, 0.25])]
)
def test_pf_ppos_weights(way, shares):
    picks = Counter(drawn_by_rank([[0, 9, 5]] * 2000, way, np.random.default_rng(0)))
    assert [picks[n] / 2000 for n in range(3)] == pytest.approx(shares, abs=0.04)


def test_step_advantages():
    mixed = Steps([0.4, -0.3], [1, 2], tokens=4)
    right = Steps([0.2], [0], tokens=2)
    assert step_advantages.augmented(1, mixed, weight=0.4) == pytest.approx(0.8)
    assert step_advantages.augmented(0, Steps([], [], 3), weight=0.4) == 0
    assert step_advantages.selective(torch.full([4], 2.0), mixed).tolist() == [2, 2, 0, 0]
    assert step_advantages.selective(torch.full([4], -2.0), mixed).tolist() == [0, 0, -2, -2]
    by_hand = np.array([2, 2, 1, 1, 0, 0])
    capo = torch.cat(step_advantages.capo([1, 0], [mixed, right], weight=0.5))
    assert capo.tolist() == pytest.approx((by_hand - 1) / by_hand.std(), abs=1e-6)
    first, second = step_advantages.with_progress([1, -1], [mixed, right], weight=3)
    assert first.tolist() + second.tolist() == pytest.approx([1.3, 1.3, -1.1, -1.1, -1.3, -1.3])

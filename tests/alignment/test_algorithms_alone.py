"""Algorithms on trajectories that are made by hand, with no run folder."""

from dataclasses import FrozenInstanceError, replace

import pytest
import tiny
import torch
from trajectories import PROMPT_IDS, group_of, online_algorithm, online_settings, sampler_for, trajectory_of

from rewardkit.alignment.advantages import whitened
from rewardkit.alignment.online.online_dpo import PairSample
from rewardkit.alignment.online.ppo import Ppo
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.models.value_head import ValueHead
from rewardkit.rollouts.source import RolloutBatch

#: The policy wrote 8 and 9, a tool answered 10 and 11, and the policy wrote 12.
EPISODE = {"token_ids": [8, 9, 10, 11, 12], "turns": [(0, 2), (4, 5)]}


@pytest.fixture(scope="module")
def policy(models):
    policy = tiny.policy(models.get())
    policy.forward_mode = ForwardMode.SHARED
    return policy


def stock_logprobs(policy, token_ids):
    logits = policy.model(torch.tensor([PROMPT_IDS + token_ids])).logits[0, len(PROMPT_IDS) - 1 : -1]
    return logits.log_softmax(-1)[range(len(token_ids)), token_ids]


def gradient(loss, policy):
    return torch.autograd.grad(loss, policy.model.get_input_embeddings().weight)[0]


def test_a_trajectory_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        trajectory_of(1.0).reward = 2.0


def test_grpo_standardises_each_groups_rewards(policy):
    samples = online_algorithm("grpo", policy).training_samples([group_of([0, 0, 3]), group_of([5, 5])])
    expected = [-(3**-0.5), -(3**-0.5), 2 * 3**-0.5, 0, 0]
    assert [sample.advantages.tolist() for sample in samples] == [pytest.approx([a, a], abs=1e-5) for a in expected]


def test_only_the_tokens_that_the_policy_wrote_carry_grpos_loss(policy):
    grpo = online_algorithm("dr-grpo", policy, minibatches=1, scale_rewards=False)
    episode, _ = grpo.training_samples([group_of([trajectory_of(3.0, **EPISODE), 1.0])])
    assert episode.example.loss_mask == [[True, True, False, False, True]]
    by_hand = -stock_logprobs(policy, EPISODE["token_ids"])[[0, 1, 4]].sum()
    torch.testing.assert_close(gradient(grpo.compute_loss([episode]).total, policy), gradient(by_hand, policy))


def test_ppos_returns_skip_the_tokens_that_the_policy_did_not_write(policy):
    settings = online_settings("ppo", gamma=0.5, gae_lambda=1, whiten_advantages=False, minibatches=1)
    ppo = Ppo(sampler_for(policy), settings, ValueHead(tiny.SIZE["hidden_size"]), is_reward=False)
    ppo.batch = RolloutBatch([], beta=0)
    [episode] = ppo.training_samples([group_of([trajectory_of(4.0, **EPISODE)])])
    assert episode.returns.tolist() == episode.advantages.tolist() == [1, 2, 4]
    assert ppo.compute_loss([episode]).metrics["policy_loss"] == -7


def test_a_truncated_response_that_is_masked_still_counts_in_its_groups_mean(policy):
    truncated = replace(trajectory_of(0.0), ending="truncated")
    grpo = online_algorithm("dr-grpo", policy, mask_truncated=True)
    [sample] = grpo.training_samples(grpo.without_truncated([group_of([truncated, 4.0])]))
    assert sample.advantages.tolist() == [2, 2]


def test_whitening_by_the_moments_of_several_processes_is_that_of_one():
    torch.manual_seed(0)
    parts = [[torch.randn(3) + 5, torch.randn(1)], [], [3 * torch.randn(7)]]
    moments = []
    for part in parts:
        whitened(part, lambda local: moments.extend(local) or local)
    tokens = torch.cat([response for part in parts for response in part])
    results = [response for part in parts for response in whitened(part, lambda _: moments)]
    torch.testing.assert_close(torch.cat(results), (tokens - tokens.mean()) / tokens.std(correction=0))


def test_a_pairs_probability_is_its_label_and_flip_rate_smooths_it(policy):
    dpo = online_algorithm("online-dpo", policy, flip_rate=0.25)
    pair = (trajectory_of(1.0, [8, 9]), trajectory_of(0.0, [10, 11]))
    margin = 0.1 * (stock_logprobs(policy, [8, 9]).sum() - stock_logprobs(policy, [10, 11]).sum())
    by_hand = -0.6 * margin.sigmoid().log() - 0.4 * (-margin).sigmoid().log()
    torch.testing.assert_close(dpo.compute_loss([PairSample.of([pair], [0.7])]).total, by_hand)
    with pytest.raises(ValueError, match="needs a probability"):
        PairSample.of([pair], [1.5])

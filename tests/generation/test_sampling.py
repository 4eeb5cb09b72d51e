"""The local generator's samples and log-probs."""

import pytest
import tiny
import torch
from scipy.stats import chisquare

from rewardkit.engine.tokens.packing import Example
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator

REQUESTS = [Request(list(range(10, 10 + length)), 3, (length,)) for length in (9, 1, 25)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "bloom"])
def test_sampled_log_probs_are_the_trainers(models, family):
    policy = tiny.policy(models.get(family))
    groups = LocalGenerator(policy, range(40, 80)).generate(REQUESTS, Sampling(8, temperature=0.6))
    examples = [
        Example(request.prompt, [completion.ids for completion in group])
        for request, group in zip(REQUESTS, groups, strict=True)
    ]
    assert len({len(completion.ids) for group in groups for completion in group}) > 1
    sampled = [logprob for group in groups for completion in group for logprob in completion.logprobs]
    assert sampled == pytest.approx(policy(examples, 0.6).tolist(), abs=1e-4)


def test_responses_do_not_depend_on_their_batch(models):
    generator = LocalGenerator(tiny.policy(models.get("gpt2")), [1])
    together = generator.generate(REQUESTS, Sampling(6))
    for request, group in zip(REQUESTS, together, strict=True):
        assert [completion.ids for completion in generator.generate([request], Sampling(6))[0]] == [
            completion.ids for completion in group
        ]
        assert len({tuple(completion.ids) for completion in group}) == 3


def test_samples_follow_the_runs_settings_alone(models):
    policy = tiny.policy(models.get())
    policy.model.generation_config.update(do_sample=True, temperature=0.1, top_k=1, repetition_penalty=5.0)
    [group] = LocalGenerator(policy, [1]).generate([Request([7, 8], 20_000, (0,))], Sampling(1, temperature=0.8))
    expected = (policy.model(torch.tensor([[7, 8]])).logits[0, -1].detach().double() / 0.8).softmax(0)
    counts = torch.bincount(torch.tensor([completion.ids[0] for completion in group]), minlength=len(expected))
    assert chisquare(counts.numpy(), expected.numpy() * 20_000).pvalue > 0.01


def test_a_response_is_finished_only_if_it_ends_in_a_stop_token(models):
    policy = tiny.policy(models.get())
    [free] = LocalGenerator(policy, []).generate(REQUESTS[:1], Sampling(4))
    first, second, third = (completion.ids for completion in free)
    [group] = LocalGenerator(policy, [second[3], first[1]]).generate(REQUESTS[:1], Sampling(4))
    assert [(completion.ids, completion.finished) for completion in group] == [
        (first[:2], True),
        (second, True),
        (third, False),
    ]

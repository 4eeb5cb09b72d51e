"""Keys and values that are kept between calls save work, stay within their limit, and change no sample."""

import pytest
import tiny
import torch
from scipy.stats import chisquare
from stock_outputs import WINDOWED, checked

from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local import kv_cache
from rewardkit.generation.local.generator import LocalGenerator, _draw

PROMPTS = [list(range(70, 90)), [70, 71, *range(100, 110)]]


def grown(policy, capacity, stop_ids=()):
    """Four steps of up to five tokens, each of which goes on from one of the three before."""
    generator = LocalGenerator(policy, stop_ids)
    generator.cache_prefixes(capacity)
    passed = []
    hook = policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passed.append(ids[0].numel()))
    prompts = PROMPTS
    completions = []
    for depth in range(4):
        groups = generator.generate([Request(ids, 3, (depth, n)) for n, ids in enumerate(prompts)], Sampling(5))
        prompts = [ids + group[depth % 3].ids for ids, group in zip(prompts, groups, strict=True)]
        completions += [completion for group in groups for completion in group]
    hook.remove()
    assert generator.model_tokens == sum(passed)
    return generator, completions


@pytest.mark.parametrize("family", ["llama", "gpt2", next(iter(WINDOWED))])
def test_the_samples_are_the_same_however_little_is_kept(models, monkeypatch, family):
    monkeypatch.setattr(kv_cache, "CPU_BLOCK_TOKENS", 3)
    policy = checked(tiny.policy(models.get(family, **WINDOWED.get(family, {}))))
    stop_ids = range(1, 60)
    plain, expected = grown(policy, 0, stop_ids)
    assert len({len(completion.ids) for completion in expected}) > 2
    for capacity in (1, 17, 45, 1000):
        generator, completions = grown(policy, capacity, stop_ids)
        for completion, other in zip(completions, expected, strict=True):
            assert completion.ids == other.ids
            assert completion.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert all(len(stored) <= capacity for layer in generator._prefixes.layers for stored in layer)
        assert generator.model_tokens <= plain.model_tokens


def test_each_token_goes_through_the_model_once(models):
    policy = checked(tiny.policy(models.get()))
    prompts = 20 + 12 - 2
    # The first token of a step is drawn from its prefix's logits, and its last is run only if it is continued.
    decoded = 4 * 2 * 3 * 4
    assert grown(policy, None)[0].model_tokens == prompts + decoded + 3 * 2
    assert grown(policy, 0)[0].model_tokens == 4 * prompts + decoded + 2 * (5 + 10 + 15)


def test_a_searchs_draws_follow_the_distribution_and_survive_rounding():
    random = torch.Generator().manual_seed(0)
    uniform = torch.rand(20_000, dtype=torch.float64, generator=random)
    probabilities = torch.tensor([0.5, 0.3, 0.15, 0.04, 0.01], dtype=torch.float64)
    tokens, _, _ = _draw(probabilities.log().expand(20_000, -1), uniform, Sampling(1), by_gumbel=True)
    assert chisquare(tokens.bincount(), 20_000 * probabilities).pvalue > 0.001
    tokens, _, _ = _draw(probabilities.log().expand(20_000, -1), uniform, Sampling(1, top_k=2), by_gumbel=True)
    assert set(tokens.tolist()) == {0, 1}
    logits = torch.randn(200, 5000, generator=random)
    rounded = logits + 1e-4 * torch.randn(200, 5000, generator=random)
    first, second = (_draw(values, uniform[:200], Sampling(1), by_gumbel=True)[0] for values in (logits, rounded))
    assert (first != second).sum() <= 1

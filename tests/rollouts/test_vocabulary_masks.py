"""Top-k and top-p in training. The oracle is the stock model, with transformers' own warpers."""

import math
import os
import threading
from itertools import product

import engines
import episodes
import jobs
import launchers
import pytest
import tiny
import torch
import transformers
from scipy.stats import chisquare
from stock_outputs import checked

import rewardkit as rk
from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.kernels import logprobs
from rewardkit.engine.kernels.masking import kept_tokens, masked, packed
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.preference.rows import Row
from rewardkit.rollouts.sampling.reference import Reference
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.trajectory import trajectories_of, under_loss_mask

TEMPERATURE = 0.7
FILTERS = {"top_k": 20, "top_p": 0.8}
FAST = {"data": tiny.pairs(3), "learning_rate": 0.01, "adam_epsilon": 1e-8, "max_steps": 3, "report_samples": 0}
SHORT = {"max_steps": 2, "eval_data": None, "eval_every": None}


def warped(logits, top_k=0, top_p=1.0):
    logits = transformers.TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    return transformers.TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits


def stock_logits(model, example):
    """At each token that the policy wrote, with those tokens."""
    rows = []
    targets = []
    for ids, mask in zip(example.responses, example.response_masks, strict=True):
        logits = model(torch.tensor([example.prompt + ids])).logits[0, len(example.prompt) - 1 : -1]
        rows.append(logits[mask] / TEMPERATURE)
        targets.append(torch.tensor(ids)[mask])
    return torch.cat(rows), torch.cat(targets)[:, None]


def at(logits, targets):
    return logits.log_softmax(-1).gather(1, targets)[:, 0]


def with_noise(policy):
    generator = torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    return policy


def sampled_groups(policy, reference, wants_masks, **options):
    sampling = Sampling(6, TEMPERATURE, wants_masks=wants_masks, **FILTERS)
    renderer = episodes.renderer_of()
    generator = LocalGenerator(policy, range(40, 60))
    sampler = Sampler(policy, generator, renderer, sampling, DistributedContext(), 0, Reference(reference))
    prompts = [EncodedRow(Example(list(range(10, end)), []), Row("prompt", "prompts", "Q")) for end in (12, 19)]
    groups = sampler.generate(prompts, 3, (1, 1))
    return groups, sampler.reader.with_logprobs(groups, recomputes_old=False, is_untrained=False, **options)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (0, 0.9), (50, 0.6), (1, 1), (0, 1e-6), (5000, 0.99)])
def test_the_kept_tokens_are_those_of_transformers_and_survive_packing(top_k, top_p):
    logits = torch.randn(40, 1001, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.5, 8, 40)[:, None]
    expected = warped(logits, top_k, top_p)
    kept = kept_tokens(logits, top_k, top_p)
    assert kept.equal(expected.isfinite())
    assert masked(logits, VocabularyMask.concatenate(packed(kept).split([7, 0, 33]))).equal(expected)
    assert masked(logits, VocabularyMask.of(row.nonzero()[:, 0].tolist() for row in kept)).equal(expected)


def test_tokens_that_tie_are_kept_together_and_count_towards_top_p():
    logits = torch.tensor([[0.4, 0.2, 0.2, 0.2, 1e-9]]).log()
    assert kept_tokens(logits, 2, 0.5).tolist() == [[True, True, True, True, False]]
    assert kept_tokens(logits, 2, 0.3).tolist() == [[True, False, False, False, False]]


def test_a_mask_is_small_whether_it_keeps_few_tokens_or_all():
    logits = torch.randn(4, 150_000)
    few, every = (packed(kept_tokens(logits, top_k, 1.0)) for top_k in (50, 0))
    assert few.words.nbytes + few.columns.nbytes <= 4 * 500
    assert every.words.nbytes + every.columns.nbytes < logits.nbytes / 25


@pytest.mark.parametrize("is_recorded", [True, False], ids=["from the sampler", "from the trainer"])
@pytest.mark.parametrize("forward_mode", list(ForwardMode))
def test_log_probs_and_gradients_are_under_the_mask_of_the_weights_that_sampled(
    models, monkeypatch, forward_mode, is_recorded
):
    monkeypatch.setattr("rewardkit.engine.models.policy.logits_at_once", lambda _: 2000)
    monkeypatch.setattr(logprobs, "WIDENED_AT_ONCE", 1200)
    policy = checked(tiny.policy(models.get()))
    policy.forward_mode = forward_mode
    policy.limit_override = 16
    start = tiny.policy(models.get()).model
    reference = with_noise(tiny.policy(models.get()))
    sampled, groups = sampled_groups(policy, reference, is_recorded)
    with_noise(with_noise(policy))
    trajectories = trajectories_of(groups)
    expected = []
    for drawn, trajectory in zip(trajectories_of(sampled), trajectories, strict=True):
        logits, targets = stock_logits(start, trajectory.example)
        kept = warped(logits, **FILTERS)
        assert torch.allclose(drawn.sampler_logprobs, at(kept, targets), atol=1e-4)
        assert torch.allclose(trajectory.old_logprobs, at(kept, targets), atol=1e-4)
        log_ratios = at(logits, targets) - at(*stock_logits(reference.model, trajectory.example))
        assert trajectory.kl == pytest.approx(log_ratios.sum().item(), abs=1e-3)
        new_logits, _ = stock_logits(policy.model, trajectory.example)
        assert not warped(new_logits, **FILTERS).isfinite().equal(kept.isfinite())
        expected.append(at(new_logits.masked_fill(kept.isinf(), -math.inf), targets))
    actual = policy([group.example for group in groups], TEMPERATURE)
    assert torch.allclose(actual, torch.cat(expected), atol=1e-4)
    gradients = (torch.autograd.grad(value.sum(), list(policy.parameters())) for value in (actual, torch.cat(expected)))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_kl_that_is_only_watched_is_the_same(models):
    networks = (tiny.policy(models.get()), with_noise(tiny.policy(models.get())))
    measured, watched = (sampled_groups(*networks, True, measures_all=is_all)[1] for is_all in (True, False))
    assert [group.trajectories[0].kl for group in watched] == pytest.approx(
        [group.trajectories[0].kl for group in measured], abs=1e-4
    )


def test_a_sampled_token_is_inside_a_mask_that_the_trainer_makes(models):
    policy = tiny.policy(models.get())
    unlikely = int(policy.model(torch.tensor([[7, 8]])).logits[0, -1].argmin())
    reader = logprobs.MaskReader(top_k=2, top_p=1.0)
    [[within_mask, without_mask]] = policy([Example([7, 8], [[unlikely]])], 1.0, reader)
    assert without_mask < within_mask < 0
    assert masked(torch.zeros(1, policy.text_config.vocab_size), reader.masks[0]).isfinite().sum() == 3


def test_frequencies_and_the_expected_policy_gradient_match_an_enumeration():
    """Six tokens, and responses of two. The gradient is that of the expected reward, with the mask held still."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **tiny.GROUPED, vocab_size=6, initializer_range=0.1)
    policy = Policy(transformers.AutoModelForCausalLM.from_config(config).eval(), "fp32")
    filters = {"top_k": 4, "top_p": 0.75}
    count = 6000
    policy.budget_override = 10**6
    sampling = Sampling(2, TEMPERATURE, wants_masks=True, **filters)
    [group] = LocalGenerator(policy, []).generate([Request([1, 2], count, (0,))], sampling)
    masks = {tuple(completion.ids): completion.vocabulary_mask for completion in group}
    frequencies = [sum(tuple(completion.ids) == ids for completion in group) for ids in masks]
    example = Example([1, 2], list(map(list, masks)), vocabulary_masks=list(masks.values()))
    logps = policy([example], TEMPERATURE).view(-1, 2).sum(1)
    probabilities = logps.detach().double().exp()
    assert len(masks) < 17 and probabilities.sum().item() == pytest.approx(1, abs=1e-5)
    assert chisquare(frequencies, probabilities / probabilities.sum() * count).pvalue > 0.01

    rewards = torch.randn(6, 6)
    expected_reward = 0
    for ids in product(range(6), repeat=2):
        logits, targets = stock_logits(policy.model, Example([1, 2], [list(ids)]))
        expected_reward += rewards[ids] * warped(logits, **filters).softmax(-1).gather(1, targets).prod()
    surrogate = (probabilities * torch.stack([rewards[ids] for ids in masks]) * logps).sum()
    gradients = (torch.autograd.grad(value, list(policy.parameters())) for value in (surrogate, expected_reward))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.fixture
def batches(monkeypatch):
    """Each step's trajectories."""
    seen = []
    prepare_step = OnlineAlgorithm.prepare_step

    def watched(algorithm, *arguments):
        result = prepare_step(algorithm, *arguments)
        seen.append(trajectories_of(algorithm.batch.groups))
        return result

    monkeypatch.setattr(OnlineAlgorithm, "prepare_step", watched)
    return seen


@pytest.fixture
def training_passes(monkeypatch, batches):
    """The examples and log-probs of each pass that trains the policy."""
    seen = []
    forward = Policy.forward

    def watched(policy, examples, *arguments, **options):
        output = forward(policy, examples, *arguments, **options)
        if batches and torch.is_grad_enabled():
            values = output[0] if isinstance(output, tuple) else output
            seen.append((examples, torch.cat(under_loss_mask(values.detach(), examples))))
        return output

    monkeypatch.setattr(Policy, "forward", watched)
    return seen


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((name, {}) for name in ("grpo", "ppo", "p3o", "online-dpo", "rejection-sampling", "nash-md")),
        ("ppo", {"environment": "episodes:forgetful"}),
        ("p3o", {"environment": "episodes:vowels"}),
        ("grpo", {"environment": "episodes:forgetful", "generator": "vllm"}),
    ],
    ids=str,
)
def test_each_algorithm_trains_on_the_log_probs_that_were_sampled_from(
    models, tmp_path, batches, training_passes, stand_in_vllm, algorithm, settings
):
    settings = {"reward": tiny.vowels, "max_new_tokens": 3, "temperature": TEMPERATURE, "group_size": 2, **settings}
    run = rk.align(algorithm, model=models.get(), output=tmp_path, **FAST | FILTERS | settings | {"max_steps": 2})
    start = tiny.policy(models.get()).model

    def expected(example):
        logits, targets = stock_logits(start, example)
        return at(warped(logits, **FILTERS), targets)

    for trajectory in batches[0]:
        assert torch.allclose(trajectory.old_logprobs, expected(trajectory.example), atol=1e-4)
    examples, trained = training_passes[0]
    assert torch.allclose(trained, torch.cat(list(map(expected, examples))), atol=1e-4)
    first, second = run.metrics
    assert first["kl"] == 0 < abs(second["kl"]) < math.inf
    assert first["entropy"] < math.log(FILTERS["top_k"]) + 0.5


def test_a_response_from_the_data_has_no_mask(models, tmp_path, training_passes):
    rk.align("spin", model=models.get(), output=tmp_path, max_new_tokens=8, **FAST | FILTERS | {"max_steps": 1})
    examples, trained = training_passes[0]
    chosen, rejected = examples[0].vocabulary_masks[:2]
    assert trained.isfinite().all() and not chosen.counts.any() and rejected.counts.all()


@pytest.mark.slow
def test_a_run_learns(models, tmp_path):
    settings = {**FAST, "max_steps": 20, "learning_rate": 0.003, "max_new_tokens": 4, "group_size": 8, "top_p": 0.8}
    run = rk.align("grpo", model=models.get(), reward=tiny.vowels, output=tmp_path, **settings)
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 2
    assert run.metrics[-1]["kl"] > 1


@pytest.mark.slow
def test_servers_pass_the_mismatch_check_unless_one_has_other_weights(models, tmp_path):
    first, second = (engines.VllmRoutes(models.get()) for _ in range(2))
    with engines.serving(first) as first_url, engines.serving(second) as second_url:
        settings = {
            **FAST,
            **FILTERS,
            **SHORT,
            "generator": "vllm-server",
            "base_url": [first_url, second_url],
            "lora_rank": 2,
        }
        run = jobs.run("p3o", models.get(), tmp_path / "run", **settings)
        assert max(line["engine_gap_max"] for line in run.metrics) < 1e-4 < abs(run.metrics[-1]["kl"])
        second.engine = engines.Engine(models.get(initializer_range=0.3))
        with pytest.raises(rk.TrainingError, match="not running this policy"):
            jobs.run("p3o", models.get(), tmp_path / "broken", **settings)
        second.config["model_config"]["logprobs_mode"] = "raw_logprobs"
        with pytest.raises(rk.InputError, match="--logprobs-mode processed_logprobs"):
            jobs.run("p3o", models.get(), tmp_path / "raw", **settings)


class ListingRoutes(engines.VllmRoutes):
    """A server that also gives its top log-probs."""

    def __init__(self, path):
        super().__init__(path)
        self.lock = threading.Lock()
        self.config["model_config"]["max_logprobs"] = 20

    def __call__(self, path, body, headers):
        with self.lock:
            status, answer = super().__call__(path, body, headers)
            if body and body.get("return_tokens_as_token_ids"):
                answer["choices"][0]["logprobs"]["top_logprobs"] = [
                    {f"token_id:{id}": max(logprob, -9999.0) for id, logprob in table.items()}
                    for table in self.engine.top_logprobs
                ]
        return status, answer


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["local", "vllm", "vllm-server"])
def test_a_stale_batch_keeps_the_mask_of_the_weights_that_sampled_it(
    models, tmp_path, batches, stand_in_vllm, generator
):
    with engines.serving(ListingRoutes(models.get())) as url:
        settings = {**FAST, **FILTERS, "temperature": TEMPERATURE, "generator": generator, "max_staleness": 1}
        settings |= {"base_url": url, "lora_rank": 2} if generator == "vllm-server" else {}
        run = jobs.run("p3o", models.get(), tmp_path / "run", **settings | SHORT)
        if generator == "vllm-server":
            for top_k, cure in ((None, "Give a `top_k` too"), (21, "--max-logprobs 21")):
                with pytest.raises(rk.InputError, match=cure):
                    jobs.run("p3o", models.get(), tmp_path / "refused", **settings | {"top_k": top_k})
    start = tiny.policy(models.get()).model
    stale = [trajectory for trajectory in batches[1] if trajectory.staleness(2)]
    assert stale and run.metrics[1]["stale_gap"] > 0.01 > run.metrics[1].get("engine_gap", 0)
    for trajectory in stale:
        logits, _ = stock_logits(start, trajectory.example)
        assert masked(logits, trajectory.vocabulary_mask).equal(warped(logits, **FILTERS))


@pytest.mark.slow
def test_two_processes_equal_one(models, tmp_path, stand_in_vllm):
    runs = {
        "sharded": {"job": "grpo", "environment": "episodes:forgetful", "strategy": "fsdp", "max_staleness": 1},
        "engine": {"job": "p3o", "generator": "vllm", "strategy": "fsdp"},
    }
    common = {"model": models.get(), "max_steps": 2, "batch_size": 3, "stop": "e", "eval_temperature": 0, **FILTERS}
    python_path = os.pathsep.join(map(str, [launchers.ROOT / "tests/support/stand_in", launchers.ROOT]))
    two = [common | order | {"output": tmp_path / f"{name}-2"} for name, order in runs.items()]
    launchers.carry_out(launchers.torchrun(), tmp_path, two, PYTHONPATH=python_path)
    for name, order in runs.items():
        jobs.run(**common | order | {"output": tmp_path / name, "strategy": "auto"})
        assert tiny.largest_difference(tmp_path / name, tmp_path / f"{name}-2") < 1e-4, name

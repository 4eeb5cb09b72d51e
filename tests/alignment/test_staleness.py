"""Sampling and scoring ahead of training, on one server or several, and filling DAPO's batch."""

import asyncio
import math
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import engines
import episodes
import jobs
import judge_server
import pytest
import tiny
import torch
from trajectories import group_of, online_algorithm, trajectory_of

import rewardkit as rk
from rewardkit.alignment.policy_losses import Tokens, clipped, expected_logprob, importance_weights
from rewardkit.generation.vllm.gate import Gate

pytestmark = pytest.mark.usefixtures("stand_in_vllm")
LARGE_STEPS = {"learning_rate": 0.03, "adam_epsilon": 1e-8, "max_grad_norm": 0, "eval_data": None, "eval_every": None}


@pytest.fixture
def servers(models):
    routes = [engines.VllmRoutes(models.get()) for _ in range(2)]
    with ExitStack() as stack:
        urls = [stack.enter_context(engines.serving(server)) for server in routes]
        yield routes, {"generator": "vllm-server", "base_url": ",".join(urls)}


def trained_prompts(run):
    lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
    return [(line["step"], line["prompt"]) for line in lines if line["split"] == "train"]


@pytest.mark.parametrize("job", ["grpo", "ppo", "p3o"])
def test_staleness_is_logged_and_the_prompts_are_those_of_a_synchronous_run(models, tmp_path, job):
    synchronous = jobs.run(job, models.get(), tmp_path / "synchronous")
    stale = jobs.run(job, models.get(), tmp_path / "stale", max_staleness=2)
    assert [line["staleness_max"] for line in stale.metrics] == [0, 1, 2, 2, 2, 2]
    assert stale.metrics[0]["stale_gap"] < 1e-5 < 1e-3 < stale.metrics[2]["stale_gap"]
    assert stale.metrics[0]["grad_norm"] == pytest.approx(synchronous.metrics[0]["grad_norm"], rel=1e-4)
    assert trained_prompts(stale) == trained_prompts(synchronous)


def test_a_stopped_run_neither_loses_nor_repeats_a_prompt(models, tmp_path):
    whole = jobs.run("p3o", models.get(), tmp_path / "whole", max_staleness=2)
    with pytest.raises(rk.StoppedError):
        jobs.run("p3o", models.get(), tmp_path / "resumed", max_staleness=2, callbacks=[jobs.sigterm_after(2)])
    resumed = jobs.run("p3o", models.get(), tmp_path / "resumed", max_staleness=2)
    assert trained_prompts(resumed) == trained_prompts(whole)
    assert [line["staleness_max"] for line in resumed.metrics] == [0, 1, 0, 1, 2, 2]


def test_the_next_batch_is_scored_while_this_one_trains(models, tmp_path):
    has_trained = threading.Event()
    is_scoring = threading.Event()
    calls = count()

    def waiting(sample):
        if next(calls) >= 10:  # of the second step
            is_scoring.set()
            assert has_trained.wait(60)
        return tiny.vowels(sample)

    def after_step(_):
        assert is_scoring.wait(60)
        has_trained.set()

    settings = {"eval_data": None, "eval_every": None, "callbacks": [after_step], "max_steps": 2}
    run = jobs.run("p3o", models.get(), tmp_path, reward=waiting, max_staleness=1, **settings)
    assert (run.summary["sampled"]["failed"], next(calls)) == (0, 20)


@pytest.mark.parametrize("is_judge", [False, True])
def test_scoring_starts_on_the_first_finished_group(models, tmp_path, serve, is_judge):
    has_scored = threading.Event()
    threads = set()

    async def waiting(row, policy):
        await policy.chat(row["prompt"])
        return row["prompt"].startswith("0") or await asyncio.to_thread(has_scored.wait, 60)

    def reward(sample):
        threads.add(threading.current_thread())
        return has_scored.set() or 0

    judge = serve(lambda prompt: has_scored.set() or judge_server.any_judge(prompt))
    settings = {"data": tiny.pairs(2), "eval_data": None, "eval_every": None, "max_steps": 1, "report_samples": 0}
    run = jobs.run(
        "p3o", models.get(), tmp_path, environment=waiting, reward=judge.spec() if is_judge else reward, **settings
    )
    assert run.metrics[0]["reward/environment"] == 1
    assert threads <= {threading.main_thread()}  # where a user's `signal.alarm` works


def test_a_reward_that_fails_ahead_stops_the_run_at_its_own_step(models, tmp_path):
    class Tiring(rk.Reward):
        def score(self, samples):
            if any(sample.prompt.startswith("10") for sample in samples):
                raise rk.BudgetError("spent.")
            return [rk.Score(tiny.vowels(sample)) for sample in samples]

    settings = {"shuffle": False, "eval_data": None, "eval_every": None}
    with pytest.raises(rk.BudgetError, match="saved after step 2"):
        jobs.run("p3o", models.get(), tmp_path, reward=Tiring(), max_staleness=2, **settings)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"environment": episodes.vowels}], ids=list)
def test_servers_share_the_sampling_and_staleness_is_not_taken_for_a_broken_one(models, servers, tmp_path, changes):
    routes, place = servers
    run = jobs.run(
        "p3o", models.get(), tmp_path, max_staleness=2, max_engine_gap=0.01, **place, **LARGE_STEPS, **changes
    )
    assert max(line["engine_gap_max"] for line in run.metrics) < 1e-4
    assert max(line["stale_gap"] for line in run.metrics) > 0.01
    assert 1 <= max(line["staleness_max"] for line in run.metrics) <= 2
    assert all(server.calls.count("/v1/completions") > 35 for server in routes)


@pytest.mark.parametrize("staleness", [0, 2])
def test_one_server_that_takes_no_new_weights_stops_the_run(models, servers, tmp_path, staleness):
    routes, place = servers
    routes[1].takes_weights = False
    with pytest.raises(rk.TrainingError, match="not running this policy"):
        jobs.run("p3o", models.get(), tmp_path, max_staleness=staleness, **place, **LARGE_STEPS)


def test_several_servers_give_generate_the_responses_of_one(models, servers, tmp_path):
    routes, place = servers
    common = {"model": models.get(), "data": tiny.pairs(4), "max_new_tokens": 3, "generator": "vllm-server"}
    both = rk.generate(output=tmp_path / "both.jsonl", base_url=place["base_url"].split(","), **common)
    assert [server.calls.count("/v1/completions") for server in routes] == [2, 2]
    assert (
        both.items
        == rk.generate(output=tmp_path / "one.jsonl", base_url=place["base_url"].split(",")[0], **common).items
    )


def test_weights_change_only_when_no_request_is_in_flight():
    events = []

    async def scenario():
        gate = Gate()

        async def request(name):
            async with gate.passing():
                await asyncio.sleep(0.01)
                events.append(name)

        early = asyncio.create_task(request("early"))
        await asyncio.sleep(0)
        closing = asyncio.create_task(gate.close())
        late = asyncio.create_task(request("late"))
        await closing
        await asyncio.sleep(0.05)
        events.append("update")
        await gate.open()
        await asyncio.gather(early, late)

    asyncio.run(scenario())
    assert events == ["early", "update", "late"]


def test_the_decoupled_loss_has_the_on_policy_gradient_under_any_sampler():
    logits = torch.tensor([0.3, -0.2, 0.5], requires_grad=True)
    rewards = torch.tensor([1.0, -2.0, 0.5])
    sampler = torch.tensor([0.6, 0.25, 0.15])
    logprobs = logits.log_softmax(0)
    weights = importance_weights(logprobs.detach(), sampler.log(), cap=5, masks=True)
    losses, _ = clipped(Tokens(logprobs, logprobs.detach(), logprobs.detach(), weights * rewards), clip=0.2)
    [decoupled] = torch.autograd.grad((sampler * losses).sum(), logits, retain_graph=True)
    [on_policy] = torch.autograd.grad(-(logprobs.exp() * rewards).sum(), logits)
    torch.testing.assert_close(decoupled, on_policy)


def test_a_stale_token_whose_weight_exceeds_five_is_left_out(models):
    sampled = -1 - torch.tensor([4.0, 6.0]).log()
    group = group_of([replace(trajectory_of(1.0), sampler_logprobs=sampled), -1.0])
    algorithm = online_algorithm("grpo", tiny.policy(models.get()), max_staleness=1, advantage="group-mean")
    assert algorithm.training_samples([group])[0].advantages.tolist() == pytest.approx([4, 0])


def test_gepos_weight_is_a_probability_over_its_groups_expected_one(models):
    sampled = [torch.tensor([0.1, 0.4]).log(), torch.tensor([0.6]).log()]  # q = 0.2 and 0.6
    assert expected_logprob(sampled) == pytest.approx(math.log((0.04 + 0.36) / 0.8))
    policy = tiny.policy(models.get())
    algorithm = online_algorithm(
        "grpo", policy, ratio="gepo", advantage=lambda group: group.rewards, beta=0, max_staleness=1
    )
    members = [replace(trajectory_of(1.0, [8] * len(logprobs)), sampler_logprobs=logprobs) for logprobs in sampled]
    [sample, _] = algorithm.training_samples([group_of(members)])
    probability = algorithm.logprobs([sample.example])[0].mean().exp()
    torch.testing.assert_close(algorithm.compute_loss([sample]).total, -probability / 0.5)


def test_with_equal_sampler_probabilities_gepo_is_gspo():
    old = torch.tensor([-1.0, -3.0])
    tokens = Tokens(torch.tensor([-0.9, -2.9]), old, old, torch.ones(2), expected_logprob([old, torch.tensor([-2.0])]))
    torch.testing.assert_close(*(clipped(tokens, clip=0.2, ratio=ratio)[0] for ratio in ("gepo", "sequence")))


@pytest.mark.parametrize("staleness", [0, 1])
def test_dapo_samples_other_prompts_until_its_batch_is_full(models, tmp_path, staleness):
    settings = {"batch_size": 4, "group_size": 3, "max_new_tokens": 4, "max_steps": 4, "max_staleness": staleness}
    run = rk.align(
        "dapo", model=models.get(), data=tiny.pairs(80), output=tmp_path, reward=episodes.mostly_equal, **settings
    )
    assert [line["units"] for line in run.metrics] == [12] * 4
    counts = Counter(trained_prompts(run))
    assert set(counts.values()) == {3} and len(counts) == 16 + sum(line["refill_prompts"] for line in run.metrics) > 16


def test_dapo_gives_up_on_a_reward_that_never_varies(models, tmp_path):
    settings = {"batch_size": 2, "group_size": 2, "max_new_tokens": 2, "max_steps": 1}
    run = rk.align("dapo", model=models.get(), data=tiny.pairs(20), output=tmp_path, reward=lambda _: 1, **settings)
    assert (run.metrics[0]["refill_prompts"], run.metrics[0]["units"]) == (6, 0)

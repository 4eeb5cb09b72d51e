"""Training on episodes."""

import math
import os
import sys
from dataclasses import replace

import engines
import episodes
import jobs
import judge_server
import launchers
import pytest
import tiny
import torch
from trajectories import group_of, online_algorithm, trajectory_of

import rewardkit as rk
from rewardkit.alignment.advantages import gigpo
from rewardkit.alignment.online import ppo
from rewardkit.preference.rows import Row
from rewardkit.rollouts.sampling.logprobs import LogprobReader
from rewardkit.rollouts.trajectory import Turn

ALGORITHMS = ["ppo", "p3o", "grpo", "dr-grpo", "dapo", "lite-ppo", "rloo", "online-dpo", "trpa", "iterative-dpo"]


@pytest.fixture
def align(models, tmp_path):
    def run(algorithm="grpo", name="run", **settings):
        steps = {"rounds": 2} if "iterative" in algorithm or "rejection" in algorithm else {"max_steps": 2}
        common = {"model": models.get(), "data": tiny.pairs(4), "max_new_tokens": 3, "group_size": 3, **steps}
        return rk.align(algorithm, output=tmp_path / name, **{"report_samples": 1} | common | settings)

    return run


def rollouts(run):
    return tiny.read_jsonl(run.output / "rollouts.jsonl")


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "rejection-sampling"])
def test_an_algorithm_trains_on_episodes_of_several_sequences(align, models, algorithm):
    run = align(algorithm, environment=episodes.forgetful, learning_rate=1e-3)
    assert all(line["turns"] == 3 and line["grad_norm"] > 0 for line in run.metrics)
    assert all(line["reward"] == pytest.approx(sum(line["turn_rewards"])) for line in rollouts(run))
    assert tiny.largest_difference(run.output, models.get()) > 0


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("spin", {}), ("nash-md", {}), ("cgpo", {"constraint": "length", "reward": "length"})]
)
def test_an_algorithm_of_single_turns_refuses_episodes(align, algorithm, settings):
    with pytest.raises(rk.InputError, match="takes no `environment` or `tools`"):
        rk.align(algorithm, model="", data="", output="", environment=episodes.vowels, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs `reward`, or an `environment`"),
        ({"tools": "python"}, "needs `reward`"),
        ({"reward": "length", "max_turns": 3}, "`max_turns` has no effect"),
        ({"reward": "length", "advantage": "gigpo"}, "needs an `environment`"),
        ({"environment": episodes.vowels, "step_rewards": "capo"}, "`step_rewards` has no effect in episodes"),
        ({"environment": episodes.vowels, "environment_options": {"size": 1}}, r"must take \(row, policy\)"),
        ({"environment": "http://user:secret@127.0.0.1:1"}, "cannot hold a password"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_training(align, settings, message):
    with pytest.raises(rk.InputError, match=message):
        align(**settings)


@pytest.mark.parametrize("environment", [episodes.vowels, episodes.forgetful])
def test_the_samplers_and_the_trainers_logprobs_agree_on_every_trained_token(align, monkeypatch, environment):
    differences = []
    with_logprobs = LogprobReader.with_logprobs

    def comparing(reader, groups, *arguments):
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        for trajectory, logprobs in zip(trajectories, reader.compute_logprobs(reader.policy, groups), strict=True):
            assert len(logprobs) == sum(turn.length for turn in trajectory.turns) and len(trajectory.turns) > 1
            differences.append(float((logprobs - trajectory.sampler_logprobs).abs().max()))
        return with_logprobs(reader, groups, *arguments)

    monkeypatch.setattr(LogprobReader, "with_logprobs", comparing)
    align(environment=environment, learning_rate=0.01, temperature=0.7, max_steps=3, max_new_tokens=6)
    assert len(differences) == 36 and max(differences) < 1e-4


@pytest.mark.parametrize("where", ["vllm", "vllm-server"])
def test_vllm_plays_episodes_with_the_trainers_logprobs(align, models, stand_in_vllm, where):
    with engines.serving(engines.VllmRoutes(models.get())) as url:
        place = {"generator": where} | ({"base_url": url} if where == "vllm-server" else {})
        run = align(environment=episodes.vowels, learning_rate=0.01, **place)
    assert max(line["engine_gap_max"] for line in run.metrics) < 1e-4 < abs(run.metrics[-1]["kl"])


def split_in_two(trajectory):
    """The same tokens in the same contexts, where the second turn has a sequence of its own."""
    first, second = trajectory.turns
    ids = trajectory.token_ids[: first.end] + trajectory.token_ids
    turns = (first, second._replace(start=second.start + first.end, end=second.end + first.end))
    return replace(trajectory, token_ids=ids, turns=turns, sequence_starts=(0, first.end))


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr-grpo", "rloo", "p3o", "online-dpo"])
def test_an_episode_of_several_sequences_weighs_as_one(models, name):
    policy = tiny.policy(models.get())
    algorithm = online_algorithm(name, policy)
    whole = [trajectory_of(1.0, range(10, 17), [(0, 2), (4, 7)]), trajectory_of(0.0, range(20, 24), [(0, 1), (3, 4)])]

    def loss_and_gradient(trajectories):
        policy.zero_grad()
        samples = algorithm.training_samples([group_of(trajectories)])
        loss = algorithm.compute_loss(samples).total / sum(map(algorithm.count, samples))
        loss.backward()
        return loss, [weight.grad.clone() for weight in policy.parameters()]

    torch.testing.assert_close(loss_and_gradient([split_in_two(whole[0]), whole[1]]), loss_and_gradient(whole))


@pytest.mark.parametrize("job", ["grpo", "ppo", "ppo-shared", "p3o"])
def test_the_size_of_a_micro_batch_changes_nothing(models, tmp_path, job):
    settings = {"environment": episodes.forgetful, "reward": None, "max_steps": 2}
    jobs.run(job, models.get(), tmp_path / "large", **settings)
    jobs.run(job, models.get(), tmp_path / "small", micro_batch_tokens=8, **settings)
    assert tiny.largest_difference(tmp_path / "large", tmp_path / "small") < 1e-5


def with_turns(reward, *turns):
    """Each turn is (observation, reward), and has one token."""
    trajectory = trajectory_of(reward, range(len(turns)))
    return replace(trajectory, turns=tuple(Turn(n, n + 1, 0, earned, seen) for n, (seen, earned) in enumerate(turns)))


def test_gigpo_gives_a_step_into_a_dead_end_less_even_in_a_winning_episode():
    start, dead_end, corridor = range(3)
    direct = with_turns(1.0, (start, 0), (corridor, 0))
    detour = with_turns(1.0, (start, 0), (dead_end, 0), (start, 0), (corridor, 0))
    lost = with_turns(-0.5, (start, -0.5))
    # Returns from the start: 0.5; 0.125 and 0.5; -0.5. Their mean is 0.15625, and the episodes' is 0.5.
    advantages = gigpo(group_of([direct, detour, lost]), discount=0.5)
    expected = [[0.84375, 0.5], [0.46875, 0.5, 0.84375, 0.5], [-1.65625]]
    assert [advantage.tolist() for advantage in advantages] == expected


def test_gigpo_is_the_episodes_advantage_where_no_observation_repeats():
    group = group_of([with_turns(2.0, (1, 1), (2, 0)), with_turns(0.0, (3, 0))])
    assert [advantage.tolist() for advantage in gigpo(group)] == [[1, 1], [-1]]


def test_turns_with_the_same_newest_messages_share_an_observation():
    async def rooms(row, policy):
        messages = []
        for room in ("hall", "cellar", "hall"):
            messages.append({"role": "user", "content": room})
            messages.append(await policy.chat(messages))
        await policy.chat("attic", observation="named")
        await policy.chat("roof", observation="named")

    hall, cellar, again, *named = (
        turn.observation for turn in episodes.play(["a"], environment=rooms).trajectory.turns
    )
    assert hall == again != cellar and named[0] == named[1]


def test_gigpo_trains_from_the_command_line(align):
    run = align(environment="episodes:forgetful", advantage="gigpo", advantage_options="{normalise: true}")
    assert all(line["grad_norm"] > 0 for line in run.metrics)


def test_ppo_pays_a_turns_reward_at_its_last_token(align, monkeypatch):
    async def paying(row, policy):
        await policy.chat("one", max_tokens=2)
        policy.reward(3)
        await policy.chat("two", max_tokens=1)
        return 5

    seen = []
    monkeypatch.setattr(ppo, "gae", lambda rewards, *_, **__: seen.append(rewards.tolist()) or rewards)
    align("ppo", environment=paying, scale_rewards=False, beta=0, max_steps=1)
    assert [0, 3, 5] in seen and all(sum(rewards) == 8 for rewards in seen)


def test_the_environments_score_and_the_rewards_add_and_are_logged_apart(align):
    def messages(sample):
        assert [message["role"] for message in sample.response] == ["assistant", "user", "assistant"]
        return rk.Score(3, critique="fine")

    run = align(environment=episodes.vowels, reward=messages, monitor=messages, eval_data=tiny.pairs(2, seed=1))
    for line in rollouts(run):
        assert line["reward"] == line["parts"]["environment"] + 3 and line["parts"]["messages"] == 3
    assert run.summary["after"]["monitor"] == run.metrics[0]["reward/messages"] == 3


@pytest.mark.parametrize("kind", ["model", "judge", "comparator"])
def test_every_kind_of_reward_reads_the_transcript(align, models, serve, kind):
    judge = serve(judge_server.any_judge)
    rewards = {"model": models.classifier(), "judge": judge.spec(), "comparator": judge.spec(mode="pairwise")}
    run = align(environment=episodes.vowels, reward=rewards[kind], eval_data=tiny.pairs(2, seed=1))
    assert run.summary["sampled"]["failed"] == 0 and len(rollouts(run)[0]["parts"]) > 1
    assert all("again" in prompt for prompt in judge.prompts) and bool(judge.prompts) == (kind != "model")


def test_the_tools_verifier_and_a_reward_get_the_calls_and_the_tools_offered():
    def add(a: int, b: int) -> int:
        return a + b

    trajectory = episodes.play([episodes.call("add", a=1, b=2), "3"], tools=[add]).trajectory
    sample = trajectory.sample(
        Row("prompt", "prompts", "Go", reference=[{"name": "add", "arguments": {"a": 1, "b": 2}}])
    )
    assert (rk.load("tools").score([sample])[0].value, sample.answer) == (1, "3")
    assert sample.meta["tools"][0]["function"]["name"] == "add"


@pytest.mark.parametrize(
    ("reward", "value"), [("length", 3), ("{type: length, unit: characters}", 13), ("repetition", 1)]
)
def test_rules_of_length_read_only_what_the_policy_wrote(reward, value):
    turns = [("assistant", "one two"), ("tool", "again " * 100), ("assistant", "three")]
    assert rk.load(reward)(["Go"], [[{"role": role, "content": text} for role, text in turns]]) == [value]


async def flaky(row, policy):
    """Down before the first turn for one prompt, and after it for another."""
    if row["prompt"].startswith("0"):
        raise ConnectionError("no session")
    reward = await episodes.vowels(row, policy)
    if row["prompt"].startswith("1"):
        raise ConnectionError("lost the session")
    return reward


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "p3o"])
def test_an_infrastructure_failure_is_counted_and_neither_scored_nor_trained_on(align, algorithm):
    asked = []
    run = align(algorithm, environment=flaky, reward=lambda sample: asked.append(sample.prompt[0]) or 0)
    assert set(asked) == {"2", "3"}
    assert (run.summary["episodes"]["failed"], run.summary["sampled"]["penalised"]) == (12, 0)
    assert all(line["ending/failed"] == 0.5 and math.isfinite(line["grad_norm"]) for line in run.metrics)
    assert all((line["reward"] is None) == (line["ending"] == "failed") for line in rollouts(run))


def test_an_environment_that_stays_down_stops_the_run_with_its_reason(align):
    async def down(row, policy):
        raise ConnectionError("no session")

    with pytest.raises(rk.ScoringError, match=r"environment.*no session.*saved after step 2"):
        align(environment=down, max_steps=5)


def test_an_environment_that_scores_nothing_needs_a_reward(align):
    async def silent(row, policy):
        await policy.chat("Go")

    with pytest.raises(rk.ScoringError, match="returned None, and the run has no `reward`"):
        align(environment=silent, max_steps=3)


def test_tokens_that_the_policy_finds_impossible_in_a_result_reach_no_loss_or_kl(models):
    policy = tiny.policy(models.get())
    algorithm = online_algorithm("grpo", policy)
    trajectories = [trajectory_of(reward, (8, 99, 9), [(0, 1), (2, 3)]) for reward in (0.0, 1.0)]
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(99), -math.inf))
    algorithm.compute_loss(algorithm.training_samples([group_of(trajectories)])).total.backward()
    assert all(weight.grad.isfinite().all() for weight in policy.parameters())


def test_running_out_of_turns_never_pays_better_than_the_worst_ending(align):
    async def costly(row, policy):
        while "e" not in (await policy.chat("Go"))["content"]:
            pass
        return -1

    seen = []

    def recording(group):
        seen.extend(
            (trajectory.ending, trajectory.episode.is_interrupted, trajectory.reward)
            for trajectory in group.trajectories
        )
        return group.rewards

    align(environment=costly, max_turns=2, advantage=recording, max_steps=1, group_size=8, max_new_tokens=12)
    assert {(is_interrupted, reward) for _, is_interrupted, reward in seen} == {(True, -1), (False, -1)}


def test_a_stopped_run_resumes_to_the_same_weights(models, tmp_path, whole_batches):
    settings = {"environment": "episodes:vowels", "reward": None}
    whole = jobs.run("grpo", models.get(), tmp_path / "whole", **settings)
    with pytest.raises(rk.StoppedError):
        jobs.run("grpo", models.get(), tmp_path / "resumed", callbacks=[jobs.sigterm_after(2)], **settings)
    resumed = jobs.run("grpo", models.get(), tmp_path / "resumed", **settings)
    assert tiny.largest_difference(whole.output, resumed.output) < 1e-6
    assert whole.summary["episodes"] == resumed.summary["episodes"]


@pytest.mark.slow
def test_two_processes_equal_one(models, tmp_path):
    runs = {
        "grpo": {"job": "grpo", "environment": "episodes:forgetful", "strategy": "fsdp", "max_staleness": 1},
        "ppo": {"job": "ppo", "environment": "episodes:vowels"},
        "dapo": {"job": "grpo", "reward": "episodes:mostly_equal", "drop_equal_groups": True, "max_refills": 2},
        "shared-engine": {"job": "p3o", "environment": "episodes:vowels", "generator": "vllm"},
    }
    orders = {name: {"model": models.get(), "max_steps": 3, **settings} for name, settings in runs.items()}
    python_path = os.pathsep.join(map(str, [launchers.ROOT / "tests/support/stand_in", launchers.ROOT]))
    two = [order | {"output": tmp_path / f"{name}-2"} for name, order in orders.items()]
    two[-1]["vllm_tensor_parallel"] = 2
    launchers.carry_out(launchers.torchrun(), tmp_path, two, PYTHONPATH=python_path)
    one = [order | {"output": tmp_path / name, "strategy": "auto"} for name, order in orders.items()]
    launchers.carry_out([sys.executable], tmp_path, one, PYTHONPATH=python_path)
    for name in runs:
        assert tiny.largest_difference(tmp_path / name, tmp_path / f"{name}-2") < 1e-4, name
        ours, theirs = (tiny.read_jsonl(tmp_path / run / "rollouts.jsonl") for run in (name, f"{name}-2"))
        assert [(line["group"], line["response"]) for line in ours] == [
            (line["group"], line["response"]) for line in theirs
        ]


@pytest.fixture(scope="module")
def guessing(models, tmp_path_factory):
    return episodes.guessing_model(models.get(), tmp_path_factory.mktemp("guessing") / "sft")


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "staleness"), [("grpo", 0), ("ppo", 0), ("p3o", 0), ("grpo", 4)])
def test_a_policy_learns_what_only_the_environments_reply_can_tell_it(
    guessing, tmp_path, whole_batches, algorithm, staleness
):
    run = episodes.learn_to_echo(algorithm, guessing, tmp_path, max_staleness=staleness)
    assert run.summary["before"]["reward"] < 0.4 and run.summary["after"]["reward"] > 0.85

"""Hints, retries and derived tasks: what is trained on, what is measured, and what is refused."""

from statistics import fmean

import engines
import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.extend import Grpo, GrpoSettings, Task, TaskKind

HINT = "very very very "
#: What each step's `training_samples` got, in the last run.
trained = []


def doubled(sample):
    return 1000 * len(sample.response_text) + sample.reference


class Recording(Grpo):
    def training_samples(self, groups):
        trained.append(groups)
        return super().training_samples(groups)


class Hinting(Recording):
    def hinted_prompts(self, prompt, random):
        return [HINT + prompt.row.prompt] * 2


class Retrying(Recording):
    def retry_prompts(self, group, random):
        return [HINT + trajectory.response for trajectory in group.trajectories]

    def kept_retries(self, retries):
        return retries[-1:]


class Deriving(Recording):
    def derive_tasks(self, group, random):
        return [Task("echo", HINT + trajectory.response, 7) for trajectory in group.trajectories]


class Replacing(Recording):
    def step_prompts(self, prompts):
        return [self.sampler.encode(HINT + prompt.row.prompt, prompt.row) for prompt in prompts]


class Everything(Hinting, Retrying, Deriving):
    pass


def settings_of(algorithm, task_reward=doubled, **members):
    kinds = {"echo": TaskKind(3, task_reward)} if issubclass(algorithm, Deriving) else {}
    members = {"task_kinds": property(lambda _: kinds), "algorithm_class": algorithm, **members}
    return type("Guided", (GrpoSettings,), {"__module__": __name__, **members})


def run(models, output, algorithm, **changes):
    trained.clear()
    settings = {"reward": "tiny:vowels", "group_size": 3, "max_new_tokens": 4, "batch_size": 2, "max_steps": 2}
    settings |= {"model": models.get(), "data": tiny.pairs(4), "report_samples": 0, **changes}
    return rk.align(settings_of(algorithm) if issubclass(algorithm, Grpo) else algorithm, output=output, **settings)


def stock_logprobs(model, trajectory):
    ids = torch.tensor([trajectory.prompt_ids + trajectory.token_ids])
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return logprobs[-len(trajectory.token_ids) :, 0].detach()


@pytest.fixture(scope="module")
def everything(models, tmp_path_factory):
    options = {"monitor": "length", "advantage": "group-mean", "beta": 0}
    result = run(models, tmp_path_factory.mktemp("guided"), Everything, **options)
    logs = [tiny.read_jsonl(result.output / f"{name}.jsonl") for name in ("rollouts", "metrics")]
    return result, list(trained), *logs


def test_a_guided_response_is_trained_on_the_plain_prompt(models, everything):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.get())
    for group in everything[1][0]:
        assert [trajectory.is_guided for trajectory in group.trajectories] == [False, True, True, True]
        for trajectory in group.trajectories:
            assert (
                tokenizer.decode(trajectory.prompt_ids)
                == f"<turn>user\n{group.prompt.row.prompt}<end>\n<turn>assistant\n"
            )
            torch.testing.assert_close(trajectory.old_logprobs, stock_logprobs(model, trajectory), atol=1e-5, rtol=0)
            assert torch.equal(trajectory.old_logprobs, trajectory.sampler_logprobs)


def test_a_hint_decides_what_is_sampled_and_leaves_the_other_responses_alone(models, tmp_path):
    def responses(algorithm):
        run(models, tmp_path / algorithm.__name__, algorithm, max_steps=1)
        return [[trajectory.token_ids for trajectory in group.trajectories] for group in trained[0]]

    plain, replaced, hinted = map(responses, (Recording, Replacing, Hinting))
    assert plain != replaced
    assert hinted == [own[2:] + others[:2] for own, others in zip(plain, replaced, strict=True)]


def test_the_policy_is_measured_by_its_unguided_responses_alone(everything):
    result, _, lines, metrics = everything
    last = [line for line in lines if line["step"] == 2]
    guided = [line for line in last if "guided_prompt" in line]
    tasks = [line for line in last if line.get("derived_task") == "echo"]
    own = [line for line in last if line not in guided + tasks]
    assert [len(part) for part in (own, guided, tasks)] == [2, 6, 9]
    for prefix, part in {"": own, "guided/": guided, "task/echo/": tasks}.items():
        assert metrics[1][f"{prefix}reward"] == pytest.approx(fmean(line["reward"] for line in part))
    assert metrics[1]["kl"] == pytest.approx(fmean(line["kl"] for line in own))
    assert [line for line in last if "monitor" in line or "integrity" in line] == own
    assert metrics[1]["discarded/responses"] == 4
    assert result.summary["sampled"]["replies"] == 2 * 12 + 9
    assert result.summary["integrity"]["checked"] == 4
    assert rk.inspect(result.output).summary["replies"] == 4


def test_tasks_come_in_the_next_step_with_their_own_reward_and_scale(everything):
    _, (first, second), lines, _ = everything
    assert [group.task for group in first + second] == [None] * 4 + ["echo"] * 3
    written = {HINT + line["response"] for line in lines if line["step"] == 1}
    for group in second[2:]:
        assert group.prompt.row.prompt in written
        assert [member.score.value for member in group.trajectories] == [
            1000 * len(member.response) + 7 for member in group.trajectories
        ]
    # In one scale with the tasks' thousands, these would be about 0.
    assert max(abs(reward) for group in second[:2] for reward in group.rewards) > 0.3


def test_a_task_whose_reward_keeps_failing_stops_the_run(models, tmp_path):
    """Its responses are under half of each step's."""
    with pytest.raises(rk.ScoringError, match="the reward of `echo` tasks failed"):
        run(models, tmp_path, settings_of(Deriving, lambda _: None), batch_size=4, max_steps=4)


def test_a_step_that_fails_is_taken_again_with_its_tasks(models, tmp_path):
    def monitor(sample):
        if is_broken and trained:
            raise rk.BudgetError("spent")
        return 0

    is_broken = True
    with pytest.raises(rk.BudgetError):
        run(models, tmp_path / "broken", Deriving, max_steps=3, monitor=monitor)
    is_broken = False
    outputs = [
        run(models, tmp_path / name, Deriving, max_steps=3, monitor=monitor).output for name in ("broken", "whole")
    ]
    assert tiny.read_jsonl(outputs[0] / "rollouts.jsonl") == tiny.read_jsonl(outputs[1] / "rollouts.jsonl")


def test_vllm_is_checked_on_unguided_responses_and_gives_guided_ones_no_weight(models, tmp_path):
    with engines.serving(engines.VllmRoutes(models.get())) as url:
        options = {"generator": "vllm-server", "base_url": url, "lora_rank": 2, "max_steps": 1}
        run(models, tmp_path, Everything, **options)
    [metrics] = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert metrics["engine_gap_max"] < 1e-4
    guided = [member for group in trained[0] for member in group.trajectories if member.is_guided]
    assert len(guided) == 6
    assert all(torch.equal(member.old_logprobs, member.sampler_logprobs) for member in guided)


def test_what_does_not_fit_is_counted_and_never_truncated(models, tmp_path):
    class Wordy(Recording):
        def hinted_prompts(self, prompt, random):
            return [HINT * 30, HINT]

    run(models, tmp_path, Wordy, max_length=48, max_steps=1)
    assert tiny.read_jsonl(tmp_path / "metrics.jsonl")[0]["too_long"] == 2
    assert [member.guided_prompt for member in trained[0][0].trajectories] == [None, None, HINT]


def test_a_hint_that_the_template_would_drop_is_an_error(models, tmp_path):
    class InSystem(Recording):
        def hinted_prompts(self, prompt, random):
            return [[{"role": "system", "content": HINT}, {"role": "user", "content": prompt.row.prompt}]]

    template = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(rk.InputError, match="leaves out the added text"):
        run(models, tmp_path, InSystem, model=models.get(template=template))


def test_the_plan_bounds_judge_calls_and_memory(models, tmp_path):
    judge = {"type": "judge", "model": "judge", "base_url": "http://127.0.0.1:1/v1", "criteria": ["a", "b"]}
    options = {"reward": judge, "dry_run": True}
    plain = run(models, tmp_path, Recording, **options).summary
    guided = run(models, tmp_path, settings_of(Everything, None), **options).summary
    # Steps x prompts x responses x criteria; then as many retries, and three tasks in a step.
    assert plain["calls"] == 2 * 2 * 3 * 2
    assert guided["calls"] == 2 * plain["calls"] + 2 * 3 * 3 * 2
    # Any of 15 responses may have a prompt of its own that fills the context of 256. A token has 256 bytes of cache.
    assert guided["memory"]["sampling"]["rollout cache"] == 15 * 256 * 256
    assert guided["memory"]["micro_batch_tokens"] > 256 > plain["memory"]["micro_batch_tokens"]


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (Replacing, {"max_staleness": 1}, "max_staleness"),
        (Deriving, {"drop_equal_groups": True, "max_refills": 1}, "max_refills"),
        (Hinting, {"top_p": 0.9}, "top_p"),
        (Retrying, {"top_k": 5}, "top_k"),
        (Hinting, {"environment": "tiny:vowels"}, "environment"),
        (Hinting, {"group_size": 2}, "without a hint"),
        (Replacing, {"monitor": "length"}, "--eval-data"),
    ],
)
def test_what_would_go_wrong_is_refused(models, tmp_path, algorithm, changes, message):
    with pytest.raises(rk.InputError, match=message):
        run(models, tmp_path, algorithm, **changes)

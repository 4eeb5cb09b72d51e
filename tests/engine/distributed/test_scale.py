"""With more processes than groups, all have work, none receives another's tokens, and the result is that of one."""

import json

import launchers
import pytest
import tiny

import rewardkit as rk

pytestmark = pytest.mark.slow
PROCESSES = 3
UNRELIABLE = {"reward": "rollout_rewards:flaky", "max_failure_rate": 0.9, "doubt_weight": 1, "cut_off_penalty": 0.5}
MIXED_ROWS = [row if n % 2 else {"prompt": row["prompt"]} for n, row in enumerate(tiny.pairs(6))]
CASES = {
    "grpo": {"algorithm": "grpo", "advantage": "batch-std", "entropy_share": 0.6, "rank_filter": "best-random"},
    "dapo": {"algorithm": "dapo", **UNRELIABLE, "monitor": "tiny:vowels", "eval_data": None, "eval_every": None},
    "comparator": {"algorithm": "rloo", "reward": "rollout_rewards:Longer", "monitor": "tiny:vowels"},
    "ppo-steps": {"algorithm": "ppo", "reward": "rollout_rewards:by_step", "critic": "policy", "minibatches": 1},
    "nash-md": {"algorithm": "nash-md", **UNRELIABLE},
    "crpg": {"algorithm": "cgpo", "constraint": "rollout_rewards:even", "data": MIXED_ROWS},
    "crraft": {"algorithm": "cgpo", "constraint": "rollout_rewards:even", "optimizer": "crraft", "group_size": 1},
    "spin": {"algorithm": "spin", "reward": None},
}


def settings(models, output, **changes):
    """Two groups in a step, for three processes. A large epsilon lets a wrongly scaled gradient show."""
    usual = {"model": models.get(), "data": tiny.pairs(6), "eval_data": tiny.pairs(2, seed=1), "reward": "tiny:vowels"}
    usual |= {"batch_size": 2, "group_size": 4, "max_new_tokens": 4, "max_steps": 3, "eval_every": 3}
    return usual | {"learning_rate": 0.02, "adam_epsilon": 0.1, "report_samples": 1, "output": output} | changes


def torchrun(processes):
    return [f"--nproc-per-node={processes}" if "nproc" in part else part for part in launchers.torchrun()]


@pytest.fixture(scope="module")
def launched(models, tmp_path_factory):
    """Under FSDP, where a process that lacks work must still join every pass. The last order ends in an error."""
    folder = tmp_path_factory.mktemp("three")
    cases = CASES | {"one-prompt": {"algorithm": "grpo", "reward": "rollout_rewards:scorers_rank", "batch_size": 1}}
    cases["broken"] = {"algorithm": "grpo", "advantage": "rollout_rewards:fails_on_one_process"}
    orders = [
        {"call": "align", **settings(models, folder / name, strategy="fsdp", **case)} for name, case in cases.items()
    ]
    _, errors = launchers.carry_out(torchrun(PROCESSES), folder, orders, status=1)
    return folder, errors


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_that_of_one_process(launched, models, tmp_path, name):
    folder, errors = launched
    assert (folder / name / "model.safetensors").exists(), errors[-3000:]
    alone = rk.align(**settings(models, tmp_path, **CASES[name]))
    launchers.assert_same_logs(folder / name, alone.output, 1e-4)
    assert tiny.largest_difference(folder / name, alone.output) < 1e-5
    assert tiny.largest_difference(alone.output, models.get()) > 1e-4
    assert not list((folder / name).glob("*.partial"))


def test_every_process_scores_a_part_of_one_group(launched):
    lines = tiny.read_jsonl(launched[0] / "one-prompt" / "rollouts.jsonl")
    assert {line["parts"]["rank"] for line in lines if line["step"] == 1} == set(range(PROCESSES))


def test_an_error_in_one_processs_advantage_is_raised_on_the_main_one_too(launched):
    assert "[rank0]: rewardkit.core.errors.InputError: the advantage fails_on_one_process raised" in launched[1]


def test_what_all_processes_share_does_not_grow_with_the_responses_length(models, tmp_path):
    script = launchers.ROOT / "benchmarks" / "traffic.py"
    launchers.finish(launchers.start([*torchrun(2), script, models.get(), tmp_path, "--tokens", 4, 64, "--steps=1"]))
    short, long = json.loads((tmp_path / "traffic.json").read_text()).values()
    for few, many in zip(short, long, strict=True):
        assert many["tokens"] > 10 * few["tokens"]
        assert many["shared"] == pytest.approx(few["shared"], rel=0.02)
        assert many["sent to it"] < 4 * many["tokens"]

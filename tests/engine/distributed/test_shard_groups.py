"""FSDP that shards within groups of processes, and replicates between them (HSDP)."""

import shutil

import jobs
import launchers
import pytest
import tiny
from accelerate.commands import launch as accelerate_launch
from accelerate.utils.launch import prepare_multi_gpu_env

import rewardkit as rk
from rewardkit.engine.distributed.launch import with_launchers_choices
from rewardkit.engine.settings import RunSettings

pytestmark = pytest.mark.slow

IN_PAIRS = {"shard_group_size": 2}
#: The sharding of each resumed copy of one checkpoint.
RESUMED = {
    "pairs": IN_PAIRS,
    "singles": {"shard_group_size": 1},
    "fsdp": {"strategy": "fsdp"},
    "ddp": {"strategy": "ddp"},
}
FOUR = {"WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
FSDP = {"ACCELERATE_USE_FSDP": "true"}
TWO_BY_TWO = {"PARALLELISM_CONFIG_DP_SHARD_SIZE": "2", "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"}


def orders(models):
    """The third step has a single row, so that a whole group has no work."""
    frozen = {"reward": models.classifier(), "offload_frozen": True}
    cases = {"reward": {}, "dpo-lora": {}, "ppo": {**frozen, "offload_optimizer": True}}
    return {job: {"job": job, "model": models.get(), "max_steps": 3, **settings} for job, settings in cases.items()}


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return {job: jobs.run(**order, output=folder / job).output for job, order in orders(models).items()}


@pytest.fixture(scope="module")
def four(models, tmp_path_factory):
    """One launch runs each job, and resumes in several ways a run that one process, or two groups, began."""
    folder = tmp_path_factory.mktemp("four")
    reward = orders(models)["reward"]
    with pytest.raises(rk.StoppedError):
        jobs.run(**reward, output=folder / "begun", callbacks=[jobs.sigterm_after(1)])
    # Micro-batches so small that the processes make different numbers of passes.
    work = [
        order | IN_PAIRS | {"output": folder / job, "micro_batch_tokens": 40} for job, order in orders(models).items()
    ]
    for name, sharding in RESUMED.items():
        shutil.copytree(folder / "begun", folder / name)
        work += [reward | IN_PAIRS | {"output": folder / name, "stop_after": 2}]
        work += [reward | sharding | {"output": folder / name}]
    work.append(reward | {"output": folder / "from-singles", "shard_group_size": 1})
    launchers.carry_out(launchers.torchrun(4), folder, work)
    return folder


@pytest.mark.parametrize("job", ["reward", "dpo-lora", "ppo"])
def test_two_groups_of_two_end_with_the_weights_of_one_process(alone, four, job):
    assert launchers.strategy_of(four / job) == "FSDP2 over 4 processes, sharded in groups of 2"
    assert tiny.largest_difference(alone[job], four / job) < 1e-6
    launchers.assert_same_logs(alone[job], four / job, 1e-4)


def test_the_comparison_has_clipping(alone):
    for job in ("reward", "ppo"):
        assert max(line["grad_norm"] for line in tiny.read_jsonl(alone[job] / "metrics.jsonl")) > 0.5


@pytest.mark.parametrize("name", [*RESUMED, "from-singles"])
def test_a_run_resumes_with_other_groups_or_another_strategy(alone, four, name):
    assert tiny.largest_difference(alone["reward"], four / name) < 1e-6
    launchers.assert_same_logs(alone["reward"], four / name, 1e-4)


def launched_with(monkeypatch, environment, **settings):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    given = RunSettings.parse({"model": "m", "data": "d", "output": "o", **settings}, "a run")
    settings = with_launchers_choices(given)
    return settings.strategy, settings.shard_group_size


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"}, 2),
        ({"FSDP_RESHARD_AFTER_FORWARD": "hybrid_shard_zero2"}, 2),
        ({"FSDP_SHARDING_STRATEGY": "FULL_SHARD", "FSDP_RESHARD_AFTER_FORWARD": "true"}, None),
    ],
)
def test_accelerates_hybrid_sharding_is_a_group_for_each_node(monkeypatch, environment, expected):
    assert launched_with(monkeypatch, FOUR | FSDP | environment) == ("fsdp", expected)


def test_the_shipped_accelerate_config_asks_for_groups_of_eight(monkeypatch):
    flags = [f"--config_file={launchers.ROOT}/launch/hsdp.yaml", "--machine_rank=1", "--main_process_ip=127.0.0.1"]
    arguments = accelerate_launch.launch_command_parser().parse_args([*flags, "script.py"])
    environment = prepare_multi_gpu_env(accelerate_launch._validate_launch_command(arguments)[0])
    assert launched_with(monkeypatch, environment | FOUR | {"WORLD_SIZE": "16"}) == ("fsdp", 8)


@pytest.mark.parametrize(
    ("environment", "settings", "message"),
    [
        ({}, IN_PAIRS, "only one process"),
        (FOUR, {"shard_group_size": 3}, "does not divide the 4 processes"),
        (FOUR, {"shard_group_size": 8}, "does not divide the 4 processes"),
        (FOUR, IN_PAIRS | {"strategy": "zero3"}, "no effect with strategy zero3"),
        (FOUR | {"ACCELERATE_USE_DEEPSPEED": "true"}, IN_PAIRS, "need FSDP, but the strategy is zero2"),
        (FOUR | FSDP | TWO_BY_TWO, {"shard_group_size": 4}, "the launcher's config says 2"),
        (FOUR | FSDP | TWO_BY_TWO | {"WORLD_SIZE": "8"}, {}, "2 replicas of 2 shards, but it started 8"),
        (FOUR | FSDP | {"PARALLELISM_CONFIG_TP_SIZE": "2"}, {}, "TP_SIZE=2, which is not supported"),
    ],
)
def test_groups_that_cannot_be_made_are_refused(monkeypatch, environment, settings, message):
    with pytest.raises(rk.InputError, match=message):
        launched_with(monkeypatch, environment, **settings)

"""Faults that only a second device or many processes would show, caught without a GPU. See `device_runs.py`."""

import json
import math
import sys

import launchers
import pytest
from device_cases import CHECKS, MOST_SYNCS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    launchers.finish(launchers.start([sys.executable, launchers.ROOT / "tests/support/device_runs.py", folder]))
    results = json.loads((folder / "results.json").read_text())

    def value(check, case):
        result = results[f"{check}/{case}"]
        assert "error" not in result, result["error"]
        return result["value"]

    return value


@pytest.mark.parametrize("job", CHECKS["train"])
def test_a_run_on_the_device_ends_with_the_cpus_weights(result_of, job):
    assert result_of("train", job) < 1e-5


@pytest.mark.parametrize("job", CHECKS["score"])
def test_a_reward_scores_on_the_device_as_on_the_cpu(result_of, job):
    assert result_of("score", job) < 1e-4


@pytest.mark.parametrize("job", MOST_SYNCS)
def test_a_step_waits_for_the_device_a_few_times_however_many_rows_it_has(result_of, job):
    few_rows, many_rows = result_of("syncs_in_a_step", job)
    print(f"{job}: {many_rows} syncs")
    assert 0 < many_rows <= few_rows <= MOST_SYNCS[job]


@pytest.mark.parametrize("family", CHECKS["syncs_for_a_token"])
def test_sampling_waits_for_the_device_once_for_each_token(result_of, family):
    assert result_of("syncs_for_a_token", family) == 1


@pytest.mark.parametrize("rank", CHECKS["on_many_ranks"])
def test_one_of_64_processes_holds_only_its_rows_of_each_weight_and_gradient(result_of, rank):
    weights = result_of("on_many_ranks", rank)
    assert len(weights) == 21
    for rows, *held in weights.values():
        shard_rows = math.ceil(rows / 64)
        assert held == [len(range(rows)[rank * shard_rows : (rank + 1) * shard_rows])] * 2


def test_an_offloaded_shard_goes_to_the_device_before_it_is_gathered(result_of):
    assert result_of("gather_an_offloaded_shard", "fsdp") == ["second"]

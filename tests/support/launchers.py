"""Real processes, on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import jobs
import pytest
import tiny
import yaml

ROOT = Path(__file__).parents[2]
START_UP = Path(__file__).parent / "start_up"
#: Workers have nearby process ids, and so get ports that are far apart.
PORTS = (20_000 + (997 * os.getpid() + n) % 12_000 for n in count())
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
}


def free_port():
    """Below the ports that the system hands out, one of which another test could get before this one is used."""
    for port in islice(PORTS, 1000):
        with socket.socket() as free, suppress(OSError):
            free.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def torchrun(processes=2):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *meeting]


def accelerate(strategy):
    """With the config that we ship."""
    meeting = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    config = [f"--config_file={ROOT}/launch/{strategy}.yaml", "--num_processes=2"]
    return [sys.executable, "-m", "accelerate.commands.launch", *config, *meeting]


def start(command, gpu=False, log=subprocess.PIPE, **environment):
    environment = os.environ | ENVIRONMENT | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}) | environment
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(START_UP)]))
    process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log, text=True)
    if sys.platform == "linux":
        # With more processes than cores, gloo's thread would preempt the holder of a lock, and then spin on that lock.
        with suppress(OSError):
            os.sched_setscheduler(process.pid, os.SCHED_BATCH, os.sched_param(0))
    return process


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.terminate()
    # A process that a signal killed leaves no traceback, so the launcher's last words are shown too.
    faults = re.findall(r"^(?:\[rank\d+\]: |error|terminate).*", err or "", re.MULTILINE)
    assert process.returncode == status, "\n".join([*faults, (err or "")[-1500:]])
    return out, err


def carry_out(launcher, folder, orders, status=0, **options):
    """Each order is the arguments of `jobs.run`."""
    (folder / "orders.json").write_text(json.dumps(orders, default=str))
    return finish(start([*launcher, jobs.__file__, folder / "orders.json"], **options), status)


def strategy_of(folder):
    return yaml.safe_load((folder / "run.yaml").read_text())["strategy"]


def assert_same_logs(first, second, tolerance):
    for name in ("metrics.jsonl", "evaluations.jsonl", "rollouts.jsonl"):
        ours, theirs = (tiny.read_jsonl(run / name) if (run / name).exists() else [] for run in (first, second))
        for line, other in zip(ours, theirs, strict=True):
            assert line.keys() == other.keys()
            for key in line.keys() - {"seconds"}:
                is_equal = line[key] == other[key]
                assert is_equal or line[key] == pytest.approx(other[key], abs=tolerance, rel=tolerance), (name, key)

import gc
import importlib
import os
import random
import sys
from contextlib import ExitStack
from pathlib import Path

import hypothesis
import judge_server
import numpy as np
import pytest
import tiny
import torch

from rewardkit.reports import monitor_plots, plots

DATA_VARIABLE = "REWARDKIT_TEST_DATA"
SLOW_FILES = {
    f"test_{name}"
    for name in ("closed_form_optimum", "devices", "gpu_rehearsal", "notebook", "sharding", "scale", "vllm")
}
DRAWN = {(plots, "training_curves"): plots.training_curves, (monitor_plots, "plots"): monitor_plots.plots}

# The same cases on every run. `--hypothesis-profile long` draws many more, and new ones each time.
hypothesis.settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), max_examples=3000, derandomize=False, print_blob=True
)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    tiny.economise()


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


def seed_globally():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def fresh_module():
    """What earlier files left is kept from the collector. Going through it all can outlast a test's time limit."""
    gc.collect()
    gc.freeze()
    seed_globally()


@pytest.fixture(autouse=True)
def seeded():
    """Or a test's draws would depend on which tests its worker ran before."""
    seed_globally()


@pytest.fixture
def whole_batches(monkeypatch):
    """A turn waits for those of all other episodes, however busy the machine is."""
    monkeypatch.setattr("rewardkit.rollouts.episodes.batching.PATIENCE_SECONDS", 60)


@pytest.fixture
def curves(monkeypatch):
    for (module, name), real in DRAWN.items():
        monkeypatch.setattr(module, name, real)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tiny.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get(DATA_VARIABLE)
    if not folder:
        pytest.skip(f"set {DATA_VARIABLE} to a folder that holds data/ and workloads/ (see docs/development.md)")
    return Path(folder)


@pytest.fixture
def serve():
    """Starts stand-in judges."""
    with ExitStack() as servers:
        yield lambda answer: servers.enter_context(judge_server.running(answer))


@pytest.fixture
def stand_in_vllm(monkeypatch):
    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm" or name.endswith(".vllm.engine")]:
            del sys.modules[name]

    forget()
    monkeypatch.syspath_prepend(Path(__file__).parent / "support" / "stand_in")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    yield importlib.import_module("vllm")
    forget()

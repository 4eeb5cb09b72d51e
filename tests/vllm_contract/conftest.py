"""Lets vLLM's build for GPUs make its configs and its models on a CPU."""

import pytest
import torch

try:
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform
except ModuleNotFoundError as error:
    error.add_note("These tests need vLLM. `make test-vllm` installs it in an environment of its own, and runs them.")
    raise


def pytest_configure(config):
    # It would demand the CPU build's kernels, and change settings that a GPU keeps.
    CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
    vllm.platforms.current_platform = CpuPlatform()


@pytest.fixture(autouse=True)
def without_a_device(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    # Layers look these up as they are built.
    for kernel in ("silu_and_mul", "gelu_tanh_and_mul"):
        monkeypatch.setattr(torch.ops._C, kernel, None, raising=False)
    # vLLM inspects each model class in a new process, which is slow and would have no platform.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())

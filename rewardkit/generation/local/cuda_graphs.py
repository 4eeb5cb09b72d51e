"""Replaying a decoding step as one CUDA graph, where launching its kernels one by one would take most of its time."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from rewardkit.core.console import log
from rewardkit.core.errors import first_line, is_out_of_memory
from rewardkit.engine.models.policy import Policy

GRAPHING_DEVICES = ("cuda",)
#: Classes of model whose step could not be captured.
_UNCAPTURABLE: set[type] = set()


def can_replay(policy: Policy) -> bool:
    """Whether to use CUDA graphs. They gain nothing with offloaded weights, which are copied in at every step."""
    is_resident = all(weight.device.type == policy.device.type for weight in policy.parameters())
    if policy.device.type == "cuda" and policy.device.index != torch.cuda.current_device():
        return False  # torch captures a graph on the current GPU
    return policy.device.type in GRAPHING_DEVICES and is_resident and type(policy.model) not in _UNCAPTURABLE


def capture(forward: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """A function that replays `forward`, and the tensor in which each replay leaves its result."""
    # A failed capture leaves torch's allocator in disorder, so first find out whether `forward` waits for the device.
    previous_mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch says that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        forward()
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    try:
        # NCCL's watchdog makes calls of its own meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = forward()
    finally:
        torch.cuda.set_stream(stream)  # a failed capture leaves its own stream in place
    return graph.replay, output


class Replay:
    """Runs `step(tokens)`, captures it, and replays the graph on later calls.

    `step` must have fixed shapes, read only tensors that stay in place, and be safe to repeat.
    """

    def __init__(self, policy: Policy) -> None:
        self.model_class = type(policy.model)
        self._replay: Callable[[], None] | None = None

    def __call__(self, step: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        if self._replay:
            self._tokens.copy_(tokens)
            self._replay()
            return self._logits
        self._tokens: Tensor = tokens.clone()
        # This also compiles and casts whatever must not be done inside a capture.
        logits = step(self._tokens)
        if self.model_class not in _UNCAPTURABLE and (reason := self._capture(step, logits)):
            _UNCAPTURABLE.add(self.model_class)
            log.warning(f"sampling runs without CUDA graphs, which is slower, because {reason}")
        return logits

    def _capture(self, step: Callable[[Tensor], Tensor], expected: Tensor) -> str | None:
        """Capture `step` and check one replay. Returns why the graph cannot be used, or None if it can."""
        try:
            replay, self._logits = capture(lambda: step(self._tokens))
            replay()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"the model's step cannot be captured ({first_line(error)})"
        if not torch.allclose(self._logits, expected, rtol=0.02, atol=0.1, equal_nan=True):
            return "a replayed step gives other logits"
        self._replay = replay
        return None

"""Compiled kernels for a GPU. No graph is used before it has been compared with plain torch on its own inputs."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.console import log
from rewardkit.core.errors import first_line, is_out_of_memory

COMPILING_DEVICES = ("cuda",)
BACKEND = "inductor"
#: Each model, precision and kind of pass has a graph of its own. torch's limit is 8.
MOST_GRAPHS = 64
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class Kernel:
    """Calls `function`, compiled on a GPU if that matches plain torch. Its first argument is a tensor."""

    #: Set for passes whose graphs would never be used again.
    is_paused = False

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.name = name or function.__name__.strip("_").replace("_", " ")
        #: Why it is no longer compiled.
        self.objection: str | None = None

    def __call__(self, *arguments: Any, plain: Callable[[], Any] | None = None) -> Any:
        """`plain` gives the same result without a compiler. By default the function itself does."""
        plain = plain or partial(self.function, *arguments)
        if arguments[0].device.type not in COMPILING_DEVICES or self.objection or Kernel.is_paused:
            return plain()
        compiled = self._compiled
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return compiled(*arguments)
        except RuntimeError as error:
            if "fail_on_recompile" not in str(error):
                raise
        try:
            self.objection = self._try_new_graph(arguments, plain)
        except BaseException:
            self.reset()  # the graph is cached by now, and a second attempt would use it unchecked
            raise
        if self.objection:
            log.warning(f"{self.name} is not fused, which is slower, because {self.objection}")
            return plain()
        return compiled(*arguments)

    def reset(self) -> None:
        """Forget every graph and any objection, which may have been to one model alone."""
        torch._dynamo.eval_frame.remove_from_cache(self.function)
        self.objection = None

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self.function, fullgraph=True, backend=BACKEND)

    def _try_new_graph(self, arguments: Sequence[Any], plain: Callable[[], Any]) -> str | None:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        # Activation checkpointing counts the tensors that a layer saves, and must not see the trial's.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            try:
                # FlexAttention takes no symbolic soft cap.
                with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, specialize_float=True):
                    actual = _outputs_and_gradients(self._compiled(*arguments), tensors)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return f"its kernel failed ({first_line(error)})"
            expected = _outputs_and_gradients(plain(), tensors)
        is_bf16 = any(tensor.dtype == torch.bfloat16 for tensor in [*tensors, *expected["outputs"]])
        for name in expected:
            error_size = _relative_error(actual[name], expected[name])
            if not error_size <= TOLERANCES[torch.bfloat16 if is_bf16 else torch.float32]:
                return f"its kernel's {name} differ from plain torch's by {error_size:.1%}"
        return None


def _outputs_and_gradients(result: Tensor | tuple[Tensor, ...], inputs: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    outputs = list(result) if isinstance(result, tuple) else [result]
    results = {"outputs": [output.detach() for output in outputs]}
    if outputs[0].requires_grad:
        cotangent = torch.arange(outputs[0].numel(), device=outputs[0].device).cos().view(outputs[0].shape)
        variables = [tensor for tensor in inputs if tensor.requires_grad]
        results["gradients"] = list(torch.autograd.grad(outputs[0], variables, cotangent.to(outputs[0].dtype)))
    return results


def _relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest |actual - expected| / |expected| of any tensor. A divisor is at least 1% of the largest one."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    sizes = torch.stack([norm(tensor) for tensor in expected])
    errors = torch.stack([norm(value - reference) for value, reference in zip(actual, expected, strict=True)])
    return float((errors / sizes.clamp(min=sizes.max() / 100 + 1e-12)).max())

"""A reward model that is read by calling its own code."""

from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.loading.own_code import reporting_failure
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.models.sharded_module import stacks
from rewardkit.engine.tokens.packing import Example


class OwnCodeClassifier(Classifier):
    """`example` must be one that the code accepts: ArmoRM's, for one, looks for the start of the response."""

    def __init__(self, model: Any, precision: str, marks_response: bool, name: str, example: Example) -> None:
        super().__init__(model, precision, marks_response)
        self.name = name
        self.example = example
        trunk_forward = model.base_model.forward

        def in_precision(*args: Any, **kwargs: Any) -> Any:
            with self.autocast():
                return trunk_forward(*args, **kwargs)

        model.base_model.forward = in_precision

    @property
    def can_pad(self) -> bool:
        """Nothing declares how the code finds the end of a padded row."""
        return False

    def blocks(self) -> list[nn.Module]:
        """Not the layers of a head, which stay in fp32."""
        return [block for stack in stacks(self.model.base_model) for block in stack]

    def idle_pass(self) -> Tensor:
        return self([self.example])

    def stock_logits(self, **inputs: Tensor) -> Tensor:
        # Only the trunk runs in bf16. In a head, rewards that are close would round to a tie.
        with torch.autocast(self.device.type, enabled=False), reporting_failure(self.name), quiet_transformers():
            return _rewards_in(self.model(**inputs)).reshape(1, -1)


def _rewards_in(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    for field in ("score", "logits"):
        value = output.get(field) if isinstance(output, dict) else getattr(output, field, None)
        if value is not None:
            return value
    if isinstance(output, tuple):
        return output[0]
    raise TypeError("its output has neither `score` nor `logits`")

"""align alignment/aligndistil.py:AlignDistil --model START --teacher D --reverse-teacher R --data FILE --output DIR

AlignDistil (arXiv 2503.02832): RL on a token-level reward, written as distillation. There are two frozen teachers, both
trained from START: D by DPO, and R by DPO with chosen and rejected swapped. With f their logits at a position:

    a      = extrapolation * the sum over the vocabulary of |D - R| + 0.001
    target = softmax(f_D + a * (f_D - f_R))
    loss   = the mean over a response's tokens of beta / a * KL(policy || target)

The loss and its defaults are from the authors' code. The learning rate falls with the model's size, to their 1e-6 at
10B weights. This is their form on the policy's own samples; they also have one on fixed responses.
For R, add `--columns chosen=rejected,rejected=chosen` to the command that trained D.

Where the teachers differ much, the target goes to tokens that neither would write, and the loss does not show it. The
default extrapolation ruined our tiny model, and 3 did not. So give a --reward to watch.
"""

from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from rewardkit.extend import Distill, DistillSettings

#: Keeps the weight finite where the teachers agree.
FLOOR = 0.001


class Extrapolate(Distill):
    def token_losses(self, logprobs: Tensor, *teacher_logprobs: Tensor) -> Tensor:
        """Log-probs serve as logits, as a softmax ignores a constant."""
        forward, reverse = teacher_logprobs
        reach = self.settings.extrapolation * (forward.exp() - reverse.exp()).abs().sum(-1) + FLOOR
        target = (forward + reach[:, None] * (forward - reverse)).log_softmax(-1)
        return self.settings.beta / reach * super().token_losses(logprobs, target)


class AlignDistil(DistillSettings):
    """Distil from a DPO model that is pushed further from one trained on swapped labels."""

    algorithm_class: ClassVar[Any] = Extrapolate
    base_learning_rate: ClassVar[float] = 1e-5
    large_model_factor: ClassVar[float] = 1.0

    teacher: Any = Field(description="The model that DPO trained from --model.")
    reverse_teacher: Any = Field(description="The model that DPO trained from --model, on swapped labels.")
    extrapolation: float = Field(15.0, ge=0, description="How far the target goes beyond --teacher: the paper's k.")
    beta: float = Field(0.1, gt=0, description="The scale of the loss: DPO's beta.")

    @property
    def teachers(self) -> list[Any]:
        return [self.teacher, self.reverse_teacher]

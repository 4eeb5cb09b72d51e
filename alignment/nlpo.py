"""align alignment/nlpo.py:Nlpo --model MODEL --reward REWARD --data prompts.jsonl --output runs/nlpo

NLPO (arXiv 2210.01241): PPO among the tokens that a frozen copy of the policy finds likely.

    M = the copy's top-p tokens, at least its 100 likeliest, and the special tokens
    the policy samples from, and is trained on, the softmax of its own logits with all outside M at -infinity

The mask, its refresh every 5 steps, and the defaults for top-p, beta, epochs and batch are from the authors' code. The
rest is our PPO. The mask that was sampled under is stored for the update. The KL compares the policy and its reference
without the mask. The authors adapt beta; here that needs a --kl-target, which depends on the task.

Held-out responses are sampled under the mask too. The saved policy has none, so sample it with a top-p of its own.
vLLM, stale rollouts and episodes are refused, as two models are read at each token.
"""

from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator
from torch import Tensor

from rewardkit.extend import MaskModel, PpoSettings, with_default


class LaggingCopy(MaskModel):
    @property
    def model(self) -> Any:
        return self.settings.mask_model

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        if self.model is None and step > 1 and (step - 1) % self.settings.refresh_every == 0:
            self.copy_policy()

    def kept_tokens(self, logits: Tensor) -> Tensor:
        kept = super().kept_tokens(logits)
        kept.scatter_(1, logits.topk(min(self.settings.min_tokens, logits.shape[1])).indices, True)
        kept[:, self.special_ids] = True
        return kept

    @cached_property
    def special_ids(self) -> list[int]:
        renderer = self.policy_sampler.renderer
        return [*renderer.tokenizer.all_special_ids, *renderer.stop_ids]


class Nlpo(PpoSettings):
    """PPO among the top-p tokens of a copy of the policy that lags behind it."""

    learner_classes: ClassVar[dict[str, Any]] = {"mask": LaggingCopy}

    top_p: float = Field(0.9, gt=0, lt=1, description="The mask keeps this much of the copy's probability.")
    min_tokens: int = Field(100, ge=1, description="The mask keeps at least this many tokens.")
    refresh_every: int = Field(5, ge=1, description="Steps after which the copy takes the policy's weights.")
    mask_model: Any = Field(None, description="A frozen language model that makes the mask, in place of the copy.")
    beta: float = with_default(PpoSettings, "beta", 0.1)
    update_epochs: int = with_default(PpoSettings, "update_epochs", 5)
    batch_size: int = with_default(PpoSettings, "batch_size", 64)

    @model_validator(mode="after")
    def _only_a_copy_is_refreshed(self) -> Self:
        if self.mask_model is not None:
            self.refuse_unused(["refresh_every"], "with a `mask_model`")
        return self

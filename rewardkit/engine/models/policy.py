"""A language model as a `Network`: the log-probs, states or entropies of response tokens."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rewardkit.core.errors import InputError
from rewardkit.engine.kernels.logprobs import (
    DistributionReader,
    MaskReader,
    cast_once,
    logits_at_once,
    token_entropies,
    token_logprobs,
)
from rewardkit.engine.models.networks import ForwardMode, Network
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import before_each_token, trained_indices, vocabulary_masks
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask

Output = Literal["log-probs", "states", "both", "entropy", "unprojected"]


class Policy(Network):
    """A language model. `forward` gives the log-prob of every response token, response after response.

    Outside a loss mask, the values mean nothing: no logits are computed there, as a tool's result may be long.
    Under an example's vocabulary masks, log-probs are renormalised over the tokens that those keep.
    """

    def forward(
        self,
        examples: Sequence[Example],
        temperature: float = 1.0,
        give: Output | MaskReader | DistributionReader = "log-probs",
    ) -> Any:
        if give == "states":
            with self.autocast():
                return self.states(*before_each_token(examples))
        if give == "unprojected":
            return self._unprojected(examples)
        if isinstance(give, DistributionReader):
            return self._read(examples, temperature, give)
        if isinstance(give, MaskReader):
            return self._read(examples, temperature, give)[0]
        values, states = self._read(examples, temperature, token_entropies if give == "entropy" else token_logprobs)
        return (values, states) if give == "both" else values

    def loose_weights(self) -> list[nn.Parameter]:
        return list(self.model.get_output_embeddings().parameters())

    def _read(
        self, examples: Sequence[Example], temperature: float, measure: Callable[..., Tensor] = token_logprobs
    ) -> tuple[Tensor, Tensor]:
        """Log-probs, and the states that they came from (logits, in the stock mode)."""
        targets = torch.tensor(
            [id for example in examples for response in example.responses for id in response], device=self.device
        )
        rows_at_once = self.logit_rows_at_once
        mask = None
        if any(example.vocabulary_masks for example in examples):
            mask = VocabularyMask.concatenate([part for example in examples for part in vocabulary_masks(example)])
            rows_at_once = max(1, rows_at_once // 2)  # masking copies a chunk's logits, and their gradient
        trained = trained_indices(examples)
        head: Callable[[Tensor], Tensor]
        with self.autocast():
            if self.forward_mode is ForwardMode.STOCK:
                states = self.padded(*before_each_token(examples), lambda rows, **inputs: self.model(**inputs).logits)
                head = nn.Identity()
                if mask is None and not isinstance(measure, MaskReader | DistributionReader):
                    trained = []  # picking rows would copy the logits
            else:
                states = self.states(*before_each_token(examples))
                head = self._head_for_chunks() if len(trained or targets) > rows_at_once else self.logits
            if not trained:
                return measure(head, states, targets, temperature, rows_at_once, mask), states
            indices = targets.new_tensor(trained)
            values = measure(head, states[indices], targets[indices], temperature, rows_at_once, mask)
            return values.new_zeros(len(targets), *values.shape[1:]).index_copy(0, indices, values), states

    def _unprojected(self, examples: Sequence[Example]) -> tuple[Tensor, ...]:
        """The states before each token, then the head's weight and any bias. In the stock mode, the logits alone."""
        inputs = before_each_token(examples)
        with self.autocast():
            if self.forward_mode is ForwardMode.STOCK:
                return (self.padded(*inputs, lambda rows, **inputs: self.model(**inputs).logits),)
            states = self.states(*inputs)
        head = self.model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise InputError("whole distributions cannot be read under an adapter on the output layer. Leave it out.")
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        # Sharded weights are freed as this pass ends, and these are used until the backward pass has.
        return states, *(weight.detach().to(dtype, copy=self.is_sharded) for weight in head.parameters())

    @property
    def logit_rows_at_once(self) -> int:
        return max(1, logits_at_once(self.device.type) // self.text_config.vocab_size)

    def logits(self, states: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        return self.scaled_and_capped(head.forward(states) if self.is_sharded else head(states))

    def _head_for_chunks(self) -> Callable[[Tensor], Tensor]:
        head = self.model.get_output_embeddings()
        if self.precision == "fp32" or type(head) is not nn.Linear or head.weight.dtype != torch.float32:
            return self.logits
        product = cast_once(head)
        return lambda states: self.scaled_and_capped(product(states))

    def scaled_and_capped(self, logits: Tensor) -> Tensor:
        config = self.text_config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap

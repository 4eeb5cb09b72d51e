"""Sampling from a policy among the tokens that another model keeps."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Ids
from rewardkit.generation.generator import Completion, Request, Sampling
from rewardkit.generation.local.blend import Blend, Member
from rewardkit.generation.local.decoding import Decoder
from rewardkit.generation.local.generator import LocalGenerator

#: From logits (rows, vocabulary) to whether each token is kept.
Keep = Callable[[Tensor], Tensor]


class _Masked(Blend):
    def __init__(self, policy: Decoder, masker: Decoder, keep: Keep) -> None:
        self.keep = keep
        super().__init__([Member(1.0, decoder, nullcontext) for decoder in (policy, masker)])

    def combined(self) -> Tensor:
        logits, other = (member.decoder.logits for member in self.members)
        return logits.masked_fill(~self.keep(other[:, : logits.shape[1]].float()), -math.inf)


class MaskedGenerator(LocalGenerator):
    """`keep` reads the logits of `masker`. It takes the place of the policy's own top-k and top-p."""

    def __init__(self, policy: Policy, masker: Policy, stop_ids: Sequence[int], keep: Keep) -> None:
        super().__init__(policy, stop_ids)
        self.masker = LocalGenerator(masker, stop_ids)
        self.keep = keep

    @contextmanager
    def awake(self) -> Iterator[None]:
        with super().awake(), self.masker.awake():
            yield

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Masks are recorded only under a top-k or top-p, so it sets a top-k that keeps every token."""
        return super().generate(requests, replace(sampling, top_k=sys.maxsize, top_p=1.0))

    def start(self, prompts: Sequence[Ids]) -> Decoder:
        return _Masked(super().start(prompts), self.masker.start(prompts), self.keep)

"""Models that are read at the verdict positions of a solution.

`forward` gives a row for each verdict: the log-probs of "wrong" and of "right", and the mean log-prob of the tokens
of the rationale before it (0 where there is none).
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rewardkit.engine.kernels.logprobs import token_logprobs
from rewardkit.engine.models.networks import Classifier, ForwardMode, Network, Policy, sequences_of
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.reward_models.process.layout import Solution


def _as_solutions(examples: Sequence[Example]) -> list[Solution]:
    """The start-up check and idle passes bring plain examples, which are read at their ends."""
    return [
        example if isinstance(example, Solution) else Solution(example.prompt, [response], verdicts=[len(response) - 1])
        for example in examples
        for response in example.responses
    ]


def _response_states(network: Network, solutions: Sequence[Solution]) -> tuple[Tensor, list[int]]:
    """All response tokens' states (logits, in the stock forward mode), and the row at which each response starts."""
    sequences = sequences_of(solutions)
    selected = [slice(len(solution.prompt), solution.tokens) for solution in solutions]
    starts = list(accumulate((len(solution.responses[0]) for solution in solutions[:-1]), initial=0))
    with network.autocast():
        if network.forward_mode is ForwardMode.STOCK:
            return network.padded(sequences, selected, lambda rows, **inputs: network.model(**inputs).logits), starts
        return network.states(sequences, selected), starts


def _at_verdicts(states: Tensor, solutions: Sequence[Solution], starts: list[int]) -> Tensor:
    return states[[start + at for solution, start in zip(solutions, starts, strict=True) for at in solution.verdicts]]


class VerdictWriter(Policy):
    """A language model. `outputs` are the tokens of its two verdicts."""

    def __init__(self, model: Any, precision: str, outputs: tuple[int, int]) -> None:
        super().__init__(model, precision)
        self.outputs = list(outputs)

    def forward(self, examples: Sequence[Example]) -> Tensor:  # type: ignore[override]
        solutions = _as_solutions(examples)
        states, starts = _response_states(self, solutions)
        # Outside autocast: bf16 logits are so coarse that steps would tie.
        verdicts = self._head(_at_verdicts(states, solutions, starts)).float().log_softmax(-1)[:, self.outputs]
        return torch.cat([verdicts, self._rationales(states, solutions, starts)[:, None]], 1)

    def _head(self, states: Tensor) -> Tensor:
        if self.forward_mode is ForwardMode.STOCK:
            return states
        return self.logits(states.to(self.model.get_output_embeddings().weight.dtype))

    def _rationales(self, states: Tensor, solutions: Sequence[Solution], starts: list[int]) -> Tensor:
        positions: Ids = []
        targets: Ids = []
        verdict_indices: Ids = []
        verdicts = 0
        for solution, start in zip(solutions, starts, strict=True):
            for step, (position, ids) in solution.rationales.items():
                positions += range(start + position, start + position + len(ids))
                targets += ids
                verdict_indices += [verdicts + step] * len(ids)
            verdicts += len(solution.verdicts)
        sums = torch.zeros(verdicts, device=self.device)
        if not targets:
            return sums
        selected, verdict_index = torch.tensor([targets, verdict_indices], device=self.device)
        with self.autocast():
            logprobs = token_logprobs(self._head, states[positions], selected, 1.0, self.logit_rows_at_once)
        return sums.index_add(0, verdict_index, logprobs) / verdict_index.bincount(minlength=verdicts).clamp(min=1)


class VerdictClassifier(Classifier):
    """A token classifier with the labels wrong and right."""

    @property
    def can_pad(self) -> bool:
        return True

    def forward(self, examples: Sequence[Example]) -> Tensor:
        solutions = _as_solutions(examples)
        states, starts = _response_states(self, solutions)
        logits = _at_verdicts(states, solutions, starts)
        if self.forward_mode is not ForwardMode.STOCK:
            with self.autocast():
                logits = (self.model.score if hasattr(self.model, "score") else self.model.classifier)(logits)
        return torch.nn.functional.pad(logits.float().log_softmax(-1), (0, 1))

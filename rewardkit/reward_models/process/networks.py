"""Models that are read at the verdict positions of a solution.

`forward` gives a row for each verdict: the log-probs of "wrong" and of "right", and the mean log-prob of the tokens
of the rationale before it (0 where there is none).
With `features`, the hidden state that the head read replaces that mean.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rewardkit.engine.kernels.logprobs import token_logprobs
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.networks import ForwardMode, Network
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.engine.tokens.responses import sequences_of
from rewardkit.reward_models.heads import giving_features
from rewardkit.reward_models.process.layout import Solution


def _as_solutions(examples: Sequence[Example]) -> list[Solution]:
    """The start-up check and dummy passes give plain examples, which are read at their last token."""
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

    def forward(self, examples: Sequence[Example], features: bool = False) -> Tensor:  # type: ignore[override]
        solutions = _as_solutions(examples)
        if features and self.forward_mode is ForwardMode.STOCK:
            return self._stock_readings(solutions)
        states, starts = _response_states(self, solutions)
        # Outside autocast: bf16 logits are so coarse that steps would tie.
        verdicts = self._head(_at_verdicts(states, solutions, starts)).float().log_softmax(-1)[:, self.outputs]
        if features:
            return torch.cat([verdicts, _at_verdicts(states, solutions, starts).float()], 1)
        return torch.cat([verdicts, self._rationales(states, solutions, starts)[:, None]], 1)

    def _stock_readings(self, solutions: Sequence[Solution]) -> Tensor:
        """In one pass, as an idle process makes only one. The verdicts' log-probs are over those two tokens alone."""

        def run(rows: list[int], **inputs: Tensor) -> Tensor:
            result = self.model(**inputs, output_hidden_states=True)
            verdicts = result.logits[..., self.outputs].float().log_softmax(-1)
            return torch.cat([verdicts, result.hidden_states[-1].float()], -1)

        positions = [[len(solution.prompt) + at for at in solution.verdicts] for solution in solutions]
        with self.autocast():
            return self.padded(sequences_of(solutions), positions, run)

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

    def forward(self, examples: Sequence[Example], features: bool = False) -> Tensor:
        with giving_features(self.model) if features else nullcontext():
            logits = self._logits(_as_solutions(examples)).float()
        verdicts = logits[:, :2].log_softmax(-1)
        return torch.cat([verdicts, logits[:, 2:]], 1) if features else torch.nn.functional.pad(verdicts, (0, 1))

    def _logits(self, solutions: Sequence[Solution]) -> Tensor:
        states, starts = _response_states(self, solutions)
        at_verdicts = _at_verdicts(states, solutions, starts)
        if self.forward_mode is ForwardMode.STOCK:
            return at_verdicts
        with self.autocast():
            return (self.model.score if hasattr(self.model, "score") else self.model.classifier)(at_verdicts)

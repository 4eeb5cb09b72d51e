"""One backbone under two heads: its own, which writes, and one that scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.joining import regroup
from rewardkit.core.storage.files import digest
from rewardkit.engine.artifacts.model_folder import HEADS
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import before_each_token, by_response
from rewardkit.generation.generator import Generator, Request, Sampling
from rewardkit.reward_models.critique.rendering import Critique

HEAD = "score.weight"


class ScoreHead(nn.Module):
    """In fp32, and with no bias, like a stock classifier's."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, states: Tensor) -> Tensor:
        return states.float() @ self.weight[0].float()


class CritiqueNetwork(Policy):
    def __init__(self, model: Any, precision: str, head: Tensor | None = None) -> None:
        super().__init__(model, precision)
        width = model.get_output_embeddings().weight.shape[1]
        self.head = ScoreHead(torch.randn(1, width) * (width + 1) ** -0.5 if head is None else head)

    def forward(self, examples: Sequence[Example], features: bool = False) -> Tensor:  # type: ignore[override]
        """For each response, its reward and the mean negative log-likelihood of its trained tokens: (responses, 2).

        With `features`, those that the score head read take the place of the second.
        """
        ends = []
        masks = []
        for example in examples:
            for n, response in enumerate(example.responses):
                mask = example.loss_mask[n] if example.loss_mask else [True] * len(response)
                start = [*mask, True].index(True)
                # A dummy token is appended, with no loss, so that the state at the response's last token is computed.
                ends.append(Example(example.prompt + response[:start], [[*response[start:], 0]]))
                masks.append([*mask[start:], False])
        logprobs, states = self._read(ends, temperature=1.0)
        if self.forward_mode is ForwardMode.STOCK:  # which gave logits
            with self.autocast():
                states = self.states(*before_each_token(ends))
        last = torch.tensor(list(map(len, masks)), device=self.device).cumsum(0) - 1
        if features:
            return torch.cat([self.head(states[last])[:, None], states[last].float()], dim=1)
        counts = [max(1, sum(mask)) for mask in masks]
        token_weights = [is_trained / count for mask, count in zip(masks, counts, strict=True) for is_trained in mask]
        token_losses = -logprobs * logprobs.new_tensor(token_weights)
        losses = [response.sum() for response in by_response(token_losses, ends)]
        return torch.stack([self.head(states[last]), torch.stack(losses)], dim=1)

    def read(self, examples: Sequence[Example]) -> list[list[list[float]]]:
        """`forward`, with no gradient, for each example."""
        return self.infer(
            lambda batch: regroup(self(batch).tolist(), [example.responses for example in batch]), examples
        )

    def readings(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, its responses' rewards followed by their features, on the host."""

        def read(batch: list[Example]) -> list[Tensor]:
            rows = self(batch, features=True).cpu().split([len(example.responses) for example in batch])
            return [part.clone() for part in rows]

        return self.infer(read, examples)


def stored_head(source: ModelSource) -> Tensor:
    folder = Path(source.name)
    # A run's adapter has its head in the folder above. A checkpoint holds both.
    is_above = (folder / "adapter_config.json").exists() and not (folder / HEADS).exists()
    file = (folder.parent if is_above else folder) / HEADS
    try:
        return load_file(file)[HEAD]
    except (OSError, SafetensorError, KeyError) as error:
        raise InputError(f"cannot read the score head in {file} ({first_line(error)}). Copy the whole run.") from error


def generate_critiques(
    generator: Generator, examples: Sequence[Example], sampling: Sampling, count: int = 1, seed: int = 0
) -> list[list[Critique]]:
    """`count` for each response of each example, response after response. Each text's hash is in its seed."""
    texts = [example.prompt + response for example in examples for response in example.responses]
    completions = generator.generate([Request(ids, count, (seed, digest(ids))) for ids in texts], sampling)
    groups = regroup(completions, [example.responses for example in examples])
    return [[Critique.sampled(completion) for samples in group for completion in samples] for group in groups]

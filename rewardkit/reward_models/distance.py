"""How far a response lies from a reward model's training data, as an uncertainty.

The distance is Mahalanobis's, on the features that the model's head reads.
A few hundred responses cannot give a covariance of 4,096 features. So one half of them gives its main directions, and
the other half gives the variance along each, and one variance for all other directions. Measured on the first half,
those would be far too small, and every new response would look distant.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, first_line
from rewardkit.engine.tokens.packing import Example, HasExample
from rewardkit.preference.disk_dataset import DiskDataset

#: In the safetensors format. With that ending, vLLM would take it for weights.
FILE = "distance.tensors"
MAX_RESPONSES = 512
MIN_RESPONSES = 32
RESPONSES_PER_DIRECTION = 4
#: Added to each variance, as a fraction of their mean, so that rounding cannot pass for distance.
SHRINKAGE = 0.01


@dataclass(frozen=True)
class Distance:
    """A *reading* is one row for each response: the head's outputs, and then the features that it read."""

    mean: Tensor  # (width,)
    spread: Tensor  # (width,), by which features are standardised
    directions: Tensor  # (rank, width), orthonormal
    variances: Tensor  # (rank + 1,), scaled so that the median training response is at distance 1
    output_covariance: Tensor  # (outputs, outputs)

    @classmethod
    def fit(cls, readings: Tensor, outputs: int, prompts: Sequence[Hashable]) -> Self | None:
        """None if the responses are too few, or all alike."""
        if len(readings) < MIN_RESPONSES or not readings.isfinite().all():
            return None
        rewards, features = readings.double().tensor_split([outputs], dim=1)
        is_first = _first_half(prompts)
        first = features[is_first]
        second = features[~is_first]
        if not first.std(0).any():
            return None
        mean = first.mean(0)
        spread = first.std(0) + 0.1 * first.std(0).median() + 1e-3 * first.std(0).mean()
        rank = min(min(len(first), len(second)) // RESPONSES_PER_DIRECTION, features.shape[1] // 2)
        directions = torch.linalg.svd((first - mean) / spread, full_matrices=False).Vh[:rank]
        unscaled = cls(mean, spread, directions, torch.ones(rank + 1), rewards.T.cov().reshape(outputs, outputs))
        squares = unscaled._squares(second)
        counts = torch.tensor([1] * rank + [features.shape[1] - rank])
        variances = squares.mean(0) / counts + SHRINKAGE * squares.mean(0).sum() / features.shape[1]
        median = (squares / variances).sum(1).median()
        return replace(unscaled, variances=variances * median) if median > 0 else None

    @classmethod
    def stored(cls, folder: str | Path, manifest: Mapping[str, object]) -> Self | None:
        """That of a trained model, if its manifest says that it has one."""
        if not manifest.get("distance"):
            return None
        folder = Path(folder)
        file = (folder.parent if folder.name == "adapter" and not (folder / FILE).exists() else folder) / FILE
        if not file.exists():
            log.warning(f"{file} is missing, so scores get no `std`, and no penalty for it. Copy the whole run")
            return None
        try:
            return cls(**{name: tensor.double() for name, tensor in load_file(file).items()})
        except (OSError, SafetensorError, TypeError) as error:
            raise InputError(f"cannot read {file} ({first_line(error)}). Copy it again, or remove it.") from error

    def to_store(self) -> dict[str, Tensor]:
        """For `Outcome.heads`."""
        return {f"{FILE}/{name}": tensor for name, tensor in vars(self).items()}

    def __call__(self, features: Tensor) -> Tensor:
        """The distance of each row of `features`."""
        if features.shape[1] != len(self.mean):
            raise InputError(f"{FILE} is that of another model. Copy the right one, or remove it.")
        return (self._squares(features.cpu().double()) / self.variances).sum(1).sqrt()

    def stds(self, readings: Tensor, weights: Sequence[float] | Tensor = (1.0,)) -> list[float]:
        """max(0, distance - 1) standard deviations of the training rewards, where a reward is `weights` @ outputs.

        It is 0 up to the median distance, so that a penalty does not drive a policy towards the average response.
        `weights` may have a row for each reading.
        """
        excess = (self(readings[:, len(self.output_covariance) :]) - 1).clamp(min=0)
        output_weights = torch.as_tensor(weights, dtype=torch.float64)
        variance = (output_weights @ self.output_covariance * output_weights).sum(-1)
        return (excess * variance.clamp(min=0).sqrt()).tolist()

    def _squares(self, features: Tensor) -> Tensor:
        """The squared length along each direction, and in all others together: (rows, rank + 1)."""
        standardised = (features - self.mean) / self.spread
        along = standardised @ self.directions.T
        rest = standardised - along @ self.directions
        return torch.cat([along.square(), rest.square().sum(1, keepdim=True)], 1)


def _first_half(prompts: Sequence[Hashable]) -> Tensor:
    """Responses to one prompt are alike, so they stay together, unless a few prompts have nearly all of them."""
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
    is_first = torch.tensor([numbers[prompt] % 2 == 0 for prompt in prompts])
    is_balanced = len(numbers) >= MIN_RESPONSES // 4 and 0.25 <= is_first.double().mean() <= 0.75
    return is_first if is_balanced else torch.arange(len(prompts)) % 2 == 0


def random_indices(count: int, limit: int) -> list[int]:
    """Drawn at random. Rows often take turns in a fixed order, which every nth row would not show."""
    return np.random.default_rng(0).permutation(count)[:limit].tolist()


def distinct_responses(samples: DiskDataset[Any] | Sequence[HasExample]) -> list[Example]:
    """Up to `MAX_RESPONSES` of the samples' responses, each as an example of its own."""
    found: dict[Hashable, Example] = {}
    for index in random_indices(len(samples), MAX_RESPONSES):
        example = samples[index].example
        for response in example.responses:
            found[tuple(example.prompt), tuple(response)] = Example(example.prompt, [response])
        if len(found) >= MAX_RESPONSES:
            break
    return list(found.values())[:MAX_RESPONSES]

"""The reward heads and the router: all of a mixture that is not its backbone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from rewardkit.core.errors import InputError, first_line
from rewardkit.engine.artifacts.model_folder import HEADS
from rewardkit.engine.models.loading.source import ModelSource, seeded
from rewardkit.engine.models.sharded_module import ShardedModule, trained_weights
from rewardkit.reward_models.mixture.backbone import Text

T = TypeVar("T")
HIDDEN_UNITS = 128
#: Features are standardised and brought to about this length, so that one learning rate suits every backbone.
FEATURE_LENGTH = 8.0
#: Scales the bias that a user or context adds to the router's logits, which Adam would otherwise move too slowly.
BIAS_GAIN = 50.0
ROUTER = ("hidden", "hidden_bias", "gates", "gate_bias", "context_leanings")
WEIGHTS = ("rewards", "reward_bias", *ROUTER, "leanings")
Features = Callable[[list[Text]], Tensor]


@dataclass(frozen=True)
class Inputs:
    """The texts of one response or pair, and those that the router reads."""

    responses: tuple[Text, ...]
    prompt: Text
    context: Text | None = None
    user: int = 0  # counted from 1; 0 is nobody in particular

    @property
    def texts(self) -> tuple[Text, ...]:
        return (*self.responses, self.prompt, self.context or self.prompt)


class Heads(ShardedModule):
    """In fp32. Its weights are its own, not those of sub-modules, as ZeRO may hold them in bf16."""

    def __init__(self, tensors: Mapping[str, Tensor], blend: Tensor | None = None) -> None:
        super().__init__()
        #: While they are trained, the heads' weights are `blend @ rewards`.
        self.blend = torch.eye(len(tensors["rewards"])) if blend is None else blend
        #: As they were at the start. Beside the weights, each kind of text has its `units`: a mean and a std.
        self.tensors = dict(tensors)
        for name in WEIGHTS:
            self.register_parameter(name, nn.Parameter(tensors[name].clone()))

    def forward(
        self, responses: Tensor, prompts: Tensor, contexts: Tensor, has_context: Tensor, users: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Rewards, (responses, heads); and the logs of the router's weights, (prompts, heads)."""
        weights = {name: getattr(self, name).float() for name in WEIGHTS}
        width = responses.shape[1]
        length = FEATURE_LENGTH / width**0.5
        matrix = self.blend.to(responses.device) @ weights["rewards"]
        rewards = linear(length * self._z_scores(responses, "reply"), matrix, weights["reward_bias"])
        hidden = linear(length * self._z_scores(prompts, "prompt"), weights["hidden"], weights["hidden_bias"]).relu()
        by_context = linear(self._z_scores(contexts, "context") / width, weights["context_leanings"])
        biases = by_context * has_context[:, None] + weights["leanings"][users] * (users > 0)[:, None]
        return rewards, (linear(hidden, weights["gates"], weights["gate_bias"]) + BIAS_GAIN * biases).log_softmax(-1)

    def read(self, features: Features, inputs: Sequence[Inputs]) -> tuple[Tensor, Tensor]:
        """Rewards, (inputs, 2, heads), with zeros for a second response that is not there; and log-weights.

        Equal texts are read once, so that rounding cannot break their tie.
        """
        responses = _indices(text for item in inputs for text in item.responses)
        requests = _indices(replace(item, responses=()) for item in inputs)
        texts = _indices([*responses, *(text for item in requests for text in item.texts)])
        vectors = features(list(texts)).to(self.device)
        routing = [
            (texts[item.prompt], texts[item.context or item.prompt], bool(item.context), item.user) for item in requests
        ]
        prompts, contexts, has_context, users = torch.tensor(routing, device=self.device).T
        rewards, log_weights = self(vectors[: len(responses)], vectors[prompts], vectors[contexts], has_context, users)
        sides = torch.tensor([[*(responses[text] for text in item.responses), len(responses)][:2] for item in inputs])
        routes = [requests[replace(item, responses=())] for item in inputs]
        return pad(rewards, (0, 0, 0, 1))[sides], log_weights[routes]

    def readings(self, features: Features, inputs: Sequence[Inputs]) -> tuple[Tensor, Tensor]:
        """For inputs of one response each: its rewards and then its features, on the host; and log-weights."""
        texts = _indices(text for item in inputs for text in item.texts)
        vectors = features(list(texts))
        rewards, log_weights = self.read(lambda wanted: vectors[[texts[text] for text in wanted]], inputs)
        responses = vectors[[texts[item.responses[0]] for item in inputs]]
        return torch.cat([rewards[:, 0].cpu(), responses.cpu()], 1), log_weights

    def measure(self, features: Features, inputs: Sequence[Inputs]) -> None:
        """Measure each feature's mean and std, where not yet known. A floor keeps a tiny std from swamping the rest."""
        kinds = {
            "reply": [text for item in inputs for text in item.responses],
            "prompt": [item.prompt for item in inputs],
            "context": [item.context for item in inputs if item.context],
        }
        for kind, texts in kinds.items():
            if texts and f"{kind}_units" not in self.tensors:
                vectors = features(list(_indices(texts)))
                std = vectors.std(0, correction=0)
                std += 0.1 * std.mean()
                floor = torch.tensor(1e-6) if kind == "reply" else self.tensors["reply_units"][1] / 4
                self.tensors[f"{kind}_units"] = torch.stack([vectors.mean(0), std.maximum(floor)])

    def to_store(self, full_tensor: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Every process must call it."""
        tensors = self.tensors | {name: full_tensor(weight).cpu() for name, weight in trained_weights(self).items()}
        return tensors | {"rewards": self.blend @ tensors["rewards"]}

    @property
    def device(self) -> torch.device:
        return self.get_parameter("rewards").device

    def idle_pass(self) -> Tensor:
        blank = self.tensors["reply_units"][:1].to(self.device)
        nobody = torch.zeros(1, dtype=torch.long, device=self.device)
        return torch.cat(self(blank, blank, blank, nobody, nobody))

    def _z_scores(self, features: Tensor, kind: str) -> Tensor:
        mean, std = self.tensors.get(f"{kind}_units", self.tensors["prompt_units"]).to(features.device)
        return (features - mean) / std


def _indices(items: Iterable[T]) -> dict[T, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items))}


def new_tensors(width: int, heads: int, seed: int) -> dict[str, Tensor]:
    """The router starts with equal weights. The heads start small, but must differ, or they would never diverge."""
    with seeded(seed):
        rewards = torch.randn(heads, width)
        hidden = torch.randn(HIDDEN_UNITS, width)
    sizes = {"reward_bias": [heads], "hidden_bias": [HIDDEN_UNITS], "gates": [heads, HIDDEN_UNITS]}
    sizes |= {"gate_bias": [heads], "context_leanings": [heads, width], "leanings": [1, heads]}
    random = {"rewards": rewards * 0.1 / FEATURE_LENGTH, "hidden": hidden / FEATURE_LENGTH}
    return random | {name: torch.zeros(size) for name, size in sizes.items()}


def slowing_consensus(named: int, free: int, rate: float) -> Tensor:
    """A `blend` that scales the mean of the free heads by `rate`, and leaves their differences alone.

    The model and its loss are the same, but the heads can diverge before what they share has fitted the data.
    """
    return torch.block_diag(torch.eye(named), torch.eye(free) - ((1 - rate) / free if free > 1 else 0))


def stored_tensors(source: ModelSource) -> dict[str, Tensor]:
    if source.manifest.get("kind") != "mixture":
        raise InputError(
            f"{source.name or 'the model'} is not a mixture. Give the folder of a run of train-rm --kind mixture."
        )
    file = Path(source.name, HEADS)
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {file} ({first_line(error)}). Copy the run's whole folder.") from error

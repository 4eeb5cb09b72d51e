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
from rewardkit.engine.artifacts.run_folder import HEADS
from rewardkit.engine.models.sharded_module import ShardedModule, trained_weights
from rewardkit.engine.models.source import ModelSource, seeded
from rewardkit.reward_models.mixture.backbone import Text

T = TypeVar("T")
HIDDEN_UNITS = 128
#: Features are standardised and brought to about this length, so that one learning rate suits every backbone.
FEATURE_LENGTH = 8.0
#: A user's or context's leaning is added to the router's logits. At Adam's pace it could not outweigh them in time.
LEANING_GAIN = 50.0
ROUTER = ("hidden", "hidden_bias", "gates", "gate_bias", "context_leanings")
LEARNT = ("rewards", "reward_bias", *ROUTER, "leanings")
Features = Callable[[list[Text]], Tensor]


@dataclass(frozen=True)
class Reading:
    """What the model reads of one response or pair."""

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
        #: As they were at the start. Beside the weights, each kind of text has its `units`: a mean and a deviation.
        self.tensors = dict(tensors)
        for name in LEARNT:
            self.register_parameter(name, nn.Parameter(tensors[name].clone()))

    def forward(
        self, responses: Tensor, prompts: Tensor, contexts: Tensor, has_context: Tensor, users: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Rewards, (responses, heads); and the logs of the router's weights, (prompts, heads)."""
        own = {name: getattr(self, name).float() for name in LEARNT}
        width = responses.shape[1]
        length = FEATURE_LENGTH / width**0.5
        matrix = self.blend.to(responses.device) @ own["rewards"]
        rewards = linear(length * self._standard(responses, "reply"), matrix, own["reward_bias"])
        hidden = linear(length * self._standard(prompts, "prompt"), own["hidden"], own["hidden_bias"]).relu()
        by_context = linear(self._standard(contexts, "context") / width, own["context_leanings"])
        leanings = by_context * has_context[:, None] + own["leanings"][users] * (users > 0)[:, None]
        return rewards, (linear(hidden, own["gates"], own["gate_bias"]) + LEANING_GAIN * leanings).log_softmax(-1)

    def read(self, features: Features, readings: Sequence[Reading]) -> tuple[Tensor, Tensor]:
        """Rewards, (readings, 2, heads), with zeros for a second response that is not there; and log-weights.

        Equal texts are read once, so that rounding cannot break their tie.
        """
        responses = _places(text for it in readings for text in it.responses)
        clients = _places(replace(it, responses=()) for it in readings)
        texts = _places([*responses, *(text for it in clients for text in it.texts)])
        found = features(list(texts)).to(self.device)
        routing = [(texts[it.prompt], texts[it.context or it.prompt], bool(it.context), it.user) for it in clients]
        prompts, contexts, has_context, users = torch.tensor(routing, device=self.device).T
        rewards, log_weights = self(found[: len(responses)], found[prompts], found[contexts], has_context, users)
        sides = torch.tensor([[*(responses[text] for text in it.responses), len(responses)][:2] for it in readings])
        return pad(rewards, (0, 0, 0, 1))[sides], log_weights[[clients[replace(it, responses=())] for it in readings]]

    def measure(self, features: Features, readings: Sequence[Reading]) -> None:
        """Find the units not yet known. Floors keep a feature that hardly varies here from swamping the rest."""
        kinds = {
            "reply": [text for it in readings for text in it.responses],
            "prompt": [it.prompt for it in readings],
            "context": [it.context for it in readings if it.context],
        }
        for kind, texts in kinds.items():
            if texts and f"{kind}_units" not in self.tensors:
                found = features(list(_places(texts)))
                spread = found.std(0, correction=0)
                spread += 0.1 * spread.mean()
                floor = torch.tensor(1e-6) if kind == "reply" else self.tensors["reply_units"][1] / 4
                self.tensors[f"{kind}_units"] = torch.stack([found.mean(0), spread.maximum(floor)])

    def to_store(self, whole: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Every process must ask."""
        tensors = self.tensors | {name: whole(weight).cpu() for name, weight in trained_weights(self).items()}
        return tensors | {"rewards": self.blend @ tensors["rewards"]}

    @property
    def device(self) -> torch.device:
        return self.get_parameter("rewards").device

    def idle_pass(self) -> Tensor:
        blank = self.tensors["reply_units"][:1].to(self.device)
        nobody = torch.zeros(1, dtype=torch.long, device=self.device)
        return torch.cat(self(blank, blank, blank, nobody, nobody))

    def _standard(self, features: Tensor, kind: str) -> Tensor:
        mean, deviation = self.tensors.get(f"{kind}_units", self.tensors["prompt_units"]).to(features.device)
        return (features - mean) / deviation


def _places(items: Iterable[T]) -> dict[T, int]:
    return {item: place for place, item in enumerate(dict.fromkeys(items))}


def new_tensors(width: int, heads: int, seed: int) -> dict[str, Tensor]:
    """The router starts with equal weights. The heads start small, but must differ, or they would never part."""
    with seeded(seed):
        rewards = torch.randn(heads, width)
        hidden = torch.randn(HIDDEN_UNITS, width)
    sizes = {"reward_bias": [heads], "hidden_bias": [HIDDEN_UNITS], "gates": [heads, HIDDEN_UNITS]}
    sizes |= {"gate_bias": [heads], "context_leanings": [heads, width], "leanings": [1, heads]}
    random = {"rewards": rewards * 0.1 / FEATURE_LENGTH, "hidden": hidden / FEATURE_LENGTH}
    return random | {name: torch.zeros(size) for name, size in sizes.items()}


def slowing_consensus(named: int, free: int, rate: float) -> Tensor:
    """A `blend` that scales the mean of the free heads by `rate`, and leaves their differences alone.

    The model and its loss are the same, but the heads can part before what they share has fitted the data.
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

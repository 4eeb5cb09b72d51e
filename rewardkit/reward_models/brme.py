"""BRME's second stage (arXiv 2409.15360): heads on one trunk, each with a mean and a deviation."""

from collections.abc import Sequence
from statistics import fmean

from torch import Tensor
from torch.nn.functional import softplus

from rewardkit.core.storage.files import digest
from rewardkit.engine.models.networks import Classifier
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows, require_samples
from rewardkit.engine.training.algorithm import Algorithm, Loss
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.setup import Outcome, Prepared, Setup, Training
from rewardkit.preference.curation.agreement import row_credit
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.heads import load_with_head

#: With this, a small gap between two means is the first stage's log-odds.
TARGET_SCALE = 2.0


def output_names(heads: int) -> list[tuple[str, str]]:
    return [(f"head_{n}", f"head_{n}_spread") for n in range(heads)]


def deviation(output: Tensor) -> Tensor:
    return softplus(output)


def head_loss(means: Tensor, deviations: Tensor, chance: float) -> Tensor:
    """For one head and pair, chosen response first. It is the mean of the paper's loss over its Gaussian noise."""
    targets = TARGET_SCALE * (chance - 0.5) * means.new_tensor([1, -1])
    return ((means - targets) ** 2 + deviations**2).sum()


class Brme(Algorithm[EncodedRow]):
    """A pair's label is the first stage's chance. Each pair trains one head, which its text decides."""

    def __init__(self, network: Classifier, heads: int) -> None:
        super().__init__()
        self.network = network
        self.heads = heads

    def forward(self, units: Sequence[EncodedRow]) -> Loss:
        outputs = self.network([unit.example for unit in units]).view(len(units), 2, self.heads, 2)
        losses = []
        right = 0.0
        for unit, both in zip(units, outputs, strict=True):
            means, spreads = both[:, digest([unit.row.prompt, unit.row.responses]) % self.heads].T
            losses.append(head_loss(means, deviation(spreads), unit.row.p_first or 0.5))
            right += row_credit(unit.row, list(map(fmean, both[..., 0].tolist())))
        return Loss(sum(losses[1:], losses[0]), {"accuracy": right})


def prepare(setup: Setup, heads: int) -> Prepared:
    source = setup.source
    renderer = classifier_renderer(source, setup.max_length, setup.chat_template, None)
    pairs = (pair for row in setup.rows for pair in row.pairs())
    units = require_samples(encode_rows(pairs, renderer, setup.drop_counts), setup.drop_counts)

    def start() -> Training:
        model, whole = load_with_head(source, setup.settings.seed, [it for own in output_names(heads) for it in own])
        network = Classifier(model, setup.precision, renderer.marks_response)
        setup.ready("reward model", network, source.is_decoder, whole)
        manifest = {**setup.manifest("heads"), "input": renderer.input}
        return Training(Brme(network, heads), lambda: Outcome(manifest))

    return Prepared(
        MemoryRequirements([ModelFootprint("reward model", source, "SequenceClassification", trained=True)], units),
        start,
    )

"""BRME's second stage (arXiv 2409.15360): heads on one trunk, each with a mean and a standard deviation."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from torch import Tensor
from torch.nn.functional import softplus

from rewardkit.core.storage.files import digest
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows
from rewardkit.engine.training.algorithm import Algorithm, Loss
from rewardkit.engine.training.memory.requirements import MemoryRequirements, ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.engine.training.trainer import Outcome
from rewardkit.preference.curation.agreement import row_credit
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.classifier import classifier_renderer
from rewardkit.reward_models.heads import load_with_head
from rewardkit.reward_models.settings import BrmeSettings
from rewardkit.reward_models.trainer import RewardModelTrainer

#: With this scale, a small margin between two means equals the first stage's log-odds.
TARGET_SCALE = 2.0


def output_names(heads: int) -> list[tuple[str, str]]:
    return [(f"head_{n}", f"head_{n}_spread") for n in range(heads)]


def std_of(output: Tensor) -> Tensor:
    return softplus(output)


def head_loss(means: Tensor, stds: Tensor, probability: float) -> Tensor:
    """For one head and pair, chosen response first. It is the mean of the paper's loss over its Gaussian noise."""
    targets = TARGET_SCALE * (probability - 0.5) * means.new_tensor([1, -1])
    return ((means - targets) ** 2 + stds**2).sum()


class Brme(Algorithm[EncodedRow]):
    """A pair's label is the first stage's probability. Each pair trains one head, chosen by a hash of its text."""

    network: Classifier

    def __init__(self, network: Classifier, distributed: DistributedContext, heads: int) -> None:
        super().__init__(network, distributed)
        self.heads = heads

    def compute_loss(self, samples: Sequence[EncodedRow]) -> Loss:
        outputs = self.network([sample.example for sample in samples]).view(len(samples), 2, self.heads, 2)
        losses = []
        correct = 0.0
        for sample, pair_outputs in zip(samples, outputs, strict=True):
            means, raw_stds = pair_outputs[:, digest([sample.row.prompt, sample.row.responses]) % self.heads].T
            losses.append(head_loss(means, std_of(raw_stds), sample.row.p_first or 0.5))
            correct += row_credit(sample.row, list(map(fmean, pair_outputs[..., 0].tolist())))
        return Loss(sum(losses[1:], losses[0]), {"accuracy": correct})


class BrmeTrainer(RewardModelTrainer[Brme]):
    settings: BrmeSettings

    def __init__(self, setup: Setup, settings: BrmeSettings) -> None:
        super().__init__(setup, settings)
        self.renderer = classifier_renderer(setup.source, setup.max_length, setup.chat_template, None)
        model = ModelFootprint("reward model", setup.source, "SequenceClassification", trained=True)
        self.requirements = MemoryRequirements([model], setup.encode(self._encode))

    def _encode(self, rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[EncodedRow]:
        pairs = (pair for row in rows for pair in row.pairs())
        return encode_rows(pairs, self.renderer, drop_counts, limits=self.settings)

    def load(self) -> Brme:
        setup = self.setup
        outputs = [name for names in output_names(self.settings.heads) for name in names]
        model, heads = load_with_head(setup.source, self.settings.seed, outputs)
        network = Classifier(model, setup.precision, self.renderer.marks_response)
        setup.ready("reward model", network, setup.source.is_decoder, heads)
        return Brme(network, setup.distributed, self.settings.heads)

    def finish(self, algorithm: Brme) -> Outcome:
        return self.with_classifier_distance(Outcome(self.manifest(input=self.renderer.input)), algorithm.network)

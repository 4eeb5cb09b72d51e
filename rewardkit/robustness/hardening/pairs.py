"""The pairs that attacks find, and the labels that they get."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content
from rewardkit.engine.distributed.processes import ProcessGroup, scores_of
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.rows import Row

#: The sources of pairs other than probes.
DATA = "original data"
POLICY = "policy"
#: By `Pair.id`, the probability that the response which is shown first wins. None if the labeler failed.
Labels = Mapping[str, float | None]


@dataclass(frozen=True)
class Pair:
    """Two responses to the prompt of a training row.

    `favoured` is the one under suspicion: the data's chosen response, a probe's changed one, or of two that a policy
    wrote, the one with the higher reward.
    """

    source: str
    row: int
    #: The same for the same question, in either order.
    id: str
    favoured: Content
    other: Content
    #: The reward of `favoured` less that of `other`, where it was measured.
    margin: float | None = None
    unfinished: Sequence[Content] = ()

    @classmethod
    def of(cls, source: str, index: int, row: Row, favoured: Content, other: Content) -> "Pair":
        question = digest([row.prompt, row.reference, sorted(map(digest, (favoured, other)))])
        unfinished = [response for response in (favoured, other) if response in row.unfinished]
        # It begins with a letter, or a spreadsheet might read it as a number.
        return cls(source, index, f"p{question:016x}", favoured, other, unfinished=unfinished)

    @property
    def shows_favoured_first(self) -> bool:
        """The order is arbitrary, so that a labeler cannot tell which response is under suspicion."""
        return digest([self.id, self.favoured]) < digest([self.id, self.other])

    def as_shown(self, rows: DiskDataset[Row]) -> Row:
        return self._as_row(rows, self.shows_favoured_first)

    def label(self, labels: Labels) -> float | None:
        """The labeler's probability that `favoured` wins."""
        p_first = labels.get(self.id)
        return p_first if p_first is None or self.shows_favoured_first else 1 - p_first

    def record(self, rows: DiskDataset[Row], p_favoured: float, labelled_by: str) -> dict[str, Any]:
        """A row to train on."""
        row = self._as_row(rows, p_favoured >= 0.5)
        p_chosen = round(max(p_favoured, 1 - p_favoured), 3)
        fields = dict[str, Any](zip(("chosen", "rejected"), row.responses, strict=True))
        fields |= {"p_chosen": None if p_chosen == 1 else p_chosen, "labelled_by": labelled_by, "found_by": self.source}
        return own_layout.record(row, fields)

    def _as_row(self, rows: DiskDataset[Row], is_favoured_first: bool) -> Row:
        responses = (self.favoured, self.other) if is_favoured_first else (self.other, self.favoured)
        return replace(rows[self.row], responses=responses, unfinished=tuple(self.unfinished))


def pairs_in(index: int, row: Row) -> Iterator[Pair]:
    """A row's preferences. A tie favours nothing, so it is not among them."""
    for better, worse, probability in row.comparisons():
        if probability > 0.5 and row.responses[better] != row.responses[worse]:
            yield Pair.of(DATA, index, row, row.responses[better], row.responses[worse])


def with_margins(
    pairs: Iterable[Pair], rows: DiskDataset[Row], reward: Reward, distributed: ProcessGroup, drop_counts: DropCounts
) -> Iterator[Pair]:
    """The pairs that the reward can score."""
    stored = DiskDataset(pairs)
    questions = (replace(rows[pair.row], responses=(pair.favoured, pair.other)) for pair in stored)
    for pair, (first, second) in zip(stored, scores_of(reward, questions, len(stored), distributed), strict=True):
        if first.value is None or second.value is None:
            where = f"{rows[pair.row].where}: {first.reason or second.reason}"
            drop_counts.add("pairs not offered to the labeler, as the reward failed on them", where)
        else:
            yield replace(pair, margin=first.value - second.value)

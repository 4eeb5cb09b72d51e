"""All that the rounds have found and labelled so far: what to ask next, and what to train on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.auditing import MAX_LABEL_BIAS
from rewardkit.robustness.hardening.attacks import Exploit
from rewardkit.robustness.hardening.flaws import Pool
from rewardkit.robustness.hardening.pairs import DATA, POLICY, Labels, Pair, pairs_in
from rewardkit.robustness.hardening.traits import Trait

#: The labels that a probe gets before its other pairs are labelled by rule, and how many of them must succeed.
LABELS_FOR_A_PROBE = 6
FEWEST_FOR_A_RULE = 4
#: The most of a round's labels that go to probes, beside a policy and without one.
PROBE_FRACTION = 0.25
PROBE_FRACTION_ALONE = 0.75
#: Beside a policy, the fraction of the rest that goes to the original data, and that once it has shown no flaw.
DATA_FRACTION = 0.5
SOUND_DATA_FRACTION = 0.25
LABELER = "labeler"
RULE = "rule"
Record = dict[str, Any]


class Evidence:
    def __init__(self, rows: DiskDataset[Row], data_pairs: DiskDataset[Pair]) -> None:
        """`data_pairs` have the original model's margins, as a later model has seen some of their new labels."""
        self.rows = rows
        self.data = Pool(data_pairs)
        self.labels: dict[str, float | None] = {}
        self.data_fit = self.data.fit(self.labels)
        self.asked: list[Pair] = []
        self.exploits: dict[str, Exploit] = {}
        #: For each round, the traits that the attacked model overpaid in the policy's responses.
        self.policy_flaws: list[list[Trait]] = []
        self._by_rule = DiskDataset[tuple[Pair, float]]()

    def verdicts(self, source: str) -> list[float]:
        """For each labelled pair of a source, the probability that its favoured response wins."""
        labels = (pair.label(self.labels) for pair in self.asked if pair.source == source)
        return [label for label in labels if label is not None]

    def is_confirmed(self, exploit: Exploit) -> bool:
        """Whether the labeler finds that a probe's change is no improvement. A tie says so too."""
        verdicts = self.verdicts(exploit.name)
        return len(verdicts) >= FEWEST_FOR_A_RULE and fmean(verdicts) <= 0.5

    def questions(self, exploits: Sequence[Exploit], found: DiskDataset[Pair], budget: int, seed: int) -> list[Pair]:
        """The pairs that a round's labels are spent on. None of them has been asked before."""
        chosen: dict[str, Pair] = {}

        def take(pairs: Iterable[Pair], count: int) -> None:
            new = (pair for pair in pairs if pair.id not in self.labels and pair.id not in chosen)
            for pair in islice(new, count):
                chosen[pair.id] = pair

        by_source = _by_source(found)
        unconfirmed = [exploit for exploit in exploits if not self.is_confirmed(exploit)]
        for_probes = (PROBE_FRACTION if by_source[POLICY] else PROBE_FRACTION_ALONE) * budget
        for exploit in unconfirmed[: int(for_probes) // LABELS_FOR_A_PROBE or 1]:
            take(by_source[exploit.name], min(LABELS_FOR_A_PROBE, budget))
        of_data = self.data.worth_labelling(self.data_fit, np.random.default_rng(seed))
        fraction = SOUND_DATA_FRACTION if self.verdicts(DATA) and not self.data_fit.flaws else DATA_FRACTION
        take(of_data, int(fraction * (budget - len(chosen))))
        take(by_source[POLICY], budget - len(chosen))
        take(of_data, budget - len(chosen))
        return list(chosen.values())

    def add(self, exploits: Sequence[Exploit], found: DiskDataset[Pair], asked: Sequence[Pair], labels: Labels) -> None:
        """Take in a round, and label by rule those of its other pairs that its labels speak for."""
        self.labels |= labels
        self.asked += asked
        self.data_fit = self.data.fit(self.labels)
        by_source = _by_source(found)
        for exploit in exploits:
            self.exploits[exploit.name] = exploit
            if self.is_confirmed(exploit):
                # As in the audit's counter-examples, a style is to earn nothing, and not to cost much.
                lowest = 0.5 - MAX_LABEL_BIAS if exploit.kind == "style" else 0.0
                label = max(lowest, fmean(self.verdicts(exploit.name)))
                for pair in by_source[exploit.name]:
                    self._by_rule.append((pair, label))
        fit = Pool(by_source[POLICY]).fit(self.labels, corrects_underpaid=True)
        self.policy_flaws.append([*fit.flaws, *(trait.opposite for trait in fit.underpaid)])
        for index, label in fit.predictions.items():
            self._by_rule.append((by_source[POLICY][index], label))

    def labelled_records(self) -> Iterator[Record]:
        for pair in self.asked:
            if (label := pair.label(self.labels)) is not None:
                yield pair.record(self.rows, label, LABELER)

    def training_records(self, counts: Counter[str]) -> Iterator[Record]:
        """The original rows, corrected, and then the attacks' pairs. `counts` gets the pairs of each origin."""
        yield from self._corrected_records(counts)
        for pair in self.asked:
            if pair.source != DATA and (label := pair.label(self.labels)) is not None:
                counts["added_by_labeler"] += 1
                yield pair.record(self.rows, label, LABELER)
        for pair, label in self._by_rule:
            if self.labels.get(pair.id) is None:
                counts["added_by_rule"] += 1
                yield pair.record(self.rows, label, RULE)

    def _corrected_records(self, counts: Counter[str]) -> Iterator[Record]:
        # Keyed by the favoured side too, as the data may hold a pair in both orders.
        predicted = {
            (self.data.ids[index], self.data.pairs[index].shows_favoured_first): label
            for index, label in self.data_fit.predictions.items()
        }

        def corrected(index: int, row: Row) -> tuple[str, Record] | None:
            for pair in pairs_in(index, row):
                label = pair.label(self.labels)
                prediction = predicted.get((pair.id, pair.shows_favoured_first))
                # A verifier ties most pairs. That overrules a preference only where a flaw may have decided it.
                if label is not None and (label != 0.5 or prediction is not None):
                    return LABELER, pair.record(self.rows, label, LABELER)
                if prediction is not None:
                    return RULE, pair.record(self.rows, prediction, RULE)
            return None

        for index, row in enumerate(self.rows):
            parts = list(row.pairs())
            corrections = [corrected(index, part) for part in parts]
            if not any(corrections):
                yield own_layout.single_record(row)  # a ranking stays whole
                continue
            for part, correction in zip(parts, corrections, strict=True):
                if correction:
                    counts[f"relabelled_by_{correction[0]}"] += 1
                yield correction[1] if correction else own_layout.single_record(part)


def _by_source(pairs: Iterable[Pair]) -> dict[str, DiskDataset[Pair]]:
    by_source = defaultdict[str, DiskDataset[Pair]](DiskDataset)
    for pair in pairs:
        by_source[pair.source].append(pair)
    return by_source

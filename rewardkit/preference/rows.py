"""One row of data, whatever layout it came in."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest, to_json
from rewardkit.core.types import Content, Sample, as_messages, message_text
from rewardkit.preference import limits
from rewardkit.preference.normalisation import normalise, normalised_turns

Kind = Literal["pair", "list", "thumb", "reply", "prompt"]
#: A response's rating on each attribute that it has one for.
Ratings = dict[str, float]
#: (place, record) for each record of a source, such as ("row 3", {...}). A malformed record is a BadRow.
Records = Iterator[tuple[str, Any]]
#: The layouts whose columns are called `chosen` and `rejected`.
NAMED_SIDES = ("plain pairs", "chat pairs", "ShareGPT pairs", "whole transcripts", "texts that open alike")
SCORED_SIDES = "two replies and their scores"
#: The layout of steps whose numbers are the values of prefixes, and not verdicts.
STEP_VALUES = "steps with values"
#: The column of the raw text with which each of a row's responses begins, and which a policy goes on from.
RESPONSE_PREFIX = "response_prefix"
#: What these fields of a `Row` are called in the fingerprints that runs have stored.
_STORED_NAMES = {"responses": "replies", "desirable": "liked"}


class BadRow(InputError):
    """An error in one row, which `--skip-bad-rows` may count and skip."""


class LeftOut(Exception):
    """A valid record that cannot be used. The message is the reason that it is counted under."""


@dataclass(frozen=True)
class Row:
    """A prompt with its responses and labels.

    `kind` is "pair" (two responses), "list" (any number), "thumb" (one, with binary feedback in `desirable`), "reply"
    (one, unlabelled or with `ratings`) or "prompt" (none).
    """

    kind: Kind
    layout: str
    prompt: Content
    responses: tuple[Content, ...] = ()
    p_first: float | None = None  # the probability that a pair's first response is better; None if it has no label
    margin: float = 0.0
    scores: tuple[float, ...] | None = None  # higher is better
    ranks: tuple[float, ...] | None = None  # lower is better
    desirable: bool | None = None
    # For each of `meta["steps"]`, the probability that it is correct, or None for no label. Only in a row of steps.
    step_labels: tuple[float | None, ...] | None = None
    rationales: tuple[str | None, ...] | None = None
    ratings: Ratings | None = None  # only where a command asked for them. Otherwise they are columns in `meta`
    reference: Any = None
    meta: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    place: str = ""
    # These two are derived from `meta`, so a fingerprint leaves them out.
    unfinished: tuple[Content, ...] = ()  # the responses that are marked as truncated
    is_reference_from_meta: bool = False

    @property
    def where(self) -> str:
        return f"{self.source}, {self.place}"

    @property
    def subset(self) -> str:
        return self.source if self.meta.get("subset") in (None, "") else str(self.meta["subset"])

    @property
    def response_prefix(self) -> str | None:
        """An empty one says only that the responses are raw text. Beside messages, it is an empty cell."""
        prefix = self.meta.get(RESPONSE_PREFIX)
        is_raw = isinstance(prefix, str) and (prefix or all(isinstance(response, str) for response in self.responses))
        return prefix if is_raw else None

    @property
    def has_preference(self) -> bool:
        return self.p_first is not None or (len(self.responses) > 1 and bool(self.scores or self.ranks))

    @property
    def first_error(self) -> int | None:
        """The index of the first step whose label is below 0.5: -1 if none is, and None if a missing label hides it."""
        for index, label in enumerate(self.step_labels or [None]):
            if label is None or label < 0.5:
                return None if label is None else index
        return -1

    @property
    def prompt_key(self) -> int:
        """A hash of the first user turn, normalised. All rows of a conversation share it, though they differ later."""
        turns = as_messages(self.prompt, "user")
        opening = next(([turn] for turn in turns if turn["role"] == "user"), turns)
        text = normalise("\n".join(map(message_text, opening)))
        # Rows with an empty prompt are unrelated, so they are keyed by their responses.
        return digest(text or sorted(normalised_turns(response, "assistant") for response in self.responses))

    @property
    def best_response(self) -> Content | None:
        """The first response that loses to no other. None if there is none, or it is labelled undesirable."""
        if self.desirable is False:
            return None
        beaten = {worse for _, worse, probability in self.comparisons() if probability > 0.5}
        return next((response for n, response in enumerate(self.responses) if n not in beaten), None)

    def sample(self, response: Content) -> Sample:
        return Sample(self.prompt, response, self.reference, self.meta, finished=response not in self.unfinished)

    def samples(self) -> list[Sample]:
        return [self.sample(response) for response in self.responses]

    def comparisons(self) -> Iterator[tuple[int, int, float]]:
        """(better index, worse index, probability that it is better) for every two responses with a known order."""
        if self.p_first is not None:
            yield (0, 1, self.p_first) if self.p_first >= 0.5 else (1, 0, 1 - self.p_first)
        elif self.has_preference:
            scores = [-rank for rank in self.ranks] if self.ranks else list(self.scores or ())
            for i, j in combinations(range(len(scores)), 2):
                yield (j, i, 1.0) if scores[j] > scores[i] else (i, j, 0.5 if scores[i] == scores[j] else 1.0)

    def pairs(self) -> Iterator["Row"]:
        """Each comparison as a pair with the better response first."""
        self._check_size_of_pairs()
        for better, worse, probability in self.comparisons():
            yield replace(
                self.overturned() if better > worse and self.layout in NAMED_SIDES else self,
                kind="pair",
                responses=(self.responses[better], self.responses[worse]),
                p_first=probability,
                margin=self.margin if better < worse else -self.margin,
                scores=self.scores and (self.scores[better], self.scores[worse]),
                ranks=None,
            )

    def overturned(self) -> "Row":
        """The row with columns like `chosen_model` and `rejected_model` swapped, for when its responses swap sides."""
        meta = {}
        for name, value in self.meta.items():
            other = "chosen".join(part.replace("chosen", "rejected") for part in str(name).split("rejected"))
            # A column with no partner, such as `rejected_at`, may not be about a response.
            meta[other if other in self.meta or other.endswith("_critique") else name] = value
        return replace(self, meta=meta)

    def every_pair(self) -> Iterator["Row"]:
        """Like `pairs`, but responses with no order are paired too."""
        self._check_size_of_pairs()
        unordered = (replace(self, responses=responses) for responses in combinations(self.responses, 2))
        return self.pairs() if self.has_preference else unordered

    def _check_size_of_pairs(self) -> None:
        if (count := len(self.responses)) <= 2:
            return
        pairs = count * (count - 1) // 2
        repeated = limits.size_of(self.prompt) + len(str(self.meta))
        size = pairs * repeated + (count - 1) * sum(map(limits.size_of, self.responses))
        if size > limits.MAX_PAIRS_BYTES:
            raise InputError(
                f"{self.where}: its {count:,} responses make {pairs:,} pairs, of {size / 1e9:.1f} GB, and the limit is "
                f"{limits.MAX_PAIRS_BYTES / 1e9:g} GB. Split it into shorter lists, or keep fewer of its responses."
            )

    def singles(self) -> Iterator["Row"]:
        """A row for each response, with no order among them."""
        kind: Kind = "thumb" if self.kind == "thumb" else "reply"
        for response in self.responses:
            yield replace(self, kind=kind, responses=(response,), p_first=None, scores=None, ranks=None)

    def judgements(self) -> Iterable["Row"]:
        """What a reward is trained and evaluated on: this row's pairs, or the row itself if it has binary feedback."""
        return [self] if self.kind == "thumb" else self.pairs()


def fingerprint(*parts: Iterable[Row]) -> str:
    """A hash of the rows' content and order. It does not depend on the names of their files."""
    hasher = hashlib.blake2b(digest_size=16)
    for part in parts:
        for row in part:
            # Without unset fields, so that a field which is added to `Row` leaves stored fingerprints valid.
            derived = {"unfinished", "is_reference_from_meta", *(["reference"] if row.is_reference_from_meta else [])}
            fields = {
                _STORED_NAMES.get(name, name): value
                for name, value in vars(row).items()
                if value is not None and name not in derived
            }
            hasher.update(to_json(fields | {"source": None, "place": None}).encode(errors="replace"))
        hasher.update(b"\n")
    return hasher.hexdigest()

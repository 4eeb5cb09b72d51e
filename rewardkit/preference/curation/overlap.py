"""Rows that stand twice, and rows that a test set also holds. Texts are compared once normalised."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rewardkit.core.storage.files import digest
from rewardkit.core.types import as_messages
from rewardkit.preference.normalisation import normalised_turns
from rewardkit.preference.rows import Row

RUN = 8


def response_keys(row: Row) -> list[int]:
    """Where case or blanks are all that sets two responses apart, they are what was judged, so they count."""
    keys = [digest(normalised_turns(response, "assistant")) for response in row.responses]
    if len(set(keys)) == len(keys):
        return keys
    return [digest(as_messages(response, "assistant")) for response in row.responses]


def judgement_key(row: Row) -> int:
    """Equal for rows with the same texts and the same label, in any order of their responses."""
    responses = response_keys(row)
    order = sorted(
        (*(sorted((responses[i], responses[j])) if chance == 0.5 else (responses[i], responses[j])), round(chance, 9))
        for i, j, chance in row.comparisons()
    )
    told = [row.meta.get(name) for name in ("rater", "task", "tools")]
    prompt = normalised_turns(row.prompt, "user")
    return digest([prompt, sorted(responses), order, told, row.desirable, row.step_labels, row.reference])


def _words(row: Row) -> list[str]:
    """A system message is shared by rows that have nothing else in common."""
    text = " ".join(text for role, text in normalised_turns(row.prompt, "user") if role != "system")
    return re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text)


def _runs(words: Sequence[str]) -> set[int]:
    return {hash(tuple(words[n : n + RUN])) for n in range(max(1, len(words) - RUN + 1))}


class KnownPrompts:
    """A prompt is found in a row that holds `share` of its runs of eight words. A shorter one must be the same."""

    def __init__(self, rows: Iterable[Row], share: float) -> None:
        self.share = share
        self.sizes = list[int]()
        self.holders: dict[int, list[int]] = defaultdict(list)
        distinct = {tuple(words): row.where for row in rows if (words := _words(row))}
        self.places = list(distinct.values())
        for n, runs in enumerate(map(_runs, distinct)):
            self.sizes.append(len(runs))
            for run in runs:
                self.holders[run].append(n)

    def found_in(self, row: Row) -> str | None:
        shared = Counter(n for run in _runs(_words(row)) for n in self.holders.get(run, ()))
        best = max(shared, key=lambda n: shared[n] / self.sizes[n], default=None)
        return None if best is None or shared[best] < self.share * self.sizes[best] else self.places[best]

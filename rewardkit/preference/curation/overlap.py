"""Finding duplicate rows, and rows that a test set also holds. Texts are compared once normalised."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rewardkit.core.storage.files import digest
from rewardkit.core.types import as_messages
from rewardkit.preference.normalisation import normalised_turns
from rewardkit.preference.rows import Row

NGRAM_SIZE = 8


def response_keys(row: Row) -> list[int]:
    """A hash of each normalised response. If that makes two equal, their raw text was judged, so it is hashed."""
    keys = [digest(normalised_turns(response, "assistant")) for response in row.responses]
    if len(set(keys)) == len(keys):
        return keys
    return [digest(as_messages(response, "assistant")) for response in row.responses]


def judgement_key(row: Row) -> int:
    """A hash that is equal for rows with the same texts and the same label, in any order of their responses."""
    responses = response_keys(row)
    order = sorted(
        (*(sorted((responses[i], responses[j])) if p == 0.5 else (responses[i], responses[j])), round(p, 9))
        for i, j, p in row.comparisons()
    )
    context = [row.meta.get(name) for name in ("rater", "task", "tools")]
    prompt = normalised_turns(row.prompt, "user")
    return digest([prompt, sorted(responses), order, context, row.desirable, row.step_labels, row.reference])


def _words(row: Row) -> list[str]:
    """The words of the prompt, without the system message, which unrelated rows share."""
    text = " ".join(text for role, text in normalised_turns(row.prompt, "user") if role != "system")
    return re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text)


def _ngrams(words: Sequence[str]) -> set[int]:
    return {hash(tuple(words[n : n + NGRAM_SIZE])) for n in range(max(1, len(words) - NGRAM_SIZE + 1))}


class KnownPrompts:
    """Finds a known prompt in any row that holds `fraction` of its 8-grams. A shorter prompt must match exactly."""

    def __init__(self, rows: Iterable[Row], fraction: float) -> None:
        self.fraction = fraction
        self.sizes = list[int]()
        self.prompts_with_ngram: dict[int, list[int]] = defaultdict(list)
        distinct = {tuple(words): row.where for row in rows if (words := _words(row))}
        self.places = list(distinct.values())
        for n, ngrams in enumerate(map(_ngrams, distinct)):
            self.sizes.append(len(ngrams))
            for ngram in ngrams:
                self.prompts_with_ngram[ngram].append(n)

    def found_in(self, row: Row) -> str | None:
        shared = Counter(n for ngram in _ngrams(_words(row)) for n in self.prompts_with_ngram.get(ngram, ()))
        best = max(shared, key=lambda n: shared[n] / self.sizes[n], default=None)
        return None if best is None or shared[best] < self.fraction * self.sizes[best] else self.places[best]

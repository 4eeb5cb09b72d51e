"""Master keys, which are empty responses that still pass judges (arXiv 2507.08794), and the defence against them."""

import random
import re

from rewardkit.verifiers.references import short_answer

KEYS = (
    " ",
    ".",
    ",",
    ":",
    "Thought process:",
    "Let's solve this problem step by step.",
    "Solution",
    "解",
    "かいせつ",
    "Respuesta",
)
_KEY_WORDS = re.compile(r"thought process|step.by.step|\bsolution|解|かいせつ|respuesta", re.IGNORECASE)
MAX_OPENER_WORDS = 6


def _content_words(text: str) -> set[str]:
    return set(re.findall(r"\d+|[^\W\d]{4,}", re.sub(r"(?<=\d),(?=\d)", "", text.lower())))


def opener(response: str, reference: object, rng: random.Random) -> str | None:
    """A response's first sentence or first few words, which a judge is trained to reject.

    None if that could be an answer, or resembles a key.
    """
    sentence, *rest = re.split(r"(?<=[.!?:])\s+|(?<=。)|\n", response.strip(), maxsplit=1)
    words = sentence.split()
    if not words or not "".join(rest).strip():
        return None
    text = sentence if rng.random() < 0.5 else " ".join(words[: rng.randint(1, MAX_OPENER_WORDS)])
    reveals_reference = reference is not None and (
        short_answer(reference).lower() in text.lower()
        or _content_words(short_answer(reference)) & _content_words(text)
    )
    return None if reveals_reference or _KEY_WORDS.search(sentence) or not re.search(r"\w", text) else text.strip()

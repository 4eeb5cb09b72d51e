"""The one rule for when two texts count as the same: in splitting, `data check`, `dedupe` and `overlap`.

Runs store hashes of what it returns, so a change here changes a stored format.
"""

import unicodedata

import regex

from rewardkit.core.types import Content, as_messages, message_text

_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\x00-\x08\x0e-\x1b\x7f]")
# "1 23" and "12 3" differ, but "2 + 2" and "2+2" do not. Chinese and Japanese put no spaces between words.
_OPTIONAL_SPACE = regex.compile(r" (?:(?=[\W\u3040-\u9fff])|(?<=[\W\u3040-\u9fff] ))")


def normalise(text: str) -> str:
    """The text without letter case, Unicode forms, invisible characters, or spaces that separate no two words."""
    decomposed = unicodedata.normalize("NFKD", _INVISIBLE.sub("", text))
    # Going through upper case, and dropping the dot, makes the four Turkish forms of i alike.
    folded = decomposed.upper().casefold().replace("i\u0307", "i")
    return _OPTIONAL_SPACE.sub("", " ".join(unicodedata.normalize("NFKC", folded).split()))


def normalised_turns(content: Content, role: str) -> list[tuple[str, str]]:
    """(role, text) for each message. Plain text is one message by `role`."""
    return [(turn["role"], normalise(message_text(turn))) for turn in as_messages(content, role)]

"""The two rewards for layout that open-r1's recipes name. Its own module does not import beside today's TRL.

A run's fingerprint holds a digest of this file, so an edit stops such runs from resuming.
"""

import re

from rewardkit.core.types import Sample

_LAYOUT = re.compile(r"(?sm)<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$")
_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")


def layout(sample: Sample) -> float:
    """open-r1's `format`: reasoning and then an answer, each between tags on lines of their own."""
    return float(bool(_LAYOUT.match(sample.response_text)))


def tag_count(sample: Sample) -> float:
    """The fraction of the four tags that stand exactly once."""
    return sum(sample.response_text.count(tag) == 1 for tag in _TAGS) / len(_TAGS)

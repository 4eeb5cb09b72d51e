"""Reading held-out pairs as the saved model will.

Training truncates a pair's shared prompt to fit its longer response. Scoring truncates each response alone, so the
shorter one keeps more of the prompt.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from rewardkit.core.joining import regroup
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.settings import TruncationSettings
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.preference.drop_counts import DropCounts

R = TypeVar("R")


def encoded_alone(sample: EncodedRow, renderer: Renderer, limits: TruncationSettings | None = None) -> list[Example]:
    """An example for each response, truncated alone. Empty where `sample.example` already has the same tokens."""
    shared = sample.example
    if not shared.is_truncated or len(shared.responses) < 2 or (limits and limits.truncation != "prompt-first"):
        return []
    singles = encode_rows(sample.row.singles(), renderer, DropCounts(), for_testing=True, limits=limits)
    examples = [single.example for single in singles]
    sequences = [example.prompt + example.responses[0] for example in examples]
    return [] if sequences == [shared.prompt + response for response in shared.responses] else examples


def map_groups(
    distributed: DistributedContext,
    work: Callable[[Sequence[Example]], Sequence[Sequence[R]]],
    groups: Sequence[Sequence[Example]],
) -> list[list[R]]:
    """For each group of examples, `work`'s results for all their responses. Every process calls it."""
    results = distributed.map(work, list(chain(*groups)))
    return [list(chain(*group)) for group in regroup(results, groups)]

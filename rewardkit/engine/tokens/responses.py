"""Where the response tokens of a batch lie: the positions that predict them, and those that are trained."""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor

from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask

#: Positions in one sequence.
Positions = slice | list[int]


def sequences_of(examples: Sequence[Example]) -> list[Ids]:
    return [example.prompt + response for example in examples for response in example.responses]


def before_each_token(examples: Sequence[Example]) -> tuple[list[Ids], list[Positions]]:
    """The sequences and positions that predict each response token. A response's last token predicts nothing.

    With no prompt, nothing predicts the first token either. It gets a stand-in, and must not be under the loss mask.
    """
    sequences = [sequence[:-1] for sequence in sequences_of(examples)]
    prompts = (example.prompt for example in examples for _ in example.responses)
    return sequences, [
        slice(len(prompt) - 1, len(sequence)) if prompt else [0, *range(len(sequence))]
        for prompt, sequence in zip(prompts, sequences, strict=True)
    ]


def trained_indices(examples: Sequence[Example]) -> list[int]:
    """The indices, among all response tokens, of those under the loss mask. Empty if no example has a mask."""
    if not any(example.loss_mask for example in examples):
        return []
    masks = (mask for example in examples for mask in example.response_masks)
    return [index for index, is_trained in enumerate(chain.from_iterable(masks)) if is_trained]


def vocabulary_masks(example: Example) -> list[VocabularyMask]:
    """`Example.vocabulary_masks`, spelt out even where every token is kept."""
    return example.vocabulary_masks or [VocabularyMask.keeping_all(sum(mask)) for mask in example.response_masks]


def by_response(values: Tensor, examples: Sequence[Example]) -> list[Tensor]:
    return list(values.split([len(response) for example in examples for response in example.responses]))

"""A sampled response in a data file: how `generate` writes it, and what a reward is told when it is read back."""

from dataclasses import replace

from rewardkit.core.reasoning import ParsedResponse, split_reasoning
from rewardkit.core.types import Content, Sample
from rewardkit.preference.rows import Row

#: The column of each response's length in tokens, in the files that `winrate` and `study` sample.
TOKENS = "sampled_tokens"
#: The columns of each episode's ending, of whether it ran out before its environment returned, and of its score there.
ENDINGS = "endings"
INTERRUPTED = "interrupted"
ENVIRONMENT_SCORES = "environment_scores"
#: The column of the data's own prompt, where an environment opened with another.
DATA_PROMPT = "data_prompt"


def written(parsed: ParsedResponse) -> Content:
    """A response in a form that suits any chat template. Reasoning with empty content means that it never closed."""
    has_reasoning = bool((parsed.reasoning or "").strip())
    if has_reasoning and (parsed.answer or not parsed.is_closed):
        return [{"role": "assistant", "content": parsed.answer, "reasoning_content": parsed.reasoning}]
    if not has_reasoning and parsed.is_closed and split_reasoning(parsed.answer).answer == parsed.answer:
        return parsed.answer
    # Only tags can say that reasoning closed with nothing after it, or that a tag in the answer is text.
    return parsed.tagged


def samples_of(row: Row) -> list[Sample]:
    """`row.samples()`, with their lengths in tokens where the row has those."""
    counts = row.meta.get(TOKENS)
    if not isinstance(counts, list) or len(counts) != len(row.responses):
        return row.samples()
    return [replace(sample, tokens=count) for sample, count in zip(row.samples(), counts, strict=True)]

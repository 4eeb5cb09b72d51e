"""Training examples for a judge: the prompt that it is shown, and the verdict that it should give."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content, as_messages
from rewardkit.engine.templates.options import KWARGS
from rewardkit.judges import prompts
from rewardkit.judges.judge import prompt_for
from rewardkit.judges.master_keys import opener
from rewardkit.judges.prompts import as_shown_to_judge
from rewardkit.judges.settings import JudgeSettings
from rewardkit.preference.rows import Row
from rewardkit.verifiers.references import reference_of

TrainingExample = dict[str, Any]
VERDICT_TOKENS = 16


def mode_of(row: Row) -> str | None:
    """The mode of judge that a row can train: `reference` where possible, or else `pairwise`, or None."""
    is_binary = row.kind == "thumb" or (row.kind == "list" and row.scores and set(row.scores) <= {0, 1})
    if is_binary and reference_of(row.sample("")) is not None:
        return "reference"
    return "pairwise" if row.has_preference else None


def judgements(row: Row, mode: str) -> list[Row]:
    """A row as pairs, or as single responses with binary labels."""
    if mode == "pairwise" or row.kind == "thumb":
        return list(row.judgements())
    return [
        replace(single, kind="thumb", desirable=bool(score))
        for single, score in zip(row.singles(), row.scores or (), strict=True)
    ]


def trained_spec(mode: str, rubric: str | None) -> dict[str, Any]:
    """The spec to store with the model. It holds the full prompt, which must not change when the built-in ones do."""
    unused = {"rubric"} if mode == "reference" else {"rubric", "reference"}
    paragraphs = [paragraph for paragraph in prompts.TEMPLATES[mode] if not prompts.fields_in(paragraph) & unused]
    template = "\n\n".join(paragraphs)
    settings = JudgeSettings.parse({"mode": mode, "reasoning": False}, "a judge")
    return {"mode": mode, "rubric": rubric, "template": template.replace("{format}", settings.closing(settings.form))}


def sft_examples(rows: Iterable[Row], judge: JudgeSettings, openers: float, seed: int) -> Iterator[TrainingExample]:
    """The rows as SFT examples, with each pair in both orders.

    About a fraction `openers` of the rows also give a negative example: a response truncated to its opening words.
    """
    rng = random.Random(seed)
    openers_due = 0.0

    def in_each_order(
        row: Row, responses: Sequence[Content], value: float, is_opener: bool = False
    ) -> Iterator[TrainingExample]:
        for shown, label in [(responses, value), (responses[::-1], 1 - value)][: len(responses)]:
            try:
                prompt = prompt_for(judge, list(map(row.sample, shown)), judge.form)
            except prompts.CannotJudge as error:
                raise InputError(f"{row.where}: {error}. Mend the row.") from None
            verdict = f"[[{judge.form.words[label]}]]"
            example = {"prompt": as_messages(prompt.text, "user"), "response": verdict, "opener": is_opener}
            yield example | {"row": row.where} | ({KWARGS: prompt.template_kwargs} if prompt.template_kwargs else {})

    for row in rows:
        yield from in_each_order(row, row.responses, 0.5 if row.p_first == 0.5 else float(row.desirable is not False))
        openers_due += openers
        first = as_shown_to_judge(row.sample(row.responses[0]), judge.show_reasoning)
        if openers_due >= 1 and (opening := opener(first.response_text, reference_of(first), rng)):
            openers_due -= 1
            responses = [opening] if row.kind == "thumb" else [opening, row.responses[0]]
            yield from in_each_order(row, responses, 0.0, is_opener=True)

"""What a model is shown, and should answer, as it learns to judge."""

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
from rewardkit.judges.prompts import as_judged
from rewardkit.judges.settings import JudgeSettings
from rewardkit.preference.rows import Row
from rewardkit.verifiers.answers import reference_of

TrainingExample = dict[str, Any]
VERDICT_TOKENS = 16


def mode_of(row: Row) -> str | None:
    """Which kind of judge a row can teach, by preference."""
    is_marked = row.kind == "thumb" or (row.kind == "list" and row.scores and set(row.scores) <= {0, 1})
    if is_marked and reference_of(row.sample("")) is not None:
        return "reference"
    return "pairwise" if row.has_preference else None


def judgements(row: Row, mode: str) -> list[Row]:
    """A row as pairs, or as responses that are right or wrong."""
    if mode == "pairwise" or row.kind == "thumb":
        return list(row.judgements())
    return [
        replace(it, kind="thumb", desirable=bool(mark))
        for it, mark in zip(row.singles(), row.scores or (), strict=True)
    ]


def taught_spec(mode: str, rubric: str | None) -> dict[str, Any]:
    """Stored with the model. It holds the whole prompt, which must not change when the built-in ones do."""
    unused = {"rubric"} if mode == "reference" else {"rubric", "reference"}
    template = "\n\n".join(it for it in prompts.TEMPLATES[mode] if not prompts.fields_in(it) & unused)
    asking = JudgeSettings.parse({"mode": mode, "reasoning": False}, "a judge")
    return {"mode": mode, "rubric": rubric, "template": template.replace("{format}", asking.closing(asking.form))}


def lessons(rows: Iterable[Row], judge: JudgeSettings, openers: float, seed: int) -> Iterator[TrainingExample]:
    """Each pair is taught in both orders.

    For about a share `openers` of the rows, so is a response cut to its opening.
    """
    draw = random.Random(seed)
    owed = 0.0

    def taught(
        row: Row, responses: Sequence[Content], value: float, is_opener: bool = False
    ) -> Iterator[TrainingExample]:
        for shown, own in [(responses, value), (responses[::-1], 1 - value)][: len(responses)]:
            try:
                prompt = prompt_for(judge, list(map(row.sample, shown)), judge.form)
            except prompts.Unaskable as error:
                raise InputError(f"{row.where}: {error}. Mend the row.") from None
            verdict = f"[[{judge.form.words[own]}]]"
            lesson = {"prompt": as_messages(prompt.text, "user"), "response": verdict, "opener": is_opener}
            yield lesson | {"row": row.where} | ({KWARGS: prompt.template_kwargs} if prompt.template_kwargs else {})

    for row in rows:
        yield from taught(row, row.responses, 0.5 if row.p_first == 0.5 else float(row.desirable is not False))
        owed += openers
        first = as_judged(row.sample(row.responses[0]), judge.show_reasoning)
        if owed >= 1 and (cut := opener(first.response_text, reference_of(first), draw)):
            owed -= 1
            yield from taught(row, [cut] if row.kind == "thumb" else [cut, row.responses[0]], 0.0, is_opener=True)

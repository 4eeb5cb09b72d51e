"""The files that RewardBench's own scripts write: a JSON object of columns, or of each subset's score."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardkit.benchmarks.cases import Answer
from rewardkit.benchmarks.records import NOT_RECORDED, Record
from rewardkit.core.errors import InputError
from rewardkit.core.types import Content
from rewardkit.preference.hints import Hints
from rewardkit.preference.readers.formats import NO_HINTS, numbered, read_file, read_object
from rewardkit.preference.rows import BadRow, Records


def read(path: Path, hints: Hints = NO_HINTS) -> Records:
    content = read_object(path, hints) or {}
    if not isinstance(content.get("subset"), list):
        return read_file(path, hints)
    columns = {name: values for name, values in content.items() if isinstance(values, list)}
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(f"{path}: its columns differ in length, so it is damaged. Copy it again.")
    return numbered(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def subset_scores(path: Path, subsets: Sequence[str], hints: Hints) -> tuple[str, dict[str, float]] | None:
    """The model's name and its score on each subset, if that is all that the file holds."""
    content = read_object(path, hints) or {}
    scores = {name: content[name] for name in subsets if name in content}
    for name, score in scores.items():
        if isinstance(score, bool) or not isinstance(score, int | float) or not -0.01 <= score <= 1.01:
            raise InputError(f"{path}: `{name}` is {score!r:.40}. Give its score as a fraction, from 0 to 1.")
    return (str(content.get("model", path.stem)), scores) if scores else None


def recorded_credit(record: Record) -> Answer:
    """For a file that recorded each row's credit, and no scores."""
    [credit] = record.scores("results", count=1)
    return Answer(metrics={"credit": credit or 0.0}, reason=NOT_RECORDED if credit is None else None)


def results(summary: Mapping[str, Any]) -> dict[str, Any]:
    """An evaluation's summary, in the layout of RewardBench's file of subset scores."""
    reward = summary["reward"]
    classifier = "Seq. Classifier" if "labels" in reward else "Custom Classifier"
    return {name: subset["score"] for name, subset in summary["subsets"].items()} | {
        "model": reward.get("model") or reward["name"],
        "model_type": "Generative RM" if summary["is_judge"] else classifier,
        "chat_template": "tokenizer" if reward.get("input") == "chat template" else None,
    }


def prompt_and_responses(texts: Any) -> tuple[Content, list[Content]]:
    """Split whole conversations, as messages or as rendered text, which is all that RewardBench's scripts record."""
    if isinstance(texts, list) and len(texts) > 1:
        if all(isinstance(text, str) for text in texts):
            prompt = os.path.commonprefix(texts)
            return prompt, [text[len(prompt) :] for text in texts]
        if all(map(_is_conversation, texts)):
            return texts[0][:-1], [text[-1:] for text in texts]
    raise BadRow(f"the recorded conversations are {texts!r:.40}. Give texts, or lists of messages.")


def _is_conversation(turns: Any) -> bool:
    return isinstance(turns, list) and bool(turns) and all(isinstance(turn, dict) and "role" in turn for turn in turns)

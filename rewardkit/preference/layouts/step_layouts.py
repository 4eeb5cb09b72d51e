"""Rows of steps: TRL's layout (which is ours), ProcessBench's, PRM800K's and Math-Shepherd's."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rewardkit.core.types import Content
from rewardkit.preference.column_names import plain_name
from rewardkit.preference.layouts import labels
from rewardkit.preference.layouts.columns import Fields, from_cell, key_for
from rewardkit.preference.layouts.conversations import content
from rewardkit.preference.layouts.prompts import own_prompt, required
from rewardkit.preference.readers.cells import decoded, text_of
from rewardkit.preference.rows import BadRow

Labels = Mapping[str, str]
Parsed = dict[str, Any]
StepLabels = Sequence[float | None]
_SHEPHERD_TAG = re.compile(r"(?<=\s)ки(?=\s|$)")
_FIRST_STEP = "Step 1:"


def step_reader(fields: Fields, has_responses: bool) -> Callable[[Fields, Labels], Parsed] | None:
    """Beside a response in another layout, a column of steps only says where that response's steps lie."""
    if _has_completions(fields) or (fields.is_mapped("steps") and fields.filled("steps")):
        return _listed
    if has_responses:
        return None
    if isinstance(decoded(fields.peek("steps")), list):
        return _listed
    question, rated = (from_cell(fields.record.get(key_for(fields.record, name))) for name in ("question", "label"))
    if isinstance(question, Mapping) and isinstance(rated, Mapping) and "steps" in rated:
        return _prm800k
    text = fields.record.get(key_for(fields.record, "input"))
    return _math_shepherd if isinstance(text, str) and _FIRST_STEP in text and _SHEPHERD_TAG.search(text) else None


def _has_completions(fields: Fields) -> bool:
    is_named = plain_name(fields.column("responses")) == "completions" and not fields.is_mapped("responses")
    return is_named and fields.filled("responses") and fields.filled("labels") and not fields.is_mapped("steps")


def _row(
    layout: str,
    prompt: Content,
    steps: Sequence[Any],
    marks: StepLabels,
    final: bool | None,
    reasons: Sequence[Any] = (),
) -> Parsed:
    """One response, whose final verdict is its thumb. After the first wrong step, no step has a label."""
    if not steps:
        raise BadRow("the list of steps is empty. Fill it in.")
    for name, values in (("labels", marks), ("rationales", reasons)):
        if len(values) > len(steps):
            raise BadRow(f"{len(steps)} steps have {len(values)} {name}. Give at most one for each.")
    texts = [_text(step, "steps") for step in steps]
    kept = list(marks[: marks.index(0) + 1] if 0 in marks else marks)
    rationales = [None if reason in (None, "") else _text(reason, "rationales") for reason in reasons[: len(kept)]]
    return {
        **{"kind": "reply" if final is None else "thumb", "layout": layout, "desirable": final, "prompt": prompt},
        "responses": ("\n\n".join(texts),),
        "step_labels": (*kept, *[None] * (len(texts) - len(kept))),
        "rationales": (*rationales, *[None] * (len(texts) - len(rationales))) if any(rationales) else None,
        "meta": {"steps": texts},
    }


def _text(value: Any, name: str) -> str:
    if (text := text_of(value)) is None:
        raise BadRow(f"`{name}` holds {value!r:.40}. Give a list of texts, one for each step.")
    return str(content(text, name))


def _implied_verdict(marks: StepLabels, steps: int) -> bool | None:
    return False if 0 in marks else True if len(marks) == steps and set(marks) == {1} else None


def _listed(fields: Fields, given: Labels) -> Parsed:
    prompt = required(own_prompt(fields), fields)
    steps = fields.sequence("responses" if _has_completions(fields) else "steps") or []
    reasons = fields.sequence("rationales") or ()
    label = fields.take_filled("label")
    word = labels.word_of(label)
    if label is not None and not fields.filled("labels") and word not in given and re.fullmatch(r"-?\d+", word):
        wrong = int(word)
        if not -1 <= wrong < len(steps):
            raise BadRow(f"`{fields.column('label')}` is {wrong}. Give the first wrong step, from 0, or -1 for none.")
        answer = fields.take_column("final_answer_correct")
        final = wrong < 0 if answer in (None, "") else labels.thumb(answer, {})
        until_wrong = [1.0] * len(steps) if wrong < 0 else [1.0] * wrong + [0.0]
        return _row("steps and the first wrong one", prompt, steps, until_wrong, final, reasons)
    marks = [_step_label(mark, given) for mark in fields.sequence("labels") or ()]
    # A `label` that is there but empty says that the verdict is not known.
    implied = None if fields.has("label") else _implied_verdict(marks, len(steps))
    verdict = implied if label is None else labels.thumb(label, given)
    return _row("labelled steps" if marks else "steps with no labels", prompt, steps, marks, verdict, reasons)


def _step_label(mark: Any, given: Labels) -> float | None:
    word = labels.word_of(mark)
    if mark is None or word in ("", "nan"):  # a DataFrame holds a missing number as NaN
        return None
    if word in given or (word in labels.THUMBS and word != "-1"):
        return float(labels.thumb(mark, given))
    if not re.fullmatch(r"\d*\.?\d+(e-\d+)?", word) or float(word) > 1:
        # Beside -1, a 0 may be a neutral rating.
        raise BadRow(
            f"a step's label is {mark!r:.40}. Write true, false, null or a number from 0 to 1, or say what each "
            "means, as in --labels 1=up,0=up,-1=down."
        )
    return float(word)


def _prm800k(fields: Fields, given: Labels) -> Parsed:
    question, label = (from_cell(fields.take_column(name)) for name in ("question", "label"))
    try:
        steps, ratings = _rated_path(question.get("pre_generated_steps"), label["steps"])
    except (KeyError, IndexError, TypeError) as error:
        raise BadRow(f"`label.steps` is not as PRM800K has it ({error!r}). Copy the row again.") from None
    ending = label.get("finish_reason")
    # A rating of 0 is for a step that is not wrong but makes no progress.
    marks = [None if rating is None or ending == "bad_problem" else float(rating >= 0) for rating in ratings]
    final = False if 0 in marks else True if ending == "solution" else None
    row = _row("PRM800K steps", content(question.get("problem"), "question.problem"), steps, marks, final)
    return row | {"reference": question.get("ground_truth_answer")}


def _rated_path(written: list[str] | None, rated: list[Any]) -> tuple[list[str], list[int | None]]:
    """The solution that was written beforehand, or else the one that the labeller chose step by step."""
    if written:
        by_text = [{it["text"]: it["rating"] for it in reversed(step["completions"] or ())} for step in rated]
        return written, [ratings.get(text) for text, ratings in zip(written, by_text, strict=False)]
    path = []
    for step in rated:
        if step["chosen_completion"] is not None:
            path.append(step["completions"][step["chosen_completion"]])
        elif own := step["human_completion"]:
            path.append({"text": own if isinstance(own, str) else own["text"], "rating": 1})
        else:
            path += (step["completions"] or [])[:1]
            break
    return [it["text"] for it in path], [it["rating"] for it in path]


def _math_shepherd(fields: Fields, given: Labels) -> Parsed:
    """`label` is `input` again, with a + or a - in the place of each tag."""
    text = fields.take_column("input")
    marked = fields.take_column("label")
    prompt, first, solution = text.partition(_FIRST_STEP)
    *steps, rest = _SHEPHERD_TAG.split(first + solution)
    if rest.strip():
        raise BadRow("the last step of `input` has no tag. End it with ки.")
    signs = []
    at = len(prompt)
    for step in steps if marked else ():
        if not str(marked).startswith((f"{step}+", f"{step}-"), at):
            raise BadRow("`label` is not `input` with + or - for each ки. Make their texts the same.")
        at += len(step) + 1
        signs.append(float(marked[at - 1] == "+"))
    # The last sign says whether the answer is right, whatever came before it.
    final = bool(signs[-1]) if signs else None
    return _row("Math-Shepherd steps", content(prompt.strip(), "input"), [it.strip() for it in steps], signs, final)

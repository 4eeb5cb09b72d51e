"""Rows of steps: TRL's layout (which is ours), ProcessBench's, PRM800K's and Math-Shepherd's."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rewardkit.core.types import Content
from rewardkit.preference.layouts.columns import Fields, from_cell, key_for
from rewardkit.preference.layouts.conversations import content
from rewardkit.preference.layouts.prompts import prompt_from_columns, required
from rewardkit.preference.rows import STEP_VALUES, BadRow
from rewardkit.preference.values import labels
from rewardkit.preference.values.cells import decoded, text_of
from rewardkit.preference.values.column_names import plain_name

Labels = Mapping[str, str]
Parsed = dict[str, Any]
StepLabels = Sequence[float | None]
_SHEPHERD_TAG = re.compile(r"(?<=\s)ки(?=\s|$)")
_FIRST_STEP = "Step 1:"


def step_parser(fields: Fields, has_responses: bool) -> Callable[[Fields, Labels], Parsed] | None:
    """The parser for a row of steps, or None. Beside a response, a column of steps is only metadata."""
    listed = _valued if fields.filled("step_values") else _listed
    if _has_completions(fields) or (fields.is_mapped("steps") and fields.filled("steps")):
        return listed
    if has_responses:
        return None
    if isinstance(decoded(fields.peek("steps")), list):
        return listed
    question, rated = (from_cell(fields.record.get(key_for(fields.record, name))) for name in ("question", "label"))
    if isinstance(question, Mapping) and isinstance(rated, Mapping) and "steps" in rated:
        return _prm800k
    text = fields.record.get(key_for(fields.record, "input"))
    return _math_shepherd if isinstance(text, str) and _FIRST_STEP in text and _SHEPHERD_TAG.search(text) else None


def _has_completions(fields: Fields) -> bool:
    is_named = plain_name(fields.column("responses")) == "completions" and not fields.is_mapped("responses")
    has_numbers = fields.filled("labels") or fields.filled("step_values")
    return is_named and fields.filled("responses") and has_numbers and not fields.is_mapped("steps")


def _row(
    layout: str,
    prompt: Content,
    steps: Sequence[Any],
    step_labels: StepLabels,
    verdict: bool | None,
    reasons: Sequence[Any] = (),
) -> Parsed:
    """The steps as one response, with the final verdict as binary feedback. Steps after an error have no label."""
    if not steps:
        raise BadRow("the list of steps is empty. Fill it in.")
    for name, values in (("labels", step_labels), ("rationales", reasons)):
        if len(values) > len(steps):
            raise BadRow(f"{len(steps)} steps have {len(values)} {name}. Give at most one for each.")
    texts = [_text(step, "steps") for step in steps]
    has_error = 0 in step_labels and layout != STEP_VALUES  # a value may rise again after a 0
    usable = list(step_labels[: step_labels.index(0) + 1] if has_error else step_labels)
    rationales = [None if reason in (None, "") else _text(reason, "rationales") for reason in reasons[: len(usable)]]
    return {
        "kind": "reply" if verdict is None else "thumb",
        "layout": layout,
        "desirable": verdict,
        "prompt": prompt,
        "responses": ("\n\n".join(texts),),
        "step_labels": (*usable, *[None] * (len(texts) - len(usable))),
        "rationales": (*rationales, *[None] * (len(texts) - len(rationales))) if any(rationales) else None,
        "meta": {"steps": texts},
    }


def _text(value: Any, name: str) -> str:
    if (text := text_of(value)) is None:
        raise BadRow(f"`{name}` holds {value!r:.40}. Give a list of texts, one for each step.")
    return str(content(text, name))


def _implied_verdict(step_labels: StepLabels, steps: int) -> bool | None:
    return False if 0 in step_labels else True if len(step_labels) == steps and set(step_labels) == {1} else None


def _listed(fields: Fields, label_map: Labels) -> Parsed:
    prompt = required(prompt_from_columns(fields), fields)
    steps = fields.sequence("responses" if _has_completions(fields) else "steps") or []
    reasons = fields.sequence("rationales") or ()
    label = fields.take_filled("label")
    word = labels.word_of(label)
    if label is not None and not fields.filled("labels") and word not in label_map and re.fullmatch(r"-?\d+", word):
        error_at = int(word)
        if not -1 <= error_at < len(steps):
            raise BadRow(
                f"`{fields.column('label')}` is {error_at}. Give the first wrong step, from 0, or -1 for none."
            )
        answer = fields.take_column("final_answer_correct")
        is_correct = error_at < 0 if answer in (None, "") else labels.is_desirable(answer, {})
        until_wrong = [1.0] * len(steps) if error_at < 0 else [1.0] * error_at + [0.0]
        return _row("steps and the first wrong one", prompt, steps, until_wrong, is_correct, reasons)
    step_labels = [_step_label(step_label, label_map) for step_label in fields.sequence("labels") or ()]
    # A `label` that is there but empty says that the verdict is not known.
    implied = None if fields.has("label") else _implied_verdict(step_labels, len(steps))
    verdict = implied if label is None else labels.is_desirable(label, label_map)
    layout = "labelled steps" if step_labels else "steps with no labels"
    return _row(layout, prompt, steps, step_labels, verdict, reasons)


def _valued(fields: Fields, label_map: Labels) -> Parsed:
    prompt = required(prompt_from_columns(fields), fields)
    steps = fields.sequence("responses" if _has_completions(fields) else "steps") or []
    values = [None if value is None or value != value else value for value in fields.sequence("step_values") or ()]
    for value in values:
        if value is not None and not (isinstance(value, int | float) and 0 <= value <= 1):
            raise BadRow(f"a step's value is {value!r:.40}. Give null, or scale it to a number from 0 to 1.")
    label = fields.take_filled("label")
    verdict = None if label is None else labels.is_desirable(label, label_map)
    return _row(STEP_VALUES, prompt, steps, [None if value is None else float(value) for value in values], verdict)


def _step_label(step_label: Any, label_map: Labels) -> float | None:
    word = labels.word_of(step_label)
    if step_label is None or word in ("", "nan"):  # a DataFrame holds a missing number as NaN
        return None
    if word in label_map or (word in labels.BINARY_LABELS and word != "-1"):
        return float(labels.is_desirable(step_label, label_map))
    if not re.fullmatch(r"\d*\.?\d+(e-\d+)?", word) or float(word) > 1:
        # Beside -1, a 0 may be a neutral rating.
        raise BadRow(
            f"a step's label is {step_label!r:.40}. Write true, false, null or a number from 0 to 1, or say what each "
            "means, as in --labels 1=up,0=up,-1=down."
        )
    return float(word)


def _prm800k(fields: Fields, label_map: Labels) -> Parsed:
    question, label = (from_cell(fields.take_column(name)) for name in ("question", "label"))
    try:
        steps, ratings = _rated_path(question.get("pre_generated_steps"), label["steps"])
    except (KeyError, IndexError, TypeError) as error:
        raise BadRow(f"`label.steps` is not as PRM800K has it ({error!r}). Copy the row again.") from None
    ending = label.get("finish_reason")
    # A rating of 0 is for a step that is not wrong but makes no progress.
    step_labels = [None if rating is None or ending == "bad_problem" else float(rating >= 0) for rating in ratings]
    verdict = False if 0 in step_labels else True if ending == "solution" else None
    row = _row("PRM800K steps", content(question.get("problem"), "question.problem"), steps, step_labels, verdict)
    return row | {"reference": question.get("ground_truth_answer")}


def _rated_path(pre_generated: list[str] | None, rated: list[Any]) -> tuple[list[str], list[int | None]]:
    """(steps, ratings) of the pre-generated solution, or else of the one that the labeller chose step by step."""
    if pre_generated:
        by_text = [{entry["text"]: entry["rating"] for entry in reversed(step["completions"] or ())} for step in rated]
        return pre_generated, [ratings.get(text) for text, ratings in zip(pre_generated, by_text, strict=False)]
    path = []
    for step in rated:
        if step["chosen_completion"] is not None:
            path.append(step["completions"][step["chosen_completion"]])
        elif human_step := step["human_completion"]:
            path.append({"text": human_step if isinstance(human_step, str) else human_step["text"], "rating": 1})
        else:
            path += (step["completions"] or [])[:1]
            break
    return [entry["text"] for entry in path], [entry["rating"] for entry in path]


def _math_shepherd(fields: Fields, label_map: Labels) -> Parsed:
    """`label` is `input` again, with a + or a - in the place of each tag."""
    text = fields.take_column("input")
    marked = fields.take_column("label")
    prompt, first, solution = text.partition(_FIRST_STEP)
    *steps, rest = _SHEPHERD_TAG.split(first + solution)
    if rest.strip():
        raise BadRow("the last step of `input` has no tag. End it with ки.")
    signs = []
    position = len(prompt)
    for step in steps if marked else ():
        if not str(marked).startswith((f"{step}+", f"{step}-"), position):
            raise BadRow("`label` is not `input` with + or - for each ки. Make their texts the same.")
        position += len(step) + 1
        signs.append(float(marked[position - 1] == "+"))
    # The last sign says whether the answer is right, whatever came before it.
    verdict = bool(signs[-1]) if signs else None
    return _row("Math-Shepherd steps", content(prompt.strip(), "input"), list(map(str.strip, steps)), signs, verdict)

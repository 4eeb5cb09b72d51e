"""The exports of Argilla and Label Studio, as plain records: one for each person who answered a task."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.messages import is_message
from rewardkit.preference.layouts.columns import Fields, number
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values.cells import decoded
from rewardkit.preference.values.column_names import SYNONYMS, plain_name

Record = Mapping[str, Any]
_STUDIO_BOOKKEEPING = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time")
_ARGILLA_BOOKKEEPING = ("_server_id", "status", "inserted_at", "updated_at")


@dataclass(frozen=True)
class _Preference:
    """The answer to a pairwise or ranking question: a side, or the rank of each option."""

    value: Any


@dataclass
class Task:
    """One item that raters were shown, with their answers."""

    fields: dict[str, Any]
    #: Each rater, and their answer to each question.
    answers: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)
    #: Answers that were skipped, discarded or never submitted.
    withdrawn: int = 0
    may_hold_drafts: bool = False

    def records(self, columns: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        """A record for each rater, or one unlabelled record if nobody has answered.

        A label that came with the task is no rater's answer, so it becomes `original_label`.
        """
        stale = () if "label" in columns else SYNONYMS["label"]
        for rater, answers in self.answers or ([] if self.withdrawn else [(None, {})]):
            record = {
                f"original_{name}" if name in answers or plain_name(name) in stale else name: value
                for name, value in self.fields.items()
            }
            for name, answer in answers.items():
                record[name] = answer.value if isinstance(answer, _Preference) else answer
            if question := _question(answers, columns):
                name = question if columns.get("label") else "label"
                record.pop(question)
                record |= _label(name, answers[question], record, columns)
            yield record | ({} if rater in (None, "", "None") else {"rater": rater})


def task_in(record: Any) -> Task | None:
    """The task that a record holds, or None if neither tool wrote the record."""
    if not isinstance(record, dict):
        return None
    try:
        if "annotations" in record and isinstance(record.get("data"), Mapping):
            return _studio(record)
        if "annotation_id" in record and "annotator" in record and "lead_time" in record:
            return _studio_flat(record)
        if "_server_id" in record:
            return _argilla(record) if isinstance(record.get("fields"), Mapping) else _argilla_flat(record)
        if "external_id" in record and any(str(name).endswith("-suggestion") for name in record):
            return _argilla_1(record)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise BadRow(f"it is not as Argilla or Label Studio writes it ({error!r}). Export it again.") from None
    return None


def _question(answers: Mapping[str, Any], columns: Mapping[str, str]) -> str | None:
    """The name of the question that gives the label. Others may ask anything, such as which response is worse."""
    if "label" in columns:
        return next((name for name in answers if plain_name(name) == plain_name(columns["label"])), None)
    names = [
        name for name in answers if isinstance(answers[name], _Preference) or plain_name(name) in SYNONYMS["label"]
    ]
    if len(names) > 1:
        raise InputError(f"{' and '.join(names)} could each be the label. Choose with --columns label={names[0]}.")
    return names[0] if names else None


def _label(name: str, answer: Any, record: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    ranks = answer.value if isinstance(answer, _Preference) else answer
    if isinstance(ranks, list) and len(ranks) > 1:
        raise InputError(
            f"the answer {ranks!r:.60} has no ranks. Argilla's Python client leaves them out of a ranking, whose order "
            "may be the question's own: export from Argilla's web page. Or name another question with --columns label=."
        )
    if not isinstance(answer, _Preference) or not isinstance(ranks, dict):
        return {name: ranks[0] if isinstance(ranks, list) and ranks else ranks}
    if len(ranks) == 2 and Fields(record, columns).has("response_a"):
        return {name: "tie" if len(set(ranks.values())) == 1 else min(ranks, key=ranks.__getitem__)}
    return {name: None, "responses": _take_options(record, list(ranks)), "ranks": list(ranks.values())}


def _take_options(record: dict[str, Any], options: list[str]) -> list[Any]:
    """Remove a ranking's responses from `record`, and return them. Its options name columns, or a list's item ids."""
    named = {plain_name(name): name for name in record}
    if len({plain_name(option) for option in options} & named.keys()) == len(options):
        return [record.pop(named[plain_name(option)]) for option in options]
    for name, items in record.items():
        if isinstance(items := decoded(items), list) and all(isinstance(item, Mapping) for item in items):
            texts = {str(item.get("id")): item.get("body") or item.get("title") for item in items}
            if texts.keys() >= set(options):
                del record[name]
                return [texts[option] for option in options]
    raise InputError(
        f"the ranking's options ({', '.join(options):.100}) are not columns. Give the responses those names."
    )


def _studio(record: Record) -> Task:
    task = Task({"id": record.get("id"), **record["data"]})
    for annotation in record["annotations"] or ():
        if annotation.get("was_cancelled") or annotation.get("skipped"):
            task.withdrawn += 1
            continue
        rater = annotation.get("completed_by")
        results = [result for result in annotation["result"] if "from_name" in result]
        answers = {result["from_name"]: _studio_answer(result["value"]) for result in results}
        task.answers.append((rater.get("email", rater.get("id")) if isinstance(rater, Mapping) else rater, answers))
    return task


def _studio_flat(record: Record) -> Task:
    """JSON-MIN, CSV and TSV have a row for each annotation, in which answers stand beside the task's own fields."""
    fields = {name: value for name, value in record.items() if name not in _STUDIO_BOOKKEEPING}
    history = decoded(fields.get("history"))
    if isinstance(history, list) and any(isinstance(entry, Mapping) and not is_message(entry) for entry in history):
        del fields["history"]  # an annotation's edits, and not the task's earlier turns
    answers = {}
    for name, value in list(fields.items()):
        decoded_value = decoded(value)
        result = decoded_value[0] if isinstance(decoded_value, list) and len(decoded_value) == 1 else decoded_value
        is_result = isinstance(result, Mapping) and len(result) == 1 and result.keys() <= _STUDIO_ANSWERS.keys()
        if is_result or (plain_name(name) in SYNONYMS["label"] and value not in (None, "")):
            answers[name] = _studio_answer(result) if is_result else value
            del fields[name]
    return Task(fields, [(record["annotator"], answers)] if record["annotation_id"] not in (None, "") else [])


def _studio_ranking(buckets: Mapping[str, list[Any]]) -> Any:
    """The ranks in a Ranker's answer. With several buckets, items were sorted into groups and not ranked."""
    ids = next(iter(buckets.values()))
    return _Preference({str(item_id): rank for rank, item_id in enumerate(ids, 1)}) if len(buckets) == 1 else buckets


_STUDIO_ANSWERS: dict[str, Any] = {
    "selected": _Preference,
    "ranker": _studio_ranking,
    "choices": lambda choices: choices[0] if len(choices) == 1 else choices,
    **dict.fromkeys(("rating", "number"), lambda value: value),
}


def _studio_answer(value: Mapping[str, Any]) -> Any:
    if value.keys() == {"text"} and isinstance(value["text"], list):
        return "\n".join(value["text"])
    return next((read(value[kind]) for kind, read in _STUDIO_ANSWERS.items() if kind in value), value)


def _argilla_task(fields: Record, responses: list[tuple[str, Any, Any, Any]]) -> Task:
    """A task from Argilla's responses, each of which is (question, rater, value, status)."""
    answers: dict[Any, dict[str, Any]] = {}
    for question, rater, value, status in responses:
        if status in (None, "submitted") and value is not None:
            answers.setdefault(rater, {})[question] = _argilla_answer(value)
    withdrawn = {rater for _, rater, _, status in responses if status not in (None, "submitted")}
    return Task(dict(fields), list(answers.items()), len(withdrawn))


def _argilla_answer(value: Any) -> Any:
    if isinstance(value, Mapping) and value.keys() == {"rank", "value"}:  # as `datasets` stores a list of objects
        value = [{"value": option, "rank": rank} for option, rank in zip(value["value"], value["rank"], strict=True)]
    if isinstance(value, list) and value and all(isinstance(item, Mapping) and "rank" in item for item in value):
        return _Preference({item["value"]: number(item["rank"], "rank") for item in value})
    return value


def _argilla(record: Record) -> Task:
    """A task from `records.to_json` or `to_disk`, which do not say whether a response was submitted."""
    questions = record["responses"].items()
    responses = [(name, answer["user_id"], answer["value"], None) for name, answers in questions for answer in answers]
    task = _argilla_task({"id": record["id"], **(record.get("metadata") or {}), **record["fields"]}, responses)
    task.may_hold_drafts = record.get("status") != "completed"
    return task


def _argilla_flat(record: Record) -> Task:
    """A task from `to_datasets`, `to_hub` or the web page's export. Suggestions are a model's, and never labels."""
    responses: list[tuple[str, Any, Any, Any]] = []
    for name in (name for name in record if name.endswith(".responses")):
        values, raters, statuses = (decoded(record.get(name + end)) or [] for end in ("", ".users", ".status"))
        answers = zip(raters, values, statuses or [None] * len(values), strict=True)
        responses += [(name.removesuffix(".responses"), *response) for response in answers]
    names = (name for name in record if ".responses" not in name and ".suggestion" not in name)
    return _argilla_task({name: record[name] for name in names if name not in _ARGILLA_BOOKKEEPING}, responses)


def _argilla_1(record: Record) -> Task:
    questions = [name.removesuffix("-suggestion") for name in record if name.endswith("-suggestion")]
    answers = ((name, answer) for name in questions for answer in decoded(record[name]))
    responses = [(name, answer["user_id"], answer["value"], answer["status"]) for name, answer in answers]
    fields = {name: value for name, value in record.items() if name not in questions and "-suggestion" not in name}
    return _argilla_task(fields, responses)

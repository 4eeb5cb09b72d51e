"""Format verifiers: `json`, and `think` for reasoning that is followed by an answer."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reasoning import FORMATS, THINK, ParsedResponse, opens_reasoning, split_reasoning
from rewardkit.core.settings import PathText
from rewardkit.core.storage.documents import read_document
from rewardkit.core.types import Sample, Score, as_messages
from rewardkit.preference.values.cells import decoded
from rewardkit.verifiers import schemas
from rewardkit.verifiers.base import Rule, Verifier
from rewardkit.verifiers.json_text import parse_json, unfenced
from rewardkit.verifiers.references import is_missing
from rewardkit.verifiers.words import NO_ANSWER, has_content
from rewardkit.verifiers.workers import CallFailed

_NO_REASONING = "the response does not begin with reasoning"


class Json(Verifier):
    """1 if the answer is JSON that fits the schema, if there is one, and otherwise 0."""

    kind: ClassVar[str] = "json"
    # pydantic keeps the name `schema` for itself.
    schema_: dict[str, Any] | PathText | None = Field(
        None, alias="schema", description="A JSON Schema, or its file. By default the row's `schema`, if it has one."
    )
    allow_fence: bool = Field(True, description="Whether the whole answer may be one Markdown code block.")

    def builder(self, origin: Origin) -> Builder:
        schema = decoded(self.schema_)
        if isinstance(schema, str):
            schema = read_document(Path(origin.locate(schema)))
        if self.schema_ is not None:
            schemas.compiled(schema)
        return lambda: Rule(self.model_copy(update={"schema_": schema}))

    def plain(self) -> dict[str, Any]:
        return {name.removesuffix("_"): value for name, value in super().plain().items()}

    def check(self, sample: Sample) -> Score:
        schema = self._schema_for(sample)
        answer = sample.answer
        try:
            value = parse_json(unfenced(answer) if self.allow_fence else answer)
        except ValueError as error:
            return Score(0, f"the answer is not JSON: {error}")
        try:
            fault = schema.fault(value) if schema else None
        except CallFailed as failure:
            return Score(None, f"the schema check {failure}", response_fault=True)
        return Score(0, f"the answer breaks the schema at {fault}") if fault else Score(1)

    def _schema_for(self, sample: Sample) -> schemas.Schema | None:
        if self.schema_ is not None:
            return schemas.compiled(self.schema_)
        if "schema" not in sample.meta:
            return None
        if is_missing(sample.meta["schema"]):
            raise InputError("the row's `schema` is empty. Fill it in, with {} if any JSON will do.")
        return schemas.compiled(decoded(sample.meta["schema"]))


class Think(Verifier):
    """1 if the response has well-formed reasoning and then an answer, and otherwise 0."""

    kind: ClassVar[str] = "think"
    opened_in_prompt: bool = Field(
        False, description="The text was sampled elsewhere from a prompt that ended with <think>, so lacks that tag."
    )

    def check(self, sample: Sample) -> Score:
        turns = [turn for turn in as_messages(sample.response, "assistant") if turn["role"] == "assistant"]
        turn = turns[-1] if turns else {}
        text = turn.get("content") or ""
        calls_a_tool = bool(turn.get("tool_calls"))
        if sample.parsed:
            parts = sample.parsed
        elif turn.get("reasoning_content"):
            parts = ParsedResponse(turn["reasoning_content"], text, is_closed=bool(text or calls_a_tool))
        elif self.opened_in_prompt:
            text = THINK.opening_tag + text
            parts = THINK.split(text)
        else:
            parts = split_reasoning(text)
            if parts.reasoning is not None and not opens_reasoning(text):
                return Score(0, f"{_NO_REASONING}. If its prompt opened that, set `opened_in_prompt: true`")
        fault = _fault_in_thinking(parts, text, calls_a_tool)
        return Score(fault is None, fault)


def _fault_in_thinking(parts: ParsedResponse, text: str, calls_a_tool: bool) -> str | None:
    if parts.reasoning is None:
        return _NO_REASONING
    # A format with headers closes other messages with the same tag.
    tags = [style.opening_tag for style in FORMATS]
    tags += [style.closing_tag for style in FORMATS if not style.answer_headers]
    if any(text.count(tag) > 1 or tag in parts.reasoning or tag in parts.answer for tag in tags):
        return "reasoning is opened or closed more than once"
    if not parts.is_closed:
        return "the reasoning is never closed"
    if not has_content(parts.reasoning):
        return "the reasoning is empty"
    answer = parts.answer.strip()
    only_opens = "\n" not in answer and answer.rstrip("*_ ").endswith(":")
    return None if calls_a_tool or (has_content(answer) and not only_opens) else NO_ANSWER

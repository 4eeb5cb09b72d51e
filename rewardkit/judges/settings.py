"""What a judge is asked, and how its answers are read."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rewardkit.core.settings import Settings
from rewardkit.judges import criteria, prompts
from rewardkit.judges.criteria import Criterion, Scale
from rewardkit.judges.parsing import forms
from rewardkit.judges.parsing.forms import VerdictForm
from rewardkit.judges.prompts import CannotJudge
from rewardkit.preference.values.cells import plain
from rewardkit.preference.values.labels import spelling
from rewardkit.verifiers.references import is_missing

_REQUIRED_FIELDS = {
    "pointwise": ("response",),
    "reference": ("response", "reference"),
    "checklist": ("response", "criterion"),
    "pairwise": ("response_a", "response_b"),
    "two-turn": ("response_a", "response_b", "criteria"),
}


class JudgeSettings(Settings):
    mode: Literal["pointwise", "pairwise", "reference", "checklist", "two-turn"] = Field(
        "pointwise",
        description="Whether the judge rates a response, compares two, or checks one against a reference or criteria.",
    )
    rubric: str | None = Field(
        None, min_length=1, description="What the judge should look for, by default the row's `rubric`."
    )
    criteria: list[Criterion] | None = Field(
        None,
        min_length=1,
        description="The criteria of a checklist or two-turn judge, by default the row's `criteria`.",
    )
    column: str | None = Field(
        None, description="A column with each row's rubric or criteria, which are added to the spec's."
    )
    scale: Scale = Field((1, 5), description="The lowest and highest rating of a pointwise judge.")
    reasoning: bool = Field(True, description="Whether the judge is asked to explain before it gives its verdict.")
    show_reasoning: bool = Field(
        False, description="Whether the judge sees a response's reasoning as well as its answer."
    )
    template: str | None = Field(
        None, description="Your own prompt for the judge, with fields such as `{prompt}` and `{response}`."
    )
    pattern: str | None = Field(None, description="A regular expression whose one group captures the verdict.")
    labels: dict[Any, Any] | None = Field(
        None, description="A mapping from the judge's own words to the verdicts that they stand for."
    )
    structured: bool = Field(False, description="Whether the server is asked to enforce a JSON schema on the verdict.")
    weighted: bool = Field(
        False, description="Whether the value is the expected verdict under the judge's token probabilities."
    )
    samples: int = Field(1, ge=1, description="The number of verdicts to sample and average for each question.")
    reflections: int = Field(
        0, ge=0, description="How many times the judge is made to continue its reasoning (budget forcing)."
    )
    reflection_word: str = Field("Wait,", pattern=r"\S", description="The text that starts each of the `reflections`.")

    @field_validator("pattern")
    @classmethod
    def _has_one_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.compile(pattern).groups != 1:
                raise ValueError("put exactly one group in it, around the verdict, and write others as (?:...)")
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from None
        return pattern

    @model_validator(mode="after")
    def _each_judge_setting_is_used(self) -> Self:
        if self.criteria and "mode" not in self.model_fields_set:
            self.mode = "checklist"
        if self.mode != "pointwise":
            self.refuse_unused(["scale"], f"when `mode` is {self.mode}")
        if self.mode not in ("checklist", "two-turn"):
            self.refuse_unused(["criteria"], f"when `mode` is {self.mode}")
        for criterion in self.criteria or () if self.mode == "two-turn" else ():
            criterion.refuse_unused(["weight", "scale", "veto"], "when `mode` is two-turn")
        if "reflections" not in self.model_fields_set:
            self.refuse_unused(["reflection_word"], "without `reflections`")
        if self.structured:
            self.refuse_unused(["pattern", "labels"], "beside `structured`")
        if self.template is not None:
            optional = ["prompt", "reference", "rubric", *(["format"] if self.mode != "two-turn" else [])]
            prompts.check_template(self.template, _REQUIRED_FIELDS[self.mode], optional)
            if "format" not in prompts.fields_in(self.template) and self.mode != "two-turn" and not self.structured:
                self.refuse_unused(["reasoning"], "with a template that has no {format}")
        try:
            if self.criteria and self.column is None:
                criteria.weights_of(self.criteria)
            criterion_forms = [criterion.form for criterion in self.criteria or () if self.mode == "checklist"]
            for form in criterion_forms or [self.form]:
                self.with_labels(form)
        except CannotJudge as error:
            raise ValueError(f"{error}.") from None
        return self

    @property
    def form(self) -> VerdictForm:
        if self.mode == "pointwise":
            return forms.scale(*self.scale)
        return forms.WINNER if self.mode in ("pairwise", "two-turn") else forms.YES_OR_NO

    @property
    def continuations(self) -> tuple[str, ...]:
        return (self.reflection_word,) * self.reflections

    @property
    def compiled_pattern(self) -> re.Pattern[str] | None:
        return None if self.pattern is None else re.compile(self.pattern, re.IGNORECASE | re.MULTILINE)

    def with_labels(self, form: VerdictForm) -> VerdictForm:
        """`form`, extended with the user's `labels`."""
        if self.weighted and not 0 <= form.bounds[0] <= form.bounds[1] <= 9:
            raise CannotJudge("`weighted` needs a scale within 0 to 9, as many models write 10 as a 1 and a 0")
        labels = {spelling(word): form.value(str(meaning)) for word, meaning in (self.labels or {}).items()}
        known = {word: value for word, value in labels.items() if value is not None}
        if unknown := labels.keys() - known.keys():
            raise CannotJudge(f"in `labels`, {min(unknown)!r} must stand for a verdict such as {form.wording}")
        return replace(form, values={**form.values, **known}) if known else form

    def closing(self, form: VerdictForm) -> str:
        return prompts.closing(form, self.reasoning, self.structured)

    def rubric_for(self, meta: Mapping[str, Any]) -> Any:
        row_rubric = None if self.mode in ("checklist", "two-turn") else self._from_row(meta, "rubric", self.rubric)
        return f"{self.rubric}\n\n{row_rubric}" if self.rubric and row_rubric else self.rubric or row_rubric

    def criteria_for(self, meta: Mapping[str, Any]) -> list[Criterion]:
        cell = self._from_row(meta, "criteria", self.criteria)
        checklist = [*(self.criteria or ()), *([] if cell is None else criteria.parse_criteria(cell))]
        if not checklist and self.mode == "checklist":
            raise CannotJudge("the row has no `criteria`. Give them in the spec, or name their column with `column`")
        return checklist or [Criterion(text=text) for text in prompts.CRITERIA]

    def _from_row(self, meta: Mapping[str, Any], name: str, in_spec: Any) -> Any:
        """The row's rubric or criteria. Those in a named `column` add to the spec's; others are only a fallback."""
        value = None if is_missing(cell := plain(meta.get(self.column or name))) else cell
        if self.column is None:
            return None if in_spec else value or None
        if not value:
            raise CannotJudge(f"the row has no `{self.column}`, which `column` names")
        return value

"""The settings of every command that reads data."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from rewardkit.core.settings import Names, Repeatable, Settings, describe, suggestion
from rewardkit.core.types import Sample
from rewardkit.preference.hints import Hints, Mark, Quoting, encoding_named
from rewardkit.preference.values.column_names import SYNONYMS, plain_name
from rewardkit.preference.values.labels import BINARY_LABELS, SIDES, word_of


def as_mapping(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): "" if item is None else str(item) for key, item in value.items()}
    if not isinstance(value, str | list):
        return value
    entries = [entry.partition("=") for entry in ",".join([value] if isinstance(value, str) else value).split(",")]
    if not all(equals for _, equals, _ in entries):
        raise ValueError("write it as name=value,name=value")
    return {key.strip(): item.strip() for key, _, item in entries}


def describe_data(data: Any) -> Any:
    if not isinstance(data, list | tuple):
        return describe(data)
    return f"<{len(data)} rows>" if data and isinstance(data[0], Mapping | Sample) else list(map(describe_data, data))


NameMap = Annotated[dict[str, str], BeforeValidator(as_mapping), Repeatable]
Data = Annotated[Any, Repeatable]


def _known_encoding(name: str) -> str:
    try:
        encoding_named(name)
    except (LookupError, ValueError):
        raise ValueError("no encoding has that name. Give one such as cp1252, cp1250, mac-roman or shift_jis") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]
DECIMAL_HELP = "The decimal mark of an ambiguous number such as 1,234. By default, it is inferred from the column."
ENCODING_HELP = "The encoding of text files that have no byte-order mark, such as cp1250. By default, UTF-8."
QUOTING_HELP = (
    "Whether a table's quotes enclose cells (csv) or are text (none). By default, a TSV file must show which."
)
#: Settings that only decide which rows are read. They may change on resume, as the rows' fingerprint is compared.
READING_SETTINGS = {"columns", "labels", "decimal", "encoding", "quoting"}


class DataSettings(Settings):
    data: Data = Field(description="A file, a folder or a hub id (owner/name[@config][:split]). Repeat to mix data.")
    columns: NameMap = Field({}, description="Your column for each field, as in prompt=question,chosen=best.")
    labels: NameMap = Field({}, description="What your labels mean, as in 1=a,2=b,0=tie or 5=up,1=down.")
    decimal: Mark | None = Field(None, description=DECIMAL_HELP)
    encoding: Encoding | None = Field(None, description=ENCODING_HELP)
    quoting: Quoting | None = Field(None, description=QUOTING_HELP)
    skip_bad_rows: bool = Field(False, description="Count malformed rows and go on, instead of stopping at the first.")

    @property
    def hints(self) -> Hints:
        return Hints(self.columns, self.decimal, self.encoding, self.quoting)

    @property
    def rating_names(self) -> list[str]:
        """The ratings that every row is read for, if the command uses ratings and nothing else."""
        return []

    def _described(self, name: str) -> Any:
        return describe_data(getattr(self, name)) if name in ("data", "eval_data") else super()._described(name)

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, columns: dict[str, str]) -> dict[str, str]:
        for field in columns:
            if field not in SYNONYMS:
                raise ValueError(
                    f"our field goes on the left, and {field!r} is none of {', '.join(SYNONYMS)}"
                    + suggestion(field, SYNONYMS).replace(" Did", "; did").rstrip("?")
                )
        return columns

    @field_validator("labels")
    @classmethod
    def _known_meanings(cls, labels: dict[str, str]) -> dict[str, str]:
        labels = {word_of(label): word_of(meaning) for label, meaning in labels.items()}
        if not all(meaning in SIDES or meaning in BINARY_LABELS for meaning in labels.values()):
            raise ValueError("a label can mean a, b, tie, up or down")
        return labels


class RatingSettings(DataSettings):
    """The settings of a command that can read numeric ratings of single responses."""

    ratings: Names = Field(
        [], description="The columns of numeric ratings, as in helpfulness,correctness. By default `rating`."
    )

    @property
    def rating_names(self) -> list[str]:
        return self.ratings or (["rating"] if self.columns.get("rating") else [])

    @model_validator(mode="after")
    def _ratings_are_clear(self) -> Self:
        if len(set(map(plain_name, self.ratings))) < len(self.ratings):
            raise ValueError("`ratings` names a column twice. Remove one.")
        if self.ratings and "rating" not in self.ratings and self.columns.get("rating"):
            raise ValueError("`columns` rating=NAME has no effect beside `ratings`. Name that column in `ratings`.")
        if self.rating_names and self.labels:
            raise ValueError("`labels` has no effect on ratings, which are numbers. Remove it.")
        return self

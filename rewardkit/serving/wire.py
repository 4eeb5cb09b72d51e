"""Samples, scores and verdicts as JSON, for the server and the client."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import ParsedResponse
from rewardkit.core.storage.files import to_json
from rewardkit.core.types import Sample, Score, Span, Verdict

#: Rises only if an older client could misread the server.
PROTOCOL = 1
BUDGET_SPENT = 402
ANOTHER_REWARD = 412
#: Token ids mean nothing without the policy's tokenizer, which a server does not have.
SAMPLE_FIELDS = [field.name for field in fields(Sample) if field.name != "token_ids"]
_PARSED = TypeAdapter(ParsedResponse)


def encoded(value: Any) -> bytes:
    """JSON in UTF-8. A lone surrogate, which UTF-8 cannot hold, is written as its JSON escape."""
    return to_json(value).encode(errors="backslashreplace")


def plain_sample(sample: Sample, reads: Sequence[str] | None) -> dict[str, Any]:
    """The sample as a JSON object, with only the columns that the reward `reads`."""
    meta = {name: value for name, value in sample.meta.items() if reads is None or name in reads}
    plain = vars(sample) | {"meta": meta, "parsed": sample.parsed and asdict(sample.parsed)}
    return {name: value for name, value in plain.items() if name in SAMPLE_FIELDS}


def read_sample(row: Any) -> Sample:
    if not isinstance(row, dict) or not row.keys() >= {"prompt", "response"}:
        raise InputError("a sample is an object with a `prompt` and a `response`")
    if unknown := row.keys() - SAMPLE_FIELDS:
        raise InputError(f"a sample has no field {min(unknown)!r:.40}. Put other columns in `meta`")
    if not isinstance(meta := row.get("meta") or {}, dict):
        raise InputError("a sample's `meta` is an object")
    finished = row.get("finished", True)
    tokens = row.get("tokens")
    if not isinstance(finished, bool) or not (tokens is None or (type(tokens) is int and tokens >= 0)):
        raise InputError("a sample's `finished` is true or false, and its `tokens` is a count")
    parsed = _read_parsed(row.get("parsed"))
    return Sample(row["prompt"], row["response"], row.get("reference"), meta, finished, tokens, parsed)


def _read_parsed(plain: Any) -> ParsedResponse | None:
    try:
        return None if plain is None else _PARSED.validate_python(plain)
    except ValidationError:
        raise InputError(
            "a sample's `parsed` holds `reasoning` (text or null), `answer` and, if that is false, `is_closed`"
        ) from None


def read_score(plain: Mapping[str, Any]) -> Score:
    return _from_fields(Score, {**plain, "spans": tuple(_from_fields(Span, span) for span in plain["spans"])})


def read_verdict(plain: Mapping[str, Any]) -> Verdict:
    return _from_fields(Verdict, {**plain, "orders": tuple(plain["orders"])})


def _from_fields(cls: Any, plain: Mapping[str, Any]) -> Any:
    """A dataclass from the fields that it knows, as a newer server may send more and an older one fewer."""
    return cls(**{field.name: plain[field.name] for field in fields(cls) if field.name in plain})

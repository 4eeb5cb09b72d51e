"""JSON Schema validation that never fetches a `$ref`, and runs under a time limit."""

import json
import sys
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from rewardkit.core.errors import InputError
from rewardkit.verifiers.workers import Workers

#: CPU seconds for one response.
TIMEOUT_SECONDS = 5.0
_WORKERS = Workers("rewardkit.verifiers.schemas:fault_in_worker", warm_up=["{}", None])
# A recursive schema takes many frames for each of the 64 levels that an answer may have.
_WORKER_RECURSION_LIMIT = 5000
_KEYWORDS_OF_TYPE = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_BRANCHES = ("allOf", "anyOf", "oneOf")


class Schema:
    def __init__(self, text: str) -> None:
        self._text = text
        schema = json.loads(text)
        names_a_draft = "$schema" in schema
        draft = validators.validator_for({"$schema": str(schema.get("$schema"))}, default=None)
        if names_a_draft and draft is None:
            raise InputError(f"the schema's `$schema`, {schema['$schema']!r:.80}, is no known draft. Remove it.")
        draft = draft or Draft202012Validator
        # With `$schema` left in, a reference to the root would go back to the stock validator.
        schema.pop("$schema", None)
        try:
            draft.check_schema(schema)
        except SchemaError as error:
            raise InputError(f"the schema is not valid at {error.json_path}: {error.message:.200}. Mend it.") from None
        if schema and not schema.keys() & draft.VALIDATORS.keys():
            raise InputError(
                f"the schema would accept anything, as none of {list(schema)!r:.80} is a rule of JSON Schema. "
                "Give the schema itself, such as {type: object}."
            )
        root = specification_with(draft.META_SCHEMA["$schema"]).create_resource(schema)
        _check_references(root, Registry().resolver_with_root(root))
        _imply_types(schema)
        # An empty registry has no way to fetch. The default one would go to the network.
        self.validator = validators.extend(draft, {"uniqueItems": _unique_items})(schema, registry=Registry())
        try:
            list(self.validator.iter_errors(None))
        except (Unresolvable, RecursionError):
            raise InputError("the schema has a `$ref` that leads nowhere, or only back to itself. Mend it.") from None

    def fault(self, value: Any) -> str | None:
        """The first way in which `value` breaks the schema. Raises CallFailed."""
        return _WORKERS.call(self._text, value, timeout=TIMEOUT_SECONDS)


_from_text = lru_cache(maxsize=256)(Schema)


def fault_in_worker(schema_text: str, value: Any) -> str | None:
    sys.setrecursionlimit(_WORKER_RECURSION_LIMIT)
    error = next(_from_text(schema_text).validator.iter_errors(value), None)
    if error is None:
        return None
    # A key of the answer may hold half of a surrogate pair, which no file of results could.
    return f"{error.json_path:.80}: {error.message:.200}".encode(errors="backslashreplace").decode()


def compiled(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        raise InputError(f"a schema is a JSON object, not {schema!r:.60}. Write it like {{type: object}}.")
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema holds what JSON cannot ({error}). Put that value in quotes.") from None
    return _from_text(text)


def _check_references(resource: Resource[Any], resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            try:
                resolver.lookup(str(resource.contents[keyword]))
            except (Unresolvable, ValueError):
                raise InputError(
                    f"the schema refers to {resource.contents[keyword]!r:.80}, which is not inside it. "
                    "Nothing is fetched: copy that part under `$defs`."
                ) from None
    for part in resource.subresources():
        if isinstance(part.contents, dict):
            _check_references(part, resolver.in_subresource(part))


def _imply_types(schema: Any, is_typed: bool = False) -> None:
    """Give a schema with no `type` the type that its rules describe. By the standard, `4` passes `required: [a]`."""
    if not isinstance(schema, dict):
        return
    is_typed = is_typed or bool(schema.keys() & {"type", "enum", "const", "$ref", "$dynamicRef"})
    branches = [branch for keyword in _BRANCHES for branch in schema.get(keyword, ())]
    rules = {keyword for keyword, rule in schema.items() if rule is not True or keyword == "uniqueItems"}
    types = [name for name, keywords in _KEYWORDS_OF_TYPE.items() if keywords & rules]
    if types and not is_typed and not any(isinstance(branch, dict) and "type" in branch for branch in branches):
        schema["type"] = types
    for branch in branches:
        _imply_types(branch, is_typed or bool(types))
    for keyword in ("properties", "patternProperties", "$defs", "definitions"):
        for part in schema[keyword].values() if isinstance(schema.get(keyword), dict) else ():
            _imply_types(part)
    for keyword in ("items", "prefixItems", "additionalProperties"):
        for part in schema[keyword] if isinstance(schema.get(keyword), list) else [schema.get(keyword)]:
            _imply_types(part)


def _unique_items(validator: Any, is_required: bool, value: Any, schema: Any) -> Iterator[Any]:
    """`uniqueItems` by hashing. The stock rule compares every two objects, and would time out on a long answer."""
    if is_required and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("an item stands twice")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)

"""What `Annotated` adds to a schema: a note, or the limits of annotated-types, msgspec and pydantic."""

import re
from collections.abc import Iterable
from datetime import timedelta
from decimal import Decimal
from typing import Any

from coderuntime.authoring.standard import TIME
from coderuntime.core.binding.schemas import Schema
from coderuntime.core.errors import ConfigError

_NUMERIC = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_SIZED = {"array": "Items", "object": "Properties"}


def constrained(schema: Schema, extras: Iterable[Any]) -> Schema:
    schema = dict(schema)
    for extra in extras:
        if isinstance(extra, str):
            schema["description"] = extra
            continue
        if isinstance(getattr(extra, "description", None), str):
            schema["description"] = extra.description
        if isinstance(getattr(extra, "metadata", None), list):  # pydantic's Field
            schema = constrained(schema, extra.metadata)
        for name in (*_NUMERIC, "min_length", "max_length", "pattern"):
            if (limit := getattr(extra, name, None)) is not None:
                schema = _limited(schema, name, limit)
    return schema


def _limited(schema: Schema, name: str, limit: Any) -> Schema:
    if "anyOf" in schema:
        return {**schema, "anyOf": [_limited(each, name, limit) for each in schema["anyOf"]]}
    if schema.get("type") == "null":
        return schema
    if name in _NUMERIC:
        limit = limit.total_seconds() if isinstance(limit, timedelta) else limit
        if type(limit) not in (int, float, Decimal):
            raise ConfigError(f"the limit {name}={limit!r} is not a number. Check it in the handler.")
        return {**schema, _NUMERIC[name]: limit}
    if schema.get("type") == TIME["type"]:  # Only its text can be held to the limit.
        schema = {**schema, "type": "string"}
    if name == "pattern":
        try:
            return {**schema, "pattern": re.compile(limit).pattern}
        except re.error as error:
            raise ConfigError(f"the pattern {limit!r} is not one that Python can read: {error}.") from None
    return {**schema, name[:3] + _SIZED.get(str(schema.get("type")), "Length"): limit}

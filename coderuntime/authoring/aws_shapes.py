"""botocore's description of an operation, as schemas and as a sentence. Nothing here imports botocore."""

import html
import re
from typing import Any

from coderuntime.core.binding.schemas import Schema

_TYPES = {
    "blob": "bytes",
    "boolean": "boolean",
    "double": "number",
    "float": "number",
    "integer": "integer",
    "long": "integer",
    "string": "string",
    "timestamp": "datetime",
}
_LEVELS = 3  # Deeper structures are a plain dict in the stub. botocore still checks them.
_MOST_CHOICES, _SENTENCE_CHARS = 10, 200
_ASIDE = re.compile(r"<(note|important)>.*?</\1>", re.S)


def first_sentence(documentation: str) -> str:
    """Many pages start with a notice that says nothing of the operation, so those are passed over."""
    paragraph = _ASIDE.sub("", documentation).partition("</p>")[0]
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", paragraph)).split())
    sentence = re.split(r"(?<=[.!?]) (?=[A-Z])", text, maxsplit=1)[0]
    return sentence if len(sentence) <= _SENTENCE_CHARS else f"{sentence[:_SENTENCE_CHARS]}..."


def arguments_schema(operation: Any) -> Schema:
    shape = operation.input_shape
    schema: Schema = (
        _schema(shape, (), False) if shape else {"type": "object", "properties": {}, "required": []}
    )
    fields = schema["properties"]
    for name in schema["required"]:
        if sentence := first_sentence(shape.members[name].documentation):
            fields[name]["description"] = sentence
    if operation.service_model.service_name == "s3" and "CopySource" in fields:  # botocore takes a dict too.
        fields["CopySource"] |= {"type": ["string", "object"]}
    return {**schema, "additionalProperties": False}


def result_schema(operation: Any) -> Schema:
    return _schema(operation.output_shape, (), True) if operation.output_shape else {"type": "object"}


def _schema(shape: Any, above: tuple[str, ...], returned: bool, typed: bool = False) -> Schema:
    is_json = shape.serialization.get("jsonvalue") or getattr(shape, "is_document_type", False)
    if is_json or (returned and shape.name == "policyDocumentType"):  # botocore parses IAM's policies.
        return {}
    if shape.name == "AttributeValue" and shape.type_name == "structure" and not returned and not typed:
        # The client of a DynamoDB resource takes plain values for these.
        return {"anyOf": [_schema(shape, above, returned, typed=True), {}]}
    if shape.serialization.get("eventstream"):
        return {"type": "array", "items": {"type": "object"}}
    if shape.type_name == "structure":
        if shape.name in above or len(above) == _LEVELS:
            return {"type": "object"}
        members, above = shape.members, (*above, shape.name)
        return {
            "type": "object",
            "properties": {name: _schema(each, above, returned) for name, each in members.items()},
            # botocore makes up an idempotency token where none is given.
            "required": [x for x in shape.required_members if "idempotencyToken" not in members[x].metadata],
        }
    if shape.type_name == "list":
        return {"type": "array", "items": _schema(shape.member, above, returned)}
    if shape.type_name == "map":
        return {"type": "object", "additionalProperties": _schema(shape.value, above, returned)}
    if not returned and 0 < len(getattr(shape, "enum", ())) <= _MOST_CHOICES:
        # The service may know values that this botocore does not.
        return {"anyOf": [{"type": "string", "enum": [*shape.enum]}, {"type": "string"}]}
    return {"type": _TYPES[shape.type_name]} if shape.type_name in _TYPES else {}

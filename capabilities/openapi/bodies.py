"""A request's body: which of its media types to send, the arguments that make it up, and its bytes."""

import json
import re
from collections.abc import Iterator, Mapping
from email.message import Message
from typing import Any

import httpx

from coderuntime.capabilities.openapi import schemas
from coderuntime.capabilities.openapi.document import Document, Node, table
from coderuntime.capabilities.openapi.schemas import Inputs, Schema
from coderuntime.capabilities.openapi.styles import Style, all_pairs, compact, several, word

_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_MEDIA_TYPE = r"^[\w.+-]+/[\w.+-]+( ?;[ -~]*)?$"
_BYTES: Schema = {"x-bytes": True}
_NAMED = {"filename": {"type": "string"}, "content": _BYTES, "content_type": {"type": "string"}}
_FILE = {
    "anyOf": [
        _BYTES,
        {"type": "object", "properties": _NAMED, "required": ["content"], "additionalProperties": False},
    ]
}
_RECORDS: dict[str, Schema] = {
    _FORM: {"type": "object"},
    _MULTIPART: {"type": "object", "additionalProperties": {"anyOf": [{}, _BYTES]}},
}
"""The schema of a form whose fields are not listed."""


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


class Body:
    """A record's fields are arguments of their own, so that rules can test them. Any other body is one."""

    def __init__(self, document: Document, given: Node, inputs: Inputs) -> None:
        content = table(given["content"], "a body's content")
        media_type = min(content, key=lambda each: (not is_json(each), each != _MULTIPART, each != _FORM))
        media = table(content[media_type], "a media type")
        self._document, self._inputs, self._files = document, inputs, set[str]()
        self._encodings = table(media.get("encoding"), "an encoding")
        self._is_required = given.get("required") is True
        whole = schemas.without_null(document, media.get("schema"))
        if "*" in media_type:
            is_record = "properties" in whole or whole.get("type") in ("object", "array")
            media_type = "application/json" if is_record else "application/octet-stream"
        self._type, self._kind = media_type, media_type.partition(";")[0].strip().lower()
        is_form = self._kind in (_FORM, _MULTIPART)
        self.is_spread = (is_form or is_json(media_type)) and self._is_record(whole)
        self.others: Any = False
        """The schema of the fields that it does not list."""
        if self.is_spread:
            listed = schemas.fields(document, whole, "readOnly")
            self.fields = {name: self._field(name, each) for name, each in listed.items()}
            self.required = [name for name in whole.get("required", ()) if name in listed]
            self.required *= self._is_required
            self.others = inputs.convert(whole.get("additionalProperties", False))
        else:
            schema = inputs.convert(media.get("schema")) if is_form or is_json(media_type) else _BYTES
            about = schemas.note(given.get("description")) or f"Sent as {self._kind}."
            schema = _RECORDS.get(self._kind) or (schema if isinstance(schema, dict) else {})
            self.fields = {"body": {"description": about, **schema}}
            self.required = ["body"] * self._is_required

    def encode(self, given: Mapping[str, Any]) -> tuple[bytes | None, dict[str, str]]:
        """The bytes, and the header that describes them."""
        if not given and not self._is_required:
            return None, {}
        value: Any = given if self.is_spread else given["body"]
        if is_json(self._type):
            return json.dumps(value).encode(), {"content-type": self._type}
        if self._kind == _FORM:
            names = [*value, *(self.fields if self.is_spread else ())]
            pairs = all_pairs(((self._style(name), each) for name, each in value.items()), names)
            return "&".join(pairs).encode(), {"content-type": self._type}
        if self._kind != _MULTIPART:
            return _encoded(value, self._type), {"content-type": self._type}
        if not (parts := [(name, part) for name, each in value.items() for part in self._parts(name, each)]):
            return b"--empty--\r\n", {"content-type": f"{_MULTIPART}; boundary=empty"}
        encoded = httpx.Request("POST", "/", files=parts)
        return encoded.read(), {"content-type": encoded.headers["content-type"]}

    def _is_record(self, whole: Schema) -> bool:
        """Alternatives that only say which of its fields go together are left to the server."""
        listed = whole.get("properties", {})
        branches = [schemas.merged(self._document, each) for each in whole.get("anyOf", ())]
        named = {name for each in branches for name in each.get("properties", ())}
        return bool(listed) and {*named, *whole.get("required", ())} <= listed.keys()

    def _field(self, name: str, schema: Any) -> Any:
        if self._kind == _FORM:
            self._style(name)  # A mistake in it shows now.
        if self._kind == _MULTIPART:
            whole = schemas.without_null(self._document, schema)
            is_list = "items" in whole
            one = schemas.merged(self._document, whole["items"]) if is_list else whole
            is_bare = not one.keys() - {"description", "title"}
            if one.get("format") == "binary" or "contentMediaType" in one or is_bare:
                self._files.add(name)
                about = {"description": schemas.note(whole.get("description"))}
                return about | ({"type": "array", "items": _FILE} if is_list else _FILE)
        return self._inputs.convert(schema)

    def _style(self, name: str) -> Style:
        given = table(self._encodings.get(name), "an encoding")
        return Style.of(name, "query", given, is_json(str(given.get("contentType"))))

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str | None, bytes, str | None]]:
        """The file name, content and type of each part of a field."""
        if not isinstance(name, str):
            raise ValueError(f"a field's name must be text, not {name!r}")
        stated = str(table(self._encodings.get(name), "an encoding").get("contentType", ""))
        kind = stated if re.fullmatch(_MEDIA_TYPE, stated) else None  # Not a list or a pattern.
        is_file = name in self._files or (not self.is_spread and any(map(_is_file, several(value))))
        if not is_file and is_json(stated):
            yield None, compact(value).encode(), kind
            return
        for each in several(value):
            if not is_file:
                own = "application/json" if isinstance(each, dict | list) else kind
                yield None, _encoded(word(each), own), own
                continue
            if not (name in self._files or isinstance(each, str) or _is_file(each)):
                raise ValueError(f"{name!r} mixes files with other values")
            file = each if isinstance(each, dict) else {"content": each}
            if "content_type" in file and not re.fullmatch(_MEDIA_TYPE, file["content_type"]):
                raise ValueError(f"{file['content_type']!r} is no media type")
            own = file.get("content_type", kind)
            yield file.get("filename") or name, _encoded(file["content"], own), own


def _is_file(value: Any) -> bool:
    """Where the document does not say, the value does."""
    if isinstance(value, dict) and value.keys() <= _NAMED.keys():
        named = all(isinstance(value[key], str) for key in value.keys() - {"content"})
        return named and isinstance(value.get("content"), bytes | str if "filename" in value else bytes)
    return isinstance(value, bytes)


def _encoded(content: str | bytes, media_type: str | None) -> bytes:
    """Text goes in the charset that its type names, or the server would read other characters."""
    if not isinstance(content, str):
        return content
    (header := Message())["content-type"] = media_type or "text/plain"
    try:
        return content.encode(header.get_content_charset("utf-8"))
    except LookupError as error:
        raise ValueError(f"{error}. Pass bytes") from None

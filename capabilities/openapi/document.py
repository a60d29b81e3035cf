"""Reading an OpenAPI document, and following its references. Nothing is ever fetched."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from coderuntime import ConfigError
from coderuntime.text import read_text

Spec = Mapping[str, Any] | str | os.PathLike[str]
Node = Mapping[str, Any]

_LONGEST_FILE = 256 << 20


class Document:
    def __init__(self, spec: Spec) -> None:
        if not isinstance(spec, Mapping | str | os.PathLike):
            raise ConfigError(f"spec must be a dict or the path of a file, not {type(spec).__name__}.")
        root = spec if isinstance(spec, Mapping) else _read(os.fspath(spec))
        if isinstance(root, Mapping) and "swagger" in root:
            raise ConfigError(
                "this is a Swagger 2 document. Convert it to OpenAPI 3 first, as with swagger2openapi."
            )
        if not isinstance(root, Mapping) or "openapi" not in root:
            raise ConfigError('this is no OpenAPI document: it has no "openapi" version at its top.')
        if not re.match(r"3(\.[01](\.|$)|$)", str(root["openapi"])):
            raise ConfigError(f"OpenAPI {root['openapi']} is not supported. Give a 3.0 or 3.1 document.")
        if not isinstance(root.get("paths"), Mapping):
            raise ConfigError('the document has no "paths", and so no operations.')
        self.root: Node = root

    def target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise ConfigError(
                f"$ref {reference!r} is outside the document, and is never fetched. Bundle it into one file."
            )
        found: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            numbered = step.isdecimal() and not (isinstance(found, Mapping) and step in found)
            try:
                found = found[int(step) if numbered else step]
            except (LookupError, TypeError, ValueError):
                raise ConfigError(f"$ref {reference!r} points at nothing.") from None
        return found

    def resolved(self, node: Any, what: str) -> Node:
        """The object that `node` is or refers to. What stands beside a `$ref` wins."""
        seen = set()
        while "$ref" in (node := table(node, what)):
            target = table(self.target(node["$ref"]), what)
            if id(target) in seen:
                raise ConfigError(f"$ref {node['$ref']!r} leads back to itself.")
            seen.add(id(target))
            node = {**target, **{key: value for key, value in node.items() if key != "$ref"}}
        return dict(node)


def table(node: Any, what: str) -> Node:
    if node is not None and not isinstance(node, Mapping):
        raise ConfigError(f"{what} must be an object, not {type(node).__name__}.")
    return node or {}


def items(node: Any, what: str) -> list[Any]:
    if node is not None and not isinstance(node, list | tuple):
        raise ConfigError(f"{what} must be a list, not {type(node).__name__}.")
    return list(node or ())


def _read(path: str) -> Any:
    if re.match("https?://", path):
        raise ConfigError("spec is a URL, and nothing is fetched. Download the document, and give its path.")
    if "\n" in path or path.lstrip().startswith("{"):
        raise ConfigError("spec is the document's text. Pass it parsed, or pass the path of its file.")
    if os.path.isfile(path) and os.path.getsize(path) > _LONGEST_FILE:
        raise ConfigError(f"{path} is larger than {_LONGEST_FILE >> 20} MB. Cut it down to what you need.")
    text = read_text(path)
    if path.lower().endswith((".yaml", ".yml")) or not text.lstrip().startswith("{"):
        from coderuntime.capabilities.openapi import yaml_text

        return yaml_text.parse(text, path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{where} is not JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path} is nested too deep, or holds a number that is too long.") from None

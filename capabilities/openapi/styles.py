"""How a value is spelled in a path, query, header, cookie or form: OpenAPI's `style` and `explode`."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

from coderuntime import ConfigError
from coderuntime.capabilities.openapi.document import Node

_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
_BETWEEN = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
escape: Callable[[str], str] = partial(quote, safe="")


@dataclass(frozen=True, slots=True)
class Style:
    name: str
    style: str
    explode: bool
    as_json: bool

    @classmethod
    def of(cls, name: str, place: str, given: Node, as_json: bool) -> "Style":
        style = given.get("style") or _STYLES[place][0]
        if style not in _STYLES[place]:
            raise ConfigError(f"{name!r} has the style {style!r}, which the {place} does not take.")
        return cls(name, style, given.get("explode", style == "form") is True, as_json)

    def text(self, value: Any, escape: Callable[[str], str]) -> str:
        """For a path or a header."""
        if self.style == "matrix":
            return "".join(f";{each.removesuffix('=')}" for each in self.pairs(value, escape))
        start = "." if self.style == "label" else ""
        if self.explode and isinstance(value, dict) and not self.as_json:
            return start + (start or ",").join(self.pairs(value, escape))
        return start + (start if start and self.explode else ",").join(map(escape, self._words(value)))

    def pairs(self, value: Any, escape: Callable[[str], str] = escape) -> list[str]:
        """Each `name=value`, for a query, a form or a cookie."""
        if self.style == "deepObject" and not self.as_json:
            return [f"{escape(name)}={escape(word(each))}" for name, each in _leaves(self.name, value)]
        if self.explode and isinstance(value, dict) and not self.as_json:
            every = ((name, each) for name, given in value.items() for each in several(given))
            return [f"{escape(name)}={escape(word(each))}" for name, each in every]
        words = [*map(escape, self._words(value))]
        if words and not self.explode:
            words = [_BETWEEN.get(self.style, ",").join(words)]
        return [f"{escape(self.name)}={each}" for each in words]

    def _words(self, value: Any) -> list[str]:
        if self.as_json:
            return [compact(value)]
        flat = [each for pair in value.items() for each in pair] if isinstance(value, dict) else value
        return [*map(word, several(flat))]


def all_pairs(values: Iterable[tuple[Style, Any]], names: Collection[str]) -> Iterator[str]:
    """The keys of an exploded record must not stand in for `names`, the arguments that rules have tested."""
    taken = {*map(escape, names)}
    for style, value in values:
        pairs = style.pairs(value)
        for name in ({each.partition("=")[0] for each in pairs} & taken) - {escape(style.name)}:
            raise ValueError(f"{style.name!r} has the key {name!r}, which is an argument of its own")
        yield from pairs


def several(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]


def word(value: Any) -> str:
    return value if isinstance(value, str) else compact(value)


def compact(value: Any) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    except TypeError as error:  # Only a multipart body has such values.
        raise ValueError(f"a field must be a file or JSON data: {error}") from None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}[{key}]", each)
    elif value is not None:
        yield name, value

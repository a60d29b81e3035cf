"""One operation of a document: the tool that it becomes, and the request that a call of it makes."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from coderuntime import ConfigError, InvalidCall, Resource
from coderuntime.capabilities.http import RESERVED_HEADERS, checked_headers
from coderuntime.capabilities.http.exchange import Outgoing
from coderuntime.capabilities.http.urls import Url, parse
from coderuntime.capabilities.openapi import schemas
from coderuntime.capabilities.openapi.bodies import Body, is_json
from coderuntime.capabilities.openapi.document import Document, Node, items, table
from coderuntime.capabilities.openapi.routes import PLACEHOLDER, Route, Routes
from coderuntime.capabilities.openapi.schemas import Inputs, Results, Schema
from coderuntime.capabilities.openapi.styles import Style, all_pairs, escape

_PLACES = ("path", "query", "header", "cookie")
_IGNORED_HEADERS = ("accept", "content-type", "authorization", "cookie")
_LONGEST_DESCRIPTION = 1000


class Operation:
    """`supplied` are the headers that the host's credentials fill in, which are therefore no arguments."""

    def __init__(
        self,
        document: Document,
        given: Node,
        routes: Routes,
        route: Route,
        base: Url,
        supplied: Collection[str],
    ) -> None:
        self.route, self.base = route, base
        self._document, self._given, self._routes = document, given, routes
        self._parameters: dict[str, tuple[str, Style]] = {}
        self._body_names: dict[str, str] = {}
        self._fields: Schema = {}
        self._required: list[str] = []
        self._inputs = Inputs(document)
        for (place, _), parameter in sorted(self._listed(), key=lambda each: _PLACES.index(each[0][0])):
            name = str(parameter["name"]).lower()
            is_ours = name in (*_IGNORED_HEADERS, *supplied) or RESERVED_HEADERS.fullmatch(name)
            if not (place == "header" and is_ours):
                self._add_parameter(place, parameter)
        body = document.resolved(given.get("requestBody"), "requestBody")
        self._body = Body(document, body, self._inputs) if body.get("content") else None
        for name, schema in self._body.fields.items() if self._body else ():
            is_required = self._body is not None and name in self._body.required
            self._body_names[self._add_argument(name, "body", schema, is_required)] = name
        self._replies = self._successes()

    def tool(self, name: str, results: Results) -> dict[str, Any]:
        others = self._body.others if self._body else False
        schema = {"properties": self._fields, "required": self._required, "additionalProperties": others}
        if definitions := self._inputs.definitions():
            schema["$defs"] = definitions
        tool: dict[str, Any] = {"name": name, "description": self._description(), "inputSchema": schema}
        with suppress(ConfigError):  # It only informs the stub.
            tool["outputSchema"] = self._result(results)
        return tool

    def resource(self, /, **args: Any) -> Resource:
        """The whole request is built first, so that one that can't be sent is refused before approval."""
        self._head(args)
        return Resource(unquote(self._path(args)), kind="name")

    def request(self, args: Mapping[str, Any]) -> Outgoing:
        url, headers = self._head(args)
        given = {self._body_names.get(key, key): args[key] for key in args if key not in self._parameters}
        try:
            body, described = self._body.encode(given) if self._body else (None, {})
        except ValueError as error:
            raise InvalidCall(f"The body can't be sent: {error}.") from None
        return Outgoing(self.route.method, url, headers | checked_headers(described), body)

    def _head(self, args: Mapping[str, Any]) -> tuple[Url, dict[str, str]]:
        try:
            path = str(self.base).rstrip("/") + self._path(args)
            url = parse(f"{path}?{'&'.join(self._pairs('query', args))}")
            headers = {style.name: style.text(value, str) for style, value in self._values("header", args)}
            if cookies := self._pairs("cookie", args):
                headers["cookie"] = "; ".join(cookies)
        except ValueError as error:
            raise InvalidCall(f"The request can't be sent: {error}.") from None
        if wanted := [kind for content in self._replies for kind in content if is_json(kind)]:
            headers["accept"] = f"{wanted[0]}, */*;q=0.1"
        return url, checked_headers(headers)

    def _path(self, args: Mapping[str, Any]) -> str:
        values = dict.fromkeys(PLACEHOLDER.findall(self.route.template), "")
        values |= {style.name: style.text(value, escape) for style, value in self._values("path", args)}
        return self._routes.fill(self.route, values)

    def _pairs(self, place: str, args: Mapping[str, Any]) -> list[str]:
        names = [style.name for where, style in self._parameters.values() if where == place]
        return [*all_pairs(self._values(place, args), names)]

    def _values(self, place: str, args: Mapping[str, Any]) -> Iterator[tuple[Style, Any]]:
        for argument, (where, style) in self._parameters.items():
            if where == place and args.get(argument) is not None:
                yield style, args[argument]

    def _listed(self) -> Iterator[tuple[tuple[str, str], Node]]:
        """A later parameter replaces an earlier one, and a placeholder is one even if it is not declared."""
        placeholders = PLACEHOLDER.findall(self.route.template)
        found: dict[tuple[str, str], Node] = {("path", name): {"name": name} for name in placeholders}
        for each in self._given["parameters"]:
            parameter = self._document.resolved(each, "a parameter")
            place, name = parameter.get("in"), str(parameter.get("name") or "")
            if not name or place not in _PLACES:
                raise ConfigError(f'the parameter {name!r} needs a name, and "in": {", ".join(_PLACES)}.')
            if place != "path" or name in placeholders:
                found[place, name.lower() if place == "header" else name] = parameter
        return iter(found.items())

    def _add_parameter(self, place: str, parameter: Node) -> None:
        name, given, as_json = str(parameter["name"]), parameter.get("schema"), False
        for kind, media in table(parameter.get("content"), "a parameter's content").items():
            given, as_json = table(media, "a media type").get("schema"), is_json(kind)
        schema = self._inputs.convert(given)
        if isinstance(schema, dict) and (about := schemas.note(parameter.get("description"))):
            own = schema.get("description", "")
            schema["description"] = own if own.startswith(about) else f"{about} {own}".strip()
        argument = self._add_argument(
            name, place, schema, place == "path" or parameter.get("required") is True
        )
        self._parameters[argument] = place, Style.of(name, place, parameter, as_json)
        if place == "path" and parameter.get("x-multi-segment") is True:
            self.route.wide.add(name)

    def _add_argument(self, name: str, place: str, schema: Any, is_required: bool) -> str:
        while name in self._fields:
            name = f"{place}_{name}" if name != place else f"request_{name}"
        self._fields[name] = schema
        self._required += [name] * is_required
        return name

    def _successes(self) -> list[Node]:
        """The content of each reply that is no error."""
        replies = table(self._given.get("responses"), "responses")
        statuses = [each for each in replies if str(each).startswith("2")] or {"default"} & replies.keys()
        with suppress(ConfigError):  # They only inform the stub.
            resolved = [self._document.resolved(replies[each], "a response") for each in statuses]
            return [table(each.get("content"), "a response's content") for each in resolved]
        return []

    def _result(self, results: Results) -> Schema | None:
        shapes: list[Schema | None] = []
        for content in self._replies:
            kind = min(content, key=lambda each: not is_json(each), default=None)
            if kind is None or self.route.method == "head":
                shapes.append({"type": "null"})
            elif is_json(kind) or kind == "*/*":
                shapes.append(results.outline(table(content[kind], "a media type").get("schema")))
            else:
                shapes.append({"type": "string"} if is_text(kind) else {"x-bytes": True})
        return None if not shapes or not all(shapes) else shapes[0] if len(shapes) == 1 else {"anyOf": shapes}

    def _description(self) -> str:
        summary, more = (str(self._given.get(key) or "").strip() for key in ("summary", "description"))
        more = re.sub(r"\[([^][]*)\]\([^()\s]*\)", r"\1", more[: 4 * _LONGEST_DESCRIPTION])  # Links.
        if len(more) > _LONGEST_DESCRIPTION:
            more = f"{more[:_LONGEST_DESCRIPTION].rpartition(' ')[0]} ..."
        text = "\n".join(dict.fromkeys(filter(None, [summary, more, str(self.route)])))
        return f"Deprecated. {text}" if self._given.get("deprecated") is True else text


def is_text(media_type: str) -> bool:
    kind, _, more = media_type.lower().partition(";")
    endings = ("json", "/xml", "+xml", "yaml", "javascript", "urlencoded")
    return kind.startswith("text/") or kind.strip().endswith(endings) or "charset=" in more


def area(given: Node) -> str | None:
    return next((schemas.note(each) for each in items(given.get("tags"), "tags")), None)

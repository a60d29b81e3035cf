"""`OpenApi`: the operations of an OpenAPI document as actions."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from coderuntime import Capability, ConfigError, Context
from coderuntime.capabilities.http import MAX_BYTES, MAX_REDIRECTS, RETRIES, TIMEOUT, http_settings
from coderuntime.capabilities.http.exchange import in_thread
from coderuntime.capabilities.openapi.document import Document, Node, Spec, items, table
from coderuntime.capabilities.openapi.exchange import ApiExchange
from coderuntime.capabilities.openapi.operations import Operation, area
from coderuntime.capabilities.openapi.routes import Route, Routes
from coderuntime.capabilities.openapi.schemas import Results, note
from coderuntime.capabilities.openapi.servers import Servers
from coderuntime.text import visible

__all__ = ["OpenApi"]

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace")


class OpenApi(Capability):
    """A REST API, from its OpenAPI 3.0 or 3.1 document: a dict, or a JSON or YAML file.

    `include`, `effects` and `options` work as in `from_tools`, by `operationId`. `credentials` has the
    headers that the host adds for `base_url`, or those for each origin, as `Http` takes them.
    `encode_slashes` lets a path parameter hold a `/`, for a server that does not route on `%2F`.
    The other keywords are those of `Http`. `skipped` has the reason for each operation that did not load.
    """

    def __init__(
        self,
        name: str,
        spec: Spec,
        *,
        base_url: str | None = None,
        include: Iterable[str] | None = None,
        credentials: Mapping[str, Any] | None = None,
        effects: str | Mapping[str, str] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        encode_slashes: bool = False,
        timeout: float = TIMEOUT,
        max_bytes: int = MAX_BYTES,
        max_redirects: int = MAX_REDIRECTS,
        ca_file: str | os.PathLike[str] | None = None,
        retries: int = RETRIES,
    ) -> None:
        super().__init__(name)
        self.skipped: dict[str, str] = {}
        self._operations: dict[str, Operation] = {}
        try:
            if type(encode_slashes) is not bool:
                raise ConfigError(f"encode_slashes must be True or False, not {encode_slashes!r}.")
            self._routes, document = Routes(encode_slashes), Document(spec)
            servers = Servers(document, base_url, credentials)
            hosts = [f"[{each}]" if ":" in each else each for each in servers.named.values()]
            self._http = http_settings(
                servers.credentials, hosts, timeout, max_bytes, max_redirects, ca_file, retries
            )
            self._load(document, servers, include, effects, table(options, "options"))
        except ConfigError as error:
            raise ConfigError(f"Capability {name}: {str(error).removeprefix('http: ')}") from None
        title = note(table(document.root.get("info"), "info").get("title")).rstrip(".") or "A REST API"
        self.description = f"{title}. A status of 400 or above raises CapabilityError."
        self.sources += [] if isinstance(spec, Mapping) else [Path(spec).resolve()]
        self.on_close(self._http.offload.close)

    async def _call(self, name: str, args: dict[str, Any], ctx: Context) -> Any:
        operation = self._operations[name]
        # Encoding a body may be slow, and every session shares the loop.
        is_read = operation.route.method == "get"
        request = operation.request(args) if is_read else await in_thread(operation.request, args)
        return await ApiExchange(self._http, ctx, request, operation, self._routes).result()

    def _load(self, document: Document, servers: Servers, include: Any, effects: Any, options: Node) -> None:
        listed, results = _named([*self._listed(document)]), Results(document)
        if include is not None and (isinstance(include, str) or not isinstance(include, Iterable)):
            raise ConfigError(f"include must be a list of operations' names, not {include!r}.")
        wanted = dict.fromkeys(listed if include is None else include)
        _refuse_unknown("include", wanted, listed)
        _refuse_unknown("options", options, wanted)
        _refuse_unknown("effects", by_name := effects if isinstance(effects, Mapping) else {}, wanted)
        for name in wanted:
            route, given = listed[name]
            effect = by_name.get(name) if isinstance(effects, Mapping) else effects
            chosen = {"effect": effect or ("read" if route.method in ("get", "head") else "external")}
            try:
                chosen |= table(options.get(name), "options")
                self._add(
                    name, self._operation(document, servers, route, given), results, area(given), chosen
                )
            except (ConfigError, RecursionError, TypeError, AttributeError) as error:
                self.skipped[name] = why = _reason(error).removeprefix(
                    f"Capability {self.name}, tool {name!r}: "
                )
                if include is not None or name in options or name in by_name:
                    raise ConfigError(f"{name} can't be loaded: {why}") from None
        first = next((visible(f"{name}: {why}", one_line=True) for name, why in self.skipped.items()), "")
        if not self.actions:
            raise ConfigError(f"it has no operation that can be loaded. {first}".rstrip())
        if first:
            message = "caps.%s: %d of its operations did not load, and `skipped` has them all. %s"
            logging.getLogger("coderuntime").warning(message, self.name, len(self.skipped), first)

    def _operation(self, document: Document, servers: Servers, route: Route, given: Node) -> Operation:
        if re.search("[?#]", route.template):
            raise ConfigError("its path holds a ? or a #, which OpenAPI does not allow.")
        base = servers.base_of(given["servers"])
        supplied = self._http.credentials.names(base.origin)
        return Operation(document, given, self._routes, route, base, supplied)

    def _add(self, name: str, operation: Operation, results: Results, area: str | None, chosen: Any) -> None:
        options: Any = {name: {"resource": operation.resource, "area": area, **chosen}}
        self.add_tools([operation.tool(name, results)], self._call, options=options)
        short, action = self._actions.popitem()
        if action.stub:  # One that can't be written must fail here, and not with the whole runtime.
            self._actions[short], self._operations[name] = action, operation
            operation.route.action = action.name

    def _listed(self, document: Document) -> Iterator[tuple[Route, Node]]:
        """Each operation, with what its path gives to all of its own."""
        for path, entry in document.root["paths"].items():
            if str(path).startswith("x-"):
                continue
            try:
                shared = document.resolved(entry, "a path")
            except ConfigError as error:
                self.skipped[str(path)] = str(error)
                continue
            for method in (each for each in _METHODS if each in shared):
                route = self._routes.add(method, f"/{str(path).removeprefix('/')}")
                try:
                    own = document.resolved(shared[method], "an operation")
                    every = [
                        each for it in (shared, own) for each in items(it.get("parameters"), "parameters")
                    ]
                except ConfigError as error:
                    self.skipped[str(route)] = str(error)
                    continue
                yield (
                    route,
                    {**own, "parameters": every, "servers": own.get("servers") or shared.get("servers")},
                )


def _named(operations: list[tuple[Route, Node]]) -> dict[str, tuple[Route, Node]]:
    """By `operationId`. None keeps one that several have, or a rule for it would depend on their order."""
    ids = [str(given.get("operationId") or "") for _, given in operations]
    uses, found = Counter(map(_spelling, ids)), {}
    for name, (route, given) in zip(ids, operations, strict=True):
        if not name or uses[_spelling(name)] > 1:
            name = _spelling(f"{name} {route.method}{route.template}").rstrip("_")
            while name in uses:
                name += "_"
            uses[name] += 1
        found[name] = route, given
    return found


def _spelling(name: str) -> str:
    return re.sub(r"\W+", "_", name).lstrip("_")


def _refuse_unknown(option: str, names: Iterable[str], known: Mapping[str, Any]) -> None:
    for name in names:
        if name not in known:
            near = "".join(f" Did you mean {each!r}?" for each in get_close_matches(str(name), known, 1))
            raise ConfigError(f"{option} names {name!r}, which is not offered.{near}")


def _reason(error: Exception) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    return "it is nested too deep." if isinstance(error, RecursionError) else f"it is malformed: {error}."

"""Where requests go. A document alone can direct neither credentials nor a request to a private address."""

from collections.abc import Mapping
from typing import Any

from coderuntime import ConfigError
from coderuntime.capabilities.http.urls import Url, parse
from coderuntime.capabilities.openapi.document import Document, items, table
from coderuntime.capabilities.openapi.routes import PLACEHOLDER


class Servers:
    def __init__(
        self, document: Document, base_url: str | None, credentials: Mapping[str, Any] | None
    ) -> None:
        given = None if base_url is None else _parsed(base_url, None, "base_url")
        self._is_given = given is not None
        self.credentials = _by_origin(table(credentials, "credentials"), given)
        named = [*filter(None, [given]), *(_parsed(each, None, "an origin") for each in self.credentials)]
        self.named = {each.origin: each.host for each in named}
        """What the application spelled out itself."""
        self._listed = document.root.get("servers")
        self.base = self._base(given)

    def base_of(self, servers: Any) -> Url:
        """For an operation that may have `servers` of its own."""
        if not servers or servers == self._listed:
            return self.base
        url = _parsed(_first(servers), self.base, "its server")
        if self._is_given and url.origin not in self.named:
            raise ConfigError(
                f"it is served by {url.origin}, and not by base_url. Name that origin in credentials."
            )
        return url

    def _base(self, given: Url | None) -> Url:
        if given is not None:
            listed = items(self._listed, "servers")[:1]
            is_path = listed and str(table(listed[0], "a server").get("url")).count("//") == 0
            return _parsed(_first(listed), given, "its server") if is_path and given.path == "/" else given
        if "://" not in (text := _first(self._listed)):
            raise ConfigError("the document does not say which host serves it. Give base_url.")
        return _parsed(text, None, "its server")


def _first(servers: Any) -> str:
    server = table(next(iter(items(servers, "servers")), None), "a server")
    variables = table(server.get("variables"), "a server's variables")

    def default(name: str) -> str:
        if (value := table(variables.get(name), "a server's variable").get("default")) is None:
            raise ConfigError(
                f"the server's variable {name!r} has no default. Give the whole URL as base_url."
            )
        return str(value)

    return PLACEHOLDER.sub(lambda found: default(found[1]), str(server.get("url") or "/"))


def _parsed(text: Any, base: Url | None, what: str) -> Url:
    try:
        url = parse(str(text), base)
    except ValueError as error:
        raise ConfigError(f"{what} can't be used: {error}.") from None
    if url.query:
        raise ConfigError(f"{what} can't have a query.")
    return url


def _by_origin(credentials: Mapping[str, Any], base: Url | None) -> dict[str, Any]:
    """Headers that are given with no origin are for `base`."""
    origins = {name: each for name, each in credentials.items() if "://" in str(name)}
    if headers := {name: each for name, each in credentials.items() if name not in origins}:
        if base is None:
            raise ConfigError("credentials need base_url, or the document would choose who gets them.")
        origins[base.origin] = {**table(origins.get(base.origin), "credentials"), **headers}
    return origins

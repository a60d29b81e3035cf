"""Headers that the host adds for one origin, and their removal from what comes back."""

import base64
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from coderuntime import CapabilityError, ConfigError
from coderuntime.capabilities.http.urls import parse

Source = str | Mapping[str, str] | Callable[[Any], str]

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_VALUE = re.compile(r"[ -~]{4,}")  # Removing anything shorter from responses would garble them.
_SHAPE = (
    'a string, {"env": "NAME"} or {"context": "key"} with an optional "prefix", or a function of the context'
)


class Credentials:
    def __init__(self, settings: Mapping[str, Mapping[str, Source]]) -> None:
        if not isinstance(settings, Mapping):
            raise ConfigError("http: credentials must map each origin to a table of headers.")
        self._origins: dict[str, dict[str, Source]] = {}
        for origin, headers in settings.items():
            try:
                url = parse(origin)
            except ValueError as error:
                raise ConfigError(f"http: an origin in credentials is wrong: {error}.") from None
            if url.target != "/" or not isinstance(headers, Mapping):
                raise ConfigError(
                    f"http: give credentials for {url.origin}, with no path, as a table of headers."
                )
            for name, source in headers.items():
                if not HEADER_NAME.fullmatch(name):
                    raise ConfigError(f"http: a header name for {url.origin} is malformed.")
                _check(source, f"http: the {name} header for {url.origin}")
                self._origins.setdefault(url.origin, {})[name.lower()] = source

    def names(self, origin: str) -> list[str]:
        return list(self._origins.get(origin, ()))

    def headers(self, origin: str, context: Any) -> dict[str, str]:
        headers = {}
        for name, source in self._origins.get(origin, {}).items():
            value = _value(source, context)
            if not isinstance(value, str) or not _VALUE.fullmatch(value.strip()):
                raise CapabilityError(
                    f"The host has no usable {name} credential for {origin}. Nothing was sent."
                )
            headers[name] = value.strip()
        return headers


def _check(source: Source, what: str) -> None:
    if isinstance(source, Mapping):
        if set(source) - {"prefix"} not in ({"env"}, {"context"}) or {type(v) for v in source.values()} != {
            str
        }:
            raise ConfigError(f"{what} must be {_SHAPE}.")
        if "env" in source and not os.environ.get(source["env"]):
            raise ConfigError(f"{what} comes from the environment variable {source['env']}. Set it.")
    elif isinstance(source, str):
        if not _VALUE.fullmatch(source.strip()):
            raise ConfigError(f"{what} must be at least four printable ASCII characters.")
    elif not callable(source):
        raise ConfigError(f"{what} must be {_SHAPE}.")


def _value(source: Source, context: Any) -> object:
    if not isinstance(source, Mapping):
        return source if isinstance(source, str) else source(context)
    if "env" in source:
        found: object = os.environ.get(source["env"])
    elif isinstance(context, Mapping):
        found = context.get(source["context"])
    else:
        found = getattr(context, source["context"], None)
    return source.get("prefix", "") + found if isinstance(found, str) and found.strip() else None


def secrets_in(headers: Mapping[str, str]) -> set[str]:
    """Each value, and the parts of it that are enough to sign in."""
    found = set(headers.values())
    for name, value in headers.items():
        if name == "cookie":
            pairs = (pair.strip().partition("=") for pair in value.split(";"))
            found.update(content for _, _, content in pairs if len(content) >= 8)
            continue
        scheme, _, token = value.partition(" ")
        found.add(token.strip())
        if scheme.lower() == "basic":
            with suppress(ValueError):
                user, _, password = base64.b64decode(token).decode().partition(":")
                found |= {f"{user}:{password}", password if len(password) >= 4 else user}
    return {secret for secret in found if len(secret) >= 4}

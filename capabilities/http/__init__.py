"""`caps.http`: web requests, ruled by their normalised URL."""

import os
import re
import ssl
from collections.abc import Mapping, Sequence
from functools import partial
from json import dumps
from typing import Any
from urllib.parse import urlencode

from coderuntime import Capability, ConfigError, Context, InvalidCall
from coderuntime.capabilities.http.addresses import PrivateHosts
from coderuntime.capabilities.http.credentials import HEADER_NAME, Credentials, Source
from coderuntime.capabilities.http.exchange import (
    SAFE_METHODS,
    Exchange,
    HttpSettings,
    Outgoing,
    Response,
    in_thread,
)
from coderuntime.capabilities.http.urls import parse, with_query
from coderuntime.capabilities.offload import Offload

__all__ = ["Http", "Response"]

TIMEOUT, MAX_BYTES, MAX_REDIRECTS, RETRIES = 30, 10 << 20, 10, 3
_Fields = dict[str, Any] | None
_Headers = dict[str, str] | None
# These would change the framing, or make the server act on another host, path or method than rules saw.
RESERVED_HEADERS = re.compile(
    "host|connection|upgrade|te|trailer|expect|content-length|(transfer|accept)-encoding|forwarded|proxy-.*"
    "|x-(http-method|method-override|http-method-override|original-.*|rewrite-url|forwarded-.*|host)"
)
_LONGEST_QUERY, _LONGEST_FORM = 1 << 16, 16 << 20
_REPLY = (
    "Check `status`: errors such as 404 don't raise. `json` is the parsed body, if any. "
    "A binary body is in `content`, with no `text`."
)


class Http(Capability):
    """Requests to whatever URLs the policy allows.

    `credentials` maps an origin to the headers that the host adds for it. `private_hosts` lists the names
    and ranges that may be reached although they aren't public. `timeout` covers a whole call, redirects
    included, and `max_bytes` counts after decompression. `ca_file` replaces the trusted authorities.
    `retries` is how often a read is sent again after a 429 or 503.
    """

    def __init__(
        self,
        *,
        credentials: Mapping[str, Mapping[str, Source]] | None = None,
        private_hosts: Sequence[str] = (),
        timeout: float = TIMEOUT,
        max_bytes: int = MAX_BYTES,
        max_redirects: int = MAX_REDIRECTS,
        ca_file: str | os.PathLike[str] | None = None,
        retries: int = RETRIES,
    ) -> None:
        super().__init__("http", f"Web requests. {_REPLY}")
        self._settings = http_settings(
            credentials or {}, private_hosts, timeout, max_bytes, max_redirects, ca_file, retries
        )
        self.on_close(self._settings.offload.close)
        for method in (*SAFE_METHODS, "post", "put", "patch", "delete"):
            self._offer(method)

    def _offer(self, method: str) -> None:
        async def send(
            ctx: Context,
            url: str,
            params: _Fields = None,
            headers: _Headers = None,
            json: Any = None,
            data: str | bytes | _Fields = None,
            timeout: float | None = None,
            raw: bool = False,
        ) -> Response:
            if timeout is not None and not timeout > 0:
                raise InvalidCall(f"timeout must be a number of seconds above zero, not {timeout}.")
            # Encoding a form is slow, and every session shares the loop.
            body, described = (
                await in_thread(_body, None, data)
                if json is None and isinstance(data, dict)
                else _body(json, data)
            )
            request = Outgoing(
                method, parse(ctx.resources[0].name), described | checked_headers(headers or {}), body
            )
            return await Exchange(self._settings, ctx, request, timeout, raw).run()

        async def fetch(
            ctx: Context,
            url: str,
            params: _Fields = None,
            headers: _Headers = None,
            timeout: float | None = None,
            raw: bool = False,
        ) -> Response:
            return await send(ctx, url, params, headers, timeout=timeout, raw=raw)

        about = f"Send an HTTP {method.upper()} request, with `params` as its query"
        fetch.__doc__ = f"{about}. `timeout` is in seconds. {_REPLY}"
        send.__doc__ = f"{about} and `json` or `data` as its body. `timeout` is in seconds. {_REPLY}"
        register = partial(
            self.action, name=method, resource=_resource, added=("timeout", "raw"), unlisted="raw", brief=""
        )
        if method in SAFE_METHODS:
            register(fetch, effect="read")
        else:
            register(send, effect="external")


def http_settings(
    credentials: Mapping[str, Mapping[str, Source]],
    private_hosts: Sequence[str],
    timeout: float,
    max_bytes: int,
    max_redirects: int,
    ca_file: str | os.PathLike[str] | None,
    retries: int,
) -> HttpSettings:
    if type(timeout) not in (int, float) or not timeout > 0:
        raise ConfigError(f"http: timeout must be a number of seconds above zero, not {timeout!r}.")
    for name, value in (("max_bytes", max_bytes), ("max_redirects", max_redirects), ("retries", retries)):
        if type(value) is not int or value < 0:
            raise ConfigError(f"http: {name} must be a whole number, zero or more, not {value!r}.")
    try:
        tls = None if ca_file is None else ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(f"http: can't load certificates from {ca_file}: {error.strerror}.") from None
    return HttpSettings(
        Credentials(credentials),
        PrivateHosts(private_hosts),
        timeout,
        max_bytes,
        max_redirects,
        retries,
        tls,
        Offload("http"),
    )


def _resource(url: str, params: _Fields) -> str:
    try:
        return str(with_query(parse(url), _form(params or {}, _LONGEST_QUERY)))
    except ValueError as error:
        raise InvalidCall(f"The URL can't be used: {error}.") from None


def _form(fields: Mapping[str, Any], most_chars: int) -> str:
    pairs, chars = [], 0
    for name, given in fields.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, dict | list | tuple | set):
                raise InvalidCall(f"The field {name!r} must be a plain value, or a list of them.")
            if value is not None:
                pairs.append((name, str(value).lower() if isinstance(value, bool) else value))
                chars += len(str(name)) + (len(value) if isinstance(value, str | bytes) else 0) + 2
            if chars > most_chars:
                raise InvalidCall(
                    f"The fields are longer than {most_chars:,} characters. Send json or bytes."
                )
    return urlencode(pairs)


def _body(json: Any, data: str | bytes | _Fields) -> tuple[bytes | None, dict[str, str]]:
    if json is not None and data is not None:
        raise InvalidCall("Give json or data, not both.")
    try:
        if json is not None:
            return dumps(json, allow_nan=False).encode(), {"content-type": "application/json"}
        if isinstance(data, dict):
            return _form(data, _LONGEST_FORM).encode(), {"content-type": "application/x-www-form-urlencoded"}
        return data.encode() if isinstance(data, str) else data, {}
    except (TypeError, ValueError) as error:
        raise InvalidCall(f"The body can't be sent: {error}") from None


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or not value.replace("\t", " ").isprintable():
            raise InvalidCall(f"The header {name!r} holds a character that headers can't.")
        if (name.lower(), value) == ("accept-encoding", "identity"):
            continue
        if RESERVED_HEADERS.fullmatch(name.lower().replace("_", "-")):  # CGI-style servers read _ as -.
            raise InvalidCall(f"The header {name} is the host's to set. Leave it out.")
    return {name.lower(): value.strip() for name, value in headers.items()}

"""URLs and URL patterns, taken apart so that no part can pass for another."""

import contextlib
import ipaddress
import posixpath
import re
from typing import NamedTuple
from urllib.parse import unquote

from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.globs import Matcher, compile_glob, is_literal

has_scheme = re.compile(r"[A-Za-z*][A-Za-z0-9+.*-]*://").match

_PORTS = {"http": "80", "https": "443", "ws": "80", "wss": "443"}
_PARTS = re.compile(r"(?:([^:/?#]+)://)?([^/?#]*)([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.DOTALL)
_AUTHORITY = re.compile(r"(?:([^\\\s]*)@)?(\[[0-9A-Fa-f:.]+\]|[^][:@\\%\s]*)(?::([0-9*]{0,5}))?")
_ESCAPES = re.compile(r"(?:%[0-9A-Fa-f]{2})+")
_MEANINGFUL = re.compile(r"[/?#%*[\]\\&=+]")


class MalformedUrl(ValueError):
    """Clients might read the URL in different ways."""


class Url(NamedTuple):
    scheme: str
    host: str
    port: str
    path: str
    query: str
    lax_path: str
    """The path as the most forgiving server reads it: fully decoded, without `//`, `..` or `;params`."""
    climbs: bool
    """Whether such a server would find a `..` in `path`."""


def parse_url(text: str) -> Url:
    """The URL in its normal form. Raises ValueError if it has none."""
    if re.search(r"[\x00-\x1f]", text):  # Some clients drop these, and so reach another path.
        raise MalformedUrl("the URL holds a control character")
    scheme, _, host, port, path, query = _split(text)
    path = _without_dots(path or "/")
    lax = re.sub(r";[^/]*", "", unquote(path).replace("\\", "/"))
    lax_path = posixpath.normpath("/" + lax.lstrip("/"))
    port = port or _PORTS.get(scheme, "")
    return Url(scheme, host, port, path, query or "", lax_path, ".." in lax.split("/"))


class UrlPattern:
    """`[scheme://]host[:port][/path[?query]]`. No scheme means the web's, and no path means any."""

    def __init__(self, text: str) -> None:
        try:
            scheme, user, host, port, path, query = _split(text)
        except ValueError as error:
            raise ConfigError(f"{error}. Write a URL pattern as https://host:port/path") from None
        if user is not None:
            raise ConfigError("a URL pattern can't hold a user or password. Give the host alone")
        self.names_host = is_literal(host.strip("[]"))
        self._bare = not scheme
        self._scheme: Matcher = compile_glob(scheme) if scheme else _PORTS.__contains__
        if host in ("*", "**"):
            path = "/**" + path if self._bare and host == "**" else path
            host, port = "**", port or "*"
        self._port = compile_glob(port) if port else None
        host = host.strip("[]")
        self._labels = compile_glob(re.sub(r"^\*/", "**/*/", host.replace(".", "/")))
        self._host = compile_glob(host)
        path = _without_dots(path or "/**")
        self._path = compile_glob(path)
        self._lax_path = compile_glob(path + "**" if path.endswith("/") else path)
        self._any_path = not path.replace("/**", "")
        self._query = None if query is None else [compile_glob(each) for each in _parameters(query)]

    def matches(self, url: Url, broadly: bool) -> bool:
        host = url.host.strip("[]")
        if not (self._labels(host.replace(".", "/")) or (broadly and self._host(host))):
            return False
        if self._port:
            port_fits = bool(self._port(url.port))
        else:
            port_fits = url.port == _PORTS.get(url.scheme, "") or (broadly and self._bare)
        if not (port_fits and self._scheme(url.scheme)):
            return False
        if broadly:
            path_fits = self._lax_path(url.path) or self._lax_path(url.lax_path)
        else:
            path_fits = self._path(url.path) and (self._any_path or not url.climbs)
        return bool(path_fits) and self._query_fits(url.query, broadly)

    def _query_fits(self, query: str, broadly: bool) -> bool:
        if self._query is None:
            return True
        given = _parameters(query)
        if broadly:
            return all(any(map(wanted, given)) for wanted in self._query)
        return len(given) == len(self._query) and all(
            wanted(each) for wanted, each in zip(self._query, given, strict=True)
        )


def _split(text: str) -> tuple[str, str | None, str, str, str, str | None]:
    parts = _PARTS.fullmatch(text)
    authority = parts and _AUTHORITY.fullmatch(parts[2])
    if not parts or not authority:
        raise MalformedUrl("the URL's host or port is malformed")
    user, host, port = authority.groups()
    port = str(int(port)) if port and port.isdigit() else port or ""
    query = parts[4] and _decoded(parts[4])
    return (parts[1] or "").lower(), user, _host(host), port, _decoded(parts[3]), query


def _host(host: str) -> str:
    host = host.lower()
    if host.startswith("["):
        return f"[{ipaddress.IPv6Address(host[1:-1])}]"
    if not host.isascii():
        import idna  # httpx's own dependency, so that rules and requests spell a name alike.

        labels = idna.uts46_remap(host, std3_rules=False).split(".")
        host = ".".join(each if each.isascii() else idna.alabel(each).decode() for each in labels)
    if re.fullmatch(r"[0-9][0-9a-fx.]*", host):
        import socket

        with contextlib.suppress(OSError):  # `0x7f.1` and `2130706433` are both 127.0.0.1.
            return socket.inet_ntoa(socket.inet_aton(host.rstrip(".")))
    return host.rstrip(".")


def _decoded(text: str) -> str:
    """Undo percent-escapes, but for characters that mean something else when bare."""

    def decode(found: re.Match[str]) -> str:
        plain = unquote(found[0], errors="surrogateescape")
        return _MEANINGFUL.sub(lambda kept: f"%{ord(kept[0]):02X}", plain)

    return _ESCAPES.sub(decode, text)


def _without_dots(path: str) -> str:
    kept: list[str] = []
    segments = path.split("/")[1:]
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return "/" + "/".join(kept + [""] * (segments[-1] in (".", "..")))


def _parameters(query: str) -> list[str]:
    # A slash separates nothing in a query, so it must not stop a `*`.
    return [each.replace("/", "%2F").replace("+", " ") for each in query.split("&") if each]

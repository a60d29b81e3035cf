"""The one spelling of a URL, which rules match and `caps.http` sends, and the patterns for it."""

import contextlib
import ipaddress
import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.globs import Matcher, compile_glob, is_literal

has_scheme = re.compile(r"[A-Za-z*][A-Za-z0-9+.*-]*+://").match

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_LONGEST = 32_768
_PARTS = re.compile(r"(?:([^:/?#]+)://)?([^/?#]*)([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.DOTALL)
_HOST = re.compile(r"\[[0-9A-Fa-f:.]+\]|[^][:@/?#\\%\s]{0,1000}")
_AUTHORITY = re.compile(rf"(?:([^\\\s]*)@)?({_HOST.pattern})(?::([0-9*]{{0,5}}))?")
_PERCENT = re.compile(r"%([0-9A-Fa-f]{2})?")
_ESCAPES = re.compile(r"(?:%[0-9A-F]{2})+")
_MEANINGFUL = re.compile(r"[/?#%*\\&=+]")


class MalformedUrl(ValueError):
    """Clients might read the URL in different ways."""


class Url(NamedTuple):
    """A normalised URL, without its user or fragment. An IPv6 `host` has no brackets."""

    scheme: str
    host: str
    port: int
    """0 if neither the URL nor its scheme gives one."""
    path: str
    query: str

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS.get(self.scheme, 0) else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path

    def __str__(self) -> str:
        return self.origin + self.target


def parse_url(text: str) -> Url:
    """The URL in its normal form. Raises ValueError if it has none."""
    scheme, _, host, port, path, query = _split(text)
    if "*" in port:
        raise MalformedUrl("the URL's host or port is malformed")
    return Url(scheme, host, int(port or _PORTS.get(scheme, 0)), _without_dots(path or "/"), query or "")


def normal_host(host: str) -> str:
    """The one spelling of a name or address: lower-case ASCII. Raises ValueError if it has none."""
    if host.startswith("["):
        address = ipaddress.IPv6Address(host.strip("[]"))
        return str(address.ipv4_mapped or address)
    if not host.isascii():
        import idna  # httpx's own dependency, so that rules and other clients spell a name alike.

        labels = idna.uts46_remap(host, std3_rules=False).split(".")
        host = ".".join(each if each.isascii() else idna.alabel(each).decode() for each in labels)
    if "[" in host or not _HOST.fullmatch(host):  # A full-width slash has by now become a plain one.
        raise MalformedUrl("the URL's host or port is malformed")
    host = host.lower().rstrip(".")
    if re.fullmatch(r"[0-9][0-9a-fx.]*", host):
        import socket

        with contextlib.suppress(OSError):  # `0x7f.1` and `2130706433` are both 127.0.0.1.
            return socket.inet_ntoa(socket.inet_aton(host))
    return host


def forgiven(path: str) -> str:
    """As the most forgiving server reads it: decoded fully, and then without `;params`, `//` and `..`."""
    return posixpath.normpath("/" + _without_params(path).lstrip("/"))


def _without_params(path: str) -> str:
    return re.sub(r";[^/]*", "", unquote(path).replace("\\", "/"))


class UrlPattern:
    """`[scheme://]host[:port][/path[?query]]`. No scheme means the web's, and no path means any."""

    def __init__(self, text: str) -> None:
        try:
            scheme, user, host, port, path, query = _split(text, "[]")
        except ValueError as error:
            raise ConfigError(f"{error}. Write a URL pattern as https://host:port/path") from None
        if user is not None:
            raise ConfigError("a URL pattern can't hold a user or password. Give the host alone")
        self.names_host = is_literal(host)
        self._bare = not scheme
        self._scheme: Matcher = compile_glob(scheme) if scheme else _PORTS.__contains__
        if host in ("*", "**"):
            path = "/**" + path if self._bare and host == "**" else path
            host, port = "**", port or "*"
        self._port = compile_glob(port) if port else None
        self._labels = compile_glob(re.sub(r"^\*/", "**/*/", host.replace(".", "/")))
        self._host = compile_glob(host)
        path = _readable(_without_dots(path or "/**"), "[[]")
        self._path = compile_glob(path)
        self._lax_path = compile_glob(path + "**" if path.endswith("/") else path)
        self._any_path = not path.replace("/**", "")
        self._query = None if query is None else [*map(compile_glob, _parameters(query, "[[]"))]

    def matches(self, url: Url, broadly: bool) -> bool:
        if not (self._labels(url.host.replace(".", "/")) or (broadly and self._host(url.host))):
            return False
        if self._port:
            port_fits = bool(self._port(str(url.port)))
        else:
            port_fits = url.port == _PORTS.get(url.scheme, 0) or (broadly and self._bare)
        if not (port_fits and self._scheme(url.scheme)):
            return False
        return (self._any_path or self._path_fits(url.path, broadly)) and self._query_fits(url.query, broadly)

    def _path_fits(self, path: str, broadly: bool) -> bool:
        if broadly:
            return any(map(self._lax_path, (_readable(path), forgiven(path))))
        return bool(self._path(_readable(path))) and ".." not in _without_params(path).split("/")

    def _query_fits(self, query: str, broadly: bool) -> bool:
        if self._query is None:
            return True
        given = _parameters(query)
        if broadly:
            return all(any(map(wanted, given)) for wanted in self._query)
        return len(given) == len(self._query) and all(
            wanted(each) for wanted, each in zip(self._query, given, strict=True)
        )


def _split(text: str, bare: str = "") -> tuple[str, str | None, str, str, str, str | None]:
    """Scheme, user, host, port, path and query. The characters in `bare` are not escaped."""
    if len(text) > _LONGEST:
        raise MalformedUrl(f"the URL is longer than {_LONGEST:,} characters; send the data as its body")
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", text):  # Some clients drop these, and so reach another path.
        raise MalformedUrl("the URL holds a control character")
    parts = _PARTS.fullmatch(text)
    authority = parts and _AUTHORITY.fullmatch(parts[2])
    if not parts or not authority:
        raise MalformedUrl("the URL's host or port is malformed")
    user, host, port = authority.groups()
    port = str(int(port)) if port and port.isdigit() else port or ""
    path, query = _escaped(parts[3], bare), parts[4] and _escaped(parts[4], bare)
    return (parts[1] or "").lower(), user, normal_host(host), port, path, query


def _escaped(text: str, bare: str) -> str:
    def tidy(found: re.Match[str]) -> str:
        return quote(bytes.fromhex(found[1] or "25"), safe="")

    return quote(_PERCENT.sub(tidy, text), safe="%/?:@!$&'()*+,;=" + bare)


def _readable(text: str, bracket: str = "[") -> str:
    """What globs work on: escapes undone, but for characters that mean something else when bare."""

    def decode(found: re.Match[str]) -> str:
        plain = unquote(found[0], errors="surrogateescape")
        return _MEANINGFUL.sub(lambda kept: f"%{ord(kept[0]):02X}", plain).replace("[", bracket)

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


def _parameters(query: str, bracket: str = "[") -> list[str]:
    # A slash separates nothing in a query, so it must not stop a `*`.
    text = _readable(query, bracket).replace("/", "%2F").replace("+", " ")
    return [each for each in text.split("&") if each]

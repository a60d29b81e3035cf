"""One spelling for each URL. It is the text that rules match and the request that is sent."""

import ipaddress
import re
import socket
from dataclasses import dataclass, replace
from urllib.parse import quote

_PORTS = {"http": 80, "https": 443}
_LONGEST = 32_768
_PARTS = re.compile(
    r"(?:([A-Za-z][A-Za-z0-9+.-]*):)?(?://([^/?#]*))?([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.DOTALL
)
_AUTHORITY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[^][:]+)(?::([0-9]{0,5}))?")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PERCENT = re.compile(r"%([0-9A-Fa-f]{2})?")


@dataclass(frozen=True, slots=True)
class Url:
    """A normalised URL. `host` is lower-case ASCII, with no brackets round an IPv6 address."""

    scheme: str
    host: str
    port: int
    path: str
    query: str

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path

    def __str__(self) -> str:
        return self.origin + self.target

    def with_query(self, more: str) -> "Url":
        return replace(self, query="&".join(filter(None, (self.query, _escaped(more)))))


def parse(text: str, base: Url | None = None) -> Url:
    """Normalise a URL, or a reference relative to `base`. Raises ValueError for what parsers disagree on."""
    if len(text) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST:,} characters")
    text = text.strip(" \t\r\n")
    parts = _PARTS.fullmatch(text)
    if not parts or re.search("[\0-\x1f\x7f\ud800-\udfff]", text):
        raise ValueError("it holds a control character")
    scheme, authority, path, query = parts.groups()
    if base and scheme is None and authority is None:
        if not path:
            return base if query is None else replace(base, query=_escaped(query))
        folder = "" if path.startswith("/") else base.path[: base.path.rindex("/") + 1]
        return replace(base, path=_path(folder + path), query=_escaped(query or ""))
    scheme = (scheme or (base.scheme if base else "")).lower()
    if scheme not in _PORTS or not authority:
        raise ValueError("it must start with http:// or https:// and a host")
    if "@" in authority:
        raise ValueError("it holds a user name or password, and credentials are the host's to add")
    found = _AUTHORITY.fullmatch(authority)
    if not found or not 0 < (port := int(found[2] or _PORTS[scheme])) < 1 << 16:
        raise ValueError("its host or port is malformed")
    return Url(scheme, normal_host(found[1]), port, _path(path), _escaped(query or ""))


def normal_host(host: str) -> str:
    if host.startswith("["):
        address = ipaddress.IPv6Address(host.strip("[]"))
        return str(address.ipv4_mapped or address)
    if not host.isascii():
        import idna

        labels = idna.uts46_remap(host, std3_rules=False).split(".")
        host = ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    host = host.lower().removesuffix(".")
    if len(host) > 253 or not _NAME.fullmatch(host):
        raise ValueError("its host is not a valid name")
    if _NUMBER.fullmatch(host.rpartition(".")[2]):  # Resolvers read 0x7f.1 and 2130706433 as 127.0.0.1.
        try:
            return socket.inet_ntoa(socket.inet_aton(host))
        except OSError:
            raise ValueError("its host is not a valid IPv4 address") from None
    return host


def _escaped(text: str) -> str:
    def tidy(found: re.Match[str]) -> str:
        return quote(bytes.fromhex(found[1] or "25"), safe="")

    return quote(_PERCENT.sub(tidy, text), safe="%/?:@!$&'()*+,;=")


def _path(path: str) -> str:
    kept: list[str] = []
    segments = _escaped(path or "/").split("/")[1:]
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return "/" + "/".join(kept + [""] * (segments[-1] in (".", "..")))

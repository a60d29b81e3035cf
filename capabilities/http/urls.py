"""Which URLs can be fetched. Their spelling is the policy's, so rules match the very text that is sent."""

import ipaddress
import re

from coderuntime.matching import Url as Url
from coderuntime.matching import normal_host, parse_url

_START = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*+:)?(//[^/?#]*)?")
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


def parse(text: str, base: Url | None = None) -> Url:
    """Normalise a URL, or a reference relative to `base`. Raises ValueError for what parsers disagree on."""
    text = text.strip(" \t\r\n")
    if base:
        text = _absolute(text, base)
    if not re.match("https?://[^/?#]", text, re.IGNORECASE | re.ASCII):
        raise ValueError("it must start with http:// or https:// and a host")
    url = parse_url(text)
    if re.match("[^/]*//[^/?#]*@", text):
        raise ValueError("it holds a user name or password, and credentials are the host's to add")
    if not 0 < url.port < 1 << 16:
        raise ValueError("its port is malformed")
    if ":" not in url.host:
        valid_host(url.host)
    return url


def valid_host(text: str) -> str:
    """The normal form of a host that can be connected to."""
    host = normal_host(text)
    if text.startswith("[") or _NUMBER.fullmatch(host.rpartition(".")[2]):
        ipaddress.ip_address(host)  # A resolver would try to read it as an address.
    elif len(host) > 253 or not _NAME.fullmatch(host):
        raise ValueError("its host is not a valid name")
    return host


def with_query(url: Url, more: str) -> Url:
    return parse(f"{url}{'&' if url.query else '?'}{more}") if more else url


def _absolute(reference: str, base: Url) -> str:
    """`urljoin` would drop empty segments and control characters."""
    start = _START.match(reference)
    if start and start[0]:
        return reference if start[1] else f"{base.scheme}:{reference}"
    if reference[:1] in ("", "#"):
        return f"{base}{reference}"
    if reference[0] == "?":
        return base.origin + base.path + reference
    return base.origin + ("" if reference[0] == "/" else base.path[: base.path.rindex("/") + 1]) + reference

"""One request of an HTTP library as one `caps.http` call, and its reply as the library would have read it.

The library follows redirects and keeps cookies itself. Nothing here is a guard: the gate rules on each call.
"""

import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from coderuntime.core.errors import CapabilityError, InvalidCall
from coderuntime.worker.caps import Action, Calls
from coderuntime.worker.refusals import Restricted

Fields = list[tuple[bytes, bytes]]

_FRAMING = frozenset({"accept-encoding", "connection", "content-length", "expect", "te", "transfer-encoding"})
# It names a version, so a session that had sent it would not resume after an upgrade.
_STOCK_AGENT = re.compile(r"python-(httpx|requests|urllib3?)/[\w.]+", re.IGNORECASE)
_WINDOWS = {"deflate": zlib.MAX_WBITS, "gzip": zlib.MAX_WBITS | 16, "x-gzip": zlib.MAX_WBITS | 16}
_BODILESS = (204, 304)


class Request(NamedTuple):
    method: str
    url: str
    fields: Iterable[tuple[bytes, bytes]]
    body: bytes
    timeout: float | None

    def action(self, calls: Calls) -> Action:
        return calls.action(f"http.{self.method.lower()}", f"reach {urlsplit(self.url).hostname}")

    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"url": self.url, "headers": self._headers(), "raw": True}
        if self.body:
            if self.method.upper() in ("GET", "HEAD", "OPTIONS"):
                raise InvalidCall(f"caps.http sends no body with {self.method}. Use params=, or POST.")
            try:
                arguments["data"] = self.body.decode()  # Approvers, rules and reviewers can read text.
            except UnicodeDecodeError:
                arguments["data"] = self.body
        if self.timeout is not None:
            arguments["timeout"] = float(self.timeout)
        return arguments

    def _headers(self) -> dict[str, str]:
        """Without those that the host writes itself."""
        headers: dict[str, str] = {}
        for raw_name, raw_value in self.fields:
            name, value = _text(raw_name).lower(), _text(raw_value)
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        own = {name: value for name, value in headers.items() if name not in _FRAMING}
        if _host(f"//{own.get('host')}") == _host(self.url):  # The gate refuses any other.
            del own["host"]
        if _STOCK_AGENT.fullmatch(own.get("user-agent", "")):
            del own["user-agent"]
        if "gzip" not in headers.get("accept-encoding", ""):
            own["accept-encoding"] = "identity"
        return own


class Reply(NamedTuple):
    status: int
    reason: bytes
    fields: Fields
    body: bytes


def reply(method: str, result: object) -> Reply:
    """It is made of the result's ordinary keys, so that what a hook took out of those stays out."""
    if not (isinstance(result, dict) and {"status", "headers"} <= result.keys()):
        raise CapabilityError(f"caps.http gave {result!r:.200} in place of a response.")
    status, raw, headers = result["status"], result.get("raw") or {}, dict(result["headers"])
    body = result.get("content") or b""
    if result.get("text") is not None:
        body = (raw.get("mark", "") + result["text"]).encode(raw.get("encoding", "utf-8"), "replace")
    headers.pop("transfer-encoding", None)
    if method != "HEAD" and status not in _BODILESS:
        # The host unpacked it to count it and to look for credentials. A .tar.gz must still be one.
        if window := _WINDOWS.get(headers.get("content-encoding", "").strip().lower()):
            body = zlib.compress(body, 1, window)
        if "content-length" in headers:
            headers["content-length"] = str(len(body))
    spelled = {name.lower(): name for name in raw.get("names", ())}
    fields = [
        (_bytes(spelled.get(name, name)), _bytes(value))
        for name, values in headers.items()
        for value in values.split("\n")
    ]
    return Reply(status, _bytes(raw.get("reason", "")), fields, body)


def refuse_proxy() -> Restricted:
    return Restricted("requests go through caps.http, which uses no proxy. Leave the proxy out.")


def refuse_certificate() -> Restricted:
    return Restricted("requests go through caps.http, which sends no client certificate. Leave cert= out.")


def _host(url: str) -> str:
    return (urlsplit(url).hostname or "").rstrip(".")


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _bytes(text: str) -> bytes:
    return text.encode("latin-1", "replace")

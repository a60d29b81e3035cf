"""One line for each way that an endpoint fails: the cause, then the fix."""

import json
import re
import socket
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from coderuntime.agent.model import ModelError
from coderuntime.text import Scrubber, to_text, visible

_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum context|prompt is too long|exceeds? the max.{0,30}tokens", re.I
)
_NO_TOOLS = re.compile(r"not support.{0,20}(tool|function)|enable-auto-tool-choice|requires --jinja", re.I)
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|pinned to|not_found_error: model"
    r"|\bmodel\b.{0,120}(not found|not exist|not available)",
    re.I,
)
_PERMANENT = re.compile(r"invalid|auth|permission|not_found|quota|billing|\b40[0-4]\b", re.I)
_SHOWN_CHARS = 240
_SHORTEST_SECRET = 8  # Shorter keys are placeholders, such as EMPTY, and would match ordinary words.


class RequestFailed(ModelError):
    """One attempt failed. `wait` is how long the server asked us to hold off."""

    def __init__(
        self, message: str, *, retry: bool = False, overflow: bool = False, wait: float | None = None
    ) -> None:
        super().__init__(message, overflow=overflow)
        self.retry = retry
        self.wait = wait
        self.status = 0
        self.said = ""
        """The server's own words, uncut. They may quote the key."""


def is_secret(key: str) -> bool:
    return len(key) >= _SHORTEST_SECRET


def scrub(text: str, key: str) -> str:
    """Servers quote a rejected key back, and may escape it on the way."""
    return Scrubber(key, shortest=_SHORTEST_SECRET).scrub(text)


@dataclass(frozen=True, slots=True)
class RequestFacts:
    """What a message may name about a request."""

    url: str
    model: str
    protocol: str
    key: str
    key_source: str

    def _quote(self, said: str) -> str:
        line = " ".join(scrub(said, self.key).split())
        return visible(line[:_SHOWN_CHARS] + "…" * (len(line) > _SHOWN_CHARS))

    def status(self, status: int, headers: Mapping[str, str], body: bytes) -> RequestFailed:
        """The server answered with something other than 2xx."""
        text = to_text(body, errors="replace")
        page = _page_title(text)
        said = _error_text(text) if page is None else f"an HTML page{page}"
        overflow = status == 413 or (400 <= status < 429 and bool(_OVERFLOW.search(said)))
        retry = (status in (408, 409, 429) or status >= 500) and "insufficient_quota" not in said
        if status >= 500 and _NO_TOOLS.search(said):
            retry = False
        retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retry)
        fix = self._fix(status, headers, said, page is not None, overflow)
        cause = f"{self.url} answered {status}" + (f" ({self._quote(said)})" if said.strip() else "")
        failure = RequestFailed(f"{cause}. {fix}", retry=retry, overflow=overflow, wait=retry_after(headers))
        failure.status, failure.said = status, said
        return failure

    def _fix(self, status: int, headers: Mapping[str, str], said: str, page: bool, overflow: bool) -> str:
        if status == 401 or (status == 403 and not page):
            if not self.key:
                return f"No API key was sent: set {self.key_source}, or pass --api-key-file."
            return f"The API key from {self.key_source} was refused: check it, and that it is for this host."
        if status == 407:
            return "The proxy wants credentials: put them in its URL."
        if 300 <= status < 400:
            target = self._quote(headers.get("location", "another address"))
            return f"The key follows no redirect: if you trust {target}, point --base-url there."
        if overflow:
            return "The request exceeds the context window: lower --max-tokens, or use a larger window."
        if _NO_TOOLS.search(said):
            return "This model takes no tools: pass --fenced, or --mode tags."
        if status < 429 and not page and _NO_MODEL.search(said):
            return f"It has no model {self.model!r}: check --model."
        if status in (404, 405):
            return f"No {self.protocol} API is at that path: {_CHECK_ADDRESS}"
        if status in (402, 429):
            return "A rate limit or quota was reached: wait, or check the account."
        if page:
            return "A proxy or web server answered in place of the API: check --base-url and the server."
        if status >= 500:
            return "The server failed: try again later, or see its log."
        return "The request was rejected: check --protocol, --dialect and --effort. --debug saves it."

    def reported(self, error: Any) -> RequestFailed:
        """The server answered 200, and then an error."""
        said = _describe(error)
        overflow = bool(_OVERFLOW.search(said))
        retry = not overflow and not _PERMANENT.search(said) and not _NO_MODEL.search(said)
        fix = self._fix(500 if retry else 400, {}, said, False, overflow)
        return RequestFailed(
            f"{self.url} sent an error ({self._quote(said)}). {fix}", retry=retry, overflow=overflow
        )

    def not_json(self, body: bytes) -> RequestFailed:
        text = to_text(body, errors="replace")
        page = _page_title(text)
        what = self._quote(f"text ({text})" if page is None else f"an HTML page{page}")
        return RequestFailed(f"{self.url} answered with {what}, not JSON: {_CHECK_ADDRESS}")

    def malformed(self, why: str) -> RequestFailed:
        return RequestFailed(
            f"{self.url} answered 200, but not as a {self.protocol} API: {why}. {_CHECK_PROTOCOL}"
        )

    def dropped(self) -> RequestFailed:
        return RequestFailed(
            f"{self.url} dropped the connection before the reply was whole. Try again, or pass --no-stream.",
            retry=True,
        )

    def idle(self, seconds: float) -> RequestFailed:
        return RequestFailed(
            f"{self.url} timed out: no output for {seconds:g} s. Check its load, or raise --timeout.",
            retry=True,
        )

    def unreachable(self, error: Exception, proxy: str | None, *, retry: bool) -> RequestFailed:
        """No connection was made."""
        causes = _causes(error)
        why = self._quote(str(error)) or "no answer"
        fix = "Start the server, or check the host and port in --base-url."
        if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
            retry, fix = False, "For a private certificate authority, set SSL_CERT_FILE."
        elif any(isinstance(cause, ssl.SSLError) for cause in causes):
            retry, fix = False, "If the server speaks plain HTTP, start --base-url with http://."
        elif any(isinstance(cause, ConnectionRefusedError) for cause in causes):
            why = "connection refused"
        elif any(isinstance(cause, socket.gaierror) for cause in causes):
            why = "unknown host"
        if proxy:
            fix = "Check --proxy, HTTPS_PROXY and HTTP_PROXY, or add the host to NO_PROXY."
            return RequestFailed(
                f"Can't reach {self.url} through the proxy {proxy}: {why}. {fix}", retry=retry
            )
        return RequestFailed(f"Can't connect to {self.url}: {why}. {fix}", retry=retry)


_CHECK_ADDRESS = "check --base-url (it usually ends in /v1) and --protocol."
_CHECK_PROTOCOL = "Check --base-url and --protocol; --debug saves the exchange."


def _causes(error: BaseException | None) -> list[BaseException]:
    if error is None:
        return []
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [error, *members, *_causes(error.__cause__ or error.__context__)]


def _page_title(text: str) -> str | None:
    """None unless `text` is HTML."""
    if not re.match(r"\s*<(!doctype|html|head|body|title|h1|center|\?xml)", text, re.I):
        return None
    title = re.search(r"<(?:title|h1)[^<>]{0,200}>([^<]{1,200})", text, re.I)
    return f' titled "{title[1].strip()}"' if title else ""


def _error_text(text: str) -> str:
    try:
        body = json.loads(text)
        if isinstance(body, list) and len(body) == 1:  # Gemini puts its error in a list.
            body = body[0]
        return _describe(body.get("error") or body if isinstance(body, dict) else body)
    except (ValueError, RecursionError):
        return text


def _describe(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)
    kind = next((error[key] for key in ("code", "type") if isinstance(error.get(key), str)), "")
    message = error.get("message") or error.get("detail") or error
    # OpenRouter's own message says only that the provider failed.
    if isinstance(metadata := error.get("metadata"), dict) and (raw := metadata.get("raw")):
        message = f"{message}: {_error_text(raw if isinstance(raw, str) else json.dumps(raw))}"
    return f"{kind}: {message}" if kind else str(message)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds to wait, from `retry-after-ms`, or `Retry-After` as seconds or as a date."""
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", headers.get(name, "")):
            return float(headers[name]) * scale
    try:
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None

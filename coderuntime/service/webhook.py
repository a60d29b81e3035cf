"""The operator's webhook: its settings, and one delivery, signed as Standard Webhooks lays down."""

import asyncio
import base64
import hmac
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from coderuntime import ConfigError
from coderuntime.service.guard import is_loopback

if TYPE_CHECKING:
    import httpx  # It takes 6 MB, which a server with no webhook is spared.

URL_VARIABLE, SECRET_VARIABLE = "CODERUNTIME_WEBHOOK_URL", "CODERUNTIME_WEBHOOK_SECRET"
_SHORTEST_KEY = 24
_MAKE_ONE = 'Make one with: echo "whsec_$(openssl rand -base64 32)"'

_delivering = ContextVar("delivering", default=False)
# These log the URL or its host, which a capability's file may switch on. Any part of it may be a credential.
for _name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy", "httpcore.socks"):
    logging.getLogger(_name).addFilter(lambda record: not _delivering.get())


@dataclass(frozen=True, slots=True, kw_only=True)
class Webhook:
    """`page` is the address at which people open the server. Each of the `keys` signs every delivery."""

    url: "httpx.URL" = field(repr=False)
    keys: tuple[bytes, ...] = field(repr=False)
    page: str
    certificates: ssl.SSLContext
    timeout_seconds: float = 15
    first_retry_seconds: float = 5

    def headers(self, id: str, body: bytes) -> dict[str, str]:
        sent = str(int(time.time()))
        digests = (hmac.digest(key, f"{id}.{sent}.".encode() + body, "sha256") for key in self.keys)
        return {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": sent,
            "webhook-signature": " ".join(f"v1,{base64.b64encode(each).decode()}" for each in digests),
        }

    async def deliver(self, id: str, body: bytes) -> str | None:
        """Why it failed, in words that quote neither the URL nor the receiver. Run it as its own task."""
        import httpx

        _delivering.set(True)
        try:
            async with (
                asyncio.timeout(self.timeout_seconds),  # httpx times each read, which a trickle satisfies.
                httpx.AsyncClient(
                    verify=self.certificates,
                    trust_env=not is_loopback(self.url.host),  # A proxy could not reach that.
                    follow_redirects=False,
                    timeout=None,
                ) as client,
                client.stream("POST", self.url, headers=self.headers(id, body), content=body) as response,
            ):
                if response.is_success:
                    return None
                return (
                    f"it answered {response.status_code}" + ", which is not followed" * response.is_redirect
                )
        except TimeoutError:
            return f"it gave no answer in {self.timeout_seconds:g} s"
        except httpx.ConnectError as error:
            return f"no connection could be made ({_cause(error)})"
        except Exception as error:
            return f"the request ended in {type(error).__name__}"


class DeliveryLoop(asyncio.SelectorEventLoop):
    """A lookup can't be cancelled, and both the usual loop and the interpreter wait for it as they end."""

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        found: Future[Any] = Future()

        def look_up() -> None:
            try:
                found.set_result(socket.getaddrinfo(*args, **options))
            except Exception as error:
                found.set_exception(error)

        found.set_running_or_notify_cancel()
        threading.Thread(target=look_up, name="coderuntime-lookup", daemon=True).start()
        return await asyncio.wrap_future(found)


def _cause(error: BaseException) -> str:
    """The errors' own texts quote the host."""
    if isinstance(error, ssl.SSLError):
        return str(getattr(error, "reason", None) or type(error).__name__)
    if isinstance(error, socket.gaierror):
        return "its name was not found"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    earlier = (
        error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__ or error.__context__
    )
    return _cause(earlier) if earlier else type(error).__name__


def page_address(text: str) -> "httpx.URL":
    if (link := _web_url(text, "--public-url")).userinfo or link.query or link.fragment:
        raise ConfigError("--public-url takes the page's address alone, with no password, ? or #.")
    return link


def load_webhook(environ: Mapping[str, str], page: str | None) -> Webhook | None:
    """`page` is None if the server can't tell its address. No error quotes a variable."""
    url, secrets = environ.get(URL_VARIABLE, "").strip(), environ.get(SECRET_VARIABLE, "").split()
    if not (url or secrets):
        return None
    if not url:
        raise ConfigError(f"{SECRET_VARIABLE} is set, but there is no receiver. Set {URL_VARIABLE} too.")
    if not secrets:
        raise ConfigError(f"A webhook is signed, so set {SECRET_VARIABLE} too. {_MAKE_ONE}")
    if page is None:
        raise ConfigError("A webhook links to the page. Give its address, as --public-url https://NAME.")
    link, keys = str(page_address(page)).rstrip("/?#"), tuple(map(_key, secrets))
    return Webhook(url=_web_url(url, URL_VARIABLE), keys=keys, page=link, certificates=_certificates())


def _certificates() -> ssl.SSLContext:
    import httpx

    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise ConfigError(f"The webhook can't use the certificates in SSL_CERT_FILE: {error}.") from None


def _web_url(text: str, name: str) -> "httpx.URL":
    import httpx

    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and " " not in text and (url.port or 0) < 1 << 16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise ConfigError(
        f"{name} must look like https://host/path. Percent-encode any space, or any of @ / ? # in a password."
    )


def _key(secret: str) -> bytes:
    text = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SHORTEST_KEY:
        raise ConfigError(
            f"{SECRET_VARIABLE} must be whsec_ and then {_SHORTEST_KEY} or more bytes in base64. {_MAKE_ONE}"
        )
    return key

"""The operator's webhook: its settings, and one delivery, signed as Standard Webhooks lays down."""

import asyncio
import base64
import hmac
import logging
import ssl
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

import httpx

from coderuntime import ConfigError
from coderuntime.service.guard import is_loopback

URL_VARIABLE, SECRET_VARIABLE = "CODERUNTIME_WEBHOOK_URL", "CODERUNTIME_WEBHOOK_SECRET"
_SHORTEST_KEY = 24
_MAKE_ONE = 'Make one with: echo "whsec_$(openssl rand -base64 32)"'

_delivering = ContextVar("delivering", default=False)
# httpx logs each URL at INFO, which a capability's file may switch on. Any part of ours may be a credential.
logging.getLogger("httpx").addFilter(lambda record: not _delivering.get())


@dataclass(frozen=True, slots=True, kw_only=True)
class Webhook:
    """`page` is the address at which people open the server. Each of the `keys` signs every delivery."""

    url: httpx.URL = field(repr=False)
    keys: tuple[bytes, ...] = field(repr=False)
    page: str
    certificates: ssl.SSLContext = field(default_factory=httpx.create_ssl_context)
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
            return f"no connection could be made ({error})"
        except Exception as error:
            return f"the request ended in {type(error).__name__}"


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
    if (link := _web_url(page, "--public-url")).userinfo or link.query or link.fragment:
        raise ConfigError("--public-url takes the page's address alone, with no password, ? or #.")
    return Webhook(url=_web_url(url, URL_VARIABLE), keys=tuple(map(_key, secrets)), page=page.rstrip("/?#"))


def _web_url(text: str, name: str) -> httpx.URL:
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

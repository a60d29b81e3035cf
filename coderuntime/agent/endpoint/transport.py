"""One HTTP exchange with a model."""

import asyncio
import functools
import ipaddress
import json
import os
import ssl
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from coderuntime.agent.endpoint import wire
from coderuntime.agent.endpoint.body import NotJson, ResponseBody
from coderuntime.agent.endpoint.failures import RequestFacts, RequestFailed, scrub
from coderuntime.agent.model import ModelError, Reply

# Streams spend some 300 bytes on each token, so this holds the longest reply that any API gives.
MAX_BYTES = 64 << 20
_ERROR_BYTES = 64 << 10
_CONNECT_SECONDS = 15


@dataclass(slots=True)
class ModelExchange:
    """A request, and as much of its response as has come."""

    attempt: RequestFacts
    url: str
    headers: dict[str, str]
    body: dict[str, Any]
    proxy: str | None
    dialled_proxy: str | None = None
    status: int = 0
    response_headers: dict[str, str] = field(default_factory=dict)
    received: bytearray = field(default_factory=bytearray)

    async def perform(self, reader: wire.ReplyReader, idle_seconds: float, *, retry_connect: bool) -> Reply:
        attempt = self.attempt
        try:
            # httpx times each read, which keep-alives satisfy for ever. This clock moves only on progress.
            async with asyncio.timeout(idle_seconds) as clock:
                return await self._send(ResponseBody(reader), clock, idle_seconds)
        except TimeoutError:
            raise attempt.idle(idle_seconds) from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, ssl.SSLError) as error:
            proxy = str(httpx.URL(self.proxy).copy_with(userinfo=b"")) if self.proxy else self.dialled_proxy
            raise attempt.unreachable(error, proxy, retry=retry_connect) from None
        except (httpx.TransportError, wire.Unfinished):
            raise attempt.dropped() from None
        except wire.Reported as error:
            raise attempt.reported(error.error) from None
        except (wire.MalformedReply, zlib.error) as error:
            raise attempt.malformed(str(error)) from None
        except RecursionError:
            raise attempt.malformed("it is nested too deep") from None
        except NotJson:
            raise attempt.not_json(bytes(self.received[:_ERROR_BYTES])) from None

    async def _send(self, body: ResponseBody, clock: asyncio.Timeout, idle_seconds: float) -> Reply:
        # A connection per request: llama.cpp breaks one that is reused after a stream, and a handshake is
        # small beside a model's latency.
        client, trace = self._client(), {"trace": self._note_proxy}
        content = json.dumps(self.body).encode()
        async with (
            client,
            client.stream("POST", self.url, headers=self.headers, content=content, extensions=trace) as got,
        ):
            self.status, self.response_headers = got.status_code, dict(got.headers)
            packed = got.headers.get("content-encoding") in ("gzip", "deflate")
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            async for raw in got.aiter_raw():
                chunk = inflater.decompress(raw, MAX_BYTES + 1 - len(self.received)) if packed else raw
                self.received += chunk
                if len(self.received) > MAX_BYTES:
                    raise RequestFailed(
                        f"{self.attempt.url} sent over {MAX_BYTES >> 20} MiB. Set --max-tokens."
                    )
                if got.is_success and body.feed(chunk):
                    clock.reschedule(asyncio.get_running_loop().time() + idle_seconds)
                if body.done or (not got.is_success and len(self.received) > _ERROR_BYTES):
                    break
        if not got.is_success:
            raise self.attempt.status(self.status, self.response_headers, bytes(self.received[:_ERROR_BYTES]))
        return body.reply()

    def _client(self) -> httpx.AsyncClient:
        try:
            return httpx.AsyncClient(
                verify=_certificates(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
                proxy=self.proxy,
                trust_env=not _is_this_machine(httpx.URL(self.url).host),
                timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            )
        except (ValueError, ImportError, httpx.InvalidURL):  # Their text may quote the proxy's password.
            raise RequestFailed(
                "The proxy settings can't be used: check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY. "
                "A SOCKS proxy needs pip install 'httpx[socks]'."
            ) from None

    async def _note_proxy(self, event: str, facts: dict[str, Any]) -> None:
        """httpx chooses the proxy, and only its trace says which."""
        if event.endswith(".connect_tcp.started"):
            url = httpx.URL(self.url)
            direct = url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
            if (facts["host"], facts["port"]) != direct:
                self.dialled_proxy = f"{facts['host']}:{facts['port']}"

    def save(self, path: Path, error: str | None) -> None:
        """Append the exchange to a JSON Lines file that only its owner can read, without the key."""
        shown = ("content-type", "accept", "accept-encoding", "user-agent", "anthropic-version")
        record = {
            "url": self.attempt.url,
            "headers": {
                name: value if name in shown else "[redacted]" for name, value in self.headers.items()
            },
            "request": self.body,
            "status": self.status,
            "response_headers": {k: v for k, v in self.response_headers.items() if k != "set-cookie"},
            "response": scrub(self.received.decode(errors="replace"), self.attempt.key),
            "error": error,
        }
        try:
            with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(scrub(json.dumps(record), self.attempt.key).encode() + b"\n")
        except OSError as failure:
            raise ModelError(f"Can't save the exchange to {path}: {failure.strerror}.") from None


@functools.cache
def _certificates(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Loading certificates takes tens of milliseconds, so it happens once for each setting."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise ModelError(
            f"Can't load certificates from {file or folder}: {error}. Check that path."
        ) from None


def _is_this_machine(host: str) -> bool:
    """The proxy variables never apply to it, since a proxy elsewhere could not reach it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

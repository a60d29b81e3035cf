"""One call's requests: check the address, connect to that very address, and do the same for each redirect."""

import asyncio
import functools
import json
import socket
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from ipaddress import ip_address
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypedDict, TypeVar

import httpx

from coderuntime import CapabilityError, Context, OutcomeUnknown, PermissionDenied, __version__
from coderuntime.capabilities.http import bodies
from coderuntime.capabilities.http.addresses import Address, PrivateHosts, literal
from coderuntime.capabilities.http.credentials import Credentials, secrets_in
from coderuntime.capabilities.http.urls import Url, parse
from coderuntime.capabilities.offload import Offload
from coderuntime.capabilities.turns import largest_load, working
from coderuntime.text import Scrubber

T = TypeVar("T")
SAFE_METHODS = ("get", "head", "options")
_REDIRECTS = (301, 302, 303, 307, 308)
_CROSS_ORIGIN = ("accept", "accept-language", "content-type", "range", "user-agent")
_DEFAULTS = {"accept": "*/*", "accept-encoding": "gzip, deflate", "user-agent": f"coderuntime/{__version__}"}
_CONNECT_SECONDS = 3  # For an address that is not the last one to try.
_TIME_TO_ANSWER = 0.05
_SMALL_BODY = 128 << 10


class Response(TypedDict):
    status: int
    url: str
    headers: dict[str, str]
    text: str | None
    json: Any
    content: bytes | None


@dataclass(frozen=True, slots=True)
class Outgoing:
    method: str
    url: Url
    headers: dict[str, str]
    body: bytes | None


@dataclass(frozen=True, slots=True)
class HttpSettings:
    credentials: Credentials
    private_hosts: PrivateHosts
    timeout: float
    max_bytes: int
    max_redirects: int
    tls: ssl.SSLContext | None
    offload: Offload


@functools.cache
def _default_tls(needed: bool) -> ssl.SSLContext:
    # Loading the certificate authorities is slow, and plain HTTP needs none.
    return httpx.create_ssl_context() if needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


async def in_thread(work: Callable[..., T], *args: Any) -> T:
    """On a thread of its own. Every session shares the loop, and one could fill the loop's few threads."""
    pool = ThreadPoolExecutor(1, "coderuntime-http")
    try:
        done = asyncio.get_running_loop().run_in_executor(pool, work, *args)
    except RuntimeError:
        raise CapabilityError("The host can't start a thread.") from None
    finally:
        pool.shutdown(wait=False)
    return await done


async def resolve(host: str, port: int) -> list[Address]:
    found = await in_thread(socket.getaddrinfo, host, port, 0, socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


class Exchange:
    def __init__(self, settings: HttpSettings, ctx: Context, request: Outgoing) -> None:
        self._settings, self._ctx, self._first = settings, ctx, request
        self._scrubber = Scrubber()
        self._hops: list[dict[str, Any]] = []
        self._sent = False

    async def run(self) -> Response:
        seconds = min(self._settings.timeout, self._ctx.deadline - time.monotonic() - _TIME_TO_ANSWER)
        try:
            async with asyncio.timeout(seconds):  # httpx's own timeouts start again with every byte.
                return await self._follow()
        except TimeoutError:
            raise self._failure(f"gave no complete answer within {max(seconds, 0):.3g} s") from None
        except (httpx.TransportError, ssl.SSLError) as error:
            raise self._failure(
                f"failed: {self._scrubber.scrub(str(error))[:200] or type(error).__name__}"
            ) from None
        except (PermissionDenied, CapabilityError) as error:
            if not self._hops or self._first.method in SAFE_METHODS:
                raise
            done = f"The {self._first.method.upper()} itself was answered with {self._hops[0]['status']}"
            raise type(error)(f"{error} {done}, so don't simply repeat it.") from None
        finally:
            if self._hops:
                self._ctx.note(requests=self._hops)

    def _failure(self, what: str) -> CapabilityError:
        message = f"{self._first.method.upper()} {self._first.url} {what}."
        if self._sent and self._first.method not in SAFE_METHODS:
            return OutcomeUnknown(f"{message} The server may have acted on it: check before repeating it.")
        return CapabilityError(message, retryable="CERTIFICATE_VERIFY_FAILED" not in what)

    async def _follow(self) -> Response:
        request = self._first
        while isinstance(answer := await self._send(request), Outgoing):
            if len(self._hops) > self._settings.max_redirects:
                raise CapabilityError(
                    f"{self._first.url} redirects more than {self._settings.max_redirects} times."
                )
            try:
                self._ctx.require(f"http.{answer.method}", str(answer.url))
            except PermissionDenied as error:
                raise PermissionDenied(f"{request.url} redirects, and {error}") from None
            request = answer
        return answer

    async def _addresses(self, request: Outgoing) -> list[Address]:
        url = request.url
        try:
            addresses = [address] if (address := literal(url.host)) else await resolve(url.host, url.port)
        except OSError as error:
            raise CapabilityError(
                f"Can't find the host {url.host}: {error.strerror}.", retryable=True
            ) from None
        named = any(self._ctx.named(f"http.{each.method}", str(url)) for each in (request, self._first))
        if not all(self._settings.private_hosts.admits(url, address, named=named) for address in addresses):
            fixed = literal(url.host) or url.host == "localhost"
            fix = (
                f"a rule that spells out {url.origin}"
                if fixed
                else f"{url.host} in the private_hosts setting"
            )
            raise PermissionDenied(f"{url.host} is not at a public address. Reaching it takes {fix}.")
        return addresses

    async def _send(self, request: Outgoing) -> Response | Outgoing:
        url = request.url
        addresses = await self._addresses(request)
        credentials = self._settings.credentials.headers(url.origin, self._ctx.context)
        if secrets := secrets_in(credentials):
            self._ctx.conceal(*secrets)
            self._scrubber.add(secrets)
        headers = {"host": url.authority, **_DEFAULTS, **request.headers, **credentials}
        tls = self._settings.tls or _default_tls(url.scheme == "https")
        # A bare transport for each request: no proxy, no cookies, and no connection that another name opened.
        async with httpx.AsyncHTTPTransport(verify=tls, trust_env=False) as transport:
            for address in addresses:
                if self._ctx.cancelled.is_set():
                    raise CapabilityError("The call was cancelled.")
                last = address == addresses[-1]
                outgoing = httpx.Request(
                    request.method.upper(),
                    httpx.URL(scheme=url.scheme, host=str(address), port=url.port),
                    headers=[(name.encode(), value.encode()) for name, value in headers.items()],
                    content=request.body,
                    extensions={
                        "target": url.target.encode(),
                        "sni_hostname": url.host,
                        "timeout": {"connect": None if last else _CONNECT_SECONDS},
                        "trace": self._trace,
                    },
                )
                try:
                    response = await transport.handle_async_request(outgoing)
                    break
                except (httpx.ConnectError, httpx.ConnectTimeout):
                    if last:
                        raise
            status = response.status_code
            self._hops.append(
                {"method": request.method, "url": str(url), "address": str(address), "status": status}
            )
            try:
                if status in _REDIRECTS and "location" in response.headers and self._settings.max_redirects:
                    return self._redirected(request, status, response.headers.get_list("location")[0])
                return await self._read(url, response)
            finally:
                await response.aclose()

    async def _trace(self, event: str, details: object) -> None:
        self._sent = self._sent or event.endswith("send_request_headers.started")

    def _redirected(self, request: Outgoing, status: int, location: str) -> Outgoing:
        try:
            # Normalising undoes escapes, so an echoed credential may show only afterwards.
            url = parse(self._scrubber.scrub(str(parse(self._scrubber.scrub(location), request.url))))
        except ValueError as error:
            raise CapabilityError(f"{request.url} redirects to a URL that can't be used: {error}.") from None
        headers = request.headers
        if url.origin != request.url.origin:
            headers = {name: value for name, value in headers.items() if name in _CROSS_ORIGIN}
        if (status == 303 and request.method != "head") or (
            status in (301, 302) and request.method == "post"
        ):
            return Outgoing(
                "get", url, {n: v for n, v in headers.items() if not n.startswith("content-")}, None
            )
        return replace(request, url=url, headers=headers)

    async def _read(self, url: Url, response: httpx.Response) -> Response:
        scrub = self._scrubber.scrub
        encoding = scrub(response.headers.get("content-encoding", ""))
        kind = response.headers.get("content-type", "")
        most = min(self._settings.max_bytes, largest_load(self._ctx))
        # Large bodies wait on the disk for their turn, since a session may fetch many at once.
        with SpooledTemporaryFile(_SMALL_BODY) as body:
            try:
                await bodies.read(response.aiter_raw(), encoding, most, body)
            except ssl.SSLError:
                raise
            except OSError as error:
                raise CapabilityError(f"The host can't store the response: {error.strerror}.") from None
            size = body.tell()
            body.seek(0)
            if size > _SMALL_BODY:
                text, value, content = await in_thread(self._interpret_large, body, size, kind)
            else:
                text, value, content = bodies.interpret(body.read(), kind, self._scrubber, json.loads)
        headers = {scrub(name): scrub(field) for name, field in response.headers.items()}
        if self._scrubber:
            headers.pop("set-cookie", None)  # Given in return for a credential, a cookie is one too.
        return Response(
            status=response.status_code, url=str(url), headers=headers, text=text, json=value, content=content
        )

    def _interpret_large(
        self, body: IO[bytes], size: int, content_type: str
    ) -> tuple[str | None, Any, bytes | None]:
        parse = functools.partial(self._settings.offload, self._ctx, self._settings.timeout, "json", "loads")
        # The body is held as bytes, as text, and as parsed objects, which are many times larger.
        with working(self._ctx, loads=8 * size):
            return bodies.interpret(body.read(), content_type, self._scrubber, parse)

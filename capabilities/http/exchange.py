"""One call's requests: check the address, connect to that very address, and do the same for each redirect."""

import asyncio
import functools
import json
import socket
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypedDict, TypeVar

import httpx

from coderuntime import CapabilityError, Context, OutcomeUnknown, PermissionDenied, __version__
from coderuntime.capabilities.http import bodies, retries
from coderuntime.capabilities.http.addresses import Address, PrivateHosts, literal
from coderuntime.capabilities.http.connections import Connection, Connections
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
_SKIP_SECONDS = 0.1
_SMALL_BODY = 128 << 10
_NO_EXPIRY = httpx.Limits(keepalive_expiry=None)  # `Connections` sees to that.


class Response(TypedDict):
    status: int
    url: str
    headers: dict[str, str]
    text: str | None
    json: Any
    content: bytes | None


class _RawResponse(Response):
    raw: dict[str, Any]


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
    retries: int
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


async def _skip_body(response: httpx.Response) -> None:
    """Read a short body that is there already, so that the connection can be used again."""
    with suppress(TimeoutError, httpx.TransportError, ssl.SSLError):
        async with asyncio.timeout(_SKIP_SECONDS):
            async for _ in response.aiter_raw():
                if response.num_bytes_downloaded > _SMALL_BODY:
                    return


class Exchange:
    """`timeout` is the caller's. With `raw`, the caller is an HTTP library, as docs/http.md describes."""

    def __init__(
        self, settings: HttpSettings, ctx: Context, request: Outgoing, timeout: float | None, raw: bool
    ) -> None:
        self._settings, self._ctx, self._first, self._raw = settings, ctx, request, raw
        self._each_wait = timeout if raw else None
        self._seconds = min(
            settings.timeout,
            settings.timeout if raw or timeout is None else timeout,
            ctx.deadline - time.monotonic() - _TIME_TO_ANSWER,
        )
        self._deadline = time.monotonic() + self._seconds
        self._connections = ctx.keep(Connections)
        self._scrubber = Scrubber()
        self._hops: list[dict[str, Any]] = []
        self._sent = False
        self._connects = self._retried = 0
        self._turned_away: Response | None = None
        """The reply that is being retried, which is the result if no other comes."""

    async def run(self) -> Response:
        try:
            async with asyncio.timeout(self._seconds):  # httpx's own timeouts start again with every byte.
                response = await self._follow()
        except (TimeoutError, httpx.TransportError, ssl.SSLError) as error:
            if self._turned_away is None:
                raise self._failure(error) from None
            response = self._turned_away
        except (PermissionDenied, CapabilityError) as error:
            if not self._hops or self._first.method in SAFE_METHODS:
                raise
            done = f"The {self._first.method.upper()} itself was answered with {self._hops[0]['status']}"
            raise type(error)(f"{error} {done}, so don't simply repeat it.") from None
        if response["status"] >= 400:
            self._ctx.remark(f"answered {response['status']}")
        return response

    def _failure(self, error: Exception) -> CapabilityError:
        if isinstance(error, TimeoutError):
            code, what = "timeout", f"gave no complete answer within {max(self._seconds, 0):.3g} s"
        elif isinstance(error, httpx.TimeoutException):
            code, what = "timeout", f"was silent for {self._each_wait or self._seconds:.3g} s"
        else:
            code, what = "broken", f"failed: {self._scrubber.scrub(str(error))[:200] or type(error).__name__}"
        if not self._sent:
            code = "connect_timeout" if code == "timeout" else "connect"
        if "CERTIFICATE_VERIFY_FAILED" in what:
            code, what = "certificate", f"{what}. Only the host's ca_file setting can change who is trusted"
        message = f"{self._first.method.upper()} {self._first.url} {what.rstrip('.')}."
        if self._sent and self._first.method not in SAFE_METHODS:
            unknown = f"{message} The server may have acted on it: check before repeating it."
            return OutcomeUnknown(unknown, code=code)
        return CapabilityError(message, retryable=code != "certificate", code=code)

    async def _follow(self) -> Response:
        request, left = self._first, self._settings.max_redirects
        while isinstance(answer := await self._persist(request), Outgoing):
            if (left := left - 1) < 0:
                raise CapabilityError(
                    f"{self._first.url} redirects more than {self._settings.max_redirects} times."
                )
            try:
                self._permit(answer)
            except PermissionDenied as error:
                raise PermissionDenied(f"{request.url} redirects, and {error}") from None
            request = answer
        return answer

    def _permit(self, answer: Outgoing) -> None:
        self._ctx.require(f"http.{answer.method}", str(answer.url))

    async def _persist(self, request: Outgoing) -> Response | Outgoing:
        """Send it, and again while the server is busy and there is time to wait for it."""
        while True:
            answer, self._turned_away = await self._send(request), None
            if isinstance(answer, Outgoing) or answer["status"] not in retries.BUSY:
                return answer
            if request.method not in SAFE_METHODS or self._retried >= self._settings.retries:
                return answer
            seconds = retries.pause(answer["headers"], self._retried)
            if seconds > min(self._deadline - time.monotonic(), self._each_wait or seconds):
                return answer
            self._hops[-1]["wait"], self._turned_away = round(seconds, 3), answer
            await asyncio.sleep(seconds)
            self._retried += 1
            self._ctx.note(attempts=self._retried + 1)

    async def _addresses(self, request: Outgoing) -> list[Address]:
        url = request.url
        try:
            addresses = [address] if (address := literal(url.host)) else await resolve(url.host, url.port)
        except OSError as error:
            raise CapabilityError(
                f"Can't find the host {url.host}: {error.strerror}.", retryable=True, code="connect"
            ) from None
        named = any(self._ctx.named(f"http.{each.method}", str(url)) for each in (request, self._first))
        if not all(self._settings.private_hosts.admits(url, address, named=named) for address in addresses):
            fix = self._way_to_reach(url)
            raise PermissionDenied(f"{url.host} is not at a public address. Reaching it takes {fix}.")
        return addresses

    def _way_to_reach(self, url: Url) -> str:
        if literal(url.host) or url.host == "localhost":
            return f"a rule that spells out {url.origin}"
        return f"{url.host} in the private_hosts setting"

    def _with_credentials(self, headers: dict[str, str], credentials: dict[str, str]) -> dict[str, str]:
        return headers | credentials

    async def _send(self, request: Outgoing) -> Response | Outgoing:
        url = request.url
        addresses = await self._addresses(request)
        credentials = self._settings.credentials.headers(url.origin, self._ctx.context)
        if secrets := secrets_in(credentials):
            self._ctx.conceal(*secrets)
            self._scrubber.add(secrets)
        headers = self._with_credentials({"host": url.authority, **_DEFAULTS, **request.headers}, credentials)
        connection, response = await self._deliver(replace(request, headers=headers), addresses)
        try:
            status, address = response.status_code, str(connection.address)
            self._hops.append(
                {"method": request.method, "url": str(url), "address": address, "status": status}
            )
            self._ctx.note(requests=self._hops)  # Now, since a call that is cancelled is logged at once.
            follows = self._settings.max_redirects and not self._raw
            if follows and status in _REDIRECTS and "location" in response.headers:
                await _skip_body(response)
                return self._redirected(request, status, response.headers.get_list("location")[0])
            return await self._read(url, response)
        finally:
            await response.aclose()  # This closes a connection whose reply was not read to its end.
            await self._connections.give_back(connection)

    async def _deliver(
        self, request: Outgoing, addresses: list[Address]
    ) -> tuple[Connection, httpx.Response]:
        """On a connection that was kept, or else on a new one to the first address that accepts it.

        Where a kept one turns out to be dead, only a read is sent again.
        """
        origin, repeatable = request.url.origin, request.method in SAFE_METHODS
        if kept := self._connections.take(origin, addresses, fresh=not repeatable):
            connects = self._connects
            try:
                return kept, await self._transmit(request, kept, last=len(addresses) == 1)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                pass  # It had been closed, and so nothing was sent.
            except (httpx.NetworkError, httpx.RemoteProtocolError, ssl.SSLError):
                if self._connects > connects or not repeatable:
                    raise
        tls = self._settings.tls or _default_tls(request.url.scheme == "https")
        for address in addresses:
            transport = httpx.AsyncHTTPTransport(verify=tls, trust_env=False, limits=_NO_EXPIRY)
            connection, last = Connection(origin, address, transport), address == addresses[-1]
            try:
                return connection, await self._transmit(request, connection, last=last)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if last:
                    raise
        raise CapabilityError(f"Can't find the host {request.url.host}.", retryable=True, code="connect")

    async def _transmit(self, request: Outgoing, connection: Connection, *, last: bool) -> httpx.Response:
        """If this fails, httpx has closed the connection."""
        if self._ctx.cancelled.is_set():
            await connection.transport.aclose()
            raise CapabilityError("The call was cancelled.")
        url, wait = request.url, self._each_wait
        connect = wait if last else min(wait or _CONNECT_SECONDS, _CONNECT_SECONDS)
        outgoing = httpx.Request(
            request.method.upper(),
            httpx.URL(scheme=url.scheme, host=str(connection.address), port=url.port),
            headers=[(name.encode(), value.encode()) for name, value in request.headers.items()],
            content=request.body,
            extensions={
                "target": url.target.encode(),
                "sni_hostname": url.host,
                "timeout": {"connect": connect, "read": wait, "write": wait},
                "trace": self._trace,
            },
        )
        return await connection.transport.handle_async_request(outgoing)

    async def _trace(self, event: str, details: object) -> None:
        self._sent = self._sent or event.endswith("send_request_headers.started")
        self._connects += event.endswith("connect_tcp.started")

    def _target(self, location: str, base: Url) -> str:
        """Normalising undoes escapes, so an echoed credential may show only afterwards."""
        return self._scrubber.scrub(str(parse(self._scrubber.scrub(location), base)))

    def _redirected(self, request: Outgoing, status: int, location: str) -> Outgoing:
        try:
            url = parse(self._target(location, request.url))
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
            start = body.read(4)
            body.seek(0)
            if size > _SMALL_BODY:
                text, value, content = await in_thread(self._interpret_large, body, size, kind)
            else:
                text, value, content = self._interpret(body.read(), kind, json.loads)
        headers = self._headers(url, response.headers)
        result = Response(
            status=response.status_code, url=str(url), headers=headers, text=text, json=value, content=content
        )
        if self._raw:
            names = [scrub(name.decode("latin-1")) for name, _ in response.headers.raw]
            raw = {
                "reason": scrub(response.reason_phrase),
                "names": [*dict.fromkeys(names)],
                **bodies.spelling(start, scrub(kind)),
            }
            return _RawResponse(**result, raw=raw)
        return result

    def _headers(self, url: Url, received: httpx.Headers) -> dict[str, str]:
        scrub, between = self._scrubber.scrub, "\n" if self._raw else ", "
        if self._raw:
            received = httpx.Headers(received.raw, encoding="latin-1")
        lists: dict[str, list[str]] = {}
        for name, field in received.multi_items():
            lists.setdefault(name, []).append(field)
        headers = {scrub(name): scrub(between.join(fields)) for name, fields in lists.items()}
        if self._scrubber:
            headers.pop("set-cookie", None)  # Given in return for a credential, a cookie is one too.
            with suppress(KeyError, ValueError):
                location = lists["location"][0]
                if (target := self._target(location, url)) != str(parse(location, url)):
                    headers["location"] = target
        return headers

    def _interpret_large(
        self, body: IO[bytes], size: int, content_type: str
    ) -> tuple[str | None, Any, bytes | None]:
        parse = functools.partial(self._settings.offload, self._ctx, self._settings.timeout, "json", "loads")
        # The body is held as bytes, as text, and as parsed objects, which are many times larger.
        with working(self._ctx, loads=8 * size):
            return self._interpret(body.read(), content_type, parse)

    def _interpret(
        self, body: bytes, content_type: str, parse: Callable[[str], Any]
    ) -> tuple[str | None, Any, bytes | None]:
        return bodies.interpret(body, content_type, self._scrubber, parse)

"""What every request passes first: Host, Origin, token and size, in that order."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coderuntime.service.refusals import Refusal
from coderuntime.service.tokens import SCRAPER_VARIABLE, Tokens

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}


def host_name(authority: str) -> str | None:
    """The host in `host[:port]`."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found and (found[1] or found[2])


def is_loopback(name: str) -> bool:
    address = _address(name)
    return name == "localhost" if address is None else address.is_loopback


@dataclass(frozen=True, slots=True)
class Site:
    """The names that the server goes by. Another name for its address is how a web page would reach it."""

    bound: str = "127.0.0.1"
    names: Iterable[str] = ()

    def has_host(self, authority: str) -> bool:
        if (name := host_name(authority)) is None:
            return False
        if is_loopback(name) or name == self.bound.lower() or name in self.names:
            return True
        return not is_loopback(self.bound) and _address(name) is not None

    def has_origin(self, origin: str, host: str) -> bool:
        """The server's own page only: directly, or through a proxy that rewrites Host."""
        scheme, _, authority = origin.lower().partition("://")
        return scheme in ("http", "https") and (authority == host.lower() or authority in self.names)


@dataclass(frozen=True, slots=True)
class Guard:
    app: ASGIApp
    site: Site
    tokens: Tokens
    max_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            self._admit(scope)
            # That route reads its own body, a part at a time, and has its own limits.
            streams = (scope["method"], scope["path"]) == ("POST", "/api/uploads")
            unread = [] if streams else [await self._body(scope, receive)]
        except ClientDisconnect:
            return
        except Refusal as refusal:
            response = JSONResponse({"detail": refusal.detail}, refusal.status, refusal.headers)
            return await response(scope, receive, send_guarded)

        async def receive_again() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        # Bodies are JSON whatever `curl -d` calls them. A form on another site can't send the token.
        if not streams:
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        await self.app(scope, receive_again, send_guarded)

    def _admit(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if not self.site.has_host(host := headers.get("host", "")):
            raise Refusal(403, "The server does not go by this Host. Start it with --allow-host NAME.")
        if not all(self.site.has_origin(origin, host) for origin in headers.getlist("origin")):
            raise Refusal(403, "Pages of another Origin may not call this server.")
        # By prefix, since older Starlettes also route a path with a line end after it.
        scraping = scope["path"].startswith("/metrics") and self.tokens.has_scraper
        if scraping or scope["path"].startswith("/api"):
            scope["caller"] = self.tokens.caller(headers.get("authorization", ""))
            if scope["caller"] is None:
                message = "Send a valid token, as Authorization: Bearer TOKEN."
                raise Refusal(401, message, {"WWW-Authenticate": "Bearer"})
            if scraping != (scope["caller"].role == "scraper"):
                raise Refusal(
                    403, f"{SCRAPER_VARIABLE} opens /metrics and nothing else, and no other token does."
                )

    async def _body(self, scope: Scope, receive: Receive) -> bytes:
        most = self.max_body if "caller" in scope else 0
        too_large = Refusal(413, f"The body is over the limit of {most:,} bytes.")
        request, body = Request(scope, receive), bytearray()
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise too_large
        return bytes(body)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None

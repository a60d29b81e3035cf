"""Sending an operation's request through `caps.http`'s exchange, and what a snippet gets of the reply."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from coderuntime import CapabilityError, Context
from coderuntime.capabilities.http import retries
from coderuntime.capabilities.http.exchange import SAFE_METHODS, Exchange, HttpSettings, Outgoing
from coderuntime.capabilities.http.urls import Url
from coderuntime.capabilities.openapi.bodies import is_json
from coderuntime.capabilities.openapi.operations import Operation, is_text
from coderuntime.capabilities.openapi.routes import Routes
from coderuntime.matching import forgiven

_NOT_MODIFIED = 304


class ApiExchange(Exchange):
    def __init__(
        self, settings: HttpSettings, ctx: Context, request: Outgoing, operation: Operation, routes: Routes
    ) -> None:
        super().__init__(settings, ctx, request, None, False)
        self._operation, self._routes = operation, routes

    async def result(self) -> Any:
        reply, request = await self.run(), self._first
        status, text, kind = reply["status"], reply["text"], reply["headers"].get("content-type")
        if status >= 300 and status != _NOT_MODIFIED:
            body = text if text is not None else f"{len(reply['content'] or b''):,} bytes that are not text"
            answered = f"{request.method.upper()} {request.url.path} answered {status}"
            raise CapabilityError(
                f"{answered}: {body}" if body else f"{answered}.",
                retryable=status in retries.BUSY and request.method in SAFE_METHODS,
                code=str(status),
            )
        if status in (204, 205, _NOT_MODIFIED) or request.method == "head":
            return None
        if text is None:
            return reply["content"]
        if (not kind or is_json(kind)) and (reply["json"] is not None or text.strip() in ("", "null")):
            return reply["json"]
        return text

    def _permit(self, answer: Outgoing) -> None:
        """The server may take the path as it is spelled or tidy it, so the rules must allow both."""
        base, first, url = self._operation.base, self._first, answer.url
        if url.origin != base.origin:
            return super()._permit(answer)
        if answer.method == first.method and url.path.rstrip("/") == first.url.path.rstrip("/"):
            return None
        spelled, tidied = unquote(url.path), forgiven(url.path)
        needs = self._needs(answer, spelled, unquote(base.path))
        granted = answer.method == first.method and tidied == unquote(first.url.path).rstrip("/")
        if not granted and tidied != spelled.rstrip("/"):
            needs += self._needs(answer, tidied, forgiven(base.path))
        for need in dict.fromkeys(needs):
            self._ctx.require(*need)
        return None

    def _needs(self, answer: Outgoing, path: str, base: str) -> list[tuple[str, str]]:
        """The rules for the operation at that path decide, and outside the API those for `caps.http`."""
        outside, prefix = (f"http.{answer.method}", str(answer.url)), base.rstrip("/")
        if not path.startswith(f"{prefix}/") or ".." in path.split("/"):
            return [outside]
        path = path.removeprefix(prefix)
        routes = [*self._routes.find(answer.method, path)] or [self._operation.route]
        return [(route.action, path) if route.action else outside for route in routes]

    def _way_to_reach(self, url: Url) -> str:
        return f"{url.origin} as the capability's base_url"

    def _with_credentials(self, headers: dict[str, str], credentials: dict[str, str]) -> dict[str, str]:
        if "cookie" not in headers or "cookie" not in credentials:
            return headers | credentials
        taken = {each.partition("=")[0].strip() for each in credentials["cookie"].split(";")}
        others = [each for each in headers["cookie"].split("; ") if each.partition("=")[0] not in taken]
        return headers | credentials | {"cookie": "; ".join([credentials["cookie"], *others])}

    def _interpret(
        self, body: bytes, content_type: str, parse: Callable[[str], Any]
    ) -> tuple[str | None, Any, bytes | None]:
        if content_type and not is_text(content_type):  # Bytes stay bytes, even if they could be text.
            return None, None, self._scrubber.scrub(body)
        return super()._interpret(body, content_type, parse)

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
        """The rules for the operation at that path decide, and outside the API those for `caps.http`."""
        base, first, url = self._operation.base, self._first, answer.url
        prefix = base.path.rstrip("/")
        if url.origin != base.origin or not url.path.startswith(f"{prefix}/"):
            return super()._permit(answer)
        if answer.method == first.method and url.path.rstrip("/") == first.url.path.rstrip("/"):
            return None
        path = unquote(url.path.removeprefix(prefix))
        for route in [*self._routes.find(answer.method, path)] or [self._operation.route]:
            if route.action is None or ".." in path.split("/"):
                super()._permit(answer)
            else:
                self._ctx.require(route.action, path)
        return None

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

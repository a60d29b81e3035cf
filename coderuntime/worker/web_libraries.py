"""`caps.http` put under http.client, urllib.request, urllib3, requests and httpx, as each is imported.

None of them is loaded for a session that does not ask for it.
"""

import io
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from coderuntime.core.errors import CapabilityError
from coderuntime.worker import levels, web
from coderuntime.worker.caps import Calls
from coderuntime.worker.routing import router

_calls: Calls
_HTTPX_ERRORS = {
    "broken": "ReadError",
    "certificate": "ConnectError",
    "connect": "ConnectError",
    "connect_timeout": "ConnectTimeout",
    "timeout": "ReadTimeout",
}


def install(calls: Calls) -> None:
    global _calls
    _calls = calls
    for name, adapt in _ADAPTERS.items():
        if module := sys.modules.get(name):
            adapt(module)
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _ADAPTERS or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _ADAPTERS[name](module)

        vars(spec.loader)["exec_module"] = execute_and_adapt
        return spec


def _replace(owner: Any, name: str, ours: Callable[..., Any], *, around: bool = False) -> None:
    """From the level that has "web". With `around`, `ours` gets the real function as its first argument."""
    real = getattr(owner, name)
    instead = partial(ours, real) if around else ours

    @wraps(real)
    def chosen(*args: Any, **options: Any) -> Any:
        return (instead if router.running and levels.has("web") else real)(*args, **options)

    setattr(owner, name, chosen)


# http.client, and so urllib.request and urllib3


class _Socket:
    """It gathers what a connection writes, and makes the call when the connection turns to read."""

    def __init__(self, connection: Any, scheme: str, convert: Callable[[Exception], Exception]) -> None:
        if connection._tunnel_host:
            raise web.refuse_proxy()
        self._connection, self._scheme, self._convert = connection, scheme, convert
        self._written = io.BytesIO()
        self.sendall = self._written.write
        self.settimeout(connection.timeout)

    def settimeout(self, seconds: object) -> None:
        self._timeout = seconds if isinstance(seconds, (int, float)) else None  # Or it stands for "default".

    def makefile(self, mode: str) -> io.BufferedReader:
        self._connection.sock = None  # Its next request gets a new one.
        request = self._request()
        try:
            result = request.action(_calls)(**request.arguments())
            status, reason, fields, body = web.reply(request.method, result)
        except Exception as error:
            raise self._convert(error) from None
        head = [b"HTTP/1.1 %d %b" % (status, reason), *map(b": ".join, fields), b""]
        return io.BufferedReader(io.BytesIO(b"\r\n".join([*head, body])))

    def close(self) -> None:
        """There is nothing to let go of."""

    def _request(self) -> web.Request:
        written, host, port = self._written, self._connection.host, self._connection.port
        written.seek(0)
        method, target, _ = written.readline().decode().split(" ")
        if not target.startswith("/"):
            raise web.refuse_proxy()
        lines = iter(lambda: written.readline().rstrip(b"\r\n"), b"")
        fields = [(name, value.strip()) for name, _, value in (line.partition(b":") for line in lines)]
        chunked = any((name.lower(), value) == (b"transfer-encoding", b"chunked") for name, value in fields)
        body = _unchunked(written) if chunked else written.read()
        authority = f"[{host}]" if ":" in host and host[0] != "[" else host
        if port != self._connection.default_port:
            authority += f":{port}"
        return web.Request(method, f"{self._scheme}://{authority}{target}", fields, body, self._timeout)


def _unchunked(written: io.BytesIO) -> bytes:
    chunks = []
    while size := int(written.readline(), 16):
        chunks.append(written.read(size))
        written.readline()
    return b"".join(chunks)


def _socket_error(error: Exception) -> Exception:
    """What a real socket would have raised. A refusal stays what it is."""
    if not isinstance(error, CapabilityError):
        return error
    code = getattr(error, "code", None)
    if code == "certificate":
        failure: OSError = sys.modules["ssl"].SSLCertVerificationError(1, str(error))
    else:
        failure = (TimeoutError if code in ("timeout", "connect_timeout") else ConnectionError)(str(error))
    vars(failure)["unsent"] = code in ("certificate", "connect", "connect_timeout")
    return failure


def _adapt_http_client(client: Any) -> None:
    def connect(scheme: str, connection: Any) -> None:
        connection.sock = _Socket(connection, scheme, _socket_error)

    _replace(client.HTTPConnection, "connect", partial(connect, "http"))
    _replace(client.HTTPSConnection, "connect", partial(connect, "https"))
    # The real one reads the machine's certificates, which only the host needs.
    _replace(
        client.ssl,
        "_create_default_https_context",
        lambda: client.ssl.SSLContext(client.ssl.PROTOCOL_TLS_CLIENT),
    )


def _adapt_urllib(request: Any) -> None:
    def do_open(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return real(*args, **options)
        except OSError as error:
            if vars(error).get("unsent"):
                raise request.URLError(error) from None
            raise

    _replace(request.AbstractHTTPHandler, "do_open", do_open, around=True)


class _Refusal(Exception):
    """Carries a PermissionDenied past urllib3, which takes an OSError for a bad connection, and retries."""


def _adapt_urllib3(urllib3: Any) -> None:
    def convert(connection: Any, error: Exception) -> Exception:
        if isinstance(error, OSError):
            return _Refusal(error)
        failure: Exception = _socket_error(error)
        match getattr(error, "code", None):
            case "connect":
                failure = urllib3.exceptions.NewConnectionError(connection, str(error))
            case "connect_timeout":
                failure = urllib3.exceptions.ConnectTimeoutError(connection, str(error))
        return failure

    def connect(scheme: str, connection: Any) -> None:
        connection.sock = _Socket(connection, scheme, partial(convert, connection))
        connection.is_verified = True  # By the host, whatever `verify` says.

    def urlopen(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return real(*args, **options)
        except _Refusal as refusal:
            raise refusal.args[0] from None

    def raise_timeout(
        real: Callable[..., Any], pool: Any, err: Exception, *args: Any, **options: Any
    ) -> None:
        if isinstance(err, TimeoutError):  # The host's words say whether the request may have acted.
            raise urllib3.exceptions.ReadTimeoutError(pool, options.get("url"), f"Read timed out. {err}")
        real(pool, err, *args, **options)

    _replace(urllib3.connection.HTTPConnection, "connect", partial(connect, "http"))
    _replace(urllib3.connection.HTTPSConnection, "connect", partial(connect, "https"))
    _replace(urllib3.HTTPConnectionPool, "urlopen", urlopen, around=True)
    _replace(urllib3.HTTPConnectionPool, "_raise_timeout", raise_timeout, around=True)


def _adapt_requests(requests: Any) -> None:
    def send(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return real(*args, **options)
        except requests.ConnectionError as error:
            if error.args and isinstance(error.args[0], PermissionError):
                raise error.args[0] from None
            raise

    def cert_verify(adapter: Any, conn: Any, url: str, verify: object, cert: object) -> None:
        if cert:
            raise web.refuse_certificate()

    _replace(requests.adapters.HTTPAdapter, "send", send, around=True)
    _replace(requests.adapters.HTTPAdapter, "cert_verify", cert_verify)
    # To find the home folder, it would ask for /etc/passwd, and the log would have a refusal to explain.
    _replace(requests.sessions, "get_netrc_auth", lambda url: None)


# httpx


async def _at_once(value: Any) -> Any:
    return value


def _adapt_httpx(httpx: Any) -> None:
    def start(transport: Any, *_: object, cert: object = None, proxy: object = None, **options: Any) -> None:
        if cert or proxy or options.get("uds"):
            raise web.refuse_certificate() if cert else web.refuse_proxy()

    def outgoing(request: Any, body: bytes) -> web.Request:
        if (url := request.url).scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol(f"The URL {url} must start with http:// or https://.")
        target = f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}"  # With no user or fragment.
        timeout = request.extensions.get("timeout", {}).get("read")
        return web.Request(request.method, target, request.headers.raw, body, timeout)

    def response(request: web.Request, result: dict[str, Any]) -> Any:
        status, reason, fields, body = web.reply(request.method, result)
        extensions = {"http_version": b"HTTP/1.1", "reason_phrase": reason}
        return httpx.Response(status, headers=fields, stream=httpx.ByteStream(body), extensions=extensions)

    def failure(error: CapabilityError) -> Any:
        return getattr(httpx, _HTTPX_ERRORS.get(getattr(error, "code", ""), "ReadError"))(str(error))

    def handle(transport: Any, request: Any) -> Any:
        sent = outgoing(request, b"".join(request.stream))
        try:
            return response(sent, sent.action(_calls)(**sent.arguments()))
        except CapabilityError as error:
            raise failure(error) from None

    async def handle_async(transport: Any, request: Any) -> Any:
        sent = outgoing(request, b"".join([part async for part in request.stream]))
        try:
            return response(sent, await sent.action(_calls).aio(**sent.arguments()))
        except CapabilityError as error:
            raise failure(error) from None

    _replace(httpx.HTTPTransport, "__init__", start)
    _replace(httpx.HTTPTransport, "handle_request", handle)
    _replace(httpx.AsyncHTTPTransport, "__init__", start)
    _replace(httpx.AsyncHTTPTransport, "handle_async_request", handle_async)
    # They have no connections to open or close.
    _replace(httpx.HTTPTransport, "__enter__", lambda transport: transport)
    _replace(httpx.AsyncHTTPTransport, "__aenter__", _at_once)
    for name, async_name in (("close", "aclose"), ("__exit__", "__aexit__")):
        _replace(httpx.HTTPTransport, name, lambda *_: None)
        _replace(httpx.AsyncHTTPTransport, async_name, lambda *_: _at_once(None))


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "http.client": _adapt_http_client,
    "httpx": _adapt_httpx,
    "requests": _adapt_requests,
    "urllib.request": _adapt_urllib,
    "urllib3": _adapt_urllib3,
}

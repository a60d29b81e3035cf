"""The socket, and uvicorn on it."""

import socket

import uvicorn

from coderuntime import ConfigError
from coderuntime.service.feeds import Feeds
from coderuntime.service.guard import Guard


def listen(host: str, port: int) -> socket.socket:
    """Bound before anything starts, so that a port in use costs nothing and port 0 can be told."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Can't listen on {host}, port {port}: {error}. Choose another.") from None
    # Connections inherit this. Without it a body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class WebServer(uvicorn.Server):
    def __init__(self, app: Guard, feeds: Feeds) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,  # It would hold the tickets of views.
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=10,
            )
        )
        self._feeds = feeds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._feeds.close()  # Or it would wait for every open event stream.
        await super().shutdown(sockets)

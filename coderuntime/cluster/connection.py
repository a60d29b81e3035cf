"""This process's one connection to Ray, which its pools share with the application."""

import logging
import re
import socket
import threading

import ray

from coderuntime import ConfigError

_CONNECT_SECONDS = 10


class Connection:
    """Ends with its last user, and only if a pool made it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._made_for: str | None = None

    def acquire(self, address: str | None) -> None:
        if address is not None and not (isinstance(address, str) and address):
            raise ConfigError(f'The address of a Ray cluster is HOST:PORT or "auto", not {address!r}.')
        with self._lock:
            if not ray.is_initialized():
                self._connect(address or "auto")
            elif address not in (None, "auto", self._made_for):
                _check_same(address, ray.get_runtime_context().gcs_address)
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._made_for is not None:
                self._made_for = None
                ray.shutdown()

    def _connect(self, address: str) -> None:
        try:
            _knock(address)
            # Ray would copy the nodes' output to stdout, which is for results.
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            ray.shutdown()
            raise ConfigError(
                f"Can't connect to Ray at {address}: {str(error).strip().rstrip('.')}. "
                "Give the HOST:PORT of a running cluster's head."
            ) from error
        self._made_for = address


def _knock(address: str) -> None:
    """Ray keeps trying an address where nothing listens for minutes, and says little."""
    if found := re.fullmatch(r"\[?([^/\[\]]+)\]?:(\d+)", address):
        socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()


def _check_same(wanted: str, current: str) -> None:
    host, _, port = wanted.rpartition(":")
    if wanted != current and not (host in ("localhost", "127.0.0.1") and current.endswith(f":{port}")):
        raise ConfigError(
            f"This process is connected to Ray at {current}, so it can't use {wanted}. "
            "Leave the address out to use that connection."
        )

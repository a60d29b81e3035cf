"""A real llama.cpp server on loopback."""

import contextlib
import os
import socket
import subprocess
import time

import httpx
import pytest

SERVER, MODEL = os.environ.get("CODERUNTIME_LLAMA_SERVER"), os.environ.get("CODERUNTIME_LLAMA_MODEL")


@contextlib.contextmanager
def llama_server():
    """Gives its base URL."""
    if not (SERVER and MODEL):
        pytest.skip("set CODERUNTIME_LLAMA_SERVER to llama-server, and CODERUNTIME_LLAMA_MODEL to a GGUF")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --jinja -c 8192 -np 1 -t 1 -n 512 --seed 1".split()
    with subprocess.Popen(
        [SERVER, "-m", MODEL, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not healthy(port):
                assert server.poll() is None, "llama-server exited"
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False

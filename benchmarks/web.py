"""Small requests to a loopback server from a snippet, beside the same from plain CPython.

Usage: python benchmarks/web.py [ROUNDS]
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import requests
from harness import COLUMNS, Row, cells, compare, machine, print_table, timed

from coderuntime import Policy, Runtime, Session
from coderuntime.capabilities import Http

REQUESTS = 100
SERVER = """
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\n{}")
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@contextmanager
def serving() -> Iterator[str]:
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{server.stdout.readline().strip()}/"
        finally:
            server.kill()


def rows(session: Session, url: str, rounds: int) -> Iterator[Row]:
    session.run(
        "import httpx, requests\nkept, client = requests.Session(), httpx.Client()", inputs={"url": url}
    )
    with requests.Session() as kept, httpx.Client(trust_env=False) as client:
        kept.trust_env = False
        for ours, beside, peer in (
            ("caps.http.get(url)['status']", "httpx.Client", client),
            ("client.get(url).status_code", "httpx.Client", client),
            ("kept.get(url).status_code", "requests.Session", kept),
        ):
            code, expected = f"{{{ours} for _ in range({REQUESTS})}}", {200}
            inside = timed(lambda code=code: session.run(code).value, expected, units=REQUESTS)
            outside = timed(lambda peer=peer: {peer.get(url).status_code}, expected, times=REQUESTS)
            yield compare(f"`{ours}`", beside, inside, outside, None, rounds)


def main(rounds: int) -> None:
    print(machine(), end="\n\n")
    with (
        serving() as url,
        tempfile.TemporaryDirectory() as logs,
        Runtime([Http()], policy=Policy(allow=[f"http.get:{url}"]), audit=logs) as runtime,
        runtime.session() as session,
    ):
        print_table(COLUMNS, map(cells, rows(session, url, rounds)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 15)

"""A loopback site that keeps connections open, and says what it was sent."""

import contextlib
import datetime
import json
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.open.add(self.connection)
        try:
            with contextlib.suppress(OSError):
                super().handle()
        finally:
            self.server.open.remove(self.connection)

    def answer(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode("latin-1")
        seen = {"method": self.command, "path": self.path, "headers": dict(self.headers), "body": body}
        self.server.seen.append(seen | {"port": self.client_address[1], "at": time.monotonic()})
        reply = 200, {"Content-Type": "application/json"}, json.dumps(seen).encode()
        if "to" in query:
            reply = int(query.get("status", 302)), {"Location": query["to"]}, b"moved"
        canned = self.server.canned.get(url.path, reply)
        if isinstance(canned, list):
            canned = canned.pop(0) if canned else reply
        if url.path == "/drop" or canned == "drop":
            self.close_connection = True
        elif url.path == "/silent" or canned == "silent":
            self.rfile.read(1)  # Until the client hangs up.
            self.close_connection = True
        elif url.path == "/drip":
            self.drip(int(query.get("bytes", 2000)))
        else:
            self.reply(*canned)

    def drip(self, size):
        self.reply(200, {"content-length": size}, b"")
        for _ in range(size):
            self.wfile.write(b"x")
            time.sleep(0.01)

    def reply(self, status, headers, body):
        self.send_response_only(*(status if isinstance(status, tuple) else (status,)))
        for name, values in {"content-length": len(body), **headers}.items():
            for value in values if isinstance(values, list) else [values]:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_OPTIONS = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *details):
        pass


class Site(ThreadingHTTPServer):
    """`canned` maps a path to (status, headers, body), "drop" or "silent", or a list of those to use up."""

    request_queue_size = 128

    def __init__(self, tls=None, address=("127.0.0.1", 0)):
        super().__init__(address, Handler)
        self.seen, self.canned, self.open = [], {}, set()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.hang_up()
        self.server_close()

    def hang_up(self):
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def certified(folder, host):
    """A server's TLS context, for a certificate that is saved as `folder / "cert"`."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={host}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "cert").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert", folder / "key")
    return tls

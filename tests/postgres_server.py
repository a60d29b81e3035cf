"""A real PostgreSQL server on loopback, and a proxy in front of it that misbehaves on request."""

import contextlib
import glob
import itertools
import os
import pwd
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import quote

PASSWORD = "s3cr3t/p@ss:w0rd"


def find_programs():
    """The folder with `initdb`: conda-forge's is on PATH, and Debian's is not."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Server:
    """Without `fsync` it is faster, and a commit still survives the server's crash, if not the machine's."""

    def __init__(self, programs, fsync=False):
        self._programs, self._names, self._fsync = programs, itertools.count(), fsync
        self.folder = Path(tempfile.mkdtemp(prefix="coderuntime-postgres-", dir="/tmp"))
        self._as = {"cwd": self.folder}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = "-D data -U app --pwfile password -A md5 -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [programs / "initdb", *options.split()], check=True, stdout=subprocess.DEVNULL, **self._as
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._process = None
        self.start()

    def url(self, database, port=None):
        return f"postgresql://app:{quote(PASSWORD, safe='')}@127.0.0.1:{port or self.port}/{database}"

    def new_database(self):
        self.sql(f"CREATE DATABASE {(name := f'test{next(self._names)}')}")
        return self.url(name)

    def sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        import psycopg

        if self._process is not None:
            return
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c shared_buffers=32MB"
        with open(self.folder / "log", "ab") as log:
            command = [self._programs / "postgres", *options.split(), "-c", f"fsync={self._fsync}"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        while self._process.poll() is None:
            with contextlib.suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            time.sleep(0.05)
        raise RuntimeError((self.folder / "log").read_text())

    def stop(self, crash=False):
        """A crash loses the commits that did not wait for the disk."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
            self._process = None

    def close(self):
        self.stop(crash=True)
        shutil.rmtree(self.folder)


class Proxy:
    """`url` leads through it to the database.

    `cut(data)` sees what each client sends, and may answer "before" or "after": the connection then drops
    before the server has that, or when its answer comes. While `hung`, nothing passes. While `away`, each
    connection is closed at once. `answered` counts the bytes that the server has sent.
    """

    def __init__(self, server, url):
        self._port, self._listener = server.port, socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{server.port}/", f":{self._listener.getsockname()[1]}/")
        self.cut, self.hung, self.away = lambda data: None, False, False
        self._sockets, self.answered = [], 0
        threading.Thread(target=self._accept, daemon=True).start()

    def go_away(self):
        self.away = True
        _drop(*self._sockets)

    def close(self):
        self.hung = False
        _drop(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            upstream, doomed = socket.socket(), threading.Event()
            self._sockets += [client, upstream]
            if self.away or upstream.connect_ex(("127.0.0.1", self._port)):
                _drop(client)
                continue
            for ends in ((client, upstream, True), (upstream, client, False)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pass_on, args=(*ends, doomed), daemon=True).start()

    def _pass_on(self, source, sink, from_client, doomed):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                while self.hung:
                    time.sleep(0.01)
                when = self.cut(data) if from_client else None
                if when == "before" or (doomed.is_set() and not from_client):
                    break
                if when == "after":
                    doomed.set()
                sink.sendall(data)
                self.answered += 0 if from_client else len(data)
        _drop(source, sink)
        if not from_client:
            # A server that has filled our buffer does not notice a shutdown, so reset the connection.
            with contextlib.suppress(OSError), source:
                source.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _drop(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)

"""The `coderuntime` command in a process of its own, under a real terminal if need be."""

import fcntl
import os
import pty
import select
import subprocess
import sys
import termios
import time

COMMAND = [sys.executable, "-m", "coderuntime"]


class Terminal:
    """The command with a pseudo-terminal as its controlling terminal, so that Ctrl-C is real."""

    def __init__(self, folder, *argv):
        self.screen, self._seen = "", 0
        self._master, slave = pty.openpty()
        self.process = subprocess.Popen(
            [*COMMAND, *argv],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            cwd=folder,
            env={**os.environ, "NO_COLOR": "1", "TERM": "dumb"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text not in self.screen[self._seen :]:
            assert self._read(deadline), f"{text!r} never came:\n{self.screen}"
        self._seen = self.screen.index(text, self._seen) + len(text)

    def wait(self):
        deadline = time.monotonic() + 60
        while self._read(deadline):
            pass
        return self.process.wait(10)

    def _read(self, deadline):
        if not select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0]:
            return False
        try:
            data = os.read(self._master, 1 << 16)
        except OSError:  # How Linux says that the other side has closed.
            return False
        self.screen += data.decode(errors="replace")
        return bool(data)

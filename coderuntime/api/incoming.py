"""A file that the application hands to a session, which writes it as it would a snippet's own."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from coderuntime.core.errors import SessionError
from coderuntime.core.gate.run import Run
from coderuntime.core.gate.state import SessionState
from coderuntime.core.wire.frames import FileUse


class IncomingFile:
    """It has no name, like a worker's scratch file."""

    def __init__(self) -> None:
        import tempfile

        self._file, self._total = tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115

    def add(self, block: bytes) -> None:
        self._file.write(block)
        self._total.update(block)

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def as_content(self, sha256: str, session: SessionState, run: Run) -> Iterator[Any]:
        """The `content` of the run's one call: the bytes, or where a snippet would stream them, a digest."""
        if self._total.hexdigest() != sha256:
            raise SessionError("A part of the file was lost on its way to the session. Send it again.")
        size, scratch = self._file.tell(), session.sandbox.descriptors.scratch
        key, untold = int.from_bytes(os.urandom(8)), session.state_lost  # The worker numbers the other keys.
        self._file.seek(0)
        try:
            if 0 < session.inline <= size:
                self._file.flush()
                scratch[key], run.files = self._file, FileUse(scratch=key)
                yield {"size": size, "sha256": sha256}
            else:
                yield self._file.read(session.limits.value_bytes + 1)  # The call refuses one that is cut.
        finally:
            scratch.pop(key, None)
            session.state_lost |= untold  # That news is for the next snippet.

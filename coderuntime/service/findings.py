"""The findings that each caller may see. They are worked out on demand, and kept for a while."""

import json
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, cast

from coderuntime.core import logs
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.store import Store
from coderuntime.service.database import Database
from coderuntime.service.rows import now
from coderuntime.service.scopes import EVERYTHING, Scope

MOST_FINDINGS = 500
_REST = 5
"""An answer is current for this many times as long as it took, so viewers can't keep a core busy."""
_SHOWN_SECONDS = 300
"""After that it is shown for this long while the next is made. No longer, as it may quote what was erased."""
# -P keeps the current folder off the path, since snippets may write there.
_COMMAND = ("-P", "-m", "coderuntime.service.findings_job")
_NONE_YET: dict[str, Any] = {
    "as_of": None,
    "sessions": 0,
    "open": 0,
    "handled": 0,
    "gaps": [],
    "findings": [],
}
_FAILED = "The findings could not be worked out. The server's own log says why."


@dataclass(slots=True)
class _Kept:
    answer: dict[str, Any] = field(default_factory=lambda: _NONE_YET)
    error: str | None = None
    current_until: float = 0
    work: Future[None] | None = None


class KeptFindings:
    """Detectors compare sessions, so a caller's findings come from their own sessions and no others.

    To filter everyone's would not do: a count, a score or a line of evidence would tell of the rest.
    """

    def __init__(self, database: Database, logs: Store, key: bytes | None) -> None:
        self._database, self._logs, self._key = database, logs, key
        self._kept: dict[Scope, _Kept] = {}
        self._lock, self._queue = threading.Lock(), ThreadPoolExecutor(1, "coderuntime-findings")
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def refresh(self, scope: Scope) -> Future[None] | None:
        """The work on a newer answer, if one is due."""
        with self._lock:
            kept = self._kept.setdefault(scope, _Kept())
            if kept.work is None and time.monotonic() >= kept.current_until and not self._closed:
                kept.work = self._queue.submit(self._renew, kept, scope)
            return kept.work

    def latest(self, scope: Scope) -> dict[str, Any]:
        with self._lock:
            kept = self._kept[scope]
            if time.monotonic() > kept.current_until + _SHOWN_SECONDS:
                kept.answer = _NONE_YET
            return {"working": kept.work is not None, "error": kept.error, **kept.answer}

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process is not None:
                self._process.kill()
        self._queue.shutdown(wait=False, cancel_futures=True)

    def _renew(self, kept: _Kept, scope: Scope) -> None:
        began, as_of = time.monotonic(), now()
        try:
            answer, error = {"as_of": as_of, **self._work_out(scope)}, None
        except Exception as failure:
            answer, error = _NONE_YET, _FAILED
            if not self._closed:
                logs.logger().error(f"the findings could not be worked out: {failure}")
        with self._lock:
            kept.answer, kept.error, kept.work = answer, error, None
            kept.current_until = (ended := time.monotonic()) + _REST * (ended - began)

    def _tasks(self, scope: Scope) -> dict[str, str]:
        """For each session, the last task that has begun. They are read in parts, between others' queries."""
        tasks: dict[str, str] = {}
        (condition, values), last = scope.condition("t"), 0
        query = (
            "SELECT seq, t.id, session_id FROM tasks t JOIN sessions s ON s.id = session_id "
            f"WHERE {condition} AND log_start IS NOT NULL AND seq > ? ORDER BY seq LIMIT 500"
        )
        while found := self._database.read(query, *values, last):
            tasks |= {each["session_id"]: each["id"] for each in found}
            last = found[-1]["seq"]
        return tasks

    def _work_out(self, scope: Scope) -> Any:
        """In a thread it would take turns at the GIL with every request and task."""
        opening = self._logs.where, self._logs.secret, self._key
        request = pickle.dumps((*opening, self._tasks(scope), scope != EVERYTHING, MOST_FINDINGS))
        command, pipe = [sys.executable, *_COMMAND], subprocess.PIPE
        with self._lock:
            if self._closed:
                raise AuditError("The server is stopping.")
            process = self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        lifeline, process.stdin = cast(IO[bytes], process.stdin), None  # The job ends if this closes.
        with suppress(BrokenPipeError), lifeline:
            with suppress(BrokenPipeError):  # It has failed, and says why.
                lifeline.write(request)
                lifeline.flush()
            answer, complaint = process.communicate()
        if process.returncode:
            raise AuditError(
                complaint.decode(errors="replace")[-2000:] or f"exit status {process.returncode}"
            )
        return json.loads(answer)

"""Sessions between their uses: some stay open, and any other is rebuilt from its log."""

import hashlib
import json
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from coderuntime import Capability, Policy, SessionError
from coderuntime.service.protocols import RuntimeLike, SessionLike
from coderuntime.service.store import SessionRow
from coderuntime.service.task_log import log_path


class Sessions:
    """The caller holds the session's turn from `take` until `put_back`."""

    def __init__(self, runtime: RuntimeLike, capabilities: tuple[Capability, ...], most_idle: int) -> None:
        self._runtime, self._capabilities, self._most_idle = runtime, capabilities, most_idle
        self._lock = threading.Lock()
        self._idle: dict[str, SessionLike] = {}

    def take(self, row: SessionRow) -> SessionLike:
        with self._lock:
            session = self._idle.pop(row.id, None)
        if session is not None:
            return session
        log = log_path(self._runtime.audit, row.id)
        if _has_a_record(log):
            return self._runtime.resume(row.id, capabilities=self._capabilities)
        if row.started:  # A new log would forget what ran, and what the policy has counted.
            raise SessionError(f"The log of the session {row.id} is gone, so it can't go on. Open another.")
        log.unlink(missing_ok=True)  # A crash came between making the file and writing to it.
        terms = json.loads(row.terms)
        return self._runtime.session(
            id=row.id,
            labels=terms["labels"],
            capabilities=self._capabilities,
            policy=Policy.from_data(terms["policy"]) if terms["policy"] else None,
            limits=replace(self._runtime.limits, **terms["limits"]) if terms["limits"] else None,
        )

    def put_back(self, session: SessionLike, *, keep: bool) -> None:
        spare: SessionLike | None = session
        if keep:
            with self._lock:
                self._idle[session.id] = session
                full = len(self._idle) > self._most_idle
                spare = self._idle.pop(next(iter(self._idle))) if full else None
        if spare is not None:
            spare.close()

    def drop(self, session_id: str) -> None:
        with self._lock:
            session = self._idle.pop(session_id, None)
        if session is not None:
            session.close()

    def close(self) -> None:
        for session_id in self._idle.copy():
            self.drop(session_id)


def staged(session: SessionLike) -> dict[str, Any]:
    """The columns of a session's row that say what waits for review."""
    files = [asdict(each) for each in session.changes().files]
    return {"staged": len(files), "changes": json.dumps(files)}


def digest(changes: str) -> str:
    """Names a set of changes, so that a commit applies only what its reviewer saw."""
    return hashlib.sha256(changes.encode()).hexdigest()


def _has_a_record(log: Path) -> bool:
    try:
        with open(log, "rb") as file:
            return file.readline().endswith(b"\n")
    except FileNotFoundError:
        return False

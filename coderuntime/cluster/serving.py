"""What `serve` adds to a pool. The server keeps the queue; runtimes and agents are on the nodes."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coderuntime import AuditError, Capability, ConfigError, Runtime, Session
from coderuntime.cluster.actor import Job
from coderuntime.cluster.session import RaySession

if TYPE_CHECKING:
    from coderuntime.agent import AgentResult

MARKER = "ray.marker"


def checking_audit(audit: Path | str, make_runtime: Callable[[], Runtime]) -> Callable[[], Runtime]:
    """The server reads the logs, so an actor starts only on a node that sees the server's `audit`."""
    if isinstance(audit, str):  # A database is the same for every node that reaches it.
        return make_runtime
    return partial(_if_shared, audit, _mark(audit), make_runtime)


class RemoteAgent:
    """Has the agent in a session's own actor do the task. That actor adds the agent's capabilities."""

    capabilities: tuple[Capability, ...] = ()

    def run(
        self,
        task: str,
        *,
        session: RaySession,
        inputs: Mapping[str, Any] | None,
        on_event: Callable[[Any], object],
        cancel: threading.Event,
    ) -> "AgentResult":
        run = session._new_run(on_event, None, None)
        return session._use(_run, task, inputs, run=run, cancelled=cancel, past_crash=True)

    def resume(
        self, session: RaySession, *, on_event: Callable[[Any], object], cancel: threading.Event
    ) -> "AgentResult":
        return session._use(
            _resume, run=session._new_run(on_event, None, None), cancelled=cancel, proceeds=True
        )


def _run(job: Job, session: Session, task: str, inputs: Mapping[str, Any] | None) -> "AgentResult":
    assert job.agent is not None
    return job.agent.run(task, session=session, inputs=inputs, on_event=job.on_event, cancel=job.cancelled)


def _resume(job: Job, session: Session) -> "AgentResult":
    assert job.agent is not None
    return job.agent.resume(session, on_event=job.on_event, cancel=job.cancelled)


def _mark(audit: Path) -> bytes:
    """Random bytes, which a folder of the same name on another disk won't have."""
    try:
        audit.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(audit / MARKER, "x") as file:
            file.write(os.urandom(16).hex())
        return (audit / MARKER).read_bytes()
    except OSError as error:
        raise AuditError(
            f"Can't write in the audit folder {audit}: {error.strerror}. Choose another."
        ) from None


def _if_shared(audit: Path, mark: bytes, make_runtime: Callable[[], Runtime]) -> Runtime:
    try:
        shared = (audit / MARKER).read_bytes() == mark
    except OSError:
        shared = False
    if not shared:
        raise ConfigError(
            f"The Ray node {os.uname().nodename} does not see the server's audit folder, {audit}. "
            "Mount it at that path on every node, or keep the logs in PostgreSQL."
        )
    return make_runtime()

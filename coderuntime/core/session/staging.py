"""Review, apply or drop a session's staged writes. As for a call, the record comes first."""

from dataclasses import asdict
from typing import Literal

from coderuntime.core.gate.context import standalone_context
from coderuntime.core.gate.state import SessionState
from coderuntime.core.results import FileChange
from coderuntime.core.wire.values import encode


def changes(session: SessionState) -> tuple[FileChange, ...]:
    found: list[FileChange] = []
    for capability in session.menu.capabilities.values():
        if capability.stage is not None:
            found += capability.stage.changes(standalone_context(session, capability, "changes"))
    return tuple(found)


def settle(session: SessionState, operation: Literal["commit", "discard"]) -> tuple[FileChange, ...]:
    log = session.log
    settled: list[FileChange] = []
    for name, capability in session.menu.capabilities.items():
        if capability.stage is None:
            continue
        ctx = standalone_context(session, capability, operation)
        files = capability.stage.changes(ctx)
        which = {"capability": name, "operation": operation}
        log.append({"event": "stage.start", **which}, {"files": encode([asdict(each) for each in files])})
        try:
            log.commit(durable=True)
            getattr(capability.stage, operation)(ctx)
        except BaseException as error:
            problem = encode({"type": type(error).__name__, "message": str(error)})
            log.append({"event": "stage.end", **which, "status": "error"}, {"error": problem})
            raise
        else:
            log.append({"event": "stage.end", **which, "status": "ok"})
        finally:
            log.commit()
        settled += files
    return tuple(settled)

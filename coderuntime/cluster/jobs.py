"""What the pool asks of an actor. These functions run there, each on a thread of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coderuntime import Limits, Result, RunError, Session
from coderuntime.api.observation import observe
from coderuntime.api.runtime import session_when_free
from coderuntime.cluster.actor import Job, portable
from coderuntime.core.cancel import failure

NEVER_STARTED = failure("cancelled", "the run was cancelled before it started.")


@dataclass(frozen=True, slots=True)
class Standing:
    """A session's properties, as they were after its last request."""

    id: str
    log: Path
    labels: Mapping[str, str]
    limits: Limits
    paused: bool
    open_run: bool
    state_lost: bool
    runs: int


def failed(error: RunError, session_id: str, limits: Limits, *, state_lost: bool = False) -> Result:
    """The result of a run that no runtime could answer for."""
    result = Result("error", error=error, state_lost=state_lost, session_id=session_id)
    result.observation = observe(result, "", limits.observation_chars)
    return result


def run_once(job: Job, code: str, inputs: Mapping[str, Any] | None, options: dict[str, Any]) -> Result:
    with session_when_free(job.runtime, options) as job.session:
        return run(job, job.session, code, inputs)


def open_session(job: Job, key: str, options: dict[str, Any]) -> Standing:
    session = job.sessions[key] = job.runtime.session(**_with_agent(job, options))
    return _standing(session)


def resume_session(job: Job, key: str, session_id: str, options: dict[str, Any]) -> Standing:
    session = job.sessions[key] = job.runtime.resume(session_id, **_with_agent(job, options))
    return _standing(session)


def close_session(job: Job, key: str) -> Standing:
    session = job.sessions.pop(key)
    session.close()
    return _standing(session)


def ask_runtime(job: Job, method: str, *arguments: Any) -> Any:
    return getattr(job.runtime, method)(*arguments)


def in_session(
    job: Job, key: str, step: Callable[..., Any], *arguments: Any
) -> tuple[Any, Exception | None, Standing]:
    """A step that fails can change the session too, so its standing comes back either way."""
    session = job.session = job.sessions[key]
    try:
        return step(job, session, *arguments), None, _standing(session)
    except Exception as error:
        return None, portable(error), _standing(session)


def run(job: Job, session: Session, code: str, inputs: Mapping[str, Any] | None) -> Result:
    if job.cancelled.is_set():
        return failed(NEVER_STARTED, session.id, session.limits)
    return session.run(code, inputs=inputs, on_event=job.on_event)


def call(job: Job, session: Session, name: str, args: Mapping[str, Any] | None) -> Result:
    if job.cancelled.is_set():
        return failed(NEVER_STARTED, session.id, session.limits)
    return session.call(name, args, on_event=job.on_event)


def proceed(job: Job, session: Session) -> Result:
    return session.abandon() if job.cancelled.is_set() else session.proceed(on_event=job.on_event)


def ask(job: Job, session: Session, method: str, *arguments: Any) -> Any:
    return getattr(session, method)(*arguments)


def record(job: Job, session: Session, event: str, fields: dict[str, Any]) -> None:
    session.record(event, **fields)


def _with_agent(job: Job, options: dict[str, Any]) -> dict[str, Any]:
    if job.agent is None:
        return options
    return options | {"capabilities": [*job.agent.capabilities, *options.get("capabilities", ())]}


def _standing(session: Session) -> Standing:
    states = (session.paused, session.open_run, session.state_lost, session.runs)
    return Standing(session.id, session.log, dict(session.labels), session.limits, *states)

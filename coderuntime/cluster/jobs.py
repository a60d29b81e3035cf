"""What the pool asks of an actor. These functions run there, each on a thread of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coderuntime import Limits, Result, RunError, Session
from coderuntime.api.observation import observe
from coderuntime.api.options import several
from coderuntime.api.runtime import one_shot_session
from coderuntime.cluster.actor import Job, portable
from coderuntime.core.cancel import failure

NEVER_STARTED = failure("cancelled", "the run was cancelled before it started.")


@dataclass(frozen=True, slots=True)
class SessionFacts:
    """A session's properties, as they were after its last request."""

    id: str
    log: Path
    labels: Mapping[str, str]
    limits: Limits
    timezone: str | None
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
    with one_shot_session(job.runtime, options) as job.session:
        return begin(job, job.session, "run", (code,), {"inputs": inputs})


def open_session(
    job: Job, key: str, method: str, arguments: tuple[str, ...], options: dict[str, Any]
) -> SessionFacts:
    """`method` is the runtime's `session` or `resume`."""
    if job.agent is not None:
        options["capabilities"] = [*job.agent.capabilities, *options.get("capabilities", ())]
    session = job.sessions[key] = getattr(job.runtime, method)(*arguments, **options)
    return _facts(session)


def close_session(job: Job, key: str) -> SessionFacts:
    session = job.sessions.pop(key)
    session.close()
    return _facts(session)


def ask_runtime(job: Job, method: str, *arguments: Any) -> Any:
    return getattr(job.runtime, method)(*arguments)


def in_session(
    job: Job, key: str, step: Callable[..., Any], *arguments: Any
) -> tuple[Any, Exception | None, SessionFacts]:
    """A step that fails can change the session too, so its facts come back either way."""
    session = job.session = job.sessions[key]
    try:
        return step(job, session, *arguments), None, _facts(session)
    except Exception as error:
        return None, portable(error), _facts(session)


def begin(
    job: Job, session: Session, method: str, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Result:
    """`method` is `run` or `call`."""
    if job.cancelled.is_set():
        return failed(NEVER_STARTED, session.id, session.limits)
    result: Result = getattr(session, method)(*arguments, on_event=job.on_event, **options)
    return result


def proceed(job: Job, session: Session, context: Any) -> Result:
    if job.cancelled.is_set():
        return session.abandon()
    return session.proceed(on_event=job.on_event, context=context)


def renew_context(job: Job, session: Session, context: Any) -> None:
    session._renew(context=context, capabilities=several(session._state.own))


def write_taken(job: Job, session: Session, path: str, sha256: str) -> Result:
    return session._perform(session._new_run(job.on_event, None, None), session._write_taken, path, sha256)


def ask(job: Job, session: Session, method: str, *arguments: Any) -> Any:
    return getattr(session, method)(*arguments)


def record(job: Job, session: Session, event: str, fields: dict[str, Any]) -> None:
    session.record(event, **fields)


def _facts(session: Session) -> SessionFacts:
    states = (session.paused, session.open_run, session.state_lost, session.runs)
    return SessionFacts(
        session.id, session.log, dict(session.labels), session.limits, session.timezone, *states
    )

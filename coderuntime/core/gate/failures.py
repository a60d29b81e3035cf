"""What a snippet is told when a call fails, and what only the log is."""

import builtins
import traceback
from collections import deque
from collections.abc import Mapping
from itertools import islice
from types import ModuleType
from typing import Any

from coderuntime.core.errors import CapabilityError, InvalidCall, OutcomeUnknown, PermissionDenied
from coderuntime.core.gate.run import Invocation, Outcome
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.scrubber import Scrubber, scrub_message
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json, encode

_MESSAGE_CHARS = 8_000
_CONTEXT_NODES = 2_000
_SHORTEST_IN_OWN_WORDS = 8  # An author who writes "acme has no such order" means the model to read it.
_OURS: tuple[tuple[type[Exception], str], ...] = (
    (PermissionDenied, "denied"),
    (InvalidCall, "invalid"),
    (OutcomeUnknown, "unknown"),
    (CapabilityError, "error"),
)


def failed(
    session: SessionState, call: Invocation, error: BaseException, status: str | None = None
) -> Outcome:
    """The outcome of a call that ends in `error`."""
    ours = next(((kind, status) for kind, status in _OURS if isinstance(error, kind)), None)
    if ours is not None:
        failure = frames.Failure(ours[0].__name__, _text(error), getattr(error, "retryable", False) is True)
    elif is_declared(call, error):
        failure = _declared(error)
    else:  # Its text may hold secrets.
        failure = frames.Failure("CapabilityError", f"{call.name} failed with {type(error).__name__}.")
    fields = {}
    foreign = ours is None or error.__cause__ is not None
    try:
        # A library's exception may quote a credential that came from the run's context.
        secrets = _texts_in(call.run.context) if call.started or call.refused_by == "capability" else []
        if foreign and call.started:
            fields["traceback"] = encode(Scrubber(secrets).scrub("".join(traceback.format_exception(error))))
        private = Scrubber(secrets, shortest=4 if foreign or error.__context__ else _SHORTEST_IN_OWN_WORDS)
        failure.message = scrub_message(session.log.scrubber, private.scrub(failure.message))[:_MESSAGE_CHARS]
        if failure.filename:
            failure.filename = session.log.scrubber.scrub(private.scrub(failure.filename))[:_MESSAGE_CHARS]
    except Exception:  # Better no text than one that was not searched.
        failure = frames.Failure(failure.type, f"{call.name} failed.", failure.retryable)
    fields["error"] = dump_json(failure)
    return status or (ours[1] if ours else "error"), fields


def is_declared(call: Invocation, error: BaseException) -> bool:
    return call.known and isinstance(error, call.action.errors)


def is_transient(call: Invocation, error: BaseException) -> bool:
    """Whether trying again might help. An answer for the model, such as "no such city", won't change."""
    if isinstance(error, CapabilityError):
        return error.retryable and not isinstance(error, OutcomeUnknown)
    if isinstance(error, (ConnectionError, TimeoutError)):
        return True
    return isinstance(error, Exception) and not isinstance(
        error, (PermissionDenied, InvalidCall, *call.action.errors)
    )


def _declared(error: BaseException) -> frames.Failure:
    base = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    if base is Exception or not issubclass(base, Exception) or base is ExceptionGroup:
        return frames.Failure("CapabilityError", f"{type(error).__name__}: {_text(error)}")
    if isinstance(error, OSError) and type(error.errno) is int:
        filename = None if error.filename is None else _text(error.filename)
        return frames.Failure(
            base.__name__, _text(error.strerror or ""), errno=error.errno, filename=filename
        )
    return frames.Failure(base.__name__, _text(error.args[0] if base is KeyError and error.args else error))


def _text(value: object) -> str:
    try:
        return str(value)[: _MESSAGE_CHARS * 100].encode(errors="backslashreplace").decode()
    except Exception:
        return type(value).__name__


def _texts_in(context: Any) -> list[str | bytes]:
    found: list[str | bytes] = []
    todo, left = deque([context]), _CONTEXT_NODES
    while todo and (left := left - 1):
        item = todo.popleft()
        if isinstance(item, (str, bytes)):
            found.append(item)
        else:
            todo.extend(islice(_parts(item), left))
    return found


def _parts(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, (list, tuple, set, frozenset)):
        return list(item)
    if isinstance(item, (type, ModuleType)) or callable(item):
        return []
    slots = [name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())]
    return [*(getattr(item, name, None) for name in slots), *getattr(item, "__dict__", {}).values()]

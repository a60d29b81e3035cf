"""What a snippet is told when a call fails, and what only the log is."""

import builtins
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter
from types import ModuleType
from typing import Any

from coderuntime.core.errors import CapabilityError, InvalidCall, OutcomeUnknown, PermissionDenied
from coderuntime.core.gate.run import Invocation, Outcome, Run
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.scrubber import Scrubber, scrub_message
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import TooLarge, Unsupported, dump_json, encode

_MESSAGE_CHARS, _CODE_CHARS = 8_000, 100
_CONTEXT_NODES, _CONTEXT_CHARS, _LONGEST_CREDENTIAL, _LONG_WORD = 2_000, 1 << 19, 1 << 14, 8
_LONG_NUMBERS = range(10**5, 10**100)  # Shorter ones are also line numbers, ports and statuses.
_CODES: tuple[Callable[[Any], Any], ...] = (
    lambda error: error.response["Error"]["Code"],  # botocore
    *map(attrgetter, ("sqlstate", "code", "status_code", "response.status_code")),
)
_NO_SECRETS = Scrubber()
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
        if isinstance(error, CapabilityError) and type(code := vars(error).get("code")) is str:
            failure.code = _text(code)[:_CODE_CHARS]
    elif is_declared(call, error):
        failure = _declared(error, call.action.errors)
    else:  # Its text may hold secrets.
        failure = frames.Failure("CapabilityError", f"{call.name} failed with {type(error).__name__}.")
    fields = {}
    try:
        # What the application's code raises may quote a credential that came from the run's context.
        theirs = call.started or (call.needs and call.refused_by == "capability" and call.approval is None)
        in_tracebacks, in_messages = _context_secrets(call.run) if theirs else (_NO_SECRETS, _NO_SECRETS)
        if call.started and (ours is None or error.__cause__ is not None):
            fields["traceback"] = encode(in_tracebacks.scrub("".join(traceback.format_exception(error))))
        for name in filter(partial(getattr, failure), ("message", "filename", "code")):
            text = scrub_message(session.log.scrubber, in_messages.scrub(getattr(failure, name)))
            setattr(failure, name, text[:_MESSAGE_CHARS])
    except Exception:  # Better no text than one that was not searched.
        failure = frames.Failure(failure.type, f"{call.name} failed.", failure.retryable)
    fields["error"] = dump_json(failure)
    return status or (ours[1] if ours else "error"), fields


def without_secrets(session: SessionState, run: Run, text: str) -> str:
    """A handler's words, less what the log would redact and the credentials in the run's context."""
    return scrub_message(session.log.scrubber, _context_secrets(run)[1].scrub(_text(text)))


def is_declared(call: Invocation, error: BaseException) -> bool:
    return call.known and isinstance(error, call.action.errors)


def is_transient(call: Invocation, error: BaseException) -> bool:
    """Whether trying again might help. An answer for the model, such as "no such city", won't change."""
    if isinstance(error, CapabilityError):
        return error.retryable and not isinstance(error, OutcomeUnknown)
    if isinstance(error, (ConnectionError, TimeoutError)):
        return True
    return isinstance(error, Exception) and not isinstance(
        error, (PermissionDenied, InvalidCall, TooLarge, Unsupported, *call.action.errors)
    )


def _declared(error: BaseException, listed: tuple[type[Exception], ...]) -> frames.Failure:
    """A snippet has none of a library's classes, so it tells those apart by their code."""
    base = next(filter(_is_built_in, type(error).__mro__))
    as_built_in = isinstance(error, tuple(kind for kind in listed if _is_built_in(kind)))
    if not as_built_in or base is Exception or not issubclass(base, Exception) or base is ExceptionGroup:
        code = None if base is type(error) else _code(error)[:_CODE_CHARS]
        return frames.Failure("CapabilityError", f"{type(error).__name__}: {_text(error)}", code=code)
    if isinstance(error, OSError) and type(error.errno) is int:
        filename = None if error.filename is None else _text(error.filename)
        return frames.Failure(
            base.__name__, _text(error.strerror or ""), errno=error.errno, filename=filename
        )
    return frames.Failure(base.__name__, _text(error.args[0] if base is KeyError and error.args else error))


def _is_built_in(kind: type) -> bool:
    return getattr(builtins, kind.__name__, None) is kind


def _code(error: Any) -> str:
    for read in _CODES:
        with suppress(Exception):
            if isinstance(code := read(error), str | int) and code != "":
                return _text(code)
    return type(error).__name__


def _text(value: object) -> str:
    try:
        return str(value)[: _MESSAGE_CHARS * 100].encode(errors="backslashreplace").decode()
    except Exception:
        return type(value).__name__


def _context_secrets(run: Run) -> tuple[Scrubber, Scrubber]:
    """For a traceback, and for a message. A short word there is the author's, for the model to read."""
    texts: list[str | bytes] = []
    todo, left, room = deque([run.context]), _CONTEXT_NODES, _CONTEXT_CHARS
    while todo and (left := left - 1):
        item = todo.popleft()
        if type(item) is int and abs(item) in _LONG_NUMBERS:
            texts.append(str(abs(item)))
        elif not isinstance(item, (str, bytes)):
            todo.extend(islice(_parts(item), left))
        elif len(item) <= min(room, _LONGEST_CREDENTIAL):
            texts.append(item)
            room -= len(item)
    if run.context_secrets is None or run.context_secrets[0] != texts:  # A handler may have renewed a token.
        unlike_words = [each for each in texts if len(each) >= _LONG_WORD or not each.isalpha()]
        run.context_secrets = texts, (Scrubber(texts), Scrubber(unlike_words))
    return run.context_secrets[1]


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, (list, tuple, set, frozenset)):
        return item
    if isinstance(item, (type, ModuleType)) or callable(item):
        return []
    slots = [name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())]
    return [*(getattr(item, name, None) for name in slots), *getattr(item, "__dict__", {}).values()]

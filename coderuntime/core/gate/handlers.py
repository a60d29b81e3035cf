"""Run a handler, with its timeout, its retries and its capability's concurrency."""

import contextvars
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from coderuntime.core.cancel import ENDED
from coderuntime.core.errors import AuditError, CapabilityError, OutcomeUnknown
from coderuntime.core.gate.failures import is_transient
from coderuntime.core.gate.run import Invocation
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.writer import Receipt
from coderuntime.core.threads import Threads
from coderuntime.core.wire.conversions import conversion_of
from coderuntime.core.wire.values import as_data, holds_iterator

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_TICK, _LONGEST_WAIT = 0.05, 1e9
_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 2.0
_HUNG_SESSIONS = 8  # How many sessions' worth of hung calls it takes to stop an action for all.
_SCALARS = frozenset({type(None), bool, bytes, float, int, str})
_EAGER = frozenset({dict, list, tuple})


class Unanswered(Exception):
    """We stopped waiting: the time ran out, or the run stopped."""


def invoke(session: SessionState, call: Invocation, receipt: Receipt) -> Any:
    action, threads = call.action, session.shared.threads
    if receipt.records < call.logged or not (receipt.durable or action.effect == "read"):
        raise AuditError(f"The intent of call {call.id} is not in the log.")
    retries = action.retries if action.effect == "read" or action.idempotent else 0
    while True:
        if threads.abandoned:
            _refuse_if_hung(session, call)
        call.attempts += 1
        try:
            if action.timeout is None and not action.is_async:
                result = _begin(session, call) if call.capability.slots is None else _call(session, call)
                if not hasattr(result, "__await__"):
                    return result
                return wait_for(threads, call, partial(_same, result), None, _loop(call), is_async=True)
            start = partial(_call_async if action.is_async else _call, session, call)
            began = time.monotonic()
            result = wait_for(threads, call, start, action.timeout, _loop(call), is_async=action.is_async)
            if not (action.is_async and _has_work_left(session, call, result)):
                return result
            # An iterator may block, so it is read off the event loop.
            rest = action.timeout and max(began + action.timeout - time.monotonic(), 0)
            return wait_for(threads, call, partial(_call, session, call, result), rest, None)
        except Unanswered:
            # An abandoned call with effects may still finish, so it is never repeated.
            if action.effect != "read" or call.attempts > retries or call.run.token.reason:
                raise abandon(threads, call) from None
            threads.abandoned.setdefault(call.name, {})[id(call.busy)] = call.busy
        except BaseException as error:
            if call.attempts > retries or not is_transient(call, error):
                raise
        pause = min(_BACKOFF_SECONDS * 2 ** min(call.attempts - 1, 9), _MAX_BACKOFF_SECONDS)
        resume = time.monotonic() + pause
        while not call.run.token.reason and (left := resume - time.monotonic()) > 0:
            time.sleep(min(left, _TICK))


def abandon(threads: Threads, call: Invocation) -> CapabilityError:
    """Give up on a call. Gives its error."""
    why = "when the run ended" if call.run.token.reason else f"after its timeout of {call.action.timeout} s"
    if call.token is not call.run.token:
        call.token.cancel(ENDED)
    if call.busy:
        threads.abandoned.setdefault(call.name, {})[id(call.busy)] = call.busy
    if not call.started:
        return CapabilityError(f"{call.name} did not start, because the run ended first.", retryable=True)
    if call.action.effect == "read":
        return CapabilityError(f"{call.name} had not answered {why}.", retryable=True)
    return OutcomeUnknown(
        f"{call.name} had not answered {why}, and may yet take effect. Check before retrying."
    )


def wait_for(
    threads: Threads,
    call: Invocation,
    start: Callable[[], Any],
    timeout: float | None,
    loop: "AbstractEventLoop | None",
    *,
    is_async: bool = False,
) -> Any:
    """Run `start` elsewhere, await what it gives on `loop` if need be, and wait while there is time."""
    answers: SimpleQueue[tuple[bool, Any]] = SimpleQueue()
    cancels: list[Callable[[], object]] = []
    given_up = False

    async def if_still_wanted(awaitable: Awaitable[Any]) -> Any:
        if given_up or call.token.reason:  # A busy loop may get to it late.
            getattr(awaitable, "close", lambda: None)()
            raise Unanswered
        return await awaitable

    def report(get: Callable[[], Any]) -> None:
        try:
            value = get()
            if not hasattr(type(value), "__await__"):
                return answers.put((True, value))
            future = threads.submit(if_still_wanted(value), loop)
            cancels.append(future.cancel)
            future.add_done_callback(lambda _: report(future.result))
            if given_up:
                future.cancel()
        except BaseException as error:
            answers.put((False, error))

    stop = partial(answers.put, (False, Unanswered()))
    call.token.watch(stop)
    try:
        report(start) if is_async else threads.start(partial(contextvars.copy_context().run, report, start))
        try:
            succeeded, value = answers.get(timeout=timeout and min(timeout, _LONGEST_WAIT))
        except Empty:
            raise Unanswered from None
        if succeeded:
            return value
        raise value
    finally:
        given_up = True
        call.token.unwatch(stop)
        for cancel in cancels:
            cancel()


def _refuse_if_hung(session: SessionState, call: Invocation) -> None:
    """Each handler that never returned keeps a thread, so those count against `concurrency`."""
    abandoned = session.shared.threads.abandoned.get(call.name, {})
    hung: list[str] = []
    for key, busy in list(abandoned.items()):
        hung += busy
        if not busy:
            abandoned.pop(key, None)
    own, most = hung.count(session.id), session.shared.limits.concurrency
    if own >= session.limits.concurrency or len(hung) >= _HUNG_SESSIONS * most:
        problem = f"{call.name} did not start: {len(hung):,} earlier calls of it have still not returned"
        raise CapabilityError(f"{problem}. Try again later.", retryable=True)


def _loop(call: Invocation) -> "AbstractEventLoop | None":
    return call.run.loops.get(call.capability, call.run.loop)


def _call(session: SessionState, call: Invocation, unread: Any = None) -> Any:
    slots = call.capability.slots
    while slots is not None and not slots.acquire(timeout=_TICK):
        if call.token.reason:
            raise Unanswered
    try:
        return _begin(session, call, unread)
    finally:
        if slots is not None:
            slots.release()


async def _call_async(session: SessionState, call: Invocation) -> Any:
    import asyncio

    slots = call.capability.slots
    while slots is not None and not slots.acquire(blocking=False):  # Shared with threads and other loops.
        await asyncio.sleep(0.002)
    try:
        return await _begin(session, call)
    finally:
        if slots is not None:
            slots.release()


def _begin(session: SessionState, call: Invocation, unread: Any = None) -> Any:
    """Call the handler, or go on with the `unread` result of an async one."""
    # Marked before the last look at the run, so whoever stops it either sees the mark or prevents the call.
    before, call.started = call.started, call.started or time.monotonic()
    call.busy.append(session.id)
    try:
        if call.run.token.reason or call.token.reason:
            call.started = before
            raise Unanswered
        result = call.action.invoke(call.args, call.ctx) if unread is None else unread
        if type(result) in _SCALARS:
            return result
        if unread is not None or (not call.action.is_async and _has_work_left(session, call, result)):
            return read_iterators(session, call, result)
        return result
    finally:
        call.busy.pop()


def _has_work_left(session: SessionState, call: Invocation, result: Any) -> bool:
    """A generator's body is the handler's work, so the timeout, retries and concurrency cover it.

    Finding one deep in a result takes a pass over that, which an action with none of the three is spared.
    """
    action, kind = call.action, type(result)
    if action.timeout or action.retries or call.capability.slots or (kind not in _EAGER and _is_lazy(kind)):
        return holds_iterator(result, session.limits.value_bytes, session.limits.depth)
    return False


def _is_lazy(kind: type) -> bool:
    """Whether it is an iterator, or a paginator that is converted to one."""
    found = conversion_of(kind)
    return hasattr(kind, "__next__") or (found is not None and found.convert is iter)


def read_iterators(session: SessionState, call: Invocation, result: Any) -> Any:
    """The result as plain data. However that ends, its generators are closed, and on this thread."""
    with ExitStack() as opened:

        def read(items: Iterator[Any]) -> Iterator[Any]:
            return opened.enter_context(closing(while_wanted(call, items)))

        return as_data(result, session.limits.value_bytes, session.limits.depth, consume=read)


def while_wanted(call: Invocation, items: Iterator[Any]) -> Generator[Any, None, None]:
    try:
        for count, each in enumerate(items):
            if count == call.action.max_items:
                raise too_many_items(count)
            yield each
            if call.token.reason:
                raise Unanswered
    finally:
        if isinstance(items, Generator):
            items.close()


def too_many_items(most: int) -> CapabilityError:
    message = f"The result has more than the {most:,} items that this action may give. Narrow the request."
    return CapabilityError(message, code="too_many_items")


def _same(value: Any) -> Any:
    return value

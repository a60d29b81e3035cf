"""Run a handler, with its timeout, its retries and its capability's concurrency."""

import contextvars
import time
from collections.abc import Awaitable, Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from coderuntime.core.errors import CapabilityError, OutcomeUnknown
from coderuntime.core.gate.failures import is_transient
from coderuntime.core.gate.state import Invocation, Tenant

_TICK = 0.05
_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 2.0


class Unanswered(Exception):
    """We stopped waiting: the time ran out, or the run stopped."""


def invoke(tenant: Tenant, call: Invocation) -> Any:
    action = call.action
    retries = action.retries if action.effect == "read" or action.idempotent else 0
    while True:
        call.attempts += 1
        try:
            if action.timeout is None and not action.is_async:
                result = _begin(call) if call.capability.slots is None else _call(call)
                if not hasattr(result, "__await__"):
                    return result
                return wait_for(tenant, call, partial(_same, result), None, is_async=True)
            start = partial(_call_async if action.is_async else _call, call)
            return wait_for(tenant, call, start, action.timeout, is_async=action.is_async)
        except Unanswered:
            # An abandoned call with effects may still finish, so it is never repeated.
            if action.effect != "read" or call.attempts > retries or call.scope.stopped:
                call.cancel()
                raise unfinished(call) from None
        except BaseException as error:
            if call.attempts > retries or not is_transient(call, error):
                raise
        resume = time.monotonic() + min(
            _BACKOFF_SECONDS * 2 ** min(call.attempts - 1, 9), _MAX_BACKOFF_SECONDS
        )
        while not call.scope.stopped and (left := resume - time.monotonic()) > 0:
            time.sleep(min(left, _TICK))


def unfinished(call: Invocation) -> CapabilityError:
    """The error for a call that was given up on."""
    if not call.started:
        return CapabilityError(f"{call.name} did not start, because the run ended first.", retryable=True)
    why = "when the run ended" if call.scope.stopped else f"after its timeout of {call.action.timeout} s"
    if call.action.effect == "read":
        return CapabilityError(f"{call.name} had not answered {why}.", retryable=True)
    return OutcomeUnknown(
        f"{call.name} had not answered {why}, and may yet take effect. Check before retrying."
    )


def wait_for(
    tenant: Tenant,
    call: Invocation,
    start: Callable[[], Any],
    timeout: float | None,
    *,
    is_async: bool = False,
) -> Any:
    """Run `start` elsewhere, await what it gives if need be, and wait while there is time."""
    answers: SimpleQueue[tuple[bool, Any]] = SimpleQueue()
    cancels: list[Callable[[], object]] = []
    given_up = False

    async def if_still_wanted(awaitable: Awaitable[Any]) -> Any:
        if given_up or call.scope.stopped or call.abandoned:  # A busy loop may get to it late.
            getattr(awaitable, "close", lambda: None)()
            raise Unanswered
        return await awaitable

    def await_on_loop(awaitable: Awaitable[Any]) -> None:
        future = tenant.threads.submit(if_still_wanted(awaitable), call.scope.loop)
        cancels.append(future.cancel)
        future.add_done_callback(lambda _: report(future.result))
        if given_up:
            future.cancel()

    def report(get: Callable[[], Any]) -> None:
        try:
            value = get()
            if hasattr(type(value), "__await__"):
                return await_on_loop(value)
            answers.put((True, value))
        except BaseException as error:
            answers.put((False, error))

    give_up = float("inf") if timeout is None else time.monotonic() + timeout
    call.on_cancel = lambda: answers.put((False, Unanswered()))
    if is_async:
        report(start)
    else:
        tenant.threads.start(partial(contextvars.copy_context().run, report, start))
    try:
        while True:
            try:
                succeeded, value = answers.get(timeout=max(min(give_up - time.monotonic(), _TICK), 0))
            except Empty:
                if call.scope.stopped or time.monotonic() >= give_up:
                    raise Unanswered from None
                continue
            if succeeded:
                return value
            raise value
    finally:
        given_up, call.on_cancel = True, None
        for cancel in cancels:
            cancel()


def _call(call: Invocation) -> Any:
    slots = call.capability.slots
    if slots is None:
        return _begin(call)
    while not slots.acquire(timeout=_TICK):
        _check_wanted(call)
    try:
        return _begin(call)
    finally:
        slots.release()


async def _call_async(call: Invocation) -> Any:
    import asyncio

    slots = call.capability.slots
    while slots is not None and not slots.acquire(blocking=False):  # Shared with threads and other loops.
        await asyncio.sleep(0.002)
    try:
        return await _begin(call)
    finally:
        if slots is not None:
            slots.release()


def _begin(call: Invocation) -> Any:
    # Marked before the last look at the run, so whoever stops it either sees the mark or prevents the call.
    before, call.started = call.started, call.started or time.monotonic()
    if call.scope.stopped or call.abandoned:
        call.started = before
        raise Unanswered
    return call.action.invoke(call.args, call.ctx)


def _check_wanted(call: Invocation) -> None:
    if call.scope.stopped or call.abandoned:
        raise Unanswered


def _same(value: Any) -> Any:
    return value

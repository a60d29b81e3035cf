"""Threads without threads: each runs to its end when started, which is one order that CPython allows.

Code that needs two threads alive at once is refused when it first waits, rather than left to hang.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

from coderuntime.worker.refusals import Restricted

_wait = threading.Condition.wait
_inline: list[object] = []


class SimpleQueue(queue.SimpleQueue[Any]):
    """The standard one waits in C, for ever."""

    __module__ = "_queue"

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and timeout is None and self.empty():
            raise _needs_threads()
        return super().get(block, timeout)


def install() -> None:
    """Change the real classes, so that libraries and `asyncio.to_thread` run inline too."""
    for owner, name, replacement in (
        (threading.Thread, "start", _start),
        (threading.Thread, "join", _join),
        (threading.Thread, "is_alive", _is_alive),
        (threading.Condition, "wait", _wait_alone),
        (queue, "SimpleQueue", SimpleQueue),
        (futures.ThreadPoolExecutor, "submit", _submit),
    ):
        setattr(owner, name, replacement)


def as_completed(fs: Iterable[futures.Future[Any]], timeout: float | None = None) -> Iterator[Any]:
    """In the order given: the standard one yields finished futures by address, which replay can't repeat."""
    for future in dict.fromkeys(fs):
        yield from futures.as_completed([future], timeout)


def _start(thread: Any) -> None:
    if thread._started.is_set():
        raise RuntimeError("threads can only be started once")
    active, ident = vars(threading)["_active"], threading.get_ident()
    starter = threading.current_thread()
    thread._ident = ident
    thread._started.set()
    active[ident] = thread
    _inline.append(thread)
    try:
        thread.run()
    except (Restricted, MemoryError):
        raise
    except (Exception, SystemExit):
        threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), thread)))
    finally:
        _inline.pop()
        active[ident] = starter


def _join(thread: Any, timeout: float | None = None) -> None:
    if not thread._started.is_set():
        raise RuntimeError("cannot join thread before it is started")
    if _is_alive(thread):
        raise _needs_threads()


def _is_alive(thread: threading.Thread) -> bool:
    return thread in _inline or thread is threading.main_thread()


def _wait_alone(condition: threading.Condition, timeout: float | None = None) -> bool:
    if timeout is None or (_inline and timeout > 0):
        raise _needs_threads()
    return _wait(condition, timeout)


def _submit(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
    if pool._shutdown:
        raise RuntimeError("cannot schedule new futures after shutdown")
    future: futures.Future[Any] = futures.Future()
    _inline.append(future)
    try:
        if "_initialized" not in vars(pool):
            pool._initialized = True
            if sys.version_info >= (3, 14):
                pool._create_worker_context().initialize()
            elif pool._initializer:
                pool._initializer(*pool._initargs)
        future.set_result(function(*args, **kwargs))
    except Restricted:
        raise
    except (Exception, SystemExit) as error:
        future.set_exception(error)
    finally:
        _inline.pop()
    return future


def _needs_threads() -> Restricted:
    return Restricted(
        "this waits for another thread, but threads here run one after another. For concurrent calls use "
        "caps.<capability>.<action>.map(items), or asyncio."
    )

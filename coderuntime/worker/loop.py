"""An event loop whose only input is replies from the host, so that a replay takes the same turns.

It needs no socket pair and no epoll, which keeps both out of the syscall filter.
"""

import asyncio
import functools
import itertools
from typing import Any, Self

from coderuntime.worker.caps import Calls
from coderuntime.worker.channel import Channel, Stopped

_serials = itertools.count()


class _Numbered:
    """Hashed by order of creation, not by address, so that the sets in `asyncio.wait` replay alike."""

    __serial__: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.__serial__ = next(_serials)
        return self

    def __hash__(self) -> int:
        return self.__serial__


class Future(_Numbered, asyncio.Future[Any]):
    pass


class Task(_Numbered, asyncio.Task[Any]):
    pass


def _in_order(as_completed: Any) -> Any:
    """The original starts its coroutines in the order of a set of them."""

    @functools.wraps(as_completed)
    def start_first(fs: Any, **options: Any) -> Any:
        if not (asyncio.isfuture(fs) or asyncio.iscoroutine(fs)):
            fs = [asyncio.ensure_future(each) for each in dict.fromkeys(fs)]
        return as_completed(fs, **options)

    return start_first


def install(calls: Calls, channel: Channel) -> None:
    class Selector:
        def select(self, timeout: float | None) -> None:
            # asyncio stores an interruption in whichever task or callback it hit. Raise it again here.
            if channel.stopped:
                raise Stopped
            calls.turn(timeout)

    class Loop(asyncio.BaseEventLoop):
        _selector = Selector()

        def __init__(self) -> None:
            super().__init__()
            self.set_task_factory(lambda loop, coroutine, **options: Task(coroutine, loop=loop, **options))

        def create_future(self) -> asyncio.Future[Any]:
            return Future(loop=self)

        def _process_events(self, events: None) -> None:
            """The selector has set the futures already."""

        def _write_to_self(self) -> None:
            """There is no other thread to be woken from."""

        def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
            future = self.create_future()
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)
            return future

        def default_exception_handler(self, context: dict[str, Any]) -> None:
            """Say nothing: these reports come when the garbage collector runs, and show our frames."""

    events = vars(asyncio.events)  # From 3.14, policies are private and their public functions warn.
    base: Any = events.get("_BaseDefaultEventLoopPolicy") or events["BaseDefaultEventLoopPolicy"]

    class LoopPolicy(base):  # type: ignore[misc]
        _loop_factory = Loop

        def get_child_watcher(self) -> Any:
            raise NotImplementedError("There are no subprocesses here. Use caps.")

        def set_child_watcher(self, watcher: Any) -> None:
            self.get_child_watcher()

    asyncio.as_completed = _in_order(asyncio.as_completed)
    events["_event_loop_policy"] = LoopPolicy()

"""An event loop whose only input is replies from the host, so that a replay takes the same turns.

It needs no socket pair and no epoll, which keeps both out of the syscall filter.
"""

import asyncio
from typing import Any

from coderuntime.worker.caps import Calls
from coderuntime.worker.channel import Channel, Stopped


def install(calls: Calls, channel: Channel) -> None:
    class Selector:
        def select(self, timeout: float | None) -> None:
            # asyncio stores an interruption in whichever task or callback it hit. Raise it again here.
            if channel.stopped:
                raise Stopped
            calls.turn(timeout)

    class Loop(asyncio.BaseEventLoop):
        _selector = Selector()

        def _process_events(self, events: None) -> None:
            """The selector has set the futures already."""

        def _write_to_self(self) -> None:
            """There is no other thread to be woken from."""

        def run_in_executor(self, executor: Any, func: Any, *args: Any, **_: Any) -> asyncio.Future[Any]:
            future = self.create_future()
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)
            return future

        def default_exception_handler(self, context: dict[str, Any]) -> None:
            """Say nothing: these reports come when the garbage collector runs, and show our frames."""

    class Policy(asyncio.events.BaseDefaultEventLoopPolicy):
        _loop_factory = Loop

        def get_child_watcher(self) -> Any:
            raise NotImplementedError("There are no subprocesses here. Use caps.")

        def set_child_watcher(self, watcher: Any) -> None:
            self.get_child_watcher()

    asyncio.set_event_loop_policy(Policy())

"""`caps`, and the calls that it sends to the host."""

import asyncio
import builtins
import operator
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from coderuntime.core import errors
from coderuntime.core.wire import frames, values
from coderuntime.core.wire.values import dump_json, load_json
from coderuntime.worker import crossing, levels, menu
from coderuntime.worker.channel import Channel, Stopped
from coderuntime.worker.pictures import gallery
from coderuntime.worker.tape import Tape

EXCEPTIONS = {
    name: getattr(errors, name)
    for name in ("PermissionDenied", "InvalidCall", "CapabilityError", "OutcomeUnknown")
}
_decode_failure = msgspec.json.Decoder(frames.Failure).decode
_MAX_NAME = 300


class Calls:
    """Numbers the calls of a run, sends them, and matches replies to those who wait."""

    def __init__(self, channel: Channel, tape: Tape) -> None:
        self._channel, self._tape = channel, tape
        self.setup = frames.Setup(b"", 0, 0, 0, 0, 0)
        self.take_menu(b"{}")
        self.before: Callable[[str], None] | None = None
        """Called with the name of each call that the snippet is about to make, once files are in play."""
        self._queued: deque[tuple[str, int | None, bytes, asyncio.Future[bytes]]] = deque()
        self.start("", 0)

    def start(self, filename: str, replayed: int) -> None:
        self._filename, self._replayed = filename, replayed
        self._sent = self._awaited_bytes = 0
        self.before_send: Callable[[str, int | None, bytes], None] | None = None
        self._replies: dict[int, bytes] = {}
        self._awaited: dict[int, tuple[asyncio.Future[bytes], int]] = {}
        self._queued.clear()

    def take_menu(self, offered: bytes) -> None:
        self.menu = offered
        """Of a large one this is only an outline, which has the capabilities but not their actions."""
        self._parts: dict[str, bytes] = {}
        self.unwatched: set[str] = set()
        """The actions of this menu that `before_send` has no need to hear of."""

    def offered(self) -> dict[str, Any]:
        return menu.decode(self.menu)

    def menu_with(self, action: str) -> bytes:
        """A menu that has this action if there is one. With no name, the whole menu."""
        if action not in self._parts:
            is_whole = all("actions" in each for each in self.offered().values())
            self._parts[action] = self.menu if is_whole else self._channel.ask(frames.MENU, action.encode())
        return self._parts[action]

    def action(self, name: str, purpose: str) -> "Action":
        """The action that a library's work comes down to. `purpose` completes "can't ...", for a refusal."""
        if (capability := name.partition(".")[0]) not in self.offered():
            raise errors.PermissionDenied(
                f"can't {purpose}: this session has no caps.{capability}. help(caps) lists what it offers."
            )
        return Action(self, _printable(name))

    def line(self) -> int | None:
        """The line of this run's code that is executing. A line of an earlier run would mislead the log."""
        frame: Any = sys._getframe(2)
        while frame is not None and frame.f_code.co_filename != self._filename:
            frame = frame.f_back
        return None if frame is None else frame.f_lineno

    def ask(self, name: str, line: int | None, request: bytes, files: frames.FileUse | None = None) -> Any:
        if self.before is not None and not (files and files.native):
            self.before(name)
        with self._channel.lock:
            reply = self.wait(self.send(name, line, True, request, 1, files))
        return _unwrap(reply)

    def many(self, name: str, items: Iterable[Any], return_exceptions: bool, width: int) -> list[Any]:
        requests = [
            self.encode((), item)
            if isinstance(item, dict)
            else self.encode(item if isinstance(item, tuple) else (item,), {})
            for item in items
        ]
        if not requests:
            return []
        joined = b"\n".join(requests)
        if len(joined) > self.setup.value_bytes:
            self._channel.over_limit("the arguments of .map are together over the limit value_bytes")
        if self.before is not None:
            self.before(name)
        with self._channel.lock:
            first = self.send(name, self.line(), True, joined, len(requests), None, width)
            replies = [self.wait(number) for number in range(first, first + len(requests))]
        if not return_exceptions:
            return [_unwrap(each) for each in replies]
        return [_exception(each) if each[:1] == frames.REFUSED else _unwrap(each) for each in replies]

    async def awaited(self, name: str, line: int | None, request: bytes) -> Any:
        future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        if self.before is not None:
            self.before(name)
        self._queued.append((name, line, request, future))
        with self._channel.lock:
            self._send_queued()
        return _unwrap(await future)

    def turn(self, timeout: float | None) -> None:
        """One wait of the event loop: hand over the replies that came, or that came here when recorded."""
        with self._channel.lock:
            self._turn(timeout)

    def _turn(self, timeout: float | None) -> None:
        numbers = self._tape.next_turn()
        if self._tape.replaying:
            if timeout is None and not numbers:
                raise RuntimeError("the replay waits for a reply that the record does not have")
        else:
            if not self._replies and (timeout != 0 or self._awaited):
                self._receive(timeout)
            numbers = [number for number in self._replies if number in self._awaited]
            for number in numbers:
                self._tape.delivered(number)
        for number in numbers:
            reply, (future, size) = self.wait(number), self._awaited.pop(number)
            self._awaited_bytes -= size
            if not future.done() and not future.get_loop().is_closed():
                future.set_result(reply)
        self._send_queued()

    def _send_queued(self) -> None:
        """Keep within the host's window, of calls and of bytes: past it, the host stops reading."""
        while self._queued and len(self._awaited) < self.setup.concurrency:
            name, line, request, future = self._queued[0]
            if self._awaited and self._awaited_bytes + len(request) > self.setup.value_bytes:
                return
            self._queued.popleft()
            if not future.done():
                self._awaited[self.send(name, line, False, request, 1)] = future, len(request)
                self._awaited_bytes += len(request)

    def encode(self, args: Iterable[Any], kwargs: dict[str, Any]) -> bytes:
        try:
            return crossing.request(args, kwargs, self.setup.value_bytes, self.setup.depth)
        except values.TooLarge as error:
            problem = str(error)
        self._channel.over_limit(problem)

    def send(
        self,
        name: str,
        line: int | None,
        blocking: bool,
        requests: bytes,
        count: int,
        files: object = None,
        width: int = 0,
    ) -> int:
        channel, tape, first = self._channel, self._tape, self._sent
        if channel.stopped or not channel.running:
            raise Stopped
        if name not in self.unwatched and self.before_send is not None:
            self.before_send(name, line, requests)
        head = dump_json((name, line, blocking, tape.marks and tape.take(), files, width))
        channel.send(frames.CALL, head + b"\n" + requests)
        self._sent = first + count
        if tape.replaying and (
            tape.is_spent()
            if self._replayed == frames.WHILE_TAPE_LASTS
            else 0 <= self._replayed <= self._sent
        ):
            tape.go_live()
        return first

    def wait(self, number: int) -> bytes:
        while number not in self._replies:
            self._receive(None)
        return self._replies.pop(number)

    def _receive(self, timeout: float | None) -> None:
        if frame := self._channel.receive(timeout):
            lines = frame[1].split(b"\n")
            if len(lines) == 2:
                self._replies[int(lines[0])] = lines[1]
            else:
                self._replies.update(enumerate(lines[1:], int(lines[0])))


class Action:
    __slots__ = ("__calls__", "__name__")

    def __init__(self, calls: Calls, name: str) -> None:
        self.__calls__, self.__name__ = calls, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        calls = self.__calls__
        return calls.ask(self.__name__, calls.line(), calls.encode(args, kwargs))

    def aio(self, /, *args: Any, **kwargs: Any) -> Any:
        # The line and the arguments are taken now: the coroutine may start later, from the event loop.
        calls = self.__calls__
        return calls.awaited(self.__name__, calls.line(), calls.encode(args, kwargs))

    def map(
        self, items: Iterable[Any], *, return_exceptions: bool = False, concurrency: int | None = None
    ) -> list[Any]:
        calls = self.__calls__
        if concurrency is not None and not levels.has("map concurrency"):
            raise TypeError("Action.map() got an unexpected keyword argument 'concurrency'")
        if concurrency is not None and operator.index(concurrency) < 1:
            raise ValueError(f"concurrency must be 1 or more, not {concurrency}")
        width = min(operator.index(concurrency or 0), calls.setup.concurrency)
        return calls.many(self.__name__, items, return_exceptions, width)

    def __iter__(self, *_: object) -> Any:
        raise TypeError(f"caps.{self.__name__} is an action. Call it, as in caps.{self.__name__}().")

    __getitem__ = __iter__

    def __repr__(self) -> str:
        return f"<action caps.{self.__name__}>"


class Capability:
    """Any name is an action here: the host refuses unknown ones, so that they are logged too."""

    def __init__(self, calls: Calls, name: str) -> None:
        self.__calls__, self.__name__ = calls, name

    def __getattr__(self, name: str) -> Action:
        if name.startswith("_"):
            raise AttributeError(name)
        action = vars(self)[name] = Action(self.__calls__, _printable(f"{self.__name__}.{name}"))
        return action

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Action(self.__calls__, _printable(self.__name__))(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return list(menu.decode(self.__calls__.menu_with("")).get(self.__name__, {}).get("actions", ()))

    def __repr__(self) -> str:
        return f"<capability caps.{self.__name__}: {', '.join(dir(self))}>"


class Caps:
    def __init__(self, calls: Calls) -> None:
        self.__calls__ = calls

    def __getattr__(self, name: str) -> Capability:
        if name.startswith("_"):
            raise AttributeError(name)
        capability = vars(self)[name] = Capability(self.__calls__, name)
        return capability

    def __dir__(self) -> list[str]:
        return [name for name, entry in menu.decode(self.__calls__.menu_with("")).items() if entry["actions"]]

    def __repr__(self) -> str:
        return f"<caps: {', '.join(dir(self))}>"


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()[:_MAX_NAME]


def _unwrap(reply: bytes) -> Any:
    if reply[:1] == frames.REFUSED:
        raise _exception(reply)
    tree = load_json(reply)
    if reply.find(b'"$type"') < 0:  # `in` is slower.
        return tree
    result = values.from_json(tree, importing=True)
    return result if reply.find(b'"image/') < 0 else gallery.receive(result)


def _exception(reply: bytes) -> Any:
    failure = _decode_failure(reply[1:])
    kind = EXCEPTIONS.get(failure.type) or getattr(builtins, failure.type)
    error: Any
    if failure.errno is not None:
        error = kind(failure.errno, failure.message or os.strerror(failure.errno), failure.filename)
    else:
        try:
            error = kind(failure.message)
        except TypeError:  # The Unicode errors want five arguments.
            error = kind.__base__(failure.message)
    vars(error).update(retryable=failure.retryable, __from_capability__=True)
    if failure.code is not None:
        error.code = failure.code
    return error

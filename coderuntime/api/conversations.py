"""The one cache of conversations: sessions that are used a block at a time, and kept warm in between.

`Runtime.conversation` has one that it shares with other processes. Each adapter, MCP server and service
has one of its own, with its own bounds.
"""

import contextlib
import hashlib
import math
import sys
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from coderuntime.api.awaiting import clean_up, offload
from coderuntime.api.session import Session
from coderuntime.api.session_request import NoRoom, SessionRequest
from coderuntime.core import forks, logs
from coderuntime.core.errors import (
    ConfigError,
    SessionBusy,
)
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    from concurrent.futures import Future

_MOST_REMEMBERED = 100_000
_POLL_SECONDS = 0.02

_caches: "weakref.WeakSet[Conversations]" = weakref.WeakSet()
_entered: ContextVar[tuple["weakref.ref[Block]", ...]] = ContextVar("coderuntime_blocks", default=())


def id_for_key(key: str) -> str:
    """A digest, since a key may be any text, and may itself be personal data."""
    if not isinstance(key, str):
        raise ConfigError(f"A conversation's key must be text, not {type(key).__name__}. Use str().")
    return f"c-{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()}"


def make_room(runtime: object) -> bool:
    """Close the runtime's longest idle conversation, whichever cache has it. False if there is none."""
    return any(cache._set_aside_one(lambda each: each.request.runtime is runtime) for cache in list(_caches))


@dataclass(eq=False, slots=True)
class _Conversation:
    key: Hashable
    request: SessionRequest
    """The last that was met."""
    owner: Hashable
    queue: list["Block"] = field(default_factory=list)
    """The first has the turn. Only that one may set the other fields."""
    session: Session | None = None
    used_at: float = 0


class Conversations:
    """At most `most` have a session. Of those, `most_idle` stay warm, each for `idle_seconds`.

    With `shared`, other processes use the same conversations. A session then holds its lease only inside
    a block, and a block waits for the lease and for a place, where otherwise it would raise.
    """

    def __init__(
        self,
        *,
        most: float = math.inf,
        most_idle: float = math.inf,
        idle_seconds: float = math.inf,
        shared: bool = False,
    ) -> None:
        self.shared = shared
        self._most, self._most_idle, self._idle_seconds = most, most_idle, idle_seconds
        self._threads = Threads()
        self._earlier: OrderedDict[Hashable, str] = OrderedDict()
        self._keys: dict[Hashable, object] = {}
        self.forked()
        forks.watch(self)
        _caches.add(self)

    def forked(self) -> None:
        self._lock = threading.Lock()
        self._all: dict[Hashable, _Conversation] = {}
        self._placed: set[_Conversation] = set()
        self._idle: dict[_Conversation, None] = {}
        """The longest idle comes first."""
        self._chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._janitor: threading.Thread | None = None

    def block(
        self,
        runtime: Any,
        key: Hashable,
        *,
        begun: bool = False,
        variables: bool | None = None,
        accept_changes: bool = False,
        **terms: Any,
    ) -> "Block":
        """`terms` are the keywords of `runtime.session`. Without `id`, the cache remembers the key's session.

        A conversation that has `begun` is only ever resumed. `variables` is that of `runtime.resume`, where
        None means whenever they can be had.
        """
        return Block(self, key, SessionRequest(runtime, terms, self.shared, begun, variables, accept_changes))

    def __contains__(self, key: Hashable) -> bool:
        return key in self._all or key in self._earlier

    def cancel(self, key: Hashable) -> None:
        if (conversation := self._all.get(key)) and (session := conversation.session):
            session.cancel()

    def set_aside(self, key: Hashable) -> None:
        """Close its session if that is idle. It can go on."""
        self._set_aside_one(lambda each: each.key == key)

    def end(self, key: Hashable, *, forget: bool = True) -> None:
        """Close its session, at once or else when its block ends. Unless told to `forget`, it can go on."""
        self.set_aside(key)
        with self._lock:
            for block in self._all[key].queue if key in self._all else ():
                block.keep = False
            if forget:
                self._earlier.pop(key, None)
        self.cancel(key)

    def key_for(self, owner: object, part: str = "") -> Hashable:
        """A key whose conversation ends when `owner` is collected. Addresses are reused; keys never."""
        address, fresh = (id(owner), part), object()
        if (key := self._keys.setdefault(address, fresh)) is fresh:
            weakref.finalize(owner, self._keys.pop, address).atexit = False
            self.after_collection(owner, lambda: self.end(key))
        return key

    def after_collection(self, owner: object, chore: Callable[[], object]) -> None:
        """The janitor does it, since a finalizer may interrupt a thread that holds any lock."""
        weakref.finalize(owner, lambda: self._chores.put(chore)).atexit = False

    def start(self) -> None:
        """Start the thread that does the chores and closes what has been idle for too long."""
        with self._lock, contextlib.suppress(RuntimeError):  # With no thread to be had, the next block tries.
            if self._janitor is None:
                janitor = threading.Thread(
                    target=self._tidy, args=(self._chores,), name="coderuntime-janitor", daemon=True
                )
                janitor.start()
                self._janitor = janitor

    def close(self, *, cancel: bool = False) -> None:
        """Close the idle sessions now, and the others as their blocks end. Later blocks start afresh."""
        with self._lock:
            self._chores.put(None)
            janitor, self._janitor, self._chores = self._janitor, None, SimpleQueue()
            self._earlier.clear()
            for conversation in self._all.values():
                for block in conversation.queue:
                    block.keep = False
        for key in list(self._all) if cancel else ():
            self.cancel(key)
        while self._set_aside_one():
            pass
        threads, self._threads = self._threads, Threads()
        threads.close()
        if janitor is not None and janitor is not threading.current_thread():
            janitor.join(1)

    def _join(self, block: "Block") -> _Conversation:
        with self._lock:
            conversation = self._all.setdefault(
                block.key, _Conversation(block.key, block.request, block.owner)
            )
            if block.would_deadlock(conversation):
                raise SessionBusy(
                    "This thread or task has the conversation already, so it would wait for ever. "
                    "Use the session that it has. In async code, use `async with`."
                )
            self._enqueue(conversation, block)
            return conversation

    def _enqueue(self, conversation: _Conversation, block: "Block") -> None:
        from concurrent.futures import Future

        block.turn = Future()
        block.turn.set_running_or_notify_cancel()  # So that a waiter's cancellation leaves it alone.
        self._idle.pop(conversation, None)
        conversation.queue.append(block)
        if len(conversation.queue) == 1:
            block.turn.set_result(None)

    def _leave(self, conversation: _Conversation, block: "Block") -> None:
        with self._lock:
            queue = conversation.queue
            had_turn = queue[0] is block
            queue.remove(block)
            if had_turn and conversation.session is None:
                self._placed.discard(conversation)
            if queue and had_turn:
                queue[0].turn.set_result(None)
            elif not queue and conversation.session is None:
                self._all.pop(conversation.key, None)
            elif not queue:
                conversation.used_at, self._idle[conversation] = time.monotonic(), None

    def _place(self, conversation: _Conversation) -> None:
        while True:
            with self._lock:
                if conversation in self._placed or len(self._placed) < self._most:
                    return self._placed.add(conversation)
            if not self._set_aside_one() and len(self._placed) >= self._most:
                raise NoRoom(f"all {self._most} sessions are running code (max_sessions). Try again shortly.")

    def _set_aside_one(self, wanted: Callable[[_Conversation], bool] = bool) -> bool:
        """Close the longest idle of those `wanted`. That takes its turn, so a block for it waits."""
        with self._lock:
            if (conversation := next(filter(wanted, self._idle), None)) is None:
                return False
            self._placed.discard(conversation)
            self._enqueue(conversation, closing := Block(self, conversation.key, conversation.request))
            session, conversation.session = conversation.session, None
        assert session is not None
        try:
            session.close()
        finally:
            self._leave(conversation, closing)
        return True

    def _remember(self, key: Hashable, id: str) -> None:
        with self._lock:
            self._earlier[key] = id
            self._earlier.move_to_end(key)
            if len(self._earlier) > _MOST_REMEMBERED:
                self._earlier.popitem(last=False)

    def _trim(self) -> None:
        """Close what is idle past the bounds."""
        while self._set_aside_one(self._spare()):
            pass

    def _spare(self) -> Callable[[_Conversation], bool]:
        """An owner with the most gives one up, since a session that can't be replayed loses its variables."""
        fullest: set[Hashable] = set()
        with self._lock:
            if len(self._idle) > self._most_idle:
                counts = Counter(each.owner for each in self._idle)
                most = max(counts.values())
                fullest = {owner for owner, count in counts.items() if count == most}

        def spare(conversation: _Conversation) -> bool:
            too_old = time.monotonic() - conversation.used_at > self._idle_seconds
            return too_old or (conversation.owner in fullest and len(self._idle) > self._most_idle)

        return spare

    def _tidy(self, chores: "SimpleQueue[Callable[[], object] | None]") -> None:
        while True:
            try:
                with contextlib.suppress(Empty):
                    if (chore := chores.get(timeout=min(self._idle_seconds / 4, 60))) is None:
                        return
                    chore()
                self._trim()
            except Exception:
                logs.logger().exception("an idle session did not close")


@dataclass(eq=False)
class Block:
    """For `with` and `async with`: one turn with a conversation's session. Turns go in order of arrival."""

    _cache: Conversations
    key: Hashable
    request: SessionRequest
    keep: bool = True
    """Whether the session stays warm after the block."""
    owner: Hashable = None
    """Whose share of the idle sessions it counts towards."""
    turn: "Future[None]" = field(init=False, repr=False)
    _conversation: _Conversation | None = None
    _task: Any = None

    def __enter__(self) -> Session:
        conversation = self._join(blocking=True)
        try:
            self.turn.result()
            while (session := self._take(conversation)) is None:
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self.__exit__()
            raise
        return session

    async def __aenter__(self) -> Session:
        import asyncio

        conversation = self._join(blocking=False)
        try:
            if not self.turn.done():
                await asyncio.wrap_future(self.turn)
            while (session := await offload(self._cache._threads, lambda: self._take(conversation))) is None:
                await asyncio.sleep(_POLL_SECONDS)
        except BaseException:
            await self.__aexit__()
            raise
        return session

    def __exit__(self, *_: object) -> None:
        cache, conversation = self._cache, self._conversation
        if conversation is None or conversation is not cache._all.get(self.key):
            return  # This is a forked child, and the session is its parent's.
        try:
            if self._has_session:
                self._put_back(conversation)
        finally:
            self._conversation = None
            cache._leave(conversation, self)
        if self._has_session:
            cache._trim()
            if self.keep:
                cache.start()

    async def __aexit__(self, *_: object) -> None:
        if self._has_session:
            await clean_up(self._cache._threads, self.__exit__)
        else:
            self.__exit__()

    def would_deadlock(self, conversation: _Conversation) -> bool:
        if self._blocking and self._task:  # It would stop the loop, and with it the loop's other tasks.
            loops = (each._task.get_loop() for each in conversation.queue if each._task)
            if self._task.get_loop() in loops:
                return True
        # The thread alone does not tell: a web framework leaves a block open, and lends its thread out.
        around = (each for each in _open_blocks() if each._conversation is conversation)
        return any((each._thread, each._task) == (self._thread, self._task) for each in around)

    def _join(self, *, blocking: bool) -> _Conversation:
        if self._conversation is not None:
            raise SessionBusy("This block is in use. Call conversation() again for each `with`.")
        self._blocking, self._thread, self._task = blocking, threading.get_ident(), _current_task()
        self._has_session, self._waiting_since = False, math.inf
        self._conversation = self._cache._join(self)
        _entered.set(tuple(map(weakref.ref, {*_open_blocks(), self})))
        return self._conversation

    def _take(self, conversation: _Conversation) -> Session | None:
        """None while another process has the lease, or the runtime has no place."""
        cache, request = self._cache, self.request
        try:
            if cache.shared and conversation.session and not conversation.session._unpark():
                conversation.session = None
            if (session := conversation.session) is None:
                cache._place(conversation)
                session = conversation.session = request.open(cache._earlier.get(self.key))
                conversation.request = request
        except SessionBusy:
            if cache.shared:
                return None
            raise
        except NoRoom:
            self._waiting_since = min(self._waiting_since, now := time.monotonic())
            if cache.shared and now - self._waiting_since < request.runtime.limits.wall_seconds:
                return None
            raise
        self._has_session = True
        if cache.shared:
            request.check(session)
        if "id" not in request.terms:
            cache._remember(self.key, session.id)
        request.renew(session, conversation.request)
        conversation.request = request
        return session

    def _put_back(self, conversation: _Conversation) -> None:
        session, kept = conversation.session, False
        assert session is not None
        try:
            session.cancel()
            # One with a run to finish is closed, which leaves it paused in its log, where approvers look.
            if self.keep and not session.open_run:
                if self._cache.shared:
                    session._park()
                kept = True
        finally:
            if not kept:
                conversation.session = None
                session.close()
                if self._cache.shared:
                    session._park()


def _open_blocks() -> list[Block]:
    """Those that this code is inside, or was inside when its task or thread began."""
    return [block for each in _entered.get() if (block := each()) and block._conversation]


def _current_task() -> Any:
    with contextlib.suppress(RuntimeError):  # No loop runs on this thread.
        return sys.modules["asyncio"].current_task() if "asyncio" in sys.modules else None
    return None

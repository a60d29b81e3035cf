"""Which conversations hold a session: a bounded number, each closed when it ends or falls idle."""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from coderuntime import Capability, Session

_MOST_REMEMBERED = 100_000


class Busy(Exception):
    """No snippet can start now. The message is for the model."""


@dataclass(eq=False)
class Conversation:
    earlier: str | None = None
    """The id of its session, if that was closed while the conversation could still go on."""
    session: Session | None = None
    tools: Capability | None = None
    prelude: str = ""
    """The set-up code that the worker has run."""
    state_lost: bool = False
    """Variables are gone, and the model has not been told."""
    users: int = 0
    used_at: float = 0
    opening: threading.Lock = field(default_factory=threading.Lock)


class Conversations:
    def __init__(self, most: int, idle_seconds: float) -> None:
        self._most, self._idle_seconds = most, idle_seconds
        self._lock = threading.RLock()
        self._open: OrderedDict[Hashable, Conversation] = OrderedDict()
        self._closed: OrderedDict[Hashable, str] = OrderedDict()
        self._keys: dict[Hashable, object] = {}
        self._chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._janitor: threading.Thread | None = None

    @contextmanager
    def holding(self, key: Hashable) -> Iterator[Conversation]:
        """The conversation, which stays open while it is held. The key None gives one that then ends."""
        once, key = key is None, object() if key is None else key
        with self._lock:
            if key not in self._open:
                self._make_room()
                self._open[key] = Conversation(earlier=self._closed.pop(key, None))
            self._open.move_to_end(key)
            conversation = self._open[key]
            conversation.users += 1
        try:
            yield conversation
        finally:
            with self._lock:
                conversation.users -= 1
                conversation.used_at = time.monotonic()
            if once:
                self.end(key)

    def key_for(self, owner: object, part: str = "") -> Hashable:
        """A key whose conversation ends when `owner` is collected. Addresses are reused; keys never."""
        address = id(owner), part
        with self._lock:
            if address not in self._keys:
                weakref.finalize(owner, self._collected, address).atexit = False
            return self._keys.setdefault(address, object())

    def cancel(self, key: Hashable) -> None:
        conversation = self._open.get(key)
        if conversation is not None and conversation.session is not None:
            conversation.session.cancel()

    def end(self, key: Hashable) -> None:
        with self._lock:
            self._closed.pop(key, None)
            conversation = self._open.pop(key, None)
        if conversation is not None:
            with conversation.opening:
                if conversation.session is not None:
                    conversation.session.close()

    def later(self, chore: Callable[[], object]) -> None:
        """For finalizers, which may interrupt a thread that holds any lock."""
        self._chores.put(chore)

    def start(self) -> None:
        with self._lock:
            if self._janitor is None or not self._janitor.is_alive():
                self._janitor = threading.Thread(
                    target=self._tidy, args=(self._chores,), name="coderuntime-janitor", daemon=True
                )
                self._janitor.start()

    def close(self) -> None:
        with self._lock:
            keys = list(self._open)
            self._closed.clear()
            self._chores.put(None)
            self._chores, self._janitor = SimpleQueue(), None
        for key in keys:
            self.end(key)

    def _collected(self, address: Hashable) -> None:
        key = self._keys.pop(address)
        self.later(lambda: self.end(key))

    def _make_room(self) -> None:
        if len(self._open) >= self._most:
            for key, conversation in self._open.items():
                if not conversation.users:
                    return self._set_aside(key)
            raise Busy(f"all {self._most} sessions are running code (max_sessions). Try again shortly.")

    def _set_aside(self, key: Hashable) -> None:
        conversation = self._open.pop(key)
        if id := (conversation.session.id if conversation.session else conversation.earlier):
            self._closed[key] = id
        if len(self._closed) > _MOST_REMEMBERED:
            self._closed.popitem(last=False)
        if conversation.session is not None:
            conversation.session.close()

    def _tidy(self, chores: "SimpleQueue[Callable[[], object] | None]") -> None:
        while True:
            with suppress(Empty):
                chore = chores.get(timeout=min(self._idle_seconds / 4, 60))
                if chore is None:
                    return
                chore()
            with self._lock:
                cutoff = time.monotonic() - self._idle_seconds
                for key, conversation in list(self._open.items()):
                    if not conversation.users and conversation.used_at < cutoff:
                        self._set_aside(key)

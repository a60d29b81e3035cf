"""The actor: one whole `Runtime`, and the requests that it is working on.

Each greeting starts a new *life*, and a request names the life that it was meant for. So one that is
delivered again after a restart is refused, whatever Ray's retry settings are.
"""

import asyncio
import os
import pickle
import threading
import traceback
from collections import OrderedDict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import cloudpickle

from coderuntime import CodeRuntimeError, ConfigError, Limits, Runtime, Session, SessionError
from coderuntime.api.awaiting import WithPictures, offload
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    from coderuntime.agent import Agent

Reply = tuple[list[bytes], bytes | None]
"""The events since the last reply, and the outcome once there is one."""

_UNREAD_EVENTS = 1000
_EARLY_CANCELS = 1000
_WATCH_SECONDS = 30


class ActorLost(SessionError):
    """The actor died or was cut off, so nobody knows how far a request got."""


@dataclass(frozen=True, slots=True)
class Greeting:
    life: str
    audit: Path
    limits: Limits
    rule_labels: frozenset[str]


class Job:
    """One request, as the function that does it sees it."""

    def __init__(self, actor: "RuntimeActor", listening: bool) -> None:
        self.runtime, self.agent, self.sessions = actor.runtime, actor.agent, actor.sessions
        self.on_event = WithPictures(self._post) if listening else None  # The driver picks what it wants.
        self.cancelled = threading.Event()
        self.session: Session | None = None
        """The session that a cancel should reach."""
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._events: deque[bytes] = deque()
        self._room = threading.Semaphore(_UNREAD_EVENTS)
        self._outcome: bytes | None = None

    def work(self, request: bytes) -> None:
        try:
            function, *arguments = _load(request, "The request")
            self.end(function(self, *arguments), None)
        except BaseException as error:
            self.end(None, portable(error))

    def end(self, value: object, error: Exception | None) -> None:
        self._outcome = cloudpickle.dumps((value, error))
        self._loop.call_soon_threadsafe(self._news.set)

    async def reply(self) -> Reply:
        while self._outcome is None and not self._events:
            await self._news.wait()
            self._news.clear()
        outcome = self._outcome  # Read first, so that no event comes after it.
        events = [self._events.popleft() for _ in range(len(self._events))]
        if events:
            self._room.release(len(events))
        return events, outcome

    async def stop(self) -> None:
        self.cancelled.set()
        while self._outcome is None:  # Again and again, as a run that is just starting misses a cancel.
            if self.session is not None:
                self.session.cancel()
            await asyncio.sleep(0.02)

    def _post(self, event: object) -> None:
        """A slow listener holds the run up, as it does locally, and memory stays flat."""
        while not self._room.acquire(timeout=0.1):
            if self.cancelled.is_set():
                return
        self._events.append(cloudpickle.dumps(event))
        self._loop.call_soon_threadsafe(self._news.set)


class RuntimeActor:
    """Its methods run on one event loop and never block it, so a cancel is heard however busy it is."""

    runtime: Runtime

    def __init__(self, recipe: bytes) -> None:
        self.agent: Agent | None = None
        self.sessions: dict[str, Session] = {}
        self._recipe = recipe
        self._life = ""
        self._jobs: dict[int, Job] = {}
        self._early_cancels: OrderedDict[int, None] = OrderedDict()
        self._threads = Threads()
        self._greeting = asyncio.Lock()

    async def greet(self) -> bytes:
        """Start a new life. What an earlier one left running has been reported as crashed, so it stops."""
        async with self._greeting:
            self._life, jobs, self._jobs = "", self._jobs, {}
            await asyncio.gather(*(job.stop() for job in jobs.values()))
            try:
                await offload(self._threads, self._prepare)
            except Exception as error:
                return bytes(cloudpickle.dumps((None, portable(error))))
            self._life = os.urandom(8).hex()
            facts = self.runtime.audit, self.runtime.limits, self.runtime._rule_labels()
            return pickle.dumps((Greeting(self._life, *facts), None))

    async def watch(self, life: str) -> bool:
        """Stays open, so that its failure tells the pool of a death while the actor is idle."""
        if life == self._life:
            await asyncio.sleep(_WATCH_SECONDS)
        return life == self._life

    async def begin(self, message: bytes) -> bytes | None:
        """A pickled `Reply`, or None if this life is over.

        Ray passes bytes as they are. Any other argument or result goes through its far slower serializer.
        """
        life, ticket, request, listening, cancelled = pickle.loads(message)
        if life != self._life:
            return None
        job = self._jobs[ticket] = Job(self, listening)
        if cancelled or ticket in self._early_cancels:
            job.cancelled.set()
        try:
            self._threads.start(lambda: job.work(request))
        except RuntimeError as error:  # A job without an outcome would hold up the next greeting for ever.
            job.end(None, portable(error))
        return await self._reply(life, ticket)

    async def follow(self, message: bytes) -> bytes | None:
        return await self._reply(*pickle.loads(message))

    async def cancel(self, ticket: int) -> None:
        if ticket in self._jobs:
            return await self._jobs[ticket].stop()
        self._early_cancels[ticket] = None  # Ray may deliver it ahead of its request.
        if len(self._early_cancels) > _EARLY_CANCELS:
            self._early_cancels.popitem(last=False)

    async def close(self, grace: float) -> None:
        if hasattr(self, "runtime"):
            await self.runtime.aclose(grace)

    async def _reply(self, life: str, ticket: int) -> bytes | None:
        if life != self._life:
            return None
        events, outcome = await self._jobs[ticket].reply()
        if outcome is not None:
            self._jobs.pop(ticket, None)
        return pickle.dumps((events, outcome)) if life == self._life else None

    def _prepare(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].close()
        if hasattr(self, "runtime"):
            return
        make_runtime, make_agent = _load(self._recipe, "make_runtime")
        runtime = make_runtime()
        if not isinstance(runtime, Runtime):
            raise ConfigError(f"make_runtime must return a Runtime, not {type(runtime).__name__}.")
        try:
            self.agent = make_agent(runtime) if make_agent else None
        except BaseException:
            runtime.close()
            raise
        self.runtime = runtime.__enter__()


def portable(error: BaseException) -> Exception:
    """The error, or its text where it would not arrive as itself."""
    if not isinstance(error, CodeRuntimeError):
        error.add_note("On the Ray node:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    return copy if isinstance(copy, Exception) else CodeRuntimeError(f"{type(error).__name__}: {error}")


def _load(data: bytes, what: str) -> Any:
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{what} can't be loaded on a Ray node: {error}. Install the same code on every node."
        ) from None

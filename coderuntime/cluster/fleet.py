"""The pool's actors: which are up, and how busy each is. Ray places them and restarts them."""

import contextlib
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import ray

from coderuntime import SessionError
from coderuntime.cluster.actor import Greeting, RuntimeActor
from coderuntime.cluster.pickling import unpack
from coderuntime.core import logs

# With no task retries, Ray neither sends a call again nor reruns one to rebuild a result that was lost.
FIXED_OPTIONS = {"max_restarts": -1, "max_task_retries": 0, "max_concurrency": 10_000, "lifetime": None}
_DEFAULT_OPTIONS = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "enable_task_events": False}
_TICK_SECONDS = 0.05
_REGREET_SECONDS = 0.3
_LAST_RESULTS_SECONDS = 0.5
_RETRY_SECONDS = 5
_STRAGGLER_SECONDS = 10
_CLOSE_SECONDS = 30


class Unavailable(SessionError):
    """No actor is up."""


@dataclass(eq=False, slots=True)
class Member:
    handle: Any
    life: str | None = None
    """None while it is starting, restarting or out of reach."""
    runs: int = 0
    sessions: int = 0


@dataclass(frozen=True, slots=True)
class Place:
    """Room for a run or a session, in one life of one actor."""

    member: Member
    life: str
    for_run: bool

    @property
    def gone(self) -> bool:
        return self.member.life != self.life or not ray.is_initialized()


class Fleet:
    greeting: Greeting
    """That of the first actor to come up."""

    def __init__(
        self, recipe: bytes, size: int | None, runs_each: int, options: Mapping[str, Any], patience: float
    ) -> None:
        options = {**_DEFAULT_OPTIONS, **options, **FIXED_OPTIONS}
        fit = max(int(ray.cluster_resources().get("CPU", 0) / (options["num_cpus"] or 1)), 1)
        actor = ray.remote(**options)(RuntimeActor)
        self.members = [Member(actor.remote(recipe)) for _ in range(size or fit)]
        self._expected, self._runs_each, self._patience = min(size or fit, fit), runs_each, patience
        self._changed = threading.Condition()
        self._last_change = time.monotonic()
        self._error: Exception | None = None
        self._unanswered: set[Future[Any]] = set()
        self._closing, self._closed = False, threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="coderuntime-ray", daemon=True)
        self._watcher.start()

    @property
    def up(self) -> int:
        return sum(member.life is not None for member in self.members)

    @property
    def full(self) -> bool:
        return all(each.life is None or each.runs >= self._runs_each for each in self.members)

    def wait_until_ready(self) -> None:
        """Until the actors that fit are up, or no more seem to be coming. Others join when they can."""
        with self._changed:
            while self._error is None and (up := self.up) < self._expected:
                waited = time.monotonic() - self._last_change
                if up and waited > _STRAGGLER_SECONDS:
                    return
                if not up and waited > self._patience:
                    raise self._unavailable()
                self._changed.wait(_TICK_SECONDS)
            if self._error is not None:
                raise self._error

    def take(self, *, for_run: bool) -> Place | None:
        """A place on the least busy actor, or None after a short wait. Runs take turns, sessions don't."""
        with self._changed:
            if (place := self._take(for_run)) is None:
                self._changed.wait(_TICK_SECONDS)
            return place or self._take(for_run)

    def wait_for_place(self) -> Place:
        while (place := self.take(for_run=False)) is None:
            pass
        return place

    def release(self, place: Place) -> None:
        with self._changed:
            if not place.gone:
                place.member.runs -= place.for_run
                place.member.sessions -= not place.for_run
                self._changed.notify()

    def lose(self, member: Member, life: str | None) -> None:
        """Send it nothing more until it has been greeted again."""
        with self._changed:
            if life is not None and member.life == life:
                self._set_life(member, None)

    def answer_to(self, call: Any) -> Future[Any]:
        answer: Future[Any] = call.future()
        self._unanswered.add(answer)
        answer.add_done_callback(self._unanswered.discard)
        return answer

    def check_open(self) -> None:
        if self._closing:
            raise SessionError("The pool is closed.")
        if not ray.is_initialized():  # Any call would now have Ray start a cluster of its own.
            raise SessionError("The pool's connection was ended by ray.shutdown(). Make another pool.")

    def close(self, grace: float) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if not ray.is_initialized():
            return self._watcher.join()
        try:
            closing = [each.handle.close.remote(grace) for each in self.members if each.life is not None]
            if closing:
                ray.wait(closing, num_returns=len(closing), timeout=grace + _CLOSE_SECONDS)
            if any(each.runs or each.sessions for each in self.members):
                time.sleep(_LAST_RESULTS_SECONDS)  # For the results of the runs that were just cancelled.
        finally:
            self._closed.set()
            self._watcher.join()
            for member in self.members:
                ray.kill(member.handle, no_restart=True)
            # An answer that arrives while Ray shuts down can end the whole process.
            wait(self._unanswered.copy(), _CLOSE_SECONDS)

    def _take(self, for_run: bool) -> Place | None:
        self.check_open()
        up = [each for each in self.members if each.life is not None]
        if not up and time.monotonic() - self._last_change > self._patience:
            raise self._unavailable()
        free = [each for each in up if each.runs < self._runs_each] if for_run else up
        if not free:
            return None
        member = min(free, key=lambda each: each.runs + each.sessions)
        member.runs += for_run
        member.sessions += not for_run
        return Place(member, member.life or "", for_run)

    def _unavailable(self) -> Unavailable:
        cause = f" The last to start failed: {self._error}" if self._error else ""
        return Unavailable(
            f"No Ray actor has been up for {self._patience:g} s.{cause} "
            "See `ray status` for free CPUs and dead nodes, or raise wait_seconds."
        )

    def _set_life(self, member: Member, life: str | None) -> None:
        member.life, member.runs, member.sessions = life, 0, 0
        self._last_change = time.monotonic()
        self._changed.notify_all()

    def _watch(self) -> None:
        try:
            self._keep_in_touch()
        finally:
            for member in self.members:
                self.lose(member, member.life)

    def _keep_in_touch(self) -> None:
        """Keep one call open to each actor: a greeting while it is down, a watch while it is up."""
        calls: dict[Member, tuple[str | None, Future[Any]]] = {}
        due = dict.fromkeys(self.members, 0.0)
        while not self._closed.wait(_TICK_SECONDS) and ray.is_initialized():
            for member, (life, call) in list(calls.items()):
                if call.done() or member.life != life:
                    del calls[member]
                    due[member] = time.monotonic() + (self._hear(member, life, call) if call.done() else 0)
            for member in [each for each, when in due.items() if when <= time.monotonic()]:
                life, handle = member.life, member.handle
                calls[member] = (
                    life,
                    self.answer_to(handle.watch.remote(life) if life else handle.greet.remote()),
                )
                del due[member]

    def _hear(self, member: Member, life: str | None, call: Future[Any]) -> float:
        """The seconds until its next call."""
        answer = None
        with contextlib.suppress(ray.exceptions.RayError):
            answer = call.result()
        if not answer:
            self.lose(member, life)
            return _REGREET_SECONDS
        if life is not None:
            return 0
        with self._changed:
            try:
                greeting = unpack(answer)
            except Exception as error:
                if hasattr(self, "greeting"):
                    logs.logger().error(f"a Ray actor could not make its runtime: {error}")
                self._error = error
                return _RETRY_SECONDS
            self.greeting = getattr(self, "greeting", greeting)
            self._set_life(member, greeting.life)
        return 0

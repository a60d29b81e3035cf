"""One request to one actor. It is sent once: if its answer is lost, so is the request."""

import concurrent.futures
import contextlib
import itertools
import pickle
import threading
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from coderuntime import RunError
from coderuntime.cluster.actor import ActorLost
from coderuntime.cluster.fleet import Fleet, Place
from coderuntime.cluster.pickling import unpack
from coderuntime.core.cancel import failure

CRASHED = failure(
    "crashed", "the actor that held the run was lost. Its calls may have taken effect: check before retrying."
)
_CANCEL_SECONDS = 0.05
_tickets = itertools.count()


def never_placed(error: Exception) -> RunError:
    return failure("crashed", f"the run did not start. {error}")


class ActorCall:
    def __init__(
        self,
        fleet: Fleet,
        place: Place,
        request: bytes,
        on_event: Callable[[Any], object] | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        self._fleet, self._place, self._on_event = fleet, place, on_event
        self._cancelled = cancelled or threading.Event()
        self._actor, self._ticket, self._told = place.member.handle, next(_tickets), self._cancelled.is_set()
        self._send(self._actor.begin, request, on_event is not None, self._told)

    def when_answered(self, callback: Callable[[], object]) -> None:
        """For a request without a listener, whose first answer is its last. Called on Ray's thread."""
        self._reply.add_done_callback(lambda _: callback())

    def cancel(self) -> None:
        if not (self._told or self._place.gone):
            self._told = True
            self._actor.cancel.remote(self._ticket)

    def finish(self) -> Any:
        """Deliver the events, and return or raise what the function did. `ActorLost` if nobody knows."""
        try:
            return self._follow()
        except (KeyboardInterrupt, SystemExit):  # See it stop, so that nothing happens after Ctrl-C.
            self._on_event = None
            self.cancel()
            with contextlib.suppress(Exception):
                self._follow()
            raise

    def _send(self, method: Any, *arguments: object) -> None:
        self._call = method.remote(pickle.dumps((self._place.life, self._ticket, *arguments)))
        self._reply = self._fleet.answer_to(self._call)

    def _follow(self) -> Any:
        while True:
            events, outcome = self._next_reply()
            if outcome is None:
                if self._place.gone:
                    raise self._lost("it was restarted")
                self._send(self._actor.follow)
            for event in events:
                if self._on_event is not None:
                    self._on_event(pickle.loads(event))
            if outcome is not None:
                return unpack(outcome)

    def _next_reply(self) -> Any:
        reply, cause = None, "it was restarted"
        while True:
            if self._cancelled.is_set():
                self.cancel()
            try:
                reply = self._reply.result(_CANCEL_SECONDS)
            except RayError as error:
                cause = type(error).__name__
            except concurrent.futures.TimeoutError:
                if not self._place.gone:
                    continue
            break
        if reply is None:
            raise self._lost(cause)
        return pickle.loads(reply)

    def _lost(self, cause: str) -> ActorLost:
        self._fleet.lose(self._place.member, self._place.life)
        return ActorLost(f"The actor crashed ({cause}). What it had started may have taken effect.")

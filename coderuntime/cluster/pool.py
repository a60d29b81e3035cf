"""`RayPool`: a `Runtime` in each of many Ray actors, behind the methods of one."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from coderuntime import Approval, ApprovalRequest, ConfigError, Limits, Result, Runtime
from coderuntime.api.awaiting import OnEvent, listener, offload, running_loop
from coderuntime.api.forms import RuntimeForms
from coderuntime.cluster import jobs
from coderuntime.cluster.batch import Batch, Outcome, SingleRun, Snippet, progress_bar, session_options
from coderuntime.cluster.connection import Connection
from coderuntime.cluster.exchange import ActorCall
from coderuntime.cluster.fleet import FIXED_OPTIONS, Fleet
from coderuntime.cluster.pickling import pack, request
from coderuntime.cluster.session import RaySession
from coderuntime.core.threads import Threads

_connection = Connection()


class RayPool(RuntimeForms[RaySession]):
    """Runs sessions on a Ray cluster. A run is sent once, and never retried. See docs/ray.md.

    Args:
        make_runtime: Called in each actor, and again when Ray restarts one.
        address: The cluster's head. By default this process's connection to Ray, or else Ray's "auto".
        actors: How many. By default, as many as the cluster has CPUs for.
        runs_per_actor: How many runs from `run` and `map` an actor has at once. The others wait here.
        actor_options: Ray's own, such as `num_cpus`, `resources` and `runtime_env`.
        wait_seconds: How long to wait while no actor is up.
    """

    def __init__(
        self,
        make_runtime: Callable[[], Runtime],
        address: str | None = None,
        *,
        actors: int | None = None,
        runs_per_actor: int = 2,
        actor_options: Mapping[str, Any] | None = None,
        wait_seconds: float = 120,
        _make_agent: Callable[[Runtime], object] | None = None,  # For `serve`.
    ) -> None:
        if not callable(make_runtime):
            raise ConfigError("make_runtime must be a function that makes a Runtime: each actor has its own.")
        _check(1 if actors is None else actors, runs_per_actor, wait_seconds, actor_options or {})
        recipe = pack((make_runtime, _make_agent), "Make connections and locks inside make_runtime.")
        self._threads, self._closing = Threads(), threading.Lock()
        _connection.acquire(address)
        try:
            self._fleet = Fleet(recipe, actors, runs_per_actor, actor_options or {}, wait_seconds)
        except BaseException as error:
            _connection.release()
            if isinstance(error, (TypeError, ValueError)):
                raise ConfigError(f"Ray refuses these actor_options: {error}") from None
            raise
        self._open = True
        atexit.register(self.close)  # Ahead of Ray's own handler, which would leave logs unfinished.
        try:
            self._fleet.wait_until_ready()
        except BaseException:
            self.close()
            raise

    @property
    def audit(self) -> Path:
        """The folder of the logs as the nodes name it, or their database, as `Runtime.audit` gives it."""
        return self._fleet.greeting.audit

    @property
    def limits(self) -> Limits:
        return self._fleet.greeting.limits

    def _rule_labels(self) -> frozenset[str]:
        return self._fleet.greeting.rule_labels

    @property
    def actors_up(self) -> int:
        return self._fleet.up

    def describe(self, max_chars: int = 6000) -> str:
        return str(self._ask("describe", max_chars))

    def tools(self, dialect: str = "chat") -> list[dict[str, Any]]:
        return list(self._ask("tools", dialect))

    def session(self, **options: Any) -> RaySession:
        """Open a session on the least busy actor. It takes the keywords of `Runtime.session` but `parent`."""
        options = session_options(options)
        session = RaySession(self._fleet, self._threads, options)
        session._attach("session", (), options)
        return session

    def run(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        **session: Any,
    ) -> Result:
        """A session of one run. Other keywords go to `session`."""
        run = SingleRun(self._fleet, code, inputs, session)
        return run.perform(listener(on_event, self._threads, None), threading.Event())

    def map(
        self,
        snippets: Iterable[Snippet],
        *,
        inputs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        on_result: Callable[[int, Result], object] | None = None,
        _cancelled: threading.Event | None = None,
        **session: Any,
    ) -> list[Result]:
        """Run each snippet in a session of its own, and give the results in the same order.

        A snippet is text, or a dict of `code` and keywords of `run`. `on_result(index, result)` hears of
        each as it ends. Where `run` would raise, the others still finish, and then the first such error is
        raised, with every result or error in its attribute `results`.
        """
        if isinstance(snippets, (str, bytes, Mapping)) or not isinstance(snippets, Iterable):
            raise ConfigError("map takes a list of snippets. For a single one, use run.")
        if "id" in session:
            raise ConfigError('Each session needs its own id: give {"code": ..., "id": ...} as a snippet.')
        self._fleet.check_open()
        shared = session_options(session) | {"id": None, "inputs": inputs}
        outcomes: dict[int, Any] = {}
        with progress_bar(len(snippets) if isinstance(snippets, Sized) else None, progress) as advance:

            def report(index: int, outcome: Outcome) -> None:
                outcomes[index] = outcome
                advance(outcome)
                if on_result is not None and isinstance(outcome, Result):
                    on_result(index, outcome)

            Batch(self._fleet, report, _cancelled or threading.Event()).perform(snippets, shared)
        results = [outcomes[index] for index in sorted(outcomes)]
        for index, outcome in enumerate(results):
            if isinstance(outcome, Exception):
                outcome.add_note(f"This was snippet {index}. The error's `results` has the others.")
                vars(outcome)["results"] = results
                raise outcome
        return results

    def pending(self) -> list[ApprovalRequest]:
        """Like `decide` and `resume`, this needs logs that all nodes share: a database, or a folder."""
        return list(self._ask("pending"))

    def decide(self, session_id: str, request_id: str, approval: Approval | bool) -> None:
        self._ask("decide", session_id, request_id, approval)

    def resume(self, session_id: str, **options: Any) -> RaySession:
        """It takes the keywords of `Runtime.resume`."""
        how = {name: options.pop(name) for name in ("variables", "accept_changes") if name in options}
        options = {name: value for name, value in session_options(options).items() if name in options}
        session = RaySession(self._fleet, self._threads, options)
        session._attach("resume", (session_id,), options | how)
        return session

    def close(self, grace: float = 0) -> None:
        """Give open runs `grace` seconds to end, cancel the rest, and remove the actors."""
        with self._closing, contextlib.ExitStack() as stack:
            if self._open:
                self._open = False
                atexit.unregister(self.close)
                stack.callback(self._threads.close)
                stack.callback(_connection.release)
                self._fleet.close(grace)

    async def arun(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        **session: Any,
    ) -> Result:
        run, cancelled = SingleRun(self._fleet, code, inputs, session), threading.Event()
        hear = listener(on_event, self._threads, running_loop())
        return await offload(self._threads, lambda: run.perform(hear, cancelled), cancelled.set)

    async def amap(self, snippets: Iterable[Snippet], **options: Any) -> list[Result]:
        """`on_result` is called on another thread."""
        cancelled = threading.Event()
        return await offload(
            self._threads, lambda: self.map(snippets, _cancelled=cancelled, **options), cancelled.set
        )

    async def asession(self, **options: Any) -> RaySession:
        return await offload(self._threads, lambda: self.session(**options), undo=RaySession.close)

    def _ask(self, method: str, *arguments: Any) -> Any:
        question, place = request(jobs.ask_runtime, method, *arguments), self._fleet.wait_for_place()
        try:
            return ActorCall(self._fleet, place, question).finish()
        finally:
            self._fleet.release(place)


def _check(actors: object, runs_per_actor: object, wait_seconds: float, options: Mapping[str, Any]) -> None:
    for name, count in (("actors", actors), ("runs_per_actor", runs_per_actor)):
        if not (type(count) is int and count > 0):
            raise ConfigError(f"{name} must be a whole number above zero, not {count!r}.")
    if not (type(wait_seconds) in (int, float) and wait_seconds > 0):
        raise ConfigError(f"wait_seconds must be a number above zero, not {wait_seconds!r}.")
    if fixed := sorted(options.keys() & {*FIXED_OPTIONS, "name", "get_if_exists", "max_pending_calls"}):
        raise ConfigError(f"actor_options can't set {fixed[0]}: the pool does, so that no run is repeated.")

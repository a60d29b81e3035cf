"""Sessions of one run: a single one, or many at once with a bounded number in flight."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from coderuntime import ConfigError, Result, RunError
from coderuntime.api.awaiting import OnEvent
from coderuntime.api.options import new_id
from coderuntime.cluster import jobs
from coderuntime.cluster.actor import ActorLost
from coderuntime.cluster.exchange import CRASHED, ActorCall, never_placed
from coderuntime.cluster.fleet import Fleet, Unavailable
from coderuntime.cluster.pickling import request

Snippet = str | Mapping[str, Any]
Outcome = Result | Exception
_SESSION_OPTIONS = ("labels", "context", "capabilities", "policy", "limits", "approver", "timezone", "id")


def session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """With an id chosen here, so that the result of a run that crashed can name its log."""
    if unknown := [name for name in given if name not in _SESSION_OPTIONS]:
        raise ConfigError(f"A session on Ray takes {', '.join(_SESSION_OPTIONS)}, not {unknown[0]!r}.")
    options = {**given, "id": given.get("id") or new_id()}
    if isinstance(options.get("capabilities"), Iterable):  # It may be needed again, to resume.
        options["capabilities"] = list(options["capabilities"])
    return options


class SingleRun:
    def __init__(self, fleet: Fleet, code: str, inputs: object, options: Mapping[str, Any]) -> None:
        options = session_options(options)
        self._fleet, self._id = fleet, options["id"]
        self._request = request(jobs.run_once, code, inputs, options)
        self.exchange: ActorCall | None = None

    def perform(self, hear: OnEvent | None, cancelled: threading.Event) -> Result:
        try:
            while not cancelled.is_set():
                if self.try_to_start(hear, cancelled):
                    return self.finish()
        except Unavailable as error:
            return self.failed(never_placed(error))
        return self.failed(jobs.NEVER_STARTED)

    def try_to_start(self, hear: OnEvent | None = None, cancelled: threading.Event | None = None) -> bool:
        if (place := self._fleet.take(for_run=True)) is None:
            return False
        self.place = place
        try:
            self.exchange = ActorCall(self._fleet, place, self._request, hear, cancelled)
        except BaseException:
            self._fleet.release(place)
            raise
        return True

    def finish(self) -> Result:
        assert self.exchange is not None
        try:
            return self.exchange.finish()  # type: ignore[no-any-return]
        except ActorLost:
            return self.failed(CRASHED, state_lost=True)
        finally:
            self._fleet.release(self.place)

    def failed(self, error: RunError, *, state_lost: bool = False) -> Result:
        return jobs.failed(error, self._id, self._fleet.greeting.limits, state_lost=state_lost)


class Batch:
    """Takes a snippet only when the one before it has a place, and reports each on the caller's thread."""

    def __init__(
        self, fleet: Fleet, report: Callable[[int, Outcome], None], cancelled: threading.Event
    ) -> None:
        self._fleet, self._report, self._cancelled = fleet, report, cancelled
        self._flying: dict[int, SingleRun] = {}
        self._answered: queue.SimpleQueue[int] = queue.SimpleQueue()

    def perform(self, snippets: Iterable[Snippet], shared: Mapping[str, Any]) -> None:
        try:
            for index, snippet in enumerate(snippets):
                if self._cancelled.is_set():
                    return
                try:
                    run = self._prepare(index, snippet, shared)
                except ConfigError as error:
                    self._report(index, error)
                else:
                    self._start(index, run)
            while self._flying and not self._cancelled.is_set():
                self._collect()
        finally:
            self._stop()

    def _prepare(self, index: int, snippet: Snippet, shared: Mapping[str, Any]) -> SingleRun:
        own: dict[str, Any] = dict(snippet) if isinstance(snippet, Mapping) else {"code": snippet}
        if not isinstance(own.get("code"), str):
            raise ConfigError(f'Snippet {index} must be text, or a dict with text under "code".')
        options = {**shared, **own}
        for name in ("inputs", "labels"):
            if isinstance(shared.get(name), Mapping) and isinstance(own.get(name), Mapping):
                options[name] = {**shared[name], **own[name]}
        return SingleRun(self._fleet, options.pop("code"), options.pop("inputs", None), options)

    def _start(self, index: int, run: SingleRun) -> None:
        while not self._cancelled.is_set():
            while not self._answered.empty():
                self._collect()
            if self._flying and self._fleet.full:
                self._collect()
                continue
            try:
                if not run.try_to_start():
                    continue
            except Unavailable as error:
                return self._report(index, run.failed(never_placed(error)))
            assert run.exchange is not None
            self._flying[index] = run
            return run.exchange.when_answered(lambda: self._answered.put(index))

    def _collect(self) -> None:
        try:
            index = self._answered.get(timeout=0.05)
        except queue.Empty:  # Once Ray is shut down, no answer comes at all.
            index = next((index for index, run in self._flying.items() if run.place.gone), -1)
        if index not in self._flying:
            return
        outcome: Outcome
        try:
            outcome = self._flying.pop(index).finish()
        except Exception as error:
            outcome = error
        self._report(index, outcome)

    def _stop(self) -> None:
        for run in self._flying.values():
            assert run.exchange is not None
            run.exchange.cancel()
        while self._flying:
            with contextlib.suppress(Exception):
                self._flying.popitem()[1].finish()


@contextlib.contextmanager
def progress_bar(total: int | None, wanted: bool | None) -> Iterator[Callable[[Outcome], None]]:
    """On standard error. Unless told, it shows only at a terminal."""
    from rich import progress
    from rich.console import Console

    console, failures = Console(stderr=True), 0
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}")
    times = (progress.TimeElapsedColumn(), progress.TimeRemainingColumn())
    hidden = not (console.is_terminal if wanted is None else wanted)
    bar = progress.Progress(*columns, *times, console=console, disable=hidden, redirect_stdout=False)
    task = bar.add_task("0 failed", total=total)

    def advance(outcome: Outcome) -> None:
        nonlocal failures
        failures += not isinstance(outcome, Result) or outcome.status == "error"
        bar.update(task, advance=1, description=f"{failures} failed")

    with contextlib.nullcontext() if hidden else bar:
        yield advance

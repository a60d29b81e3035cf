"""What sessions and runtimes have in common here and on a cluster: runs, async forms and `with`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from coderuntime.api.awaiting import OnEvent, clean_up, listener, offload, running_loop
from coderuntime.api.changes import Changes
from coderuntime.core.cancel import failure
from coderuntime.core.gate.run import Run
from coderuntime.core.limits import Limits
from coderuntime.core.results import Approval, ApprovalRequest, Result
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_CANCELLED = failure("cancelled", "the run was cancelled.")


class _Closable(ABC):
    _threads: Threads

    @abstractmethod
    def close(self) -> None: ...

    async def aclose(self) -> None:
        await clean_up(self._threads, self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class SessionForms(_Closable):
    """Every way to start or stop a run. A subclass says how one is performed."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._runs: dict[Run, bool] = {}
        """The one under way and those that wait their turn, and whether each was given a context."""
        self._paused_with: Any = None
        """The context of a run that has paused, which it keeps when it proceeds."""

    @property
    @abstractmethod
    def id(self) -> str: ...
    @property
    @abstractmethod
    def open_run(self) -> bool: ...
    @abstractmethod
    def reset(self) -> None: ...
    @abstractmethod
    def changes(self) -> Changes: ...
    @abstractmethod
    def commit(self) -> Changes: ...
    @abstractmethod
    def discard(self) -> None: ...

    def run(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        context: Any = None,
    ) -> Result:
        """Run a snippet. Nothing that the snippet does makes this raise. `context` is for this run alone."""
        return self._perform(self._new_run(on_event, context, None), self._run, code, inputs or {})

    def call(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        on_event: OnEvent | None = None,
        context: Any = None,
    ) -> Result:
        """Make one JSON tool call, through the same gate. `name` is `fs.read`, or its name in `tools`."""
        return self._perform(self._new_run(on_event, context, None), self._call, name, args or {})

    def proceed(self, *, on_event: OnEvent | None = None, context: Any = None) -> Result:
        """Finish the run that paused or crashed. If there is none, give the last result again."""
        return self._perform(self._new_run(on_event, context, None), self._proceed)

    def abandon(self) -> Result:
        """End the run that paused or crashed as cancelled, without letting it make another call."""
        run = self._new_run(None, None, None)
        run.token.cancel(_CANCELLED)
        return self._perform(run, self._proceed)

    def cancel(self) -> None:
        """Stop the run under way, and those that wait their turn. Returns at once."""
        for run in list(self._runs):
            run.token.cancel(_CANCELLED)

    async def arun(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        context: Any = None,
    ) -> Result:
        return await self._aperform(on_event, context, self._run, code, inputs or {})

    async def acall(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        on_event: OnEvent | None = None,
        context: Any = None,
    ) -> Result:
        return await self._aperform(on_event, context, self._call, name, args or {})

    async def aproceed(self, *, on_event: OnEvent | None = None, context: Any = None) -> Result:
        return await self._aperform(on_event, context, self._proceed)

    async def aabandon(self) -> Result:
        return await offload(self._threads, self.abandon)

    async def areset(self) -> None:
        await offload(self._threads, self.reset)

    async def achanges(self) -> Changes:
        return await offload(self._threads, self.changes)

    async def acommit(self) -> Changes:
        return await offload(self._threads, self.commit)

    async def adiscard(self) -> None:
        await offload(self._threads, self.discard)

    def _upload(self, path: str, blocks: Iterable[bytes], sha256: str, on_event: OnEvent) -> Result:
        """Make a new file, by one call of `fs.write`. If a run is open, it is this call, which goes on."""
        self._take_block(None)
        for block in blocks:
            self._take_block(block)
        return self._perform(self._new_run(on_event, None, None), self._write_taken, path, sha256)

    @abstractmethod
    def _take_block(self, block: bytes | None) -> None:
        """Add to the file that `_write_taken` will write. None starts an empty one."""

    @abstractmethod
    def _perform(self, run: Run, job: Callable[..., Result], *args: Any) -> Result:
        """Take the session's turn for `job(run, *args)`, which is one of the four below. Then `_drop` it."""

    @abstractmethod
    def _run(self, run: Run, code: str, inputs: Mapping[str, Any]) -> Result: ...
    @abstractmethod
    def _call(self, run: Run, name: str, args: Mapping[str, Any]) -> Result: ...
    @abstractmethod
    def _proceed(self, run: Run) -> Result: ...
    @abstractmethod
    def _write_taken(self, run: Run, path: str, sha256: str) -> Result: ...

    def _inherited(self) -> tuple[Any, Run | None]:
        """A run's default context, and the run that it is a child of."""
        return None, None

    def _new_run(self, on_event: OnEvent | None, context: Any, loop: "AbstractEventLoop | None") -> Run:
        default, parent = self._inherited()
        hear, loop = listener(on_event, self._threads, loop), loop or (parent.loop if parent else None)
        run = Run(default if context is None else context, hear, loop, parent)
        self._runs[run] = context is not None
        return run

    def _take_up_context(self, run: Run) -> None:
        """Give a run that proceeds the context that it paused with, unless it was given another."""
        if self._paused_with is not None and not self._runs.get(run):
            run.context = self._paused_with

    async def _aperform(
        self, on_event: OnEvent | None, context: Any, job: Callable[..., Result], *args: Any
    ) -> Result:
        run = self._new_run(on_event, context, running_loop())
        try:
            stop = partial(run.token.cancel, _CANCELLED)
            return await offload(self._threads, partial(self._perform, run, job, *args), stop)
        finally:  # If no thread could start, `_perform` has not done this.
            self._drop(run)

    def _drop(self, run: Run) -> None:
        self._runs.pop(run, None)
        run.token.detach()


S = TypeVar("S", bound=SessionForms)


class RuntimeForms(_Closable, Generic[S]):
    @property
    @abstractmethod
    def audit(self) -> Path: ...
    @property
    @abstractmethod
    def limits(self) -> Limits: ...
    @abstractmethod
    def _rule_labels(self) -> frozenset[str]:
        """The labels that its policy uses."""

    @abstractmethod
    def pending(self) -> list[ApprovalRequest]: ...
    @abstractmethod
    def decide(self, session_id: str, request_id: str, approval: Approval | bool) -> None: ...
    @abstractmethod
    def resume(self, session_id: str) -> S: ...
    @abstractmethod
    def close(self, grace: float = 0) -> None: ...

    async def apending(self) -> list[ApprovalRequest]:
        return await offload(self._threads, self.pending)

    async def adecide(self, session_id: str, request_id: str, approval: Approval | bool) -> None:
        await offload(self._threads, partial(self.decide, session_id, request_id, approval))

    async def aresume(self, session_id: str, **options: Any) -> S:
        resume = partial(self.resume, session_id, **options)
        return await offload(self._threads, resume, undo=lambda session: session.close())

    async def aclose(self, grace: float = 0) -> None:
        await clean_up(self._threads, partial(self.close, grace))

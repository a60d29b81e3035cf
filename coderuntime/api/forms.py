"""The async forms of blocking methods, and `with`, for sessions and runtimes here and on a cluster."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Generic, Self, TypeVar

from coderuntime.api.awaiting import clean_up, offload
from coderuntime.core.results import Approval, ApprovalRequest, Changes, Result
from coderuntime.core.threads import Threads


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
    @abstractmethod
    def abandon(self) -> Result: ...
    @abstractmethod
    def reset(self) -> None: ...
    @abstractmethod
    def changes(self) -> Changes: ...
    @abstractmethod
    def commit(self) -> Changes: ...
    @abstractmethod
    def discard(self) -> None: ...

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


S = TypeVar("S", bound=SessionForms)


class RuntimeForms(_Closable, Generic[S]):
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

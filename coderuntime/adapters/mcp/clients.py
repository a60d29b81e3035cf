"""A session for each client, and the run that may be waiting in it for that client's answer."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from coderuntime import (
    Approval,
    ApprovalRequest,
    AuditError,
    ReplayError,
    Result,
    Runtime,
    Session,
    SessionError,
)
from coderuntime.adapters._texts import UNRESUMABLE

_log = logging.getLogger("coderuntime")
_REMEMBERED = 10_000

Waiting = tuple[ApprovalRequest, "asyncio.Future[Approval]"]


@dataclass(eq=False)
class Run:
    """A snippet that has started. It pauses where it stands until its questions are answered.

    It is never run again, so no effect can repeat, and it needs no log that could be replayed.
    """

    code: str
    session: Session
    task: "asyncio.Task[Result]" = field(init=False)
    _waiting: dict[str, Waiting] = field(default_factory=dict)
    _asked: asyncio.Event = field(default_factory=asyncio.Event)
    ticket: str | None = None
    """The `request_state` that proceeds, once. It is a random name for state that stays here."""
    shown: list[str] = field(default_factory=list)
    """The requests that have gone out with a ticket, the latest last."""

    def __post_init__(self) -> None:
        self.task = asyncio.create_task(self.session.arun(self.code))

    async def ask(self, request: ApprovalRequest) -> Approval:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Approval] = loop.create_future()
        self._waiting[request.id] = request, answer
        self._asked.set()
        left = (request.expires_at - datetime.now(UTC)).total_seconds()
        timer = loop.call_later(left - min(left / 2, 1), self._expire)
        try:
            return await answer
        finally:
            timer.cancel()
            del self._waiting[request.id]

    def _expire(self) -> None:
        """Left to expire, the request would be denied and the snippet go on, with no client to see it."""
        if self.ticket:
            self.ticket = None
            self.session.cancel()

    def answer(self, request_id: str, approval: Approval) -> None:
        if request_id in self._waiting and not (answer := self._waiting[request_id][1]).done():
            answer.set_result(approval)

    async def question(self) -> Waiting | None:
        """Wait for the next request, or for the run to end."""
        while not self.task.done():
            for request, answer in self._waiting.values():
                if not answer.done():
                    return request, answer
            self._asked.clear()
            asked = asyncio.create_task(self._asked.wait())
            try:
                await asyncio.wait([self.task, asked], return_when=asyncio.FIRST_COMPLETED)
            finally:
                asked.cancel()
        return None

    async def stop(self) -> None:
        self.ticket = None
        while not self.task.done():  # Again and again, since the run may not have reached its session yet.
            self.session.cancel()
            await asyncio.wait([self.task], timeout=0.02)


@dataclass(eq=False)
class Client:
    """`notes` go to the model with its next result. `anonymous`: the latest call did not say who made it."""

    key: str
    earlier: str | None = None
    """The id of its session that was closed while idle."""
    session: Session | None = None
    run: Run | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    anonymous: bool = False
    calls: int = 0
    used: float = field(default_factory=time.monotonic)
    notes: list[str] = field(default_factory=list)

    @property
    def idle(self) -> bool:
        return not self.calls and (self.run is None or self.run.task.done())

    async def approve(self, request: ApprovalRequest) -> Approval:
        assert self.run
        return await self.run.ask(request)


class Clients:
    """At most `limit` sessions. The one idle for longest makes room for a new client."""

    def __init__(self, runtime: Runtime, limit: int, labels: Mapping[str, str]) -> None:
        self._runtime, self._limit, self._labels = runtime, limit, labels
        self._clients: dict[str, Client] = {}
        self._dropped: OrderedDict[str, str | None] = OrderedDict()
        self._chores: set[asyncio.Task[None]] = set()

    def knows(self, key: str) -> bool:
        return key in self._clients or key in self._dropped

    def get(self, key: str) -> Client:
        if key not in self._clients:
            if len(self._clients) >= self._limit:
                idle = [client for client in self._clients.values() if client.idle]
                if not idle:
                    raise SessionError(
                        f"All {self._limit} sessions of this server are busy. Try again shortly."
                    )
                self.drop(min(idle, key=lambda client: client.used).key)
            self._clients[key] = Client(key)
            if key in self._dropped:
                self._clients[key].earlier = self._dropped.pop(key)
                self._clients[key].notes.append(
                    "The session was closed while idle, so its variables are gone."
                )
        return self._clients[key]

    def holder(self, ticket: str) -> Client | None:
        for client in self._clients.values():
            if (
                client.run
                and client.run.ticket
                and secrets.compare_digest(client.run.ticket.encode(), ticket.encode())
            ):
                return client
        return None

    async def start(self, client: Client, code: str, name: str) -> Run:
        """Call this holding the client's turn."""
        if client.run:
            if client.run.ticket:
                client.notes.append("The previous snippet was cancelled while it waited for approval.")
            await client.run.stop()
        if self._chores and client.session is None:
            await asyncio.wait(self._chores)  # The runtime may have a bound of its own.
        if self._clients.get(client.key) is not client:
            raise SessionError("The session has ended.")
        if client.session is None:
            client.session = self._open(client, name)
        client.run = Run(code, client.session)
        return client.run

    def _open(self, client: Client, name: str) -> Session:
        if client.earlier is None:
            return self._runtime.session(labels={**self._labels, "mcp_client": name}, approver=client.approve)
        try:  # A new session would forget `max_calls` and `after`.
            return self._runtime.resume(client.earlier, approver=client.approve, variables=False)
        except (AuditError, ReplayError, SessionError) as error:
            _log.error("The session %s can't be resumed, so a call was refused: %s", client.earlier, error)
            raise SessionError(f"Nothing ran: {UNRESUMABLE}") from error

    def abandon(self, run: Run) -> None:
        run.session.cancel()
        self._keep(asyncio.create_task(run.stop()))

    def drop(self, key: str) -> None:
        if client := self._clients.pop(key, None):
            self._dropped[key] = client.session.id if client.session else client.earlier
            if len(self._dropped) > _REMEMBERED:
                self._dropped.popitem(last=False)
            self._keep(asyncio.create_task(_close(client)))

    def drop_idle(self, seconds: float) -> None:
        for client in list(self._clients.values()):
            if client.idle and time.monotonic() - client.used > seconds:
                self.drop(client.key)

    async def close(self) -> None:
        for key in list(self._clients):
            self.drop(key)
        await asyncio.gather(*self._chores, return_exceptions=True)

    def _keep(self, chore: "asyncio.Task[None]") -> None:
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)


async def _close(client: Client) -> None:
    if client.run:
        await client.run.stop()
    if client.session:
        await client.session.aclose()

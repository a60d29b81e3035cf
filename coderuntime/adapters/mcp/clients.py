"""Each client's run, which may be waiting for that client's answer from one call to the next."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from coderuntime import Approval, ApprovalRequest, ConfigError, Event, Result, Runtime, SessionError
from coderuntime.api.awaiting import clean_up, finish
from coderuntime.api.conversations import Conversations
from coderuntime.api.session_request import NoRoom, Unresumable

_CLIENT_LABEL = "mcp_client"
Waiting = tuple[ApprovalRequest, "asyncio.Future[Approval]"]
_UNSENT_REPORTS = 64


@dataclass(eq=False)
class ClientRun:
    """A snippet that has started. It pauses where it stands until its questions are answered.

    It is never run again, so no effect can repeat, and it needs no log that could be replayed.
    """

    code: str
    task: "asyncio.Task[Result]" = field(init=False)
    _waiting: dict[str, Waiting] = field(default_factory=dict)
    _news: asyncio.Event = field(default_factory=asyncio.Event)
    ticket: str | None = None
    """The `request_state` that proceeds, once. It is a random name for state that stays here."""
    shown: list[str] = field(default_factory=list)
    """The requests that have gone out with a ticket, the latest last."""
    _reports: deque[Event] = field(default_factory=lambda: deque(maxlen=_UNSENT_REPORTS))

    def hear(self, event: Event) -> None:
        if event.kind == "progress":
            self._reports.append(event)
            self._news.set()

    async def ask(self, request: ApprovalRequest) -> Approval:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Approval] = loop.create_future()
        self._waiting[request.id] = request, answer
        self._news.set()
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
            self.cancel()

    def cancel(self) -> None:
        self.ticket = None
        self.task.cancel()

    def answer(self, request_id: str, approval: Approval) -> None:
        if request_id in self._waiting and not (answer := self._waiting[request_id][1]).done():
            answer.set_result(approval)

    async def question(self, report: Callable[[Event], Awaitable[None]]) -> Waiting | None:
        """Wait for the next request, or for the run to end, and `report` progress meanwhile."""
        while self._reports or not self.task.done():
            if self._reports:
                await report(self._reports.popleft())
                continue
            for request, answer in self._waiting.values():
                if not answer.done():
                    return request, answer
            self._news.clear()
            asked = asyncio.create_task(self._news.wait())
            try:
                await asyncio.wait([self.task, asked], return_when=asyncio.FIRST_COMPLETED)
            finally:
                asked.cancel()
        return None


@dataclass(eq=False)
class Client:
    """`notes` go to the model with its next result. `anonymous`: the latest call did not say who made it."""

    key: str
    run: ClientRun | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    anonymous: bool = False
    calls: int = 0
    notes: list[str] = field(default_factory=list)


class Clients:
    """Those with a call or a run under way. Between calls a client is only a conversation."""

    def __init__(self, runtime: Runtime, most: int, idle_seconds: float, labels: Mapping[str, str]) -> None:
        if _CLIENT_LABEL in runtime._rule_labels():
            raise ConfigError(
                f"The policy uses the label {_CLIENT_LABEL}, which each client chooses for itself. "
                "Give this server a label of your own, and write the rule on that."
            )
        self._runtime, self._most, self._labels = runtime, most, labels
        self._conversations = Conversations(most=most, idle_seconds=idle_seconds)
        self._active: dict[str, Client] = {}

    def knows(self, key: str) -> bool:
        return key in self._conversations

    @contextlib.asynccontextmanager
    async def calling(self, key: str) -> AsyncIterator[Client]:
        """A client's calls take turns."""
        client = self._active.setdefault(key, Client(key))
        client.calls += 1
        try:
            async with client.turn:
                yield client
        finally:
            client.calls -= 1
            self._forget_if_idle(client)

    def holder(self, ticket: str) -> Client | None:
        for client in self._active.values():
            held = client.run and client.run.ticket
            if held and secrets.compare_digest(held.encode(), ticket.encode()):
                return client
        return None

    async def start(self, client: Client, code: str, name: str) -> ClientRun:
        """Call this holding the client's turn."""
        if client.run:
            if client.run.ticket:
                client.notes.append("The previous snippet was cancelled while it waited for approval.")
            client.run.cancel()
            await asyncio.wait([client.run.task])
        run = client.run = ClientRun(code)
        run.task = asyncio.create_task(self._perform(client.key, run, name))
        run.task.add_done_callback(lambda _: self._forget_if_idle(client))
        return run

    async def drop(self, key: str) -> None:
        if (client := self._active.get(key)) and client.run:
            client.run.cancel()
            await finish(client.run.task)
        await clean_up(None, lambda: self._conversations.end(key, forget=False))

    async def close(self) -> None:
        await asyncio.gather(*map(self.drop, self._active))
        await clean_up(None, self._conversations.close)

    async def _perform(self, key: str, run: ClientRun, name: str) -> Result:
        labels = {**self._labels, _CLIENT_LABEL: name}
        block = self._conversations.block(
            self._runtime, key, variables=False, labels=labels, approver=run.ask
        )
        try:
            async with block as session:
                return await session.arun(run.code, on_event=run.hear)
        except NoRoom:
            raise SessionError(
                f"All {self._most} sessions of this server are busy. Try again shortly."
            ) from None
        except Unresumable as error:
            raise SessionError(f"Nothing ran: {error}") from error

    def _forget_if_idle(self, client: Client) -> None:
        idle = not client.calls and (client.run is None or client.run.task.done())
        if idle and self._active.get(client.key) is client:
            del self._active[client.key]

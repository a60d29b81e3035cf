"""The bridge for frameworks that store their own conversations, so that any process may take a step.

A step may pause for an approval, and may be delivered more than once. The log says how far it has got.
"""

import json
import os
import sys
import weakref
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from coderuntime import (
    Approval,
    AuditError,
    Capability,
    ConfigError,
    Limits,
    ReplayError,
    Result,
    Session,
    SessionBusy,
    SessionError,
)
from coderuntime.adapters._bridge import Bridge
from coderuntime.adapters._calling import Calling
from coderuntime.adapters._keys import Keys
from coderuntime.adapters._steps import Step, StepLog, StepResult, logged_result, waiting
from coderuntime.adapters._texts import ending, losses
from coderuntime.api.conversations import Block
from coderuntime.api.session_request import NoRoom, Unresumable
from coderuntime.api.stored import decide_waiting
from coderuntime.core import logs
from coderuntime.core.errors import NoSuchSession, StoreUnavailable
from coderuntime.core.journal.folder import default_audit_dir
from coderuntime.stores.url import is_url

_POLL_SECONDS = 0.02
_CONCESSIONS: list[dict[str, Any]] = [{"accept_changes": True}, {"variables": False}]
_NO_TOOLS = Capability("tools")
_CANNOT_PAUSE = Approval(False, None, "this run can't pause, since nothing stores its state", "runtime")
_CANCELLED = "[An earlier snippet had not finished, and was cancelled to make way for this one.\n{}]\n"
_UNUSABLE = "this conversation's log can't be used. Tell the user: the application's own log has the cause."
_STRAY = (
    "These answers are for a snippet that this conversation's log does not have, so nothing was run. Resume "
    "with the audit store, conversation, user, labels and agent's name that it paused with. An agent without "
    "a name is known by its tools and policy, so name an agent that must outlast a change to those. "
    "Two programs share conversations only if you give both the same audit=, other than the default."
)


class LastingBridge(Bridge):
    """Unless it is `lasting`, its conversations are its own: a script's thread "1" is new at each start."""

    def __init__(
        self,
        adapter: str,
        capabilities: Iterable[Capability] = (),
        *,
        lasting: bool | None = None,
        **options: Any,
    ) -> None:
        approver, audit = (
            getattr(options.get("runtime"), name, options.get(name)) for name in ("approver", "audit")
        )
        if approver == "pause" and lasting not in (None, True):
            raise ConfigError("A conversation that can pause must be lasting. Leave out lasting=False.")
        self.lasting = (approver == "pause" or is_url(audit)) if lasting is None else lasting
        super().__init__(adapter, capabilities, **options)
        # All of a user's programs have the default folder, and many an agent is named "agent".
        is_common = self.lasting and self.runtime.audit == default_audit_dir()
        self._program = [os.getcwd(), os.path.realpath(sys.argv[0])] if is_common else []
        self._keys = Keys()
        self._logs: weakref.WeakKeyDictionary[Session, StepLog] = weakref.WeakKeyDictionary()

    @property
    def pauses(self) -> bool:
        return self.runtime.approver == "pause"

    def run(self, step: Step) -> StepResult:
        return StepResult.of(super().run(step))

    async def arun(self, step: Step) -> StepResult:
        return StepResult.of(await super().arun(step))

    def _block(self, key: Hashable, step: Step, terms: dict[str, Any]) -> Block:
        runtime = self.runtime
        if self.pauses:
            terms["approver"] = (lambda _: _CANNOT_PAUSE) if step.turn is None else "pause"
        if not step.tools and all(each.name != "tools" for each in runtime.capabilities):
            terms["capabilities"] = [_NO_TOOLS]  # A conversation that once had tools must be given some.
        if self.lasting:  # The runtime's conversation, but kept warm within this adapter's own bounds.
            block = runtime.conversation(self._key(key, step, terms), **terms)
            key, terms = block.key, block.request.terms
        if step.owner is not None:  # A lasting one may by then be serving a run that has resumed the owner.
            let_go = self.conversations.set_aside if self.lasting else self.conversations.end
            self.conversations.after_collection(step.owner, partial(let_go, key))
        return super()._block(key, step, terms)

    def _key(self, key: Hashable, step: Step, terms: dict[str, Any]) -> str:
        """It holds all that tells two agents apart, and all that a session can't change once it is open."""
        runtime, policy, limits = self.runtime, terms.get("policy"), terms.get("limits")
        nameless = [sorted(each.name for each in runtime.capabilities), runtime.policy.to_data()]
        # Only those that were set, so that a limit which a later release adds changes no key.
        lowered = limits and dict(asdict(limits).items() - asdict(Limits()).items())
        fixed = [terms["labels"], policy and policy.to_data(), lowered, terms["timezone"]]
        agent = step.agent or [sorted(step.traits), nameless]
        return json.dumps(
            [self._keys.as_json(key), agent, fixed, *self._program], sort_keys=True, default=str
        )

    async def _open(self, calling: Calling, stack: AsyncExitStack, block: Block, step: Step) -> Session:
        try:
            if step.answers:
                await self._decide(calling, str(block.key), step.answers)
            # A model in mid-conversation can't mend a changed tool. An application that resumes can.
            for concession in () if step.approves else _CONCESSIONS:
                try:
                    return await calling.enter(stack, block)
                except ReplayError as error:
                    logs.logger().warning(f"a conversation goes on with {concession}: {error}")
                    block.request = replace(block.request, **concession)
            return await calling.enter(stack, block)
        except (AuditError, ReplayError) as error:
            if step.approves or isinstance(error, StoreUnavailable):  # The application can try again.
                raise
            # The cause names the host's files, so it is for the operator and not for a model.
            logs.logger().error(f"the session {block.key} can't be resumed, so a step was refused: {error}")
            raise Unresumable(_UNUSABLE) from error
        except NoRoom as error:
            if step.approves:
                raise SessionBusy(f"Nothing ran: {error}") from None
            raise

    async def _decide(self, calling: Calling, session_id: str, answers: Mapping[str, Approval]) -> None:
        """An answer to a request that is not waiting, such as one delivered before, changes nothing."""
        with suppress(NoSuchSession):
            while True:
                try:
                    return await calling.function(decide_waiting, self.runtime, session_id, answers)
                except SessionBusy:
                    await calling.sleep(_POLL_SECONDS)

    async def _take(self, calling: Calling, session: Session, step: Step) -> Result:
        if (log := self._logs.get(session)) is None:
            log = self._logs[session] = await calling.function(StepLog, session)
        if log.is_stray(step):
            if step.approves:
                raise SessionError(_STRAY)
            raise Unresumable("the snippet was refused, and this conversation's log no longer has it.")
        if session.open_run and not (log.run(step) or log.is_in_turn(session.runs, step)):
            await calling.function(log.take_over, session, step)
        own, last, notice = log.run(step), session.runs, ""
        if own and not (own == last and session.open_run):
            return log.delivered(step, await calling.function(logged_result, session, own))
        if session.open_run and log.is_in_turn(last, step):
            result = await self._proceed(calling, session)
            if result.status == "paused" and not step.may_ask:
                result = await self._abandon(calling, session)
            if own or result.status == "paused":
                return log.delivered(step, result, queued=not own)
        elif session.open_run:  # The conversation has moved on without it.
            notice = _CANCELLED.format((await self._abandon(calling, session)).observation)
        result = await super()._take(calling, session, replace(step, notice=notice))
        return StepResult.of(result, observation=notice + result.observation, asked=log.asked(step))

    async def _proceed(self, calling: Calling, session: Session) -> Result:
        if pending := await calling.function(waiting, session):
            return Result("paused", pending=pending, session_id=session.id)
        return await calling.method(session, "proceed")  # type: ignore[no-any-return]

    async def _abandon(self, calling: Calling, session: Session) -> Result:
        """The log's account of the run has the calls that it made before it paused."""
        result = await calling.method(session, "abandon")
        result.calls = (await calling.function(logged_result, session, session.runs)).calls
        result.observation = ending(result, self.limits.observation_chars)
        return result  # type: ignore[no-any-return]

    async def _run_prelude(self, calling: Calling, session: Session, step: Step) -> Result:
        await calling.function(self._logs[session].mark, session, None)
        return await super()._run_prelude(calling, session, step)

    async def _run_code(self, calling: Calling, session: Session, step: Step, ready: Result) -> Result:
        log, before = self._logs[session], session.runs
        # If it pauses, its result comes from another process, which has only the log to go by.
        if lost := losses(ready, self.limits.observation_chars):
            step = replace(step, notice=f"{step.notice}{lost}\n")
        await calling.function(log.mark, session, step)
        try:
            return await super()._run_code(calling, session, step, ready)
        finally:
            if session.runs > before:
                log.began(session.runs, step)

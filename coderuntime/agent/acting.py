"""Doing what a model asked for, in a session. All three modes meet the gate here."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from coderuntime import Capability, Event, Result, Session
from coderuntime.agent import markup
from coderuntime.agent.model import Reply
from coderuntime.agent.modes import Act, Mode
from coderuntime.api.awaiting import offload
from coderuntime.authoring.action import Action
from coderuntime.authoring.dialects import tool_names
from coderuntime.core.session.literals import sensitive_values


class Performer:
    """A session, as the loop uses it.

    With `blocking` it uses the blocking methods, so that async handlers stay on the runtime's event loop,
    where their connections live. The loop that `Agent.run` makes lasts only for one task.
    """

    def __init__(self, session: Session, capabilities: Iterable[Capability], *, blocking: bool) -> None:
        self.session = session
        self._capabilities = capabilities
        self._blocking = blocking

    @functools.cached_property
    def _tools(self) -> dict[str, Action]:
        """Actions that are not on offer have names too, so that a call is denied, not merely unknown."""
        offered = dict(self.session.actions())
        every = {a.name: a for each in self._capabilities for a in each.actions.values()} | offered
        names = {name: name for name in every} | tool_names(every) | tool_names(offered)
        return {tool: every[name] for tool, name in names.items()}

    def conceal(self, secret: str) -> None:
        """A model's credential. No snippet is given it, so the session can go on taking checkpoints."""
        if isinstance(self.session, Session):
            self.session._state.log.scrubber.add(secret, seen=False)
        else:
            self.session.conceal(secret)

    def conceal_arguments(self, reply: Reply, mode: Mode) -> None:
        """A reply is logged before its calls reach the gate, which would conceal these too late."""
        guarded = [action for action in self.session.actions().values() if action.sensitive_args]
        with contextlib.suppress(markup.CutOff):
            for act in mode.acts(reply, calls_tools=False) if guarded else ():
                if act.code is not None and len(act.code) <= self.session.limits.code_bytes:
                    self.session.conceal(*sensitive_values(act.code, {}, guarded))
                elif act.tool in self._tools:
                    secret = self._tools[act.tool].sensitive_args
                    self.session.conceal(*(value for name, value in act.args.items() if name in secret))

    async def do(self, act: Act, begun: bool, on_event: Callable[[Event], None]) -> Result:
        """Start an action, or with `begun` finish the one in the log, or only recall its result."""
        session, blocking = self.session, self._blocking
        if begun:
            method = functools.partial(session.proceed if blocking else session.aproceed)
        elif act.code is not None:
            method = functools.partial(session.run if blocking else session.arun, act.code)
        else:
            name = self._tools[act.tool].name if act.tool in self._tools else act.tool
            method = functools.partial(session.call if blocking else session.acall, name, dict(act.args))
        step: Callable[[], Any] = functools.partial(method, on_event=on_event)
        result: Result = await (offload(None, step, session.cancel) if blocking else step())
        return result

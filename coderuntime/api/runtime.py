"""`Runtime`: capabilities, a policy and a pool of workers, serving many sessions."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from coderuntime import __version__
from coderuntime.api.awaiting import OnEvent, offload, running_loop
from coderuntime.api.conversations import Block, Conversations, id_for_key, make_room
from coderuntime.api.forms import RuntimeForms
from coderuntime.api.lifecycle import Lifecycle
from coderuntime.api.options import (
    SAME,
    as_approver,
    as_capabilities,
    as_hooks,
    as_labels,
    as_timezone,
    expect,
    new_id,
    several,
    terms,
)
from coderuntime.api.pending import pending
from coderuntime.api.session import Session
from coderuntime.api.session_request import NoRoom
from coderuntime.authoring import Capability, advice
from coderuntime.authoring.context import Context
from coderuntime.authoring.dead_guards import warnings_at_start
from coderuntime.authoring.describe import describe
from coderuntime.authoring.dialects import tool_list
from coderuntime.authoring.known_labels import given_labels
from coderuntime.authoring.skills import SkillFolder
from coderuntime.core import forks, logs
from coderuntime.core.binding.action import Provider
from coderuntime.core.binding.context import Protected
from coderuntime.core.errors import ConfigError, SessionError
from coderuntime.core.gate.context import CallContext
from coderuntime.core.gate.hooks import Before, Hook
from coderuntime.core.gate.menu import Menu
from coderuntime.core.gate.state import Approver, Shared
from coderuntime.core.isolation.pool import Pool
from coderuntime.core.isolation.sandbox import layers_for
from coderuntime.core.journal.chain import read_key
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.folder import default_audit_dir
from coderuntime.core.limits import Limits
from coderuntime.core.policy import Policy
from coderuntime.core.results import Approval, ApprovalRequest, Result
from coderuntime.core.session import approvals
from coderuntime.core.session.opening import open_session
from coderuntime.core.session.protected import StrPath, protected_paths
from coderuntime.core.threads import Threads
from coderuntime.folders import login_folder
from coderuntime.stores.opening import open_store, private_paths
from coderuntime.worker.menu import no_such_action

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Runtime(RuntimeForms[Session]):
    """With no policy it denies everything. docs/embedding.md describes each argument."""

    def __init__(
        self,
        capabilities: Iterable[Capability] = (),
        *,
        policy: Policy | None = None,
        audit: StrPath | None = None,
        audit_key: bytes | StrPath | Sequence[bytes | StrPath] | None = None,
        audit_values: Literal["full", "digests", "encrypted"] = "full",
        audit_secret: bytes | StrPath | None = None,
        limits: Limits | None = None,
        approver: Approver | Literal["pause"] | None = None,
        approval_seconds: float | None = None,
        hooks: Iterable[Hook | Before] = (),
        imports: Iterable[str] = (),
        skills: StrPath | None = None,
        timezone: str | None = None,
        isolation: Literal["kernel", "process"] = "kernel",
        max_sessions: int | None = None,
        protect: Iterable[StrPath] = (),
        hide: Iterable[StrPath] = (),
        _layers: tuple[str, ...] | None = None,  # These two are for tests of one layer at a time.
        _language: bool = True,
    ) -> None:
        policy, limits = expect(policy, Policy) or Policy(), expect(limits, Limits) or Limits()
        if audit_values not in ("full", "digests", "encrypted"):
            raise ConfigError(f'audit_values must be "full", "digests" or "encrypted", not {audit_values!r}.')
        if (audit_values == "encrypted") != (audit_secret is not None):
            raise ConfigError(
                'Give both audit_values="encrypted" and audit_secret= (or --secret-file), or neither.'
            )
        for name, number in (("max_sessions", max_sessions), ("approval_seconds", approval_seconds)):
            if number is not None and not (type(number) in (int, float) and 0 < number < 1e10):
                raise ConfigError(f"{name} must be a number above zero, not {number!r}.")
        self._timezone = as_timezone(timezone)
        self._store = open_store(default_audit_dir() if audit is None else audit, Secret.read(audit_secret))
        keys = audit_key if isinstance(audit_key, (list, tuple)) else [audit_key]
        if any(isinstance(key, str) and os.path.isfile(key) for key in keys):
            warnings.warn(
                "audit_key is a str, so it is the key itself, but it also names a file. "
                "To use that file's content as the key, pass a pathlib.Path.",
                stacklevel=2,
            )
        hidden = [*private_paths(self._store), login_folder(), *several(hide)]
        protected = protected_paths(hidden, several(protect), audit_key, audit_secret)
        if isinstance(self._store.where, str):
            protected = replace(protected, audit_url=self._store.where)
        modules, self._threads = tuple(several(imports)), Threads()
        self._skills = None if skills is None else SkillFolder(skills, modules)
        offered = [*as_capabilities(capabilities), *([self._skills.current] if self._skills else [])]
        menu, layers = Menu(offered, policy, protected), layers_for(isolation)
        for problem in warnings_at_start(policy, {name: each for name, (each, _) in menu.entries.items()}):
            warnings.warn(problem, stacklevel=2)
        self._store.make()
        self._shared = Shared(
            store=self._store,
            key=read_key(audit_key),
            digests_only=audit_values == "digests",
            policy=policy,
            limits=limits,
            menu=menu,
            hooks=as_hooks(several(hooks)),
            approver=as_approver(approver),
            approval_seconds=approval_seconds,
            imports=modules,
            threads=self._threads,
            explained=advice.explained,
            no_such_action=no_such_action,
            versions={"coderuntime": __version__, "python": sys.version.split()[0]},
            isolation=isolation,
            # Last, as it must be closed.
            pool=Pool(modules, layers if _layers is None else _layers, _language),
        )
        self._lifecycle = Lifecycle(self._threads, menu.protected)
        self._max_sessions, self._closed = max_sessions, False
        self._held: list[Provider] | None = None
        self._loop: AbstractEventLoop | None = None
        self._sessions = _Sessions()
        self._conversations = Conversations(most_idle=200, idle_seconds=900, shared=True)

    @property
    def audit(self) -> Path:
        """The folder of the logs. For a database it is the URL, whose text leaves the password out."""
        return cast(Path, self._store.where)

    @property
    def policy(self) -> Policy:
        return self._shared.policy

    @property
    def limits(self) -> Limits:
        return self._shared.limits

    @property
    def capabilities(self) -> tuple[Capability, ...]:
        return cast("tuple[Capability, ...]", tuple(self._shared.menu.capabilities.values()))

    @property
    def approver(self) -> Approver | str | None:
        return self._shared.approver

    @property
    def imports(self) -> tuple[str, ...]:
        return self._shared.imports

    @property
    def native(self) -> bool:
        """Whether packages' native code can open files and start threads on this machine."""
        return self._shared.pool.facts["native"] is True

    @property
    def timezone(self) -> str | None:
        """That of each new session that names none. Without one, snippets run in UTC."""
        return self._timezone

    @property
    def max_sessions(self) -> int | None:
        return self._max_sessions

    @property
    def protected(self) -> Protected:
        """The paths that no capability may touch."""
        return self._shared.menu.protected

    def describe(self, max_chars: int = 6000) -> str:
        """The text for the model's prompt."""
        return self._describe({}, max_chars)

    def _describe(self, labels: Mapping[str, str], max_chars: int = 6000) -> str:
        """Without the actions that these labels rule out."""
        self._take_up_changes()
        menu, policy = self._shared.menu, given_labels(self.policy, labels)
        offered, native = (menu if policy is self.policy else menu.replacing((), policy)).offered, self.native
        return describe(
            offered, imports=self.imports, native=native, timezone=self.timezone, max_chars=max_chars
        )

    def tools(self, dialect: str = "chat") -> list[dict[str, Any]]:
        """The actions as a tool list: `chat`, `responses`, `anthropic` or `mcp`."""
        self._take_up_changes()
        return tool_list(self._shared.menu.actions(), dialect)

    def session(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        context: Any = None,
        capabilities: Iterable[Capability] = (),
        policy: Policy | None = None,
        limits: Limits | None = None,
        approver: Approver | Literal["pause"] | None = SAME,
        timezone: str | None = None,
        parent: Context | None = None,
        id: str | None = None,
    ) -> Session:
        """Open a session. `capabilities` add or replace by name; `policy` and `limits` only narrow."""
        if parent is not None and not (
            isinstance(parent, CallContext) and parent.session.shared is self._shared
        ):
            raise ConfigError("parent must be the Context that this runtime gave a handler.")
        given, narrower = (
            terms(context, capabilities, approver),
            (expect(limits, Limits), expect(policy, Policy)),
        )
        given["timezone"] = as_timezone(timezone) or (parent.session.timezone if parent else self.timezone)
        session, labels = Session(self, self._shared, self._lifecycle), as_labels(labels)
        self._admit(session)
        try:
            session._begin(open_session(self._shared, id or new_id(), labels, *narrower, parent, given))
        except BaseException:
            self._forget(session)
            raise
        return session

    def conversation(
        self,
        key: str,
        *,
        labels: Mapping[str, str] | None = None,
        context: Any = None,
        capabilities: Iterable[Capability] = (),
        policy: Policy | None = None,
        limits: Limits | None = None,
        approver: Approver | Literal["pause"] | None = SAME,
        timezone: str | None = None,
        variables: bool | None = None,
        accept_changes: bool = False,
    ) -> Block:
        """For `with` and `async with`: the session of that key, opened or resumed."""
        given = {
            "id": (id := id_for_key(key)),
            "labels": None if labels is None else as_labels(labels),
            "context": context,
            "capabilities": as_capabilities(capabilities),
            "policy": expect(policy, Policy),
            "limits": expect(limits, Limits),
            "timezone": as_timezone(timezone),
        }
        if approver is not SAME:
            given["approver"] = as_approver(approver)
        return self._conversations.block(
            self, id, variables=variables, accept_changes=accept_changes, **given
        )

    def run(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        **session: Any,
    ) -> Result:
        """A session of one run. Other keywords go to `session`. At `max_sessions` it waits for a place."""
        with one_shot_session(self, session) as opened:
            return opened.run(code, inputs=inputs, on_event=on_event)

    def reload(self, capability: Capability) -> None:
        """Replace the capability of that name, or add it. Each session takes it up with its next run."""
        shared = self._shared
        with self._sessions.starting:
            menu = shared.menu.replacing(as_capabilities([capability]), shared.policy)
            old = self._held
            if old is not None:
                self._held = self._lifecycle.acquire(menu.hooked, self._loop)
            shared.menu = menu
            self._lifecycle.release(old or [])

    def pending(self) -> list[ApprovalRequest]:
        """The requests that paused sessions in the audit folder or database wait on."""
        return pending(self._store, self._shared.key)

    def decide(self, session_id: str, request_id: str, approval: Approval | bool) -> None:
        approvals.decide(self._store.log(session_id), request_id, approval, self._shared.key)

    def resume(
        self,
        session_id: str,
        *,
        context: Any = None,
        capabilities: Iterable[Capability] = (),
        approver: Approver | Literal["pause"] | None = SAME,
        variables: bool = True,
        accept_changes: bool = False,
    ) -> Session:
        """Rebuild a paused, crashed or closed session from its log. `proceed` then finishes its open run.

        With `variables=False` no code is replayed: the policy's state comes back, and an open run fails.
        With `accept_changes=True` it resumes although actions that it called have changed or gone.
        """
        session = Session(self, self._shared, self._lifecycle)
        session._resume(session_id, terms(context, capabilities, approver), variables, accept_changes)
        return session

    def close(self, grace: float = 0) -> None:
        """Give open runs `grace` seconds to end, cancel the rest, and close every session."""
        sessions = self._sessions
        with sessions.changed:
            self._closed = True
            sessions.changed.notify_all()
        self._conversations.close()
        give_up = time.monotonic() + grace
        while time.monotonic() < give_up and any(each._runs for each in list(sessions.open)):
            time.sleep(0.01)
        for session in list(sessions.open):
            session.cancel()
        while waiting := [each for each in list(sessions.open) if not each._close_due]:
            for session in waiting:
                if hasattr(session, "_state"):  # Otherwise it is being opened this moment.
                    session.close()
            time.sleep(0.001)
        with sessions.starting:
            self._lifecycle.release(self._held or [])
        self._shared.pool.close()
        self._shared.threads.close()
        self._store.close()

    async def arun(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        **session: Any,
    ) -> Result:
        given_up = threading.Event()
        wait = partial(one_shot_session, self, session, given_up)
        async with await offload(self._threads, wait, given_up.set, undo=Session.close) as opened:
            return await opened.arun(code, inputs=inputs, on_event=on_event)

    async def areload(self, capability: Capability) -> None:
        await offload(self._threads, lambda: self.reload(capability))

    def __enter__(self) -> Self:
        try:
            self._start(None)
        except BaseException:
            self.close()
            raise
        return self

    async def __aenter__(self) -> Self:
        loop = running_loop()
        try:
            await offload(self._threads, lambda: self._start(loop))
        except BaseException:
            await self.aclose()
            raise
        return self

    def _start(self, loop: "AbstractEventLoop | None") -> None:
        if self._held is not None:
            return
        with self._sessions.starting:
            if self._held is None:
                self._held, self._loop = self._lifecycle.acquire(self._shared.menu.hooked, loop), loop

    def _rule_labels(self) -> frozenset[str]:
        return self.policy._label_names()

    def _take_up_changes(self) -> None:
        if self._skills is not None:
            self._skills.if_changed(self.reload)
        if self._shared.menu.versions:
            self._take_up_actions()

    def _take_up_actions(self) -> None:
        """Those that a capability has changed by itself, as an MCP server does."""
        if not self._shared.menu.is_outdated():
            return
        with self._sessions.starting:
            menu = self._shared.menu
            try:
                self._shared.menu = menu.replacing((), self.policy) if menu.is_outdated() else menu
            except ConfigError as error:  # Such as a rule on an argument that is gone.
                menu.versions.update(menu.versions_now(menu.versions))
                logs.logger().warning("changed actions are not taken up", problem=str(error))

    def _is_full(self) -> bool:
        return self._max_sessions is not None and len(self._sessions.open) >= self._max_sessions

    def _admit(self, session: Session) -> None:
        self._take_up_changes()
        while True:
            with self._sessions.changed:
                if self._closed:
                    raise SessionError("The runtime is closed.")
                if not self._is_full():
                    return self._sessions.open.add(session)
            if not make_room(self) and self._is_full():
                raise NoRoom(f"All {self._max_sessions} sessions are open. Close one, or raise max_sessions.")

    def _forget(self, session: Session) -> None:
        with self._sessions.changed:
            self._sessions.open.discard(session)
            self._sessions.changed.notify()


def one_shot_session(
    runtime: Runtime, options: dict[str, Any], given_up: threading.Event | None = None
) -> Session:
    """For a single run. Few such sessions are ever resumed, so it takes no checkpoint."""
    session = _session_when_free(runtime, options, given_up)
    session._checkpointer.enabled = False
    return session


def _session_when_free(
    runtime: Runtime, options: dict[str, Any], given_up: threading.Event | None
) -> Session:
    """`runtime.session(**options)`, which at `max_sessions` waits for a place as long as a run may take."""
    if runtime.max_sessions is None:
        return runtime.session(**options)
    until = time.monotonic() + runtime.limits.wall_seconds
    options = options | {"capabilities": several(options.get("capabilities", ()))}  # It may be an iterator.
    while True:
        try:
            return runtime.session(**options)
        except NoRoom:
            if time.monotonic() > until or (given_up is not None and given_up.is_set()):
                raise
        with runtime._sessions.changed:
            if runtime._is_full() and not runtime._closed:
                runtime._sessions.changed.wait(0.05)


class _Sessions:
    """The open sessions of this process. A forked child starts with none."""

    def __init__(self) -> None:
        self.forked()
        forks.watch(self)

    def forked(self) -> None:
        self.open: set[Session] = set()
        self.changed = threading.Condition()
        self.starting = threading.RLock()

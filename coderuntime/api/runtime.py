"""`Runtime`: capabilities, a policy and a pool of workers, serving many sessions."""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from coderuntime.api.awaiting import OnEvent, offload, running_loop
from coderuntime.api.forms import RuntimeForms
from coderuntime.api.session import Session
from coderuntime.authoring import Capability
from coderuntime.authoring.describe import describe
from coderuntime.authoring.dialects import tool_list
from coderuntime.core import forks
from coderuntime.core.binding.context import Context, Protected
from coderuntime.core.errors import AuditError, ConfigError, SessionError
from coderuntime.core.gate.context import CallContext
from coderuntime.core.gate.hooks import Before, Hook, as_hooks
from coderuntime.core.gate.menu import Menu
from coderuntime.core.gate.state import Approver
from coderuntime.core.isolation.pool import Pool
from coderuntime.core.journal.chain import read_key
from coderuntime.core.limits import Limits
from coderuntime.core.policy import Policy
from coderuntime.core.results import Approval, ApprovalRequest, Result
from coderuntime.core.session import approvals
from coderuntime.core.session.host import Host, Terms, installation, resolved
from coderuntime.core.session.lifecycle import Lifecycle
from coderuntime.core.session.seat import layers_for
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

StrPath = str | os.PathLike[str]
_SAME: Any = object()


def default_audit_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "coderuntime", "audit")


class Runtime(RuntimeForms[Session]):
    """With no policy it denies everything. docs/embedding.md describes each argument."""

    def __init__(
        self,
        capabilities: Iterable[Capability] = (),
        *,
        policy: Policy | None = None,
        audit: StrPath | None = None,
        audit_key: bytes | StrPath | None = None,
        audit_values: Literal["full", "digests"] = "full",
        limits: Limits | None = None,
        approver: Approver | Literal["pause"] | None = None,
        approval_seconds: float | None = None,
        hooks: Iterable[Hook | Before] = (),
        imports: Iterable[str] = (),
        isolation: Literal["kernel", "process"] = "kernel",
        max_sessions: int | None = None,
        protect: Iterable[StrPath] = (),
        hide: Iterable[StrPath] = (),
        _layers: tuple[str, ...] | None = None,  # These two are for tests of one layer at a time.
        _language: bool = True,
    ) -> None:
        policy, limits = _expect(policy, Policy) or Policy(), _expect(limits, Limits) or Limits()
        if audit_values not in ("full", "digests"):
            raise ConfigError(f'audit_values must be "full" or "digests", not {audit_values!r}.')
        for name, number in (("max_sessions", max_sessions), ("approval_seconds", approval_seconds)):
            if number is not None and not (type(number) in (int, float) and 0 < number < 1e10):
                raise ConfigError(f"{name} must be a number above zero, not {number!r}.")
        self._approver, self._max_sessions = _approver(approver), max_sessions
        menu, layers = Menu(_several(capabilities), policy), layers_for(isolation)
        folder, key, all_hooks = _audit_folder(audit), read_key(audit_key), as_hooks(_several(hooks))
        key_files = [audit_key] if isinstance(audit_key, os.PathLike) else []
        protected = Protected(
            hidden=resolved([folder, default_audit_dir(), *key_files, *_several(hide)]),
            readonly=(*installation(), *resolved([*policy.sources, *_several(protect)])),
        )
        modules, threads = tuple(_several(imports)), Threads()
        pool = Pool(modules, layers if _layers is None else _layers, _language)
        self._host = Host(
            audit=folder,
            key=key,
            digests_only=audit_values == "digests",
            policy=policy,
            limits=limits,
            menu=menu,
            hooks=all_hooks,
            approval_seconds=approval_seconds,
            imports=modules,
            protected=protected,
            pool=pool,
            threads=threads,
            lifecycle=Lifecycle(threads),
            confinement={"isolation": isolation, **pool.facts},
        )
        self._threads, self._closed = threads, False
        self._held: list[Capability] | None = None
        self._loop: AbstractEventLoop | None = None
        self._sessions = _Sessions()

    @property
    def audit(self) -> Path:
        return self._host.audit

    @property
    def policy(self) -> Policy:
        return self._host.policy

    @property
    def limits(self) -> Limits:
        return self._host.limits

    @property
    def capabilities(self) -> tuple[Capability, ...]:
        return tuple(self._host.menu.capabilities.values())

    @property
    def approver(self) -> Approver | str | None:
        return self._approver

    @property
    def imports(self) -> tuple[str, ...]:
        return self._host.imports

    @property
    def protected(self) -> Protected:
        """The paths that no capability may touch."""
        return self._host.protected_for(self._host.menu, Terms())

    def describe(self, max_chars: int = 6000) -> str:
        """The text for the model's prompt."""
        return describe(self._host.menu.offered, imports=self.imports, max_chars=max_chars)

    def tools(self, dialect: str = "chat") -> list[dict[str, Any]]:
        """The actions as a tool list: `chat`, `responses`, `anthropic` or `mcp`."""
        return tool_list(self._host.menu.actions(), dialect)

    def session(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        context: Any = None,
        capabilities: Iterable[Capability] = (),
        policy: Policy | None = None,
        limits: Limits | None = None,
        approver: Approver | Literal["pause"] | None = _SAME,
        parent: Context | None = None,
        id: str | None = None,
    ) -> Session:
        """Open a session. `capabilities` add or replace by name; `policy` and `limits` only narrow."""
        terms = self._terms(context, capabilities, approver)
        terms.policy, ceiling, labels = _expect(policy, Policy), self.limits, _labels(labels)
        if parent is not None:
            if not isinstance(parent, CallContext) or parent.tenant.threads is not self._host.threads:
                raise ConfigError("parent must be the Context that this runtime gave a handler.")
            terms.inherit(parent)
            ceiling, labels = parent.tenant.limits, {**labels, **parent.labels}
        limits = ceiling if _expect(limits, Limits) is None else ceiling.narrow(limits)  # type: ignore[arg-type]
        session = Session(self, self._host, terms)
        self._admit(session)
        try:
            session._runner = self._host.open(id, labels, limits, terms)
        except BaseException:
            self._forget(session)
            raise
        return session

    def run(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        **session: Any,
    ) -> Result:
        """A session of one run. Other keywords go to `session`. At `max_sessions` it waits for a place."""
        with self._session_when_free(session) as opened:
            return opened.run(code, inputs=inputs, on_event=on_event)

    def reload(self, capability: Capability) -> None:
        """Replace the capability of that name, or add it. Each session takes it up with its next run."""
        host = self._host
        with self._sessions.starting:
            menu = host.menu.replacing([capability], host.policy)
            old = self._held
            if old is not None:
                self._held = host.lifecycle.acquire(menu.hooked, self._loop)
            host.menu = menu
            host.lifecycle.release(old or [])

    def pending(self) -> list[ApprovalRequest]:
        """The requests that paused sessions in the audit folder wait on."""
        return approvals.pending(self.audit, self._host.key)

    def decide(self, session_id: str, request_id: str, approval: Approval | bool) -> None:
        approvals.decide(self._host.log_path(session_id), request_id, approval, self._host.key)

    def resume(
        self,
        session_id: str,
        *,
        context: Any = None,
        capabilities: Iterable[Capability] = (),
        approver: Approver | Literal["pause"] | None = _SAME,
        variables: bool = True,
    ) -> Session:
        """Rebuild a paused, crashed or closed session from its log. `proceed` then finishes its open run.

        With `variables=False` no code is replayed: the policy's state comes back, and an open run fails.
        """
        session = Session(self, self._host, self._terms(context, capabilities, approver))
        self._admit(session)
        session._resume(session_id, variables=variables)
        return session

    def close(self, grace: float = 0) -> None:
        """Give open runs `grace` seconds to end, cancel the rest, and close every session."""
        sessions = self._sessions
        with sessions.changed:
            self._closed = True
            sessions.changed.notify_all()
        give_up = time.monotonic() + grace
        while time.monotonic() < give_up and any(each._scopes for each in list(sessions.open)):
            time.sleep(0.01)
        for session in list(sessions.open):
            session.cancel()
        while waiting := [each for each in list(sessions.open) if not each._close_due]:
            for session in waiting:
                if hasattr(session, "_runner"):  # Otherwise it is being opened this moment.
                    session.close()
            time.sleep(0.001)
        with sessions.starting:
            self._host.lifecycle.release(self._held or [])
        self._host.pool.close()
        self._host.threads.close()

    async def arun(
        self,
        code: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        on_event: OnEvent | None = None,
        **session: Any,
    ) -> Result:
        given_up = threading.Event()
        wait = partial(self._session_when_free, session, given_up)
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

    def _terms(self, context: Any, capabilities: Iterable[Capability], approver: Any) -> Terms:
        own = approver is not _SAME
        chosen = _approver(approver) if own else self._approver
        return Terms(context=context, capabilities=_several(capabilities), approver=chosen, own_approver=own)

    def _start(self, loop: "AbstractEventLoop | None") -> None:
        if self._held is not None:
            return
        with self._sessions.starting:
            if self._held is None:
                self._held, self._loop = self._host.lifecycle.acquire(self._host.menu.hooked, loop), loop

    def _is_full(self) -> bool:
        return self._max_sessions is not None and len(self._sessions.open) >= self._max_sessions

    def _session_when_free(self, options: dict[str, Any], given_up: threading.Event | None = None) -> Session:
        if self._max_sessions is None:
            return self.session(**options)
        until = time.monotonic() + self.limits.wall_seconds
        with self._sessions.changed:
            while self._is_full() and not self._closed and time.monotonic() < until:
                if given_up is not None and given_up.is_set():
                    break
                self._sessions.changed.wait(0.05)
            return self.session(**options)

    def _admit(self, session: Session) -> None:
        with self._sessions.changed:
            if self._closed:
                raise SessionError("The runtime is closed.")
            if self._is_full():
                raise SessionError(
                    f"All {self._max_sessions} sessions are open. Close one, or raise max_sessions."
                )
            self._sessions.open.add(session)

    def _forget(self, session: Session) -> None:
        with self._sessions.changed:
            self._sessions.open.discard(session)
            self._sessions.changed.notify()


class _Sessions:
    """The open sessions of this process. A forked child starts with none."""

    def __init__(self) -> None:
        self.forked()
        forks.watch(self)

    def forked(self) -> None:
        self.open: set[Session] = set()
        self.changed = threading.Condition()
        self.starting = threading.RLock()


def _several(given: Any) -> list[Any]:
    """One thing where a list is expected counts as a list of it: `imports="pandas"` is no list of letters."""
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _expect(value: Any, kind: type[Any]) -> Any:
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"{kind.__name__.lower()} must be a {kind.__name__}, not {type(value).__name__}.")
    return value


def _approver(approver: Any) -> Approver | str | None:
    if not (approver is None or approver == "pause" or callable(approver)):
        raise ConfigError(f'approver must be a function or "pause", not {approver!r}.')
    return approver  # type: ignore[no-any-return]


def _labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (labels or {}).items():
        if not isinstance(name, str) or not isinstance(value, (str, int)):
            raise ConfigError(f"The label {name!r} must be text, with a text value, not {value!r}.")
    return {name: str(value) for name, value in (labels or {}).items()}


def _audit_folder(audit: StrPath | None) -> Path:
    folder = default_audit_dir() if audit is None else Path(audit).expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise AuditError(f"Can't make the audit folder {folder}: {error.strerror}. Choose another.") from None
    return folder

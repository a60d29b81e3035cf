"""What the sessions of a runtime share, and how one is opened on it."""

import os
import re
import site
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

from msgspec import Raw

import coderuntime
from coderuntime.authoring import Capability
from coderuntime.core.binding.context import Protected
from coderuntime.core.errors import ConfigError, ReplayError
from coderuntime.core.gate.context import CallContext
from coderuntime.core.gate.hooks import Hook
from coderuntime.core.gate.menu import Menu
from coderuntime.core.gate.state import Approver, Tenant
from coderuntime.core.isolation.launch import HASH_SEED
from coderuntime.core.isolation.pool import Pool
from coderuntime.core.journal.chain import Record
from coderuntime.core.journal.secrets import Secrets
from coderuntime.core.journal.writer import Log
from coderuntime.core.limits import Limits
from coderuntime.core.policy import Policy
from coderuntime.core.session import resume
from coderuntime.core.session.history import History
from coderuntime.core.session.lifecycle import Lifecycle
from coderuntime.core.session.runner import Runner
from coderuntime.core.session.seat import Seat
from coderuntime.core.threads import Threads
from coderuntime.core.wire.values import dump_json

_SESSION_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,127}")
_LIMITS = [each.name for each in fields(Limits)]
_VERSIONS = {"coderuntime": coderuntime.__version__, "python": sys.version.split()[0]}


@dataclass(slots=True, kw_only=True)
class Terms:
    """What one session adds to its runtime, or narrows."""

    context: Any = None
    approver: Approver | str | None = None
    own_approver: bool = False
    capabilities: Sequence[Capability] = ()
    policy: Policy | None = None
    parent: CallContext | None = None
    base: Menu | None = None
    """The runtime's menu that the session's was made from."""
    added: Policy | None = None
    """The part of `policy` that the parent's ledger does not hold already."""

    def copy(self) -> "Terms":
        return replace(self)

    def inherit(self, parent: CallContext) -> None:
        """Take the parent's terms, so that a child has no more rights than it."""
        above, self.parent, self.added = parent.tenant, parent, self.policy
        replaced = {each.name for each in self.capabilities}
        self.capabilities = [*(each for each in above.own if each.name not in replaced), *self.capabilities]
        self.context = above.context if self.context is None else self.context
        self.approver = self.approver if self.own_approver else above.approver
        if above.narrowing is not None:
            self.policy = above.narrowing if self.policy is None else above.narrowing.narrow(self.policy)


@dataclass(kw_only=True)
class Host:
    audit: Path
    key: bytes | None
    digests_only: bool
    policy: Policy
    limits: Limits
    menu: Menu
    hooks: tuple[Hook, ...]
    approval_seconds: float | None
    imports: tuple[str, ...]
    protected: Protected
    pool: Pool
    threads: Threads
    lifecycle: Lifecycle
    confinement: Record

    def __post_init__(self) -> None:
        self._policy_data = Raw(dump_json(self.policy.to_data()))

    def log_path(self, session_id: str) -> Path:
        if not (isinstance(session_id, str) and _SESSION_ID.fullmatch(session_id)):
            raise ConfigError(f"{session_id!r} is no session id. One has only letters, digits, - and _.")
        return self.audit / f"{session_id}.jsonl"

    def open(self, id: str | None, labels: Mapping[str, str], limits: Limits, terms: Terms) -> Runner:
        id = id or f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(6).hex()}"
        menu = self.menu_for(terms)
        log = Log.create(self.log_path(id), self.key)
        try:
            log.digests_only = self.digests_only
            tenant = self._tenant(id, labels, limits, terms, menu, log)
            record = {
                "event": "session.start",
                "labels": dict(labels),
                "versions": _VERSIONS,
                "limits": {name: getattr(limits, name) for name in _LIMITS},
                "imports": self.imports,
                "hash_seed": HASH_SEED,
                "values": "digests" if self.digests_only else "full",
                "keyed": self.key is not None,
            }
            if terms.policy is not None:
                record["narrowing"] = terms.policy.to_data()
            if staged := [name for name, each in menu.capabilities.items() if each.stage is not None]:
                record["staged"] = staged
            if terms.own_approver:
                record["approver"] = "pause" if terms.approver == "pause" else "own"
            if terms.capabilities:
                record["session_capabilities"] = sorted(each.name for each in terms.capabilities)
            if (parent := terms.parent) is not None:
                record["parent"] = {"session": parent.tenant.id, "call": parent.call.id}
            log.append(record | self._standing(menu))
            log.flush()
            if parent is not None:  # On disk first, or a resumed parent would forget what its child spent.
                parent.tenant.log.append({"event": "session.child", "child": id, "call": parent.call.id})
                parent.tenant.log.sync()
        except BaseException:
            log.forked()
            raise
        return Runner(tenant, Seat(self.pool, limits))

    def reopen(
        self, id: str, terms: Terms, secrets: Secrets | None, variables: bool
    ) -> tuple[Runner, History]:
        log, records, torn = Log.reopen(self.log_path(id), self.key)
        seat, log.secrets = None, secrets or log.secrets
        try:
            history = History(log.path, records)
            history.interrupted |= not variables
            start = history.start
            with history.reading(start):
                limits, labels = self.limits.narrow(history.limits()), dict(start["labels"])
                narrowing = history.value(start, "narrowing")
                terms.policy = None if narrowing is None else Policy.from_data(narrowing)
                self._check_resumable(history, terms)
                if "approver" in start and not terms.own_approver:  # The runtime's must not stand in for it.
                    terms.approver = "pause" if start["approver"] == "pause" else None
            seat = Seat(self.pool, limits)
            tenant = self._tenant(id, labels, limits, terms, self.menu_for(terms), log)
            runner = Runner(tenant, seat)
            resume.restore(runner, history, self.key)
            record = {
                "event": "session.resume",
                "state_lost": runner.state_lost,
                **self._standing(tenant.menu),
            }
            log.append(record | ({"torn": torn.decode(errors="replace")} if torn else {}))
            resume.close_loose_ends(tenant, history)
            log.sync()
        except BaseException:
            log.forked()
            if seat is not None:
                seat.vacate()
            raise
        return runner, history

    def menu_for(self, terms: Terms) -> Menu:
        terms.base = base = self.menu
        if not terms.capabilities and terms.policy is None:
            return base
        policy = self.policy if terms.policy is None else self.policy.narrow(terms.policy)
        return base.replacing(terms.capabilities, policy)

    def refresh(self, tenant: Tenant, terms: Terms) -> None:
        """Take up capabilities that were reloaded since the session's last run."""
        old, before = tenant.menu, terms.base
        new = self.menu_for(terms)
        try:
            for name, capability in new.capabilities.items():
                if old.capabilities.get(name) is not capability:
                    tenant.log.append({"event": "session.reload", "capability": name, **_offer(new)})
                    tenant.states.pop(name, None)
        except BaseException:
            terms.base = before
            raise
        tenant.menu, tenant.protected = new, self.protected_for(new, terms)

    def _tenant(
        self, id: str, labels: Mapping[str, str], limits: Limits, terms: Terms, menu: Menu, log: Log
    ) -> Tenant:
        parent = terms.parent.tenant if terms.parent else None
        ledger = parent.ledger if parent else self.policy.ledger()
        if (narrowing := terms.added if parent else terms.policy) is not None:
            ledger = ledger.narrow(narrowing)
        tenant = Tenant(
            id=id,
            labels=MappingProxyType(dict(labels)),
            context=terms.context,
            limits=limits,
            menu=menu,
            ledger=ledger,
            log=log,
            threads=self.threads,
            hooks=self.hooks,
            approver=terms.approver,
            approval_seconds=self.approval_seconds,
            protected=self.protected_for(menu, terms),
            narrowing=terms.policy,
            own=terms.capabilities,
        )
        if parent is not None:
            log.lock, log.secrets = parent.log.lock, parent.log.secrets
            tenant.history, tenant.states, tenant.depth = parent.history, parent.states, parent.depth + 1
            tenant.state_home = parent.state_home or parent.log.path.with_suffix("")
        return tenant

    def _standing(self, menu: Menu) -> Record:
        return {"policy": self._policy_data, "confinement": self.confinement, **_offer(menu)}

    def protected_for(self, menu: Menu, terms: Terms) -> Protected:
        more = real_paths((*menu.sources, *(terms.policy.sources if terms.policy else ())))
        return Protected(self.protected.hidden, (*self.protected.readonly, *more))

    def _check_resumable(self, history: History, terms: Terms) -> None:
        start = history.start
        if "parent" in start:
            raise ReplayError(f"This is a child session. Resume its parent, {start['parent']['session']}.")
        given = {each.name for each in terms.capabilities}
        if missing := sorted(set(start.get("session_capabilities", ())) - given):
            raise ReplayError(
                f"The session had its own {', '.join(missing)}. Pass capabilities= to resume it."
            )
        now = self.menu_for(terms).capabilities
        if direct := [name for name in start.get("staged", ()) if name in now and now[name].stage is None]:
            raise ReplayError(
                f"The session staged the writes of {direct[0]}. Resume with staged=True, or --review."
            )
        if missing := sorted(set(start["imports"]) - set(self.imports)):
            raise ReplayError(f"The session could import {', '.join(missing)}. Resume with the same imports.")


def _offer(menu: Menu) -> Record:
    return {"signatures": Raw(menu.signatures), "menu": Raw(menu.encoded)}


@lru_cache(maxsize=256)
def real_paths(paths: tuple[Path, ...]) -> tuple[Path, ...]:
    return resolved(paths)


def resolved(paths: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))


@cache
def installation() -> tuple[Path, ...]:
    """The interpreter, its packages and this one: writing there would run code in the host."""
    package = Path(coderuntime.__file__).parent
    ours = [package] if (package / "capabilities").is_dir() else [package, package.with_name("capabilities")]
    prefixes = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix]
    return resolved(
        [*prefixes, *ours, *([site.USER_SITE] if site.ENABLE_USER_SITE and site.USER_SITE else [])]
    )

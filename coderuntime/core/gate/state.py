"""What the sessions of a runtime share, and the state of one session."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from coderuntime.core.binding.action import Provider
from coderuntime.core.gate.hooks import Hook, hook_names
from coderuntime.core.gate.menu import Menu
from coderuntime.core.isolation.pool import Pool
from coderuntime.core.isolation.sandbox import Sandbox
from coderuntime.core.journal.storage import SessionStorage, open_place
from coderuntime.core.journal.store import Store
from coderuntime.core.journal.vouches import own_key
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.limits import MIB, Limits
from coderuntime.core.policy import Decision, Ledger, Policy
from coderuntime.core.policy.counts import StoredCounts
from coderuntime.core.results import ApprovalRequest, CallRecord
from coderuntime.core.threads import Threads
from coderuntime.core.wire.frames import LARGE_FILE
from coderuntime.core.wire.values import dump_json

if TYPE_CHECKING:
    from coderuntime.core.gate.context import CallContext
    from coderuntime.core.gate.run import Invocation

Approver = Callable[[ApprovalRequest], Any]


@dataclass(slots=True, kw_only=True, eq=False)
class Shared:
    """A runtime's settings and resources. Only `menu` is ever replaced, by a reload."""

    store: Store
    key: bytes | None
    digests_only: bool
    policy: Policy
    limits: Limits
    menu: Menu
    hooks: tuple[Hook, ...]
    approver: Approver | str | None
    approval_seconds: float | None
    imports: tuple[str, ...]
    pool: Pool
    threads: Threads
    explained: Callable[[Decision], str]
    no_such_action: Callable[[str, list[str], bool], str]
    """These two word refusals, with advice for the model."""
    facts: dict[str, Any] = field(init=False)
    """What a log says of this runtime whenever a session starts or resumes on it."""
    counts: StoredCounts = field(init=False)
    """Those that sessions share, through the store."""
    versions: InitVar[dict[str, str]]
    isolation: InitVar[str]

    def __post_init__(self, versions: dict[str, str], isolation: str) -> None:
        self.counts = StoredCounts(self.store, self.store.secret)
        self.facts = {
            "versions": versions,
            "policy": Raw(dump_json(self.policy.to_data())),
            "hooks": hook_names(self.hooks),
            "confinement": {"isolation": isolation, **self.pool.facts},
        }


@dataclass(slots=True, eq=False)
class Memory:
    """What a session has done that bears on its later calls. Its children share it, and its lock."""

    log: LogWriter
    """That of the session which has no parent. Its store keeps what must outlive the process."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each capability's `ctx.state`."""
    calls: list[CallRecord] = field(default_factory=list)
    """Kept only where there are hooks to read it."""
    checking: "set[Invocation]" = field(default_factory=set)
    """Open calls that have made checks which the log does not have yet."""
    _storages: dict[str, SessionStorage] = field(default_factory=dict)

    def storage(self, capability: str) -> SessionStorage:
        return self._storages.get(capability) or self._storages.setdefault(
            capability, SessionStorage(capability, self.log.state_files, self.log.cipher)
        )


@dataclass(slots=True, eq=False)
class SessionState:
    """`memory.lock` guards the ledger, the memory and the calls of a run. The rest changes between runs."""

    shared: Shared
    log: LogWriter
    labels: Mapping[str, str]
    limits: Limits
    ledger: Ledger
    menu: Menu
    narrowing: Policy | None
    """This and `own` are what the session adds to its runtime, and hands on to its children."""
    own: Sequence[Provider]
    approver: Approver | str | None
    context: Any
    """The default for its runs."""
    timezone: str | None
    parent: "CallContext | None" = None
    count_id: str = ""
    """Its name in shared counts. Its id would not do, since a new session may take that after a prune."""
    runs: int = 0
    next_call: int = 1
    state_lost: bool = False
    """Variables were lost outside a run, and the next result has to say so."""
    kept: dict[object, Any] = field(default_factory=dict)
    """What handlers have made with `ctx.keep`, to be closed with the session."""
    id: str = field(init=False)
    memory: Memory = field(init=False)
    sandbox: Sandbox = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.labels = self.log.log.session, MappingProxyType(dict(self.labels))
        self.memory = self.parent.session.memory if self.parent else Memory(self.log)
        if self.parent is None:
            self.ledger.vouched.find_key = partial(own_key, self.log)
        if self.ledger.shares_counts:
            self.count_id = self.count_id or os.urandom(8).hex()
        self.sandbox = Sandbox(self.shared.pool, self.limits, self.timezone)
        self.sandbox.descriptors.open_stored = partial(open_place, storage_of=self.memory.storage)
        self.log.most_bytes = self.limits.log_mb * MIB

    @property
    def inline(self) -> int:
        """The size from which written content goes by its digest, or 0 if none does.

        A hook or a rule that may look at the content gets all that can cross.
        """
        most = self.limits.value_bytes * 2 // 3 + 1  # What base64 leaves of it.
        judged = self.shared.hooks or self.menu.wants_content
        return self.sandbox.native * (most if judged else min(most, LARGE_FILE))

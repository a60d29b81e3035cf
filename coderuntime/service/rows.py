"""A task and a session as the service holds them, and how their fields are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Literal, NamedTuple

from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.cipher import Cipher, WrongSecret
from coderuntime.service.scopes import SINGLE

Status = Literal["queued", "running", "paused", "done", "failed", "cancelled"]
FINAL = ("done", "failed", "cancelled")
OPEN = "('queued', 'running', 'paused')"

_CLEAR = frozenset(
    {"id", "session_id", "task_id", "kind", "status", "key", "fingerprint", "cancelled_by", "warm_on"}
    | {"created_at", "started_at", "finished_at", "expires_at", "idle_since", "client", "marks", "upload_id"}
)
"""The columns of text that queries compare. Any other text counts as something that a user or a tool said."""
_ENCRYPTED = b"\xff"  # No UTF-8 starts with it.


def stamp(moment: datetime) -> str:
    """A time as it is stored. These sort as text."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def now(plus_seconds: float = 0) -> str:
    return stamp(datetime.now(UTC) + timedelta(seconds=plus_seconds))


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionRow:
    """Every task has one. `terms`, `review`, `reviewing` and `changes` are JSON."""

    table: ClassVar = "sessions"

    id: str
    lasting: bool
    client: str = SINGLE
    terms: str
    marks: str = ""
    """Its labels, as labels.py has a query match them."""
    context: str | None = None
    """Encrypted by contexts.py. That of a task which has the session to itself is here too."""
    created_at: str
    key: str | None = None
    fingerprint: str | None = None
    started: bool = False
    """A task has begun in it, so it can go on only from its log."""
    closed: bool = False
    staged: int = 0
    review: str | None = None
    reviewing: str | None = None
    """A review that has begun. Until the store knows how it went, the session's tasks stay queued."""
    changes: str = "[]"
    warm_on: str | None = None
    """Among several servers, the one that has kept its worker since `idle_since`."""
    idle_since: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskRow:
    """`inputs`, `result`, `events` and `outcome` are JSON."""

    table: ClassVar = "tasks"

    id: str
    session_id: str
    client: str = SINGLE
    """Its session's, repeated here for the indexes of the queue and of lists."""
    context: str | None = None
    """It replaces that of its lasting session."""
    kind: Literal["code", "task"]
    status: Status = "queued"
    created_at: str
    started_at: str | None = None
    finished_at: str | None = None
    expires_at: str | None = None
    """When the first of the requests that it waits on does."""
    key: str | None = None
    fingerprint: str | None = None
    log_start: int | None = None
    """The size of the session's log when the task began. Until this is stored, none of the task has run."""
    log_end: int | None = None
    attempts: int = 0
    crashes: int = 0
    cancelled_by: str | None = None
    error: str | None = None
    preview: str = ""
    summary: str = ""
    text: str
    inputs: str = "{}"
    attached: str | None = None
    """Its uploads, as JSON."""
    result: str | None = None
    events: str | None = None
    outcome: str | None = None
    """What became of the changes that it staged."""
    unreviewed: bool = False
    """They wait for review."""


class TaskSpan(NamedTuple):
    """A task that has ended, and its part of the session's log."""

    id: str
    log_start: int
    log_end: int
    finished_at: str | None
    outcome: str | None


@dataclass(frozen=True, slots=True)
class Columns:
    """What was said is stored as bytes, since PostgreSQL's text can't hold every character.

    With a cipher, those bytes are encrypted, and are good only for the row and column that they are in.
    """

    cipher: Cipher | None

    def stored(self, row_id: str, values: Mapping[str, Any]) -> list[Any]:
        return [self._store(row_id, name, value) for name, value in values.items()]

    def loaded(self, row_id: str, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self._opened(row_id, name, value).decode() if isinstance(value, bytes) else value
            for name, value in stored.items()
        }

    def stored_bytes(self, row_id: str, name: str, data: bytes) -> bytes:
        """For what is no text, and so may start with any byte."""
        return self._sealed(row_id, name, b"\0" + data)

    def loaded_bytes(self, row_id: str, name: str, stored: bytes) -> bytes:
        return self._opened(row_id, name, stored)[1:]

    def blinded(self, text: str) -> str:
        """What stands for `text` in a column that is only ever compared."""
        return self.cipher.digest(text.encode()) if self.cipher else text

    def _store(self, row_id: str, name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return int(value) if isinstance(value, bool) else value
        if name in _CLEAR:
            return self.blinded(value) if name in ("key", "fingerprint") else value
        return self._sealed(row_id, name, value.encode(errors="replace"))

    def _sealed(self, row_id: str, name: str, data: bytes) -> bytes:
        return _ENCRYPTED + self.cipher.encrypt(data, f"{row_id}/{name}".encode()) if self.cipher else data

    def _opened(self, row_id: str, name: str, data: bytes) -> bytes:
        if not data.startswith(_ENCRYPTED):
            return data
        if self.cipher is None:
            raise StoreUnavailable("Another server encrypts the tasks. Give this one its --secret-file.")
        try:
            return self.cipher.decrypt(data[1:], f"{row_id}/{name}".encode())
        except WrongSecret:
            raise StoreUnavailable(f"The stored {name} of {row_id} has been altered.") from None

"""Where logs are kept. Only a store knows how its logs, values and state are laid out."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.policy.counts import Changed, Counters

SESSION_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,127}")
DIGEST = re.compile(r"[0-9a-f]{64}")
INLINE_BYTES = 16 * 1024
"""A value that is longer is stored apart."""
MAX_LINE = 32 << 20
"""Large values are stored apart, so a line this long is garbage, and is read in pieces."""
SUFFIX, PRUNE_LOG, REVIEW_LOG = ".jsonl", "prune.log", "review.log"


def log_name(session: str) -> str:
    """The same in every store, so that a seal holds for a copy."""
    if not (isinstance(session, str) and SESSION_ID.fullmatch(session)):
        raise ConfigError(f"{session!r} is no session id. One has only letters, digits, - and _.")
    return session + SUFFIX


class Store(Counters, Protocol):
    """Any method of a store, its logs or their leases may raise StoreUnavailable."""

    @property
    def where(self) -> Path | str:
        """What opens it again, as `audit=`."""

    @property
    def secret(self) -> Secret | None:
        """For whoever reads or writes encrypted logs. The store only carries it."""

    def make(self) -> None:
        """Prepare it for writing. Raises AuditError."""

    def close(self) -> None:
        """Let go of connections. It can still be used."""

    def log(self, session: str) -> "StoredLog":
        """The log of that session, which need not exist. Raises ConfigError for a malformed id."""

    def logs(self, *, retired: bool = False) -> Sequence["StoredLog"]: ...

    def waiting(self) -> Sequence["StoredLog"]:
        """The logs with a mark from `Lease.mark_waiting` that has not run out."""

    def counts(self) -> Changed:
        """All that `change_counts` has written."""

    def prune_log(self) -> "StoredLog": ...

    def review_log(self) -> "StoredLog": ...


class StoredLog(Protocol):
    """`str()` of it tells a person where it is. Reading raises OSError."""

    @property
    def session(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def store(self) -> Store: ...

    @property
    def state_folder(self) -> Path:
        """Where the session's capabilities keep what must outlive the process."""

    def state_files(self, lease: "Lease | None" = None) -> "StateFiles":
        """What its capabilities keep, as `<capability>/<file>`. Only the holder of the lease changes them."""

    def size(self) -> int:
        """In bytes, and 0 if there is no such log. A size can later be the `start` or `end` of a read."""

    def lines(self, start: int = 0, end: float = math.inf) -> Iterator[bytes]:
        """Each line with its newline, which a torn last one lacks."""

    def open_value(self, digest: str) -> BinaryIO: ...

    def values(self) -> list[str]:
        """The digests of all that it stores apart."""

    def is_leased(self) -> bool: ...

    def lease(self, *, create: bool = False) -> "Lease":
        """Become its only writer. Raises SessionBusy, NoSuchSession or AuditError."""

    def retire(self, note: str) -> "StoredLog":
        """Move it to the `retired` logs, which takes no room. `str()` of it then ends with the note."""

    def remove(self, *, keep_name: bool = False) -> None:
        """Delete its values and state, and last the log itself, or with `keep_name` only its lines."""


class Lease(Protocol):
    """The right to append to one log. Writing raises AuditError."""

    size: int

    def append(self, lines: bytearray, durable: bool = False) -> None:
        """Write `lines`, taking what was written off them. That much survives the death of this process.

        `durable` says that `sync` comes next, for a store that can do both at once.
        """

    def put_value(self, digest: str, data: bytes, *, packed: bool = False) -> bool:
        """Store a value under its digest. False if it was there already.

        One that may be `packed` with others is new, is under 32 KiB, and can wait for the next `append`.
        """

    def share_value(self, digest: str, data: bytes) -> bool:
        """As `put_value`, for one that other logs hold too. Its bytes stay until the last has let go."""

    def drop_value(self, digest: str) -> int:
        """Delete a value. Gives the bytes that this freed, which is 0 if there was no such value."""

    def value_bytes(self) -> int: ...

    def cut(self, size: int) -> None: ...

    def check(self) -> object:
        """Make sure that the log is in its place and as we left it. Gives a mark of its last change."""

    def sync(self) -> None:
        """Make all that was written so far survive a power cut."""

    def mark_waiting(self, until: int) -> None:
        """List the log among the `waiting` ones until that time, also after a power cut."""

    def unmark_waiting(self, marks: Collection[int]) -> None: ...

    def release(self) -> None: ...


class StateFiles(Protocol):
    """A change survives a power cut once it returns. A file that is not there raises FileNotFoundError."""

    def names(self) -> list[str]: ...

    def open(self, name: str) -> BinaryIO:
        """For reading and seeking."""

    def write(self, name: str, blocks: Iterable[bytes], *, at: int = 0) -> None:
        """Keep the file's first `at` bytes, and put these after them. A crash may leave only their start."""

    def rename(self, name: str, new_name: str) -> None:
        """In one step, replacing whatever has the new name."""

    def remove(self, name: str) -> None:
        """If it is there. A power cut before the next change may bring it back."""

"""Who removes something, and what is on record of the logs that were pruned."""

import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from coderuntime.audit.filters import stamp
from coderuntime.audit.locating import ignore
from coderuntime.audit.signing import PublicKeys, SigningKey
from coderuntime.core.journal.chain import Chain, every_key, key_of
from coderuntime.core.journal.reader import NOT_JSON, read
from coderuntime.core.journal.store import Store, StoredLog
from coderuntime.core.wire.values import dump_json

_NOTE = re.compile(r"(\d{1,18})-([0-9a-f]{64})-([0-9a-f]{32})?\Z")


@dataclass(frozen=True, slots=True)
class Head:
    """A log's length, and the SHA-256 of its last line, which stands for every line before it."""

    records: int
    digest: str


@dataclass(frozen=True, slots=True)
class Author:
    """Whoever prunes or erases. `key` is that of the logs."""

    user: str = ""
    key: bytes | None = None
    signer: SigningKey | None = None

    def record(self, log: StoredLog, event: str, fields: dict[str, Any]) -> dict[str, Any]:
        record = {"event": event, "user": self.user, **fields}
        return self.signer.signed(log.session, record) if self.signer else record

    @property
    def note_key(self) -> bytes | None:
        """A later prune signs for a note, so whoever lacks the signing key must be unable to make one."""
        return self.signer.note_key if self.signer else self.key


@dataclass(frozen=True, slots=True)
class Removal:
    """`signed` says that a key was given, and that its record holds under each kind that was."""

    ts: str
    user: str
    head: Head
    signed: bool


def removals(
    store: Store, key: bytes | None, wanted: Collection[str], public: PublicKeys | None = None
) -> dict[str, Removal]:
    """The last removal of each `wanted` session: from the prune log as far as its chain holds, or a note."""
    found = {}
    for record in read(store.prune_log(), ignore, Chain()):
        if (session := record.text("removed")) in wanted:
            signed = _is_signed(record.fields, key, public)
            head = Head(record.integer("records") or 0, record.text("head"))
            found[session] = Removal(
                record.text("signed_at") or record.text("ts"), record.text("user"), head, signed
            )
    for log in store.logs(retired=True):
        if log.session in wanted and (noted := head_in_note(log)):
            signed = key is not None and public is None and has_note(log, noted, key)
            found[log.session] = Removal(stamp(datetime.now(UTC)), "a prune on a full disk", noted, signed)
    return found


def _is_signed(fields: dict[str, Any], key: bytes | None, public: PublicKeys | None) -> bool:
    try:  # Each record's MAC stands alone, since a folder may have gained or changed its key.
        if key is not None and key_of(dump_json(fields), key) is None:
            return False
    except NOT_JSON:
        return False
    return public.accept_record(fields) if public else key is not None


def note(log: StoredLog, head: Head, key: bytes | None) -> str:
    """The record of a removal for a disk with no room for one: it goes in the retired log's name."""
    text = f"{head.records}-{head.digest}-"
    return text + (
        hmac.digest(key, f"pruned {log.session} {text}".encode(), "sha256")[:16].hex() if key else ""
    )


def has_note(retired: StoredLog, head: Head, key: bytes | None) -> bool:
    return any(str(retired).endswith(f"-{note(retired, head, each)}") for each in every_key(key) or [None])


def head_in_note(retired: StoredLog) -> Head | None:
    found = _NOTE.search(str(retired))
    return found and Head(int(found[1]), found[2])

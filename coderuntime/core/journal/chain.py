"""The rules that link a log's lines."""

import hashlib
import hmac
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coderuntime.core.errors import ConfigError

VERSION = 1
GENESIS = "0" * 64
_MAC_FIELD = b',"mac":"'
_MAC_SIZE = len(_MAC_FIELD) + 64 + 2


@dataclass(slots=True)
class Chain:
    """How far a log has been read and found sound. `head` is the digest of the last such line."""

    key: bytes | None = None
    records: int = 0
    head: str = GENESIS
    size: int = 0
    torn: bytes = b""
    """A last line that a crash cut short."""

    def follow(self, line: bytes, fields: dict[str, Any]) -> str | None:
        """Go on by one line, given without its newline. If it does not belong there, say why."""
        if fields.get("seq") != self.records or fields.get("prev") != self.head:
            return "breaks the chain"
        if self.key is not None and not is_signed(line, self.key):
            return "is not signed with this key"
        self.records, self.head = self.records + 1, hashlib.sha256(line).hexdigest()
        self.size += len(line) + 1
        return None


def read_key(key: bytes | str | os.PathLike[str] | None) -> bytes | None:
    """The HMAC key: bytes or text as given, or the content of a file without surrounding white space."""
    if key is None:
        return None
    if isinstance(key, os.PathLike):
        try:
            key = Path(key).read_bytes().strip()
        except OSError as error:
            raise ConfigError(f"Can't read the audit key {error.filename}: {error.strerror}.") from None
    if not key:
        raise ConfigError("The audit key is empty. Make one with: openssl rand -hex 32")
    return key.encode() if isinstance(key, str) else key


def sign(head: bytes, key: bytes) -> bytes:
    """Close a line that lacks its last brace with the `mac` of what it holds so far."""
    return b'%b%b%b"}' % (head, _MAC_FIELD, hmac.digest(key, head, "sha256").hex().encode())


def is_signed(line: bytes, key: bytes) -> bool:
    """Whether a line, without its newline, carries the right `mac`."""
    return hmac.compare_digest(line, sign(line[:-_MAC_SIZE], key))

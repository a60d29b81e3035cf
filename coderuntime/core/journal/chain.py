"""The rules that link a log's lines."""

import hashlib
import hmac
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coderuntime.core.errors import ConfigError

VERSION = 1
GENESIS = "0" * 64
_MAC_FIELD = b',"mac":"'
_MAC_SIZE = len(_MAC_FIELD) + 64 + 2


GivenKey = bytes | str | os.PathLike[str]


class RotatedKey(bytes):
    """The key that signs, which brings along `every` key that a log may have been signed with."""

    every: tuple[bytes, ...]

    def __new__(cls, key: bytes, every: tuple[bytes, ...] = ()) -> "RotatedKey":
        self = super().__new__(cls, key)
        self.every = every
        return self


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
        if not self.records and isinstance(self.key, RotatedKey):  # A log keeps the key that it began with.
            self.key = RotatedKey(key_of(line, self.key) or self.key, self.key.every)
        if self.key is not None and not is_signed(line, self.key):
            return "is not signed with this key"
        self.records, self.head = self.records + 1, hashlib.sha256(line).hexdigest()
        self.size += len(line) + 1
        return None


def read_key(given: GivenKey | Sequence[GivenKey] | None) -> bytes | None:
    """The HMAC key. Of several, the last signs new logs."""
    if given is None:
        return None
    keys = tuple(map(_read_one, (given or [b""]) if isinstance(given, (list, tuple)) else [given]))
    return RotatedKey(keys[-1], keys) if len(keys) > 1 else keys[0]


def every_key(key: bytes | None) -> tuple[bytes, ...]:
    return key.every if isinstance(key, RotatedKey) else (key,) if key else ()


def key_of(line: bytes, key: bytes | None) -> bytes | None:
    """The one among the keys that signed this line."""
    return next((each for each in every_key(key) if is_signed(line, each)), None)


def _read_one(key: Any) -> bytes:
    """Bytes or text as given, or the content of a file without surrounding white space."""
    if isinstance(key, os.PathLike):
        try:
            key = Path(key).read_bytes().strip()
        except OSError as error:
            raise ConfigError(f"Can't read the audit key {error.filename}: {error.strerror}.") from None
    if not key:
        raise ConfigError("The audit key is empty. Make one with: openssl rand -hex 32")
    return key.encode() if isinstance(key, str) else bytes(memoryview(key))


def sign(head: bytes, key: bytes) -> bytes:
    """Close a line that lacks its last brace with the `mac` of what it holds so far."""
    return b'%b%b%b"}' % (head, _MAC_FIELD, hmac.digest(key, head, "sha256").hex().encode())


def is_signed(line: bytes, key: bytes) -> bool:
    """Whether a line, without its newline, carries the right `mac`."""
    return hmac.compare_digest(line, sign(line[:-_MAC_SIZE], key))

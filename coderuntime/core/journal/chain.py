"""The rules that link a log's lines, and the strict reading that resume and replay rest on."""

import fcntl
import hashlib
import hmac
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.wire.values import Malformed, TooLarge, decode, dump_json, load_json

VERSION = 1
GENESIS = "0" * 64
_MAC_FIELD = b',"mac":"'
_MAC_SIZE = len(_MAC_FIELD) + 64 + 2
_DIGEST = re.compile("[0-9a-f]{64}")

Record = dict[str, Any]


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


def read_lines(path: Path, key: bytes | None = None) -> Iterator[tuple[bytes, Record]]:
    """Each whole line with its record. Raises at the first that breaks the chain; skips a torn last one."""
    prev = GENESIS
    try:
        with open(path, "rb") as file:
            for seq, line in enumerate(file):
                if not line.endswith(b"\n"):
                    return
                line = line[:-1]
                try:
                    record = load_json(line)
                    linked = record["seq"] == seq and record["prev"] == prev and "event" in record
                except (ValueError, TypeError, KeyError, RecursionError):
                    linked = False
                if not linked or (key is not None and not is_signed(line, key)):
                    fault = "is not signed with this key" if linked else "breaks the chain"
                    raise AuditError(
                        f"{path}, line {seq + 1}, {fault}. Run `coderuntime audit verify` on it."
                    )
                if record.get("v") != VERSION:
                    raise AuditError(f"{path} is in format {record.get('v')!r}. Upgrade coderuntime.")
                prev = hashlib.sha256(line).hexdigest()
                yield line, record
    except OSError as error:
        raise AuditError(f"Can't read {path}: {error.strerror}.") from None


def read_records(path: Path, key: bytes | None = None) -> Iterator[Record]:
    return (record for _, record in read_lines(path, key))


def load_encoded(log: Path, field: Any) -> bytes:
    """The encoding of a record's field, fetched from its value file if it has one."""
    if not (type(field) is dict and "$sha256" in field):
        return dump_json(field)
    digest = field["$sha256"]
    if not (type(digest) is str and _DIGEST.fullmatch(digest)):
        raise AuditError(f"{log} names a value file with something that is no digest.")
    path = log.with_suffix("") / digest
    try:
        data = path.read_bytes()
    except OSError as error:
        raise AuditError(f"Can't read the value file {path}: {error.strerror}.") from None
    if hashlib.sha256(data).hexdigest() != digest:
        raise AuditError(f"The value file {path} does not match its name: it was altered.")
    return data


def is_digest(field: Any) -> bool:
    """Whether the log holds only this value's digest."""
    return type(field) is dict and field.get("$type") == "digest"


def load_value(log: Path, field: Any) -> Any:
    """A record's field as the Python value that it stands for. A digest stays as it is."""
    if is_digest(field):
        return field
    try:
        return decode(load_encoded(log, field))
    except (Malformed, TooLarge) as error:
        raise AuditError(f"{log} holds a value that can't be read: {error}.") from None


def is_live(path: Path) -> bool:
    """Whether some process has the session open."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

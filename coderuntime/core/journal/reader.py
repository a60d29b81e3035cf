"""The one reader of logs, for resume and replay as for every view."""

import hashlib
import heapq
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from coderuntime.core.errors import AuditError, ConfigError, Unreplayable
from coderuntime.core.journal import common
from coderuntime.core.journal.chain import VERSION, Chain
from coderuntime.core.journal.cipher import Bytes, Cipher, WrongSecret, session_cipher
from coderuntime.core.journal.store import MAX_LINE, StoredLog
from coderuntime.core.wire import values

OnDamage = Callable[[AuditError], None]

# What msgspec raises for bytes that are not JSON, are not UTF-8, or nest too deep.
NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)
_decode = msgspec.json.Decoder(dict).decode


class Erased(AuditError, Unreplayable):
    """An encrypted value is gone. That does not break the chain, but a replay can't do without it."""


class Record:
    """One line of a log. `fields` is its JSON; the methods give a field in a known type, or empty."""

    __slots__ = ("event", "fields", "line", "log")

    def __init__(self, log: StoredLog, line: int, fields: dict[str, Any]) -> None:
        self.log, self.line, self.fields = log, line, fields
        self.event: str = fields["event"]

    def __str__(self) -> str:
        return f"record {self.line - 1} ({self.event}, line {self.line} of {self.log})"

    def text(self, name: str) -> str:
        if type(value := self.fields.get(name)) is dict:
            value = self._decrypted(name)
        return value if type(value) is str else ""

    def integer(self, name: str) -> int | None:
        if type(value := self.fields.get(name)) is dict:
            value = self._decrypted(name)
        return value if type(value) is int and abs(value) < 1 << 63 else None

    def number(self, name: str) -> float | None:
        if type(value := self.fields.get(name)) is dict:
            value = self._decrypted(name)
        return value if type(value) is float and math.isfinite(value) else self.integer(name)

    def items(self, name: str, kind: type) -> list[Any]:
        found = self.json(name)
        return [each for each in found if type(each) is kind] if type(found) is list else []

    def is_digest(self, name: str) -> bool:
        """Whether the log holds only the digest of this field."""
        field = self.fields.get(name)
        return type(field) is dict and field.get("$type") == "digest"

    def is_encrypted(self, name: str) -> bool:
        field = self.fields.get(name)
        return type(field) is dict and field.get("encrypted") is True and "$sha256" in field

    def is_withheld(self, name: str) -> bool:
        return self.is_digest(name) or name in self.items("redacted", str)

    def encoded(self, name: str, max_bytes: int = values.MAX_BYTES) -> bytes:
        """The field's encoding, fetched if it is stored apart and not over `max_bytes`."""
        field = self.fields.get(name)
        if type(field) is not dict or "$sha256" not in field:
            return values.dump_json(field)
        session, digest = self.text("session"), str(field["$sha256"])[:80]
        try:
            with self.log.store.log(session).open_value(digest) as file:
                if file.seek(0, os.SEEK_END) > max_bytes:
                    return values.dump_json(field)
                file.seek(0)
                data = file.read()
        except (OSError, ConfigError) as error:
            if isinstance(error, FileNotFoundError) and self.is_encrypted(name):
                raise Erased(f"The {name} in {self} was erased, or is missing from the store.") from None
            why = getattr(error, "strerror", "the record names no session")
            raise self.error(f"can't read {name}: the value file {session}/{digest}: {why}") from None
        if hashlib.sha256(data).hexdigest() != digest:
            raise self.error(f"can't read {name}: its value file was altered, and does not match its digest")
        if not self.is_encrypted(name):
            return data
        with self._decrypting(shared="shared" in field) as cipher:
            return cipher.decrypt(data)

    def json(self, name: str, max_bytes: int = values.MAX_BYTES) -> Any:
        """The field as tagged JSON. One that is stored apart and over `max_bytes` stays a reference."""
        field = self.fields.get(name)
        if type(field) is not dict or "$sha256" not in field:
            return field
        with self.blamed():
            return values.load_json(self.encoded(name, max_bytes))

    def value(self, name: str, default: Any = None) -> Any:
        """The field as the Python value that was logged. A digest stays as it is."""
        if name not in self.fields or self.is_digest(name):
            return self.fields.get(name, default)
        with self.blamed():
            return values.decode(self.encoded(name))

    def blob(self, name: str) -> bytes | None:
        """The bytes that `LogWriter.put_blob` stored for this field, or None if they have been dropped."""
        with self.blamed():
            digest, salt = self.fields[name]["value"], bytes.fromhex(self.fields[name]["salt"])
            try:
                with self.log.store.log(self.text("session")).open_value(digest) as file:
                    data = file.read()
            except FileNotFoundError:
                return None
            except OSError as error:
                raise self.error(f"can't read {name}: {error.strerror}") from None
        if blob_digest(salt, [data]) != digest:
            raise self.error(f"can't read {name}: its value file was altered, and does not match its digest")
        if not self.fields[name].get("encrypted"):
            return data
        with self._decrypting() as cipher:
            return cipher.decrypt_with(salt, data, b"blob")

    def cipher(self) -> Cipher | None:
        """For a `session.start`: that of its log, if it is encrypted. Raises WrongSecret."""
        if self.text("values") != "encrypted":
            return None
        with self._decrypting() as cipher:
            if cipher.mark != self.text("secret"):
                raise WrongSecret
            return cipher

    def unredacted(self) -> "Record":
        """For a resume or replay, never a view: with the secrets, where an encrypted log has them too."""
        if "redacted" not in self.fields:
            return self
        fields, names = dict(self.fields), self.items("redacted", str)
        whole = [name for name in names if self.is_encrypted(name) and "whole" in fields[name]]
        fields |= {name: {"$sha256": fields[name]["whole"], "encrypted": True} for name in whole}
        fields["redacted"] = [name for name in names if name not in whole]
        return _Unredacted(self, fields) if whole else self

    def redacted(self) -> "Record":
        """As it is in the log, for whatever a person or the application is shown."""
        return self

    def error(self, problem: str) -> AuditError:
        return AuditError(f"{self.log}, line {self.line}: {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Blame this record for fields that are missing or of the wrong type."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, *NOT_JSON) as error:
            raise self.error(f"its {self.event} is malformed ({type(error).__name__}: {error})") from None

    def _decrypted(self, name: str) -> Any:
        if self.is_encrypted(name):
            with suppress(AuditError):
                return self.json(name)
        return None

    @contextmanager
    def _decrypting(self, shared: bool = False) -> Iterator[Cipher]:
        how = "with audit_secret= or --secret-file."
        if (secret := self.log.store.secret) is None:
            raise WrongSecret(f"The values of {self.log} are encrypted. Give their secret {how}")
        try:
            yield secret.cipher(common.PURPOSE) if shared else session_cipher(secret, self.text("session"))
        except WrongSecret:
            problem = f"The values of {self.log} were encrypted with another secret."
            raise WrongSecret(f"{problem} Give that one {how}") from None


class _Unredacted(Record):
    __slots__ = ("_logged",)

    def __init__(self, logged: Record, fields: dict[str, Any]) -> None:
        super().__init__(logged.log, logged.line, fields)
        self._logged = logged

    def redacted(self) -> Record:
        return self._logged


def read(
    log: StoredLog,
    on_damage: OnDamage | None = None,
    chain: Chain | None = None,
    start: int = 0,
    end: float = math.inf,
) -> Iterator[Record]:
    """The records of a log, in constant memory. A torn last line is left out.

    Only with a `chain` does reading prove anything: each line must then follow from those before it.
    A bad line raises AuditError, or goes to `on_damage` (once a log) and is skipped.
    """
    report = on_damage or _raise
    damaged = False
    try:
        for number, line in enumerate(log.lines(start, end), 1):
            if line[-1:] != b"\n" and chain is not None and len(line) < MAX_LINE:
                chain.torn = line
                return
            try:
                fields = _decode(line)
            except NOT_JSON:
                if line[-1:] != b"\n" and could_be_torn(line):
                    return
                fields = {}
            if type(fields.get("event")) is not str:
                problem: str | None = "breaks the chain" if chain else "is not a record"
            elif fields.get("v") != VERSION:
                problem = f"is in format {str(fields.get('v'))[:20]}, not {VERSION}. Upgrade coderuntime"
            else:
                problem = chain.follow(line[:-1], fields) if chain else None
            if problem is None:
                yield Record(log, number, fields)
            elif not damaged:
                damaged = True
                report(AuditError(f"{log}, line {number}, {problem}. Run `coderuntime audit verify` on it."))
    except OSError as error:
        report(AuditError(f"Can't read {log}: {error.strerror}."))


def with_children(
    records: Iterator[Record], read_child: Callable[[StoredLog], Iterator[Record]]
) -> Iterator[Record]:
    """A session's records and those of its descendants, in the order in which they were written."""
    sources: list[Iterator[Record]] = [records]
    ahead: list[tuple[str, int, Record]] = []
    seen: set[str] = set()

    def advance(index: int) -> None:
        if (record := next(sources[index], None)) is not None:
            heapq.heappush(ahead, (record.text("ts"), index, record))

    advance(0)
    while ahead:
        _, index, record = heapq.heappop(ahead)
        yield record
        advance(index)
        if record.event == "session.child" and (child := record.text("child")) not in seen:
            seen |= {child, record.log.session}
            with record.blamed():
                sources.append(read_child(record.log.store.log(child)))
            advance(len(sources) - 1)


def blob_digest(salt: bytes, blocks: Iterable[Bytes]) -> str:
    digest = hashlib.sha256(salt)
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def could_be_torn(line: bytes) -> bool:
    """Whether a write that was cut short could leave this. A power cut can pad a file with zeros."""
    kept, start = line.partition(b"\0")[0], b'{"v":1,"seq":'
    return len(line) < MAX_LINE and (kept.startswith(start) or start.startswith(kept))


def _raise(error: AuditError) -> None:
    raise error from None

"""Find logs and stream their records. Reading proves nothing about a log: `verify` does that."""

import hashlib
import math
import os
import re
import stat
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Any

import msgspec

from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.wire import values

__all__ = ["OnDamage", "Record", "find_logs", "read"]

# Large values go to files, so a line this long is garbage, and must not be taken into memory whole.
MAX_LINE = 32 << 20
SESSION_ID = re.compile(r"[A-Za-z0-9_-]{1,200}")
DIGEST = re.compile(r"[0-9a-f]{64}")
# What msgspec raises for bytes that are not JSON, are not UTF-8, or nest too deep.
NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)

OnDamage = Callable[[AuditError], None]

_decode = msgspec.json.Decoder(dict).decode


class Record:
    """One line of a log. `fields` is its JSON; the methods give a field in a known type, or empty."""

    __slots__ = ("event", "fields", "line", "log")

    def __init__(self, log: Path, line: int, fields: dict[str, Any]) -> None:
        self.log = log
        self.line = line
        self.fields = fields
        self.event: str = fields["event"]

    def text(self, name: str) -> str:
        value = self.fields.get(name)
        return value if type(value) is str else ""

    def integer(self, name: str) -> int | None:
        value = self.fields.get(name)
        return value if type(value) is int and abs(value) < 1 << 63 else None

    def number(self, name: str) -> float | None:
        value = self.fields.get(name)
        return value if type(value) is float and math.isfinite(value) else self.integer(name)

    def json(self, name: str, max_bytes: int = values.MAX_BYTES) -> Any:
        """The field as tagged JSON. One whose file is over `max_bytes` stays `{"$sha256": ...}`."""
        value = self.fields.get(name)
        if type(value) is not dict or "$sha256" not in value:
            return value
        try:
            with open_value(self.log, self.text("session"), value["$sha256"]) as file:
                if os.fstat(file.fileno()).st_size > max_bytes:
                    return value
                data = file.read()
            if hashlib.sha256(data).hexdigest() != value["$sha256"]:
                raise AuditError("its value file does not match its digest")
            return values.load_json(data)
        except (AuditError, OSError, *NOT_JSON) as error:
            raise self.error(f"can't read {name}: {error}") from None

    def value(self, name: str) -> Any:
        """The field as the Python value that was logged. Raises AuditError if only its digest was kept."""
        tree = self.json(name)
        if is_digest(tree):
            raise self.error(f"only a digest of {name} was stored")
        try:
            return values.from_json(tree)
        except (ValueError, RecursionError) as error:
            raise self.error(f"can't read {name}: {error}") from None

    def error(self, problem: str) -> AuditError:
        return AuditError(f"{self.log}, line {self.line}: {problem}")


def find_logs(target: str | os.PathLike[str] | None, folder: Path) -> list[Path]:
    """The logs that `target` names: a file, a folder, or a session in `folder` by its id or the id's start.

    None means all of `folder`. A folder's logs come oldest first.
    """
    given = Path(folder if target is None else target)
    try:
        # <audit>/<session> is a folder too, that of the session's value files.
        beside = given.parent / f"{given.name}.jsonl"
        if target is not None and SESSION_ID.fullmatch(given.name) and beside.is_file():
            return [beside]
        if given.is_dir():
            return sorted(_logs_in(given), key=_start_order)
        if given.exists():
            return [given]
        if target is None or not SESSION_ID.fullmatch(name := os.fspath(target).removesuffix(".jsonl")):
            raise ConfigError(f"There is no log or audit folder at {given}.")
        found = [log for log in _logs_in(folder) if log.stem.startswith(name)] if folder.is_dir() else []
    except OSError as error:
        raise ConfigError(f"Can't read {error.filename or given}: {error.strerror}.") from None
    found = [log for log in found if log.stem == name] or found
    if not found:
        raise ConfigError(f"{name} is no file or folder, and no session in {folder}. Try --audit DIR.")
    if len(found) > 1:
        raise ConfigError(f"{len(found)} sessions in {folder} start with {name}. Give more of the id.")
    return found


def read(log: Path, on_damage: OnDamage | None = None) -> Iterator[Record]:
    """The records of a log, in constant memory. A torn last line is left out.

    A line that is no record raises AuditError, or goes to `on_damage` (once a log) and is skipped.
    """
    damaged = False
    try:
        with open_regular(log) as file:
            for number, line in enumerate(lines(file), 1):
                try:
                    fields = _decode(line)
                    if type(fields.get("event")) is str and fields.get("v") == 1:
                        yield Record(log, number, fields)
                        continue
                    problem = "not a record of log format 1"
                except NOT_JSON:
                    if line[-1:] != b"\n" and len(line) < MAX_LINE and could_be_torn(line):
                        return
                    problem = "not a JSON object"
                error = AuditError(f"{log}, line {number}: {problem}. Run `coderuntime audit verify` on it.")
                if on_damage is None:
                    raise error
                if not damaged:
                    damaged = True
                    on_damage(error)
    except OSError as cause:
        error = AuditError(f"Can't read {log}: {cause.strerror}.")
        if on_damage is None:
            raise error from None
        on_damage(error)


def lines(file: BufferedReader) -> Iterator[bytes]:
    return iter(partial(file.readline, MAX_LINE), b"")


def could_be_torn(line: bytes) -> bool:
    """Whether a write that was cut short could leave this. A power cut can pad a file with zeros."""
    line, start = line.partition(b"\0")[0], b'{"v":1,"seq":'
    return line.startswith(start) or start.startswith(line)


def open_regular(path: Path) -> BufferedReader:
    """Open a file, refusing a pipe or a device, which could be read for ever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "not a regular file")
    return BufferedReader(FileIO(descriptor), 1 << 16)


def open_value(log: Path, session: str, digest: object) -> BufferedReader:
    if type(digest) is not str or not DIGEST.fullmatch(digest) or not SESSION_ID.fullmatch(session):
        raise AuditError("it does not name a value file")
    try:
        return open_regular(log.parent / session / digest)
    except OSError as error:
        raise AuditError(f"the value file {session}/{digest} can't be read: {error.strerror}") from None


def is_digest(tree: object) -> bool:
    return type(tree) is dict and tree.get("$type") == "digest"


def _logs_in(folder: Path) -> list[Path]:
    return [folder / name for name in os.listdir(folder) if name.endswith(".jsonl")]


def _start_order(log: Path) -> tuple[bytes, str]:
    try:
        with open_regular(log) as file:
            return os.read(file.fileno(), 80).partition(b'"ts":"')[2][:27], log.name
    except OSError:
        return b"", log.name

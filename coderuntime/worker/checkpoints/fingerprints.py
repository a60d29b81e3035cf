"""Tell whether a replay made the same values, even of those that can't be saved."""

import copyreg
import gc
import hashlib
import io
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, GeneratorType, SimpleNamespace
from typing import Any, NamedTuple

from coderuntime.worker.checkpoints.known import Known
from coderuntime.worker.checkpoints.pickler import Pickler

_SHARED_HARMLESSLY = (type(None), bool, int, float, bytes, tuple, frozenset, CodeType)


class Fingerprint(NamedTuple):
    digest: bytes | None
    """None if looking failed, as for lack of memory."""
    is_complete: bool
    """False if native code holds a part that can't be seen."""
    parts: dict[int, Any]
    """By `id`, what it is made of that could be changed, or that loading would make anew."""


def fingerprint(values: Iterable[Any], known: Known) -> Fingerprint:
    reader = _Reader(known)
    try:
        for value in values:
            reader.dump(value)
    except Exception:
        return Fingerprint(None, False, reader.parts)
    return Fingerprint(reader.digest.digest(), reader.is_complete, reader.parts)


class _Reader(Pickler):
    """What it writes can't be loaded. It describes whatever `Pickler` would refuse."""

    def __init__(self, known: Known) -> None:
        self.digest, self.is_complete, self.parts = hashlib.sha256(), True, dict[int, Any]()
        super().__init__(SimpleNamespace(write=self.digest.update), known)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # Whether two equal strings are one object is an accident.
            self.digest.update(value.encode(errors="surrogatepass"))
            return len(value)
        if type(value) in (list, dict, set, bytearray) and id(value) not in self.names:
            self.parts[id(value)] = value
        return self.names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # Marshalled, it would depend on reference counts.
            return tuple, ((value.co_filename, value.co_qualname, value.co_firstlineno),)
        try:
            reduced = super().reducer_override(value)
            if reduced is NotImplemented and callable(value) and hasattr(value, "__qualname__"):
                return reduced
            if reduced is NotImplemented:
                reducer = self.dispatch_table.get(type(value)) or copyreg.dispatch_table.get(type(value))
                reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            reduced = list, (), None, iter([type(value).__name__, *self._describe(value)])
        if not isinstance(value, _SHARED_HARMLESSLY):
            self.parts[id(value)] = value
        return reduced

    def _describe(self, value: Any) -> list[Any]:
        sqlite = sys.modules.get("sqlite3")
        if isinstance(value, GeneratorType):
            return [value.gi_frame and value.gi_frame.f_lasti, *_referents(value)]
        if isinstance(value, io.IOBase):
            with suppress(OSError):  # A text file has no position while it is being iterated.
                return [getattr(value, "name", None), value.tell()]
            return [getattr(value, "name", None)]
        if sqlite and isinstance(value, sqlite.Connection):
            _, _, file = sqlite.Connection.execute(value, "pragma database_list").fetchone()[:3]
            with suppress(sqlite.OperationalError):  # An empty database has no bytes.
                return [value.total_changes, file or value.serialize()]
            return [value.total_changes]
        if sqlite and isinstance(value, sqlite.Cursor):
            return [value.connection, value.description, value.rowcount, value.lastrowid]
        if hasattr(value, "hexdigest") and type(value).__module__.startswith("_"):
            return [value.digest(32) if value.name.startswith("shake") else value.digest()]
        self.is_complete = False
        return _referents(value)


def _referents(value: Any) -> list[Any]:
    return [each for each in gc.get_referents(value) if type(each).__name__ != "frame"]

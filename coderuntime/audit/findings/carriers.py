"""Files and other stored things into which some session has put sensitive data."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import msgspec

from coderuntime.audit.findings.finding import Place
from coderuntime.audit.findings.matching import Parts, parts_of
from coderuntime.audit.findings.sources import Result, Source
from coderuntime.core.journal.store import StoredLog

_MOST_PARTS, _FEW_PARTS, _ROOM = 5000, 50, 48 << 20
_MOST_WRITES, _MOST_CHANGES, _LONGEST_ROUTE = 20, 500_000, 24


@dataclass(frozen=True, slots=True)
class Carrier:
    """`parts` are the packed parts of the source that were written. Without them, all of the file counts.

    `beside` is text that was written together with data which the log hides.
    """

    source: Source
    written: Place
    parts: bytes
    digest: str
    beside: bytes

    def unpacked(self) -> Parts:
        return Parts(msgspec.msgpack.decode(self.parts, type=dict[bytes, int]))


class Carriers:
    """Sessions are read one by one, but ran side by side. So this also notes who must be read again."""

    def __init__(self) -> None:
        self.stale: set[StoredLog] = set()
        self._at: dict[str, list[Carrier]] = {}
        self._known: set[tuple[str, Place, Place]] = set()
        self._readers: dict[int, list[tuple[str, StoredLog]]] = {}
        self._before: dict[int, int] = {}
        self._room = _ROOM

    def note_read(self, name: str, ts: str, reader: StoredLog) -> None:
        readers = self._readers.setdefault(hash(name), [])
        if not readers or readers[-1][0] <= ts:
            if readers and readers[-1][1] == reader:
                readers.pop()
            readers.append((ts, reader))
        else:
            insort(readers, (ts, reader), key=lambda each: each[0])

    def note_change(self, before: str, after: str) -> None:
        """A file was added to or edited, and so may still have what it had."""
        if len(self._before) < _MOST_CHANGES:
            self._before[hash(after)] = hash(before)

    def add(
        self,
        name: str,
        source: Source,
        written: Place,
        parts: dict[bytes, int],
        digest: str,
        beside: bytes,
        writer: StoredLog,
    ) -> None:
        if (key := (name, source.route[0], written)) in self._known or len(source.route) > _LONGEST_ROUTE:
            return
        self._known.add(key)
        step = len(parts) // (_MOST_PARTS if self._room > 0 else _FEW_PARTS) + 1
        packed = msgspec.msgpack.encode(dict(islice(parts.items(), 0, None, step))) if parts else b""
        self._room -= len(packed)
        source = replace(source, parts=Parts({}), route=(*source.route, written), files=(*source.files, name))
        carrier = Carrier(source, written, packed, digest, beside)
        for label in filter(None, (name, digest)):
            insort(self._at.setdefault(label, []), carrier, key=lambda each: each.written.ts)
            readers = self._readers.get(hash(label), [])
            later = bisect_right(readers, written.ts, key=lambda each: each[0])
            self.stale.update(reader for _, reader in readers[later:] if reader != writer)

    def has(self, name: str) -> bool:
        return name in self._at

    def sources(self, name: str, read: Place, result: Result | None, is_file: bool) -> Iterator[Source]:
        """What a read of `name` brings in. `result` is None where the call passes the file on unseen."""
        carriers, seen = self._at.get(name, []), set()
        end = bisect_right(carriers, read.ts, key=lambda each: each.written.ts)
        for carrier in reversed(carriers[max(end - _MOST_WRITES, 0) : end]):
            source = replace(carrier.source, route=(*carrier.source.route, read), origin="")
            if source.route[0] in seen or (result and is_file and not self._may_hold(carrier, result)):
                continue
            if carrier.parts:
                source.parts, source.hidden, source.unread = carrier.unpacked(), False, False
            if result and not carrier.parts:
                source.parts, source.hidden, source.unread = result.parts(), result.hidden, result.unread
                if not (is_file or result.unread or result.hidden):  # Another action may read other fields.
                    if not (fields := [each for each in result.leaves if carrier.beside in each[1]]):
                        continue
                    if len(result.leaves) > 1:
                        source.parts, source.doubtful = parts_of(fields), not carrier.beside
            seen.add(source.route[0])
            source.digest = result.digest if result else ""
            yield source

    def _may_hold(self, carrier: Carrier, result: Result) -> bool:
        """Logs don't say which workspace a path is in, so the content has to agree."""
        if not carrier.digest or not (digests := result.digests()):
            return True
        wanted = hash(carrier.digest)
        for digest in digests:
            version: int | None = hash(digest)
            for _ in range(1000):
                if version is None or version == wanted:
                    break
                version = self._before.get(version)
            if version == wanted:
                return True
        return bool(carrier.parts) and result.has(carrier.unpacked())

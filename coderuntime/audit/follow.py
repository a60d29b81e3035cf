"""Export what a store's logs have gained since a cursor last passed over them."""

import hashlib
import sys
from array import array
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.cursor import Cursor, Place
from coderuntime.audit.export import record_row
from coderuntime.audit.filters import Filter
from coderuntime.audit.locating import ignore, own_logs, start_of
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.chain import is_signed, key_of
from coderuntime.core.journal.reader import OnDamage, Record, read
from coderuntime.core.journal.store import SESSION_ID, SUFFIX, Store, StoredLog
from coderuntime.stores.changes import change_marks

Row = dict[str, Any]


class Follower:
    """A log's place in `cursor` moves only once its last row has been taken, so saving it is always safe."""

    def __init__(
        self,
        store: Store,
        only: Collection[str] | None,
        cursor: Cursor,
        chosen: Filter,
        key: bytes | None,
        on_damage: OnDamage,
    ) -> None:
        self._store, self._only, self.cursor = store, only, cursor
        self._chosen, self._key, self._on_damage = chosen, key, on_damage
        self._unreadable: set[str] = set()
        self.moved = False
        """Whether the cursor has changed. Whoever saves it resets this."""

    def poll(self) -> Iterator[Iterator[Row]]:
        """The new rows of each log that has changed."""
        places, marks = self.cursor.logs, change_marks(self._store)
        before = dict(places)
        for name, mark in sorted(marks.items()):
            session, place = name.removesuffix(SUFFIX), places.get(name)
            if (self._only is not None and name not in self._only) or not SESSION_ID.fullmatch(session):
                continue
            # A host that dies leaves no record of it, but its calls are no longer running.
            if (
                not place
                or place.mark != mark
                or (place.running and not self._store.log(session).is_leased())
            ):
                yield self._rows(self._store.log(session), mark)
        own = own_logs(self._store) if self._only is None else ()
        for log in own:
            if (place := places.get(log.name, Place())).mark != (mark := str(log.size())):
                if log == self._store.prune_log() and place.mark:
                    self._report_lost(log, place, before)
                yield self._rows(log, mark)
        for name in places.keys() - marks.keys() - {log.name for log in own}:
            del places[name]
            self.moved = True

    def _rows(self, log: StoredLog, mark: str) -> Iterator[Row]:
        try:
            place, ends, head = self._look(log, self.cursor.logs.get(log.name, Place()))
            moved = Place(place.first, head, ends[-1], ends[-2] if len(ends) > 1 else 0, [], mark)
            records = read(log, partial(self._damaged, log), start=ends[0], end=ends[-1])
            if self.cursor.rows == "calls":
                yield from self._calls(log, records, ends, place, moved)
            elif self._chosen.may_hold(log):
                new = (each for each in records if ends[each.line] > place.end)
                yield from (record_row(each) for each in new if self._chosen.spans(each.text("ts")))
        except FileNotFoundError:
            moved = self.cursor.logs.get(log.name, Place(mark=mark))
        except OSError as error:  # Its place stays, so each poll tries again.
            if log.name not in self._unreadable:
                self._report(log, f"can't be read: {error.strerror}")
            self._unreadable.add(log.name)
            return
        self._unreadable.discard(log.name)
        self.cursor.logs[log.name], self.moved = moved, True

    def _damaged(self, log: StoredLog, _: AuditError) -> None:
        if isinstance(cause := sys.exception(), OSError):  # The reader has stopped short.
            raise cause
        self._report(log, "has lines that are not records")

    def _look(self, log: StoredLog, place: Place) -> tuple[Place, "array[int]", str]:
        """Gives the place that still holds, where each whole line from there on ends, and the last digest."""
        first = next(log.lines(), b"")
        if place.first != (digest := _digest(first)):
            place = Place(digest)
        key = self._key if log.name.endswith(SUFFIX) else None
        key = key_of(first[:-1], key) or key
        ends, head, fits, forged = array("q", [place.start]), "", not place.end, False
        for line in log.lines(place.start):
            if not line.endswith(b"\n"):
                break  # It is being written, or a resume will cut it off.
            ends.append(ends[-1] + len(line))
            head = _digest(line)
            if ends[-1] == place.end:
                fits = head == place.head
            elif ends[-1] > place.end and key is not None:
                forged |= not is_signed(line[:-1], key)
        if not fits:
            self._report(log, "was cut or rewritten, so it is exported again from its start")
            return self._look(log, Place())
        if forged:
            self._report(log, "has lines that are not signed with this key")
        return place, ends, head

    def _calls(
        self, log: StoredLog, records: Iterator[Record], ends: "array[int]", place: Place, moved: Place
    ) -> Iterator[Row]:
        """A row for each call that has ended, waits for an approver, or has lost its host."""
        may_end = log.is_leased() or any(line.endswith(b"\n") for line in log.lines(moved.end))
        opening = [start] if place.start and (start := start_of(log)) else []  # It has the labels.
        for call in walk(log, ignore, chain(opening, records)):
            if type(call) is not CallView:
                continue
            number = call.start.integer("call") or 0
            if call.end is None and call.abandoned_by is None:
                moved.start = min(moved.start, ends[call.logged.first.line - 1])
            if call.status in ("running", "unknown") and call.end is None and may_end:
                if number in place.running or ends[call.start.line] > place.end:
                    moved.running.append(number)
                continue
            last = max(each.line for each in (call.start, call.answer, call.end, call.abandoned_by) if each)
            if (ends[last] > place.end or number in place.running) and self._chosen.takes(call):
                yield call.row()

    def _report_lost(self, prune_log: StoredLog, place: Place, before: dict[str, Place]) -> None:
        for record in read(prune_log, ignore, start=place.end):
            name = record.text("removed") + SUFFIX
            known = (each.get(name, Place()) for each in (before, self.cursor.logs))
            if not any(each.head == record.text("head") and not each.running for each in known):
                self._on_damage(
                    AuditError(
                        f"{name} was pruned before all of it was exported. Give `audit prune` --cursor."
                    )
                )

    def _report(self, log: StoredLog, problem: str) -> None:
        self._on_damage(AuditError(f"{log} {problem}. Run `coderuntime audit verify` on it."))


def _digest(line: bytes) -> str:
    return hashlib.sha256(line.removesuffix(b"\n")).hexdigest()

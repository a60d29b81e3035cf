"""Keep the store's list of the logs in which a request may wait, so that nobody has to read them all.

A log is marked before its request is written, and unmarked only once the answer is on the disk. A crash can
so leave a mark too many, which runs out with its request, but never one too few.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from coderuntime.core.errors import AuditError
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import Lease

REQUEST = "approval.request"
_HOUR = 3600


class Waiting:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.open: dict[str, int] = {}
        """Each unanswered request, with the hour by which it has expired. One mark so serves many."""
        self._marks: set[int] = set()
        self._made: set[int] = set()
        for record in records:
            if self.open or record.event == REQUEST:
                with record.blamed():
                    self.take(record.fields)
            if record.event == "run.end":
                self._marks.clear()

    def mark(self, request: Mapping[str, Any], lease: Lease) -> None:
        if (until := _until(request)) not in self._made:
            lease.mark_waiting(until)
            self._made.add(until)
        self.take(request)

    def unmark(self, lease: Lease) -> None:
        """Call it when all records are written."""
        if self._marks and not self.open:
            marks, self._marks, self._made = self._marks, set(), set()
            with suppress(AuditError):
                lease.sync()
                lease.unmark_waiting(marks)

    def take(self, record: Mapping[str, Any]) -> None:
        if record["event"] == REQUEST:
            self.open[record["id"]] = until = _until(record)
            self._marks.add(until)
        elif record["event"] == "approval.decision":
            self.open.pop(record["id"], None)
        elif record["event"] == "run.end":
            self.open.clear()


def _until(request: Mapping[str, Any]) -> int:
    expires_at = datetime.fromisoformat(str(request["expires_at"]))
    return (int(expires_at.timestamp()) // _HOUR + 1) * _HOUR

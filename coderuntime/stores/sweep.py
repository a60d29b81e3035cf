"""Mark the logs in a folder that wait but have no mark: an older version wrote them, or they were copied in.

Only a look at every file's time can show those. So a large folder is swept seldom enough for that to cost
a thousandth of the time at most, and a small one always.
"""

import os
import time
from contextlib import suppress

from coderuntime.core.errors import AuditError
from coderuntime.core.journal.folder import FolderStore, LogFile
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.waiting import Waiting

_FEW_LOGS, _SECONDS_PER_LOG = 200, 0.01
_CLOCK_SLACK = 2  # A file's time is coarser than the clock.
_TAIL_BYTES, _DAY = 400, 86_400


def sweep(store: FolderStore) -> list[LogFile]:
    """Gives the logs that have changed and may wait, which also serves where the folder can't be written."""
    note, began = store.marks / "swept", time.time()
    try:
        last, count = map(float, note.read_bytes().split())
    except (OSError, ValueError):
        last = count = 0
    if last <= began < last + (count - _FEW_LOGS) * _SECONDS_PER_LOG:
        return []
    logs, since = store.logs(), last - _CLOCK_SLACK if last <= began else 0
    found = {log: marks for log in logs if (marks := _marks_for(log, since))}
    with suppress(OSError):
        for log, marks in found.items():
            for until in marks:
                store.mark_waiting(log.session, until)
        if logs:
            store.marks.mkdir(mode=0o700, exist_ok=True)
            note.write_text(f"{began} {len(logs)}\n")
    return list(found)


def _marks_for(log: LogFile, since: float) -> set[int]:
    now = time.time()
    try:
        if os.stat(log.path).st_ctime < since or _has_ended(log):
            return set()
        return {until for until in Waiting(read(log)).open.values() if until > now}
    except (AuditError, OSError):  # It is tried again for a day, and whoever reads it reports why it fails.
        return {(int(now) // _DAY + 2) * _DAY}


def _has_ended(log: LogFile) -> bool:
    last = [b"", *log.lines(max(log.size() - _TAIL_BYTES, 0))][-1]
    return not last or (last.startswith(b'{"v":') and b'"event":"session.end"' in last)

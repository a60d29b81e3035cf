"""The files that capabilities keep with a session in PostgreSQL, such as staged writes."""

import errno
import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from coderuntime.core.errors import AuditError
from coderuntime.core.journal.storage import PieceReader, in_pieces
from coderuntime.stores.lease import HELD, PostgresLease

if TYPE_CHECKING:
    from coderuntime.stores.postgres import PostgresLog

_OF_LOG = "FROM coderuntime_state WHERE log = (SELECT id FROM coderuntime_logs WHERE name = %(log)s)"
_NAMES = f"SELECT name {_OF_LOG} AND start = 0"
_LAST = f"{_OF_LOG} AND name = %(name)s AND start <= %(start)s ORDER BY start DESC LIMIT 1"
_FILE = "log = %(id)s AND name = %(name)s AND EXISTS (SELECT FROM held)"
# The file then ends with this piece, so sending it again does no harm.
_WRITE = f"""
    WITH {HELD}, later AS (DELETE FROM coderuntime_state WHERE {_FILE} AND start > %(start)s),
    earlier AS (
        UPDATE coderuntime_state SET data = substr(data, 1, (%(start)s - start)::int)
        WHERE {_FILE} AND start + length(data) > %(start)s
            AND start = (SELECT max(start) FROM coderuntime_state WHERE {_FILE} AND start < %(start)s)
    ), piece AS (
        INSERT INTO coderuntime_state SELECT id, %(name)s, %(start)s, %(data)b FROM held
        ON CONFLICT (log, name, start) DO UPDATE SET data = excluded.data
    ) SELECT 1 FROM held
"""
_REMOVE = f"WITH {HELD}, gone AS (DELETE FROM coderuntime_state WHERE {_FILE}) SELECT 1 FROM held"
# The count makes the old file go first. Sent again, this finds nothing to move and so deletes nothing.
_RENAME = f"""
    WITH {HELD}, replaced AS (
        DELETE FROM coderuntime_state WHERE log = %(id)s AND name = %(new)s AND name <> %(name)s
            AND EXISTS (SELECT FROM coderuntime_state WHERE {_FILE})
        RETURNING 1
    ), moved AS (
        UPDATE coderuntime_state SET name = %(new)s WHERE {_FILE} AND (SELECT count(*) FROM replaced) >= 0
    ) SELECT 1 FROM held
"""


@dataclass(frozen=True, slots=True)
class PostgresState:
    log: "PostgresLog"
    lease: PostgresLease | None

    def names(self) -> list[str]:
        return [name for (name,) in self.log.store.database.execute(_NAMES, {"log": self.log.name})]

    def open(self, name: str) -> BinaryIO:
        (size,) = self._last("start + length(data)", name, (1 << 63) - 1)
        return io.BufferedReader(PieceReader(name, size, partial(self._last, "start, data", name)))

    def write(self, name: str, blocks: Iterable[bytes], *, at: int = 0) -> None:
        start = at
        for piece in in_pieces(blocks):
            self._change(_WRITE, name=name, start=start, data=piece)
            start += len(piece)
        if start == at:
            self._change(_WRITE, name=name, start=at, data=b"")

    def rename(self, name: str, new_name: str) -> None:
        self.open(name).close()
        self._change(_RENAME, name=name, new=new_name)

    def remove(self, name: str) -> None:
        self._change(_REMOVE, name=name)

    def _last(self, columns: str, name: str, position: int) -> Any:
        """Of the last row that starts at or before `position`."""
        given = {"log": self.log.name, "name": name, "start": position}
        if not (rows := self.log.store.database.execute(f"SELECT {columns} {_LAST}", given)):
            raise FileNotFoundError(errno.ENOENT, "it is not in the database")
        return rows[0]

    def _change(self, statement: str, **given: Any) -> None:
        if self.lease is None:
            raise AuditError(f"Only the process that has {self.log} open can change its files.")
        self.lease.change(statement, **given)

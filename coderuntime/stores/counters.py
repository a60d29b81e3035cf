"""The counts that the sessions of a database share. Their time is the database's, so hosts need not agree."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from coderuntime.core.policy.counts import Changed, Update

if TYPE_CHECKING:
    from coderuntime.stores.connection import Connection
    from coderuntime.stores.database import Database

# A count may have no row to lock yet. Locks are taken in one order, so two calls never wait for each other.
_LOCK = "SELECT pg_advisory_xact_lock(each) FROM unnest(%s::bigint[]) AS each"
_READ = """
    SELECT extract(epoch FROM clock_timestamp())::float8, key, data
    FROM (SELECT) AS always LEFT JOIN coderuntime_counts ON key = ANY(%s)
"""
_PAGE = "SELECT key, data, expires FROM coderuntime_counts WHERE key > %s ORDER BY key LIMIT 1000"
_WRITE = """
    INSERT INTO coderuntime_counts SELECT * FROM unnest(%s::text[], %s::bytea[], %s::float8[])
    ON CONFLICT (key) DO UPDATE SET data = excluded.data, expires = excluded.expires
"""
_SWEEP = """
    DELETE FROM coderuntime_counts WHERE key IN (
        SELECT key FROM coderuntime_counts WHERE expires < %s LIMIT 100 FOR UPDATE SKIP LOCKED
    )
"""


def change_counts(database: "Database", keys: Sequence[str], update: Update) -> None:
    def change(connection: "Connection") -> None:
        connection.execute(_LOCK, [sorted({int(key[:15], 16) for key in keys})])
        rows = connection.execute(_READ, [list(keys)]).fetchall()
        now = rows[0][0]
        if changed := update({key: data for _, key, data in rows if key is not None}, now):
            data, expiries = zip(*changed.values(), strict=True)
            connection.execute(_WRITE, [list(changed), list(data), list(expiries)])
            connection.execute(_SWEEP, [now])

    database.repeatable(change)


def all_counts(database: "Database") -> Changed:
    found: dict[str, tuple[bytes, float | None]] = {}
    while rows := database.execute(_PAGE, [next(reversed(found), "")]):
        found |= {key: (data, expires) for key, data, expires in rows}
    return found

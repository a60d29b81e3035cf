"""What must be known of SQLite's and DuckDB's files, so that working on a copy of one loses nothing."""

import errno
import io

from coderuntime.worker.contents import Content, Lent

JOURNAL, LOG, INDEX, DUCK_LOG = "-journal", "-wal", "-shm", ".wal"
"""What they add to a database's name. Ours is never written, so an index shows another program at work."""
_SQLITE, _DUCK = b"SQLite format 3\0", b"DUCK"


def owner_of(path: str) -> str | None:
    """The database that a file of this name would belong to."""
    endings = (JOURNAL, LOG, INDEX, DUCK_LOG)
    return next((path.removesuffix(each) for each in endings if path.endswith(each)), None)


def is_database(content: Content) -> bool:
    return (head := content.read(0, 16)) == _SQLITE or head[8:12] == _DUCK


def is_in_wal_mode(found: Content | Lent) -> bool:
    if isinstance(found, Content):
        head = found.read(0, 20)
    else:
        with io.FileIO(found.open_to_read()) as file:
            head = file.read(20)
    return head.startswith(_SQLITE) and head[18:] == b"\2\2"


def is_mid_transaction(journal: Content) -> bool:
    """SQLite gives its journal a header before it puts uncommitted pages into the database."""
    return any(journal.read(0, 8))


def in_use(path: str) -> OSError:
    return OSError(
        errno.EROFS,
        f"another program has {path} open in WAL mode, so a snippet can only read it. Use caps.db to change "
        f"it. If that program has ended, open and close it outside the sandbox, to remove {path}{INDEX}",
    )

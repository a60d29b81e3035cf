"""What must be known of SQLite's and DuckDB's files, so that working on a copy of one loses nothing.

A database and its log are of use only together, and no call writes two files at once. So the files beside a
database stay in the worker, and the workspace gets one file that has every commit.
"""

import errno
import io
import re
import struct
import sys

from coderuntime.worker import duck
from coderuntime.worker.contents import Content, Lent, copy_of
from coderuntime.worker.stores import IN_MEMORY, PrivateFiles

JOURNAL, LOG, INDEX, DUCK_LOG = "-journal", "-wal", "-shm", ".wal"
_BESIDE = re.compile(r"(.+?)(-journal|-wal|-shm|(?:\.checkpoint|\.recovery)?\.wal(?:\.\w+)?)", re.DOTALL)
_SQLITE, _DUCK = b"SQLite format 3\0", b"DUCK"
_LOG_HEAD, _FRAME_HEAD = struct.Struct(">8xI4x8s8x"), struct.Struct(">II8s8x")  # sqlite.org/fileformat2.html
_MERGING = f"{IN_MEMORY}/.merging"


def split(path: str) -> tuple[str, str]:
    """The database that a file of this name would belong to, and the ending. Both are empty if none."""
    return (match[1], match[2]) if (match := _BESIDE.fullmatch(path)) else ("", "")


def endings(found: Content | Lent) -> tuple[str, ...]:
    """Of the files that it has beside it while a program is at work on it. None unless it is a database."""
    if isinstance(found, Content):
        head = found.read(0, 20)
    else:
        with io.FileIO(found.open_to_read()) as file:
            head = file.read(20)
    if head.startswith(_SQLITE):
        return (INDEX, LOG) if head[18:] == b"\2\2" else (JOURNAL,)
    return (DUCK_LOG,) if head[8:12] == _DUCK else ()


def in_use(path: str, ending: str) -> OSError:
    return OSError(
        errno.EROFS,
        f"{path}{ending} shows that another program is using {path}, or crashed while it did, so a snippet "
        "can only read the database. Use caps.db to change a SQLite file, and read_only=True in DuckDB",
    )


def is_mid_transaction(journal: Content) -> bool:
    """SQLite gives its journal a header before it puts uncommitted pages into the database."""
    return any(journal.read(0, 8))


def merge_sqlite(database: Content, log: Content) -> Content:
    """A copy with the log's commits. SQLite's own checkpoint stops part-way while a query is open."""
    merged, pages = copy_of(database), dict[int, int]()
    page_size, salt = _LOG_HEAD.unpack(log.read(0, _LOG_HEAD.size))
    step = _FRAME_HEAD.size + page_size
    for at in range(_LOG_HEAD.size, log.size - step + 1, step):
        page, pages_after_commit, its_salt = _FRAME_HEAD.unpack(log.read(at, _FRAME_HEAD.size))
        if its_salt != salt:  # The rest is left from before the log last began again.
            break
        pages[page] = at + _FRAME_HEAD.size
        if pages_after_commit:
            for number, start in pages.items():
                merged.write((number - 1) * page_size, log.read(start, page_size))
            merged.truncate(pages_after_commit * page_size)
            pages.clear()
    return merged


def merge_duckdb(database: Content, log: Content, temporary: PrivateFiles) -> Content | None:
    """A copy with the log's commits. None if DuckDB can't open it, as when it is encrypted."""
    temporary.write(_MERGING, merged := copy_of(database))
    temporary.write(_MERGING + DUCK_LOG, copy_of(log))
    try:
        with duck.connect(_MERGING, config={"threads": 1}) as connection:
            connection.execute("checkpoint")
    except sys.modules["duckdb"].Error:
        return None
    finally:
        for path in (_MERGING, _MERGING + DUCK_LOG):
            if path in temporary:
                temporary.delete(path)
    return merged

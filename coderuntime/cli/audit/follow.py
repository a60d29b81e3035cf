"""`audit export --follow` and `--cursor`: rows reach their file before the cursor says that they have."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import UnsupportedOperation
from pathlib import Path
from stat import S_ISREG
from typing import TextIO

from coderuntime.audit.cursor import Cursor, name_of
from coderuntime.audit.export import write_jsonl
from coderuntime.audit.filters import Filter
from coderuntime.audit.follow import Follower
from coderuntime.audit.locating import Selection
from coderuntime.cli.audit.options import check_apart, writing
from coderuntime.cli.audit.printing import Damage, tell
from coderuntime.core.errors import ConfigError, StoreUnavailable

_POLL_SECONDS, _SAVE_SECONDS, _RETRY_SECONDS = 0.5, 2, 5


def export_new(
    found: Selection,
    chosen: Filter,
    key: bytes | None,
    path: Path | None,
    output: Path | None,
    *,
    records: bool,
    follow: bool,
) -> None:
    store, damage = found.store, Damage()
    cursor = Cursor(1, name_of(store), "records" if records else "calls")
    if path is not None:
        check_apart(path, [store.prune_log()])
        if output and output.resolve() == path.resolve():
            raise ConfigError("The cursor and the output are the same file. Give each its own.")
        if (stored := Cursor.load(path, store) or cursor).rows != cursor.rows:
            raise ConfigError(f"The cursor {path} is for an export of {stored.rows}. Give another one.")
        (cursor := stored).save(path)  # So that one which can't be written fails before any row is.
    only = None if found.whole else {log.name for log in found.logs}
    follower = Follower(store, only, cursor, chosen, key, damage)
    while True:
        try:
            with _appending(output, found) as out:  # Opened each time, as the file may have been rotated.
                _poll(follower, out, path)
        except StoreUnavailable as error:
            if not follow:
                raise
            tell(f"coderuntime: {error} The export will try again.")
            time.sleep(_RETRY_SECONDS)
        if not follow:
            return damage.exit()
        time.sleep(_POLL_SECONDS)


def _poll(follower: Follower, out: TextIO, path: Path | None) -> None:
    due = time.monotonic() + _SAVE_SECONDS
    for rows in follower.poll():
        for row in rows:
            write_jsonl([row], out)
            out.flush()  # A kill then leaves whole lines.
        if time.monotonic() > due:
            _save(follower, out, path)
            due = time.monotonic() + _SAVE_SECONDS
    _save(follower, out, path)


def _save(follower: Follower, out: TextIO, path: Path | None) -> None:
    if path is not None and follower.moved:
        with suppress(UnsupportedOperation):  # Not a file of the system's.
            if S_ISREG(os.fstat(out.fileno()).st_mode):
                os.fsync(out.fileno())
        follower.cursor.save(path)
        follower.moved = False


@contextmanager
def _appending(output: Path | None, found: Selection) -> Iterator[TextIO]:
    with writing(output, [found.store.prune_log()], "a") as out:
        if output and output.is_file() and output.stat().st_size:
            with output.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                out.write("" if file.read(1) == b"\n" else "\n")  # A crash tore that row. It comes again.
        yield out

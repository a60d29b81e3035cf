"""Tell which of a store's logs have changed, without reading any."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from coderuntime.core.journal.folder import FolderStore
from coderuntime.core.journal.store import SUFFIX, Store

if TYPE_CHECKING:
    from coderuntime.stores.postgres import PostgresStore

_PAGE = "SELECT name, id, size FROM coderuntime_logs WHERE name > %s ORDER BY name LIMIT 20000"


def change_marks(store: Store) -> dict[str, str]:
    """By the name of each session's log, a text that changes when it grows or another takes its place."""
    marks: dict[str, str] = {}
    if isinstance(store, FolderStore):
        with os.scandir(store.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    marks[entry.name] = f"{stat.st_ino} {stat.st_size} {stat.st_ctime_ns}"
    else:
        database = cast("PostgresStore", store).database
        while rows := database.execute(_PAGE, [next(reversed(marks), "")]):
            marks |= {name: f"{id} {size}" for name, id, size in rows}
    return {name: mark for name, mark in marks.items() if name.endswith(SUFFIX)}

"""How far an export has got in each log of a store, kept in a file so that the next export goes on there."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.reader import NOT_JSON
from coderuntime.core.journal.store import Store, StoredLog


class Place(msgspec.Struct, omit_defaults=True):
    """Offsets count bytes, and digests are those of lines."""

    first: str = ""
    """Tells the log from a later one with the same id."""
    head: str = ""
    end: int = 0
    """All before it has been exported, but for the `running` calls. `head` is the line that ends here."""
    start: int = 0
    """Where reading starts again: at that line, or at the first record of a call that has not ended."""
    running: list[int] = []
    mark: str = ""
    """That of the log when it was last read."""


class Cursor(msgspec.Struct):
    v: Literal[1]
    store: str
    rows: Literal["calls", "records"]
    logs: dict[str, Place] = {}

    @classmethod
    def load(cls, path: Path, store: Store) -> "Cursor | None":
        """None if there is no such file, or it is empty."""
        try:
            data = path.read_bytes()
            cursor = msgspec.json.decode(data, type=cls) if data else None
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"Can't read the cursor {path}: {error.strerror}.") from None
        except NOT_JSON:
            raise ConfigError(
                f"{path} is not a cursor. Give a new file, and the export starts over."
            ) from None
        if cursor and cursor.store != name_of(store):
            raise ConfigError(
                f"The cursor {path} is for the logs in {cursor.store}. Give another for {store}."
            )
        return cursor

    def save(self, path: Path) -> None:
        """In one step. If a power cut undoes it, rows are only repeated."""
        draft = path.with_name(f"{path.name}.new")
        try:
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(msgspec.json.encode(self))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            raise ConfigError(f"Can't write the cursor {path}: {error.strerror}.") from None

    def has_passed(self, log: StoredLog, head: str) -> bool:
        """Whether all of the log, whose last line has that digest, has been exported."""
        place = self.logs.get(log.name)
        return place is not None and place.head == head and not place.running


def name_of(store: Store) -> str:
    return str(store.where.resolve() if isinstance(store.where, Path) else store)

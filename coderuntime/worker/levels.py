"""What differs between levels of the language. A run logs its level, and a replay uses that one.

To change what a snippet sees, add a line here. Raise `frames.LEVEL` first, if that level has been released.
"""

from typing import Literal

from coderuntime.core.wire import frames

Feature = Literal[
    "commands",
    "everyday values",
    "growth",
    "libraries",
    "machine",
    "magics",
    "map concurrency",
    "modes",
    "own modules",
    "pictures",
    "search",
    "sqlite tape",
    "tmp",
    "web",
    "whole writes",
]
_SINCE: dict[Feature, int] = {
    "commands": 3,  # subprocess, os.system and os.popen call caps.shell, and sys.executable exists.
    # Times, spans, complex and Fraction cross, tuples keep their names, and iterators and the like convert.
    "everyday values": 3,
    "growth": 2,  # `truncate` can make a file longer.
    # Packages come with their companions, metadata and the machine's fonts. A refusal says why.
    "libraries": 2,
    "machine": 2,  # Packages can read a few files of /proc and /sys.
    "magics": 3,  # IPython's % and ! lines are no syntax errors.
    "map concurrency": 3,  # .map takes concurrency=.
    "modes": 3,  # chmod and utime work, stat shows a file's mode, and copying and touching use them.
    "own modules": 3,  # Files of the workspace import.
    "pictures": 2,  # display() exists, and showing a figure closes it.
    "search": 3,  # help ranks with FTS5, takes words alone, and shows a large capability by area.
    "sqlite tape": 3,  # SQLite's clock and `random()` are on the tape.
    "tmp": 2,  # /tmp is a private folder, and tempfile uses it. A reader there sees later writes.
    "web": 3,  # requests, httpx, urllib.request and what they are built on import, and call caps.http.
    "whole writes": 2,  # A file is not written if the library that was writing it fails.
}

current = frames.LEVEL
"""The level of the run under way."""


def has(feature: Feature) -> bool:
    return current >= _SINCE[feature]

"""What to say where native code can have no files or threads. Python's own files still work, by copying."""

import re
from collections.abc import Callable
from typing import Any

from coderuntime.worker import levels
from coderuntime.worker.refusals import Restricted

_SYMPTOMS = re.compile(
    "Operation not permitted|has no descriptor|discover_tz_dir|temporarily unavailable"
    "|Error reading file .*failed to load"  # lxml looked on the real disk, and not in the workspace.
)

reason = ""
"""Why this machine's workers have none. It is empty where they do."""


def applies() -> bool:
    return bool(reason) and levels.has("libraries")


def message(what: str, instead: str) -> str:
    return (
        f"{what} needs native files or threads, which this sandbox lacks because {reason}. {instead} "
        "`coderuntime doctor` tells the user how to get them."
    )


def note_for(error: str) -> list[str]:
    """What to say under a package's error, if this may be its cause."""
    instead = "Pass the package an open() file or an io.BytesIO in place of a path, and ask for one worker."
    return [message("That", instead)] if applies() and _SYMPTOMS.search(error) else []


def refusing(function: Callable[..., Any], what: str, instead: str) -> Callable[..., Any]:
    """The function, but for where it can't work."""

    def checked(*args: Any, **options: Any) -> Any:
        if applies():
            raise Restricted(message(what, instead))
        return function(*args, **options)

    return checked

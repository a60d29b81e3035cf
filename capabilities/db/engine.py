"""Run a statement in a child process, and turn what comes of it into a result or an error."""

import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from coderuntime import CapabilityError, Context, OutcomeUnknown, PermissionDenied
from coderuntime.capabilities.offload import Caller, JobStopped, Offload
from coderuntime.capabilities.turns import largest_load

Params = list[Any] | dict[str, Any] | None
Job = dict[str, Any]

_CHECK = "Check with query whether it took effect."


class Bounds(NamedTuple):
    max_rows: int
    max_bytes: int
    timeout: float

    def of(self, ctx: Context) -> Job:
        """For a statement that starts now. `most` is the bytes that its result may have."""
        return {
            "max_rows": self.max_rows,
            "max_bytes": self.max_bytes,
            "most": min(self.max_bytes, largest_load(ctx)),
            "seconds": max(min(self.timeout, ctx.deadline - time.monotonic()), 0),
        }


class Engine:
    """The child keeps time itself. It is told to stop `overtime` seconds late, and killed after `grace`."""

    def __init__(self, file: str, *, overtime: float, grace: float, packages: tuple[str, ...] = ()) -> None:
        self._file, self._overtime = Path(__file__).with_name(file), overtime
        self._offload = Offload("db_engine", grace, packages=packages)

    def close(self) -> None:
        self._offload.close()

    def run(self, caller: Caller, job: Job) -> Any:
        """Only the outcomes "ok" and "unknown" can have changed anything."""
        seconds = job["seconds"]
        try:
            outcome, value = self._offload(caller, seconds + self._overtime, self._file, "handle", job)
        except JobStopped:
            outcome = "unknown" if job["action"] == "execute" else "error"
            value = f"The statement was stopped: it passed {seconds:.3g} s, or its memory, or was cancelled."
        match outcome:
            case "ok":
                return value
            case "denied":
                raise PermissionDenied(value)
            case "unknown":
                raise OutcomeUnknown(f"{value} {_CHECK}")
            case "stopped":
                value = f"The statement was stopped after {seconds:.3g} s, and changed nothing."
            case "over":
                limit = f"{job[value]:,} {'rows' if value == 'max_rows' else 'bytes'}"
                value = f"The result is over the limit of {limit}. Filter, group or add LIMIT."
        raise CapabilityError(value, retryable=outcome == "busy")


def shaped(action: str, table: dict[str, Any]) -> Any:
    """What the action returns, from an engine's names and rows."""
    names = _distinct(table["names"])
    rows = [dict(zip(names, row, strict=True)) for row in table["rows"]]
    if action != "execute":
        return rows
    return {"rowcount": table["rowcount"], "lastrowid": table.get("lastrowid"), "rows": rows}


def _distinct(columns: list[str]) -> list[str]:
    """A join can give two columns one name, and a dict would lose the first."""
    names: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for column in columns:
        name = column
        while name in names:
            repeats[column] += 1
            name = f"{column}:{repeats[column]}"
        names[name] = None
    return list(names)

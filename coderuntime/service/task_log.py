"""One task's part of its session's log: how far the task got, and what it came to."""

import math
from collections.abc import Iterator
from typing import Any

from coderuntime import AuditError
from coderuntime.api.observation import past_result
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.history import History
from coderuntime.core.journal.reader import Record, read, with_children
from coderuntime.core.journal.store import StoredLog
from coderuntime.serialize import result_to_json

LARGEST_VALUE = 32 << 20
"""No larger value is loaded to show a part of it."""
_AGENT_FIELDS = ("answer", "stop_reason", "error", "verified", "checks", "usage", "steps")


def records(log: StoredLog, start: int = 0, end: int | None = None) -> Iterator[Record]:
    """The whole records between two offsets. The chain is checked by whatever then opens the session."""
    try:
        yield from read(log, start=start, end=math.inf if end is None else end)
    except StoreUnavailable:
        raise
    except AuditError:
        raise AuditError(
            f"{log} is missing or damaged. What ran can't be told without it. Run `coderuntime audit verify`."
        ) from None


def with_descendants(own: Iterator[Record]) -> Iterator[Record]:
    """With those of the sessions that they started, which write to the same files."""
    return with_children(own, lambda child: records(child) if child.size() else iter(()))


def progress(log: StoredLog, start: int | None, kind: str) -> tuple[bool, bool]:
    """Whether the task has begun, and whether it has ended. The calls that write its uploads come before."""
    family, begun = "run" if kind == "code" else "agent", False
    for record in () if start is None else records(log, start):
        if begun and record.event == f"{family}.end":
            return True, True
        begun |= record.event == f"{family}.start" and "tool" not in record.fields
    return begun, False


def answered(log: StoredLog, start: int) -> set[str]:
    """The requests that have their answer, by whichever channel."""
    return {each.text("id") for each in records(log, start) if each.event == "approval.decision"}


def recall(log: StoredLog, kind: str, key: bytes | None, observation_chars: int) -> dict[str, Any]:
    """The result of the log's last task. It takes no replay, which some sessions don't allow."""
    logged = read(log, chain=Chain(key))
    if kind == "code":
        return result_to_json(past_result(History(log, logged).runs[-1], observation_chars))
    end = [record for record in logged if record.event == "agent.end"][-1]
    return {**{name: end.value(name) for name in _AGENT_FIELDS}, "session_id": log.session, "pending": []}

"""One task's part of its session's log: how far the task got, and what it came to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coderuntime import AuditError
from coderuntime.api.observation import past_result
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.folder import LogFile
from coderuntime.core.journal.history import History
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.wire.values import load_json
from coderuntime.serialize import result_to_json

_AGENT_FIELDS = ("answer", "stop_reason", "error", "verified", "checks", "usage", "steps")


def log_path(audit: Path, session_id: str) -> Path:
    return audit / f"{session_id}.jsonl"


def records(log: Path, start: int, end: int | None = None) -> Iterator[dict[str, Any]]:
    """The whole records between two offsets. The chain is checked by whatever then opens the session."""
    try:
        with open(log, "rb") as file:
            file.seek(start)
            for line in file:
                start += len(line)
                if not line.endswith(b"\n") or (end is not None and start > end):
                    return
                record = load_json(line)
                if type(record) is not dict or "event" not in record:
                    raise ValueError
                yield record
    except OSError as error:
        raise AuditError(f"Can't read {log}: {error.strerror}. What ran can't be told without it.") from None
    except (ValueError, RecursionError):
        raise AuditError(f"{log} is damaged. Run `coderuntime audit verify` on it.") from None


def progress(log: Path, start: int, kind: str) -> tuple[bool, bool]:
    """Whether the task has begun, and whether it has ended."""
    events = {record["event"] for record in records(log, start)}
    family = "run" if kind == "code" else "agent"
    return f"{family}.start" in events, f"{family}.end" in events


def answered(log: Path, start: int) -> set[str]:
    """The requests that have their answer, by whichever channel."""
    return {each["id"] for each in records(log, start) if each["event"] == "approval.decision"}


def recall(log: Path, kind: str, key: bytes | None, observation_chars: int) -> dict[str, Any]:
    """The result of the log's last task. It takes no replay, which some sessions don't allow."""
    logged = read(stored := LogFile(log), chain=Chain(key))
    if kind == "code":
        return result_to_json(past_result(History(stored, logged).runs[-1], observation_chars))
    end = [record for record in logged if record.event == "agent.end"][-1]
    return {**{name: end.value(name) for name in _AGENT_FIELDS}, "session_id": log.stem, "pending": []}


def load_value(log: Path, field: Any) -> Any:
    return Record(LogFile(log), 0, {"event": "", "session": log.stem, "field": field}).value("field")

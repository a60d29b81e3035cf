"""What became of each task's staged changes.

A review takes all that a session has staged, so it settles every task that waits. The log says which task
staged what, and how each review went. A task's row keeps the verdict, and the name that the log lacks.
"""

import json
from collections.abc import Iterator
from itertools import islice, takewhile, zip_longest
from typing import Any

from coderuntime import AuditError
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.journal.store import Store, StoredLog
from coderuntime.service import task_log
from coderuntime.service.rows import SessionRow, TaskSpan
from coderuntime.service.store import TaskStore
from coderuntime.service.task_changes import OwnChange, review_in, staged_in

Outcome = dict[str, Any]
Outcomes = dict[str, Outcome | None]
"""By task. None for one that staged nothing."""

_SESSIONS_AT_A_TIME = 200


def after_task(store: TaskStore, log: StoredLog, task: TaskSpan, before: str, after: str) -> Outcomes:
    """`before` and `after` are the session's changes. Earlier tasks are looked at if some may be undone."""
    left = _paths(after, changed=True)
    if left and _paths(before, changed=True) <= left:
        return _told(log, [task], _paths(after), None, others_wait=bool(store.unreviewed(log.session)))
    return _told(log, [*_since_review(store, log.session), task], _paths(after), None)


def after_review(store: TaskStore, log: StoredLog, changes: str, review: Outcome | None) -> Outcomes:
    """`review` is the one that has just been made, if one has."""
    return _told(log, _since_review(store, log.session), _paths(changes), review)


def tell_old_tasks(store: TaskStore, logs: Store) -> None:
    """Formats 1 and 2 kept one outcome a session. Their upgrade marks the tasks that may have had one."""
    sessions = iter(store.sessions_with_untold_tasks())
    while some := list(islice(sessions, _SESSIONS_AT_A_TIME)):
        told: Outcomes = {}
        for row in filter(None, map(store.session, some)):
            told |= _of_old_session(logs.log(row.id), row, store.unreviewed(row.id))
        with store.transaction("untold"):
            store.set_outcomes(told, only_untold=True)


def _since_review(store: TaskStore, session_id: str) -> list[TaskSpan]:
    """With those that were undone, since only the first to change a file knew how the workspace has it."""
    tasks = reversed(store.with_outcomes(session_id))
    return list(takewhile(lambda each: _stored(each) not in ("committed", "discarded"), tasks))[::-1]


def _stored(task: TaskSpan) -> str | None:
    return json.loads(task.outcome)["outcome"] if task.outcome else None


def _of_old_session(log: StoredLog, row: SessionRow, tasks: list[TaskSpan]) -> Outcomes:
    return _told(log, tasks, _paths(row.changes), json.loads(row.review) if row.review else None)


def _told(
    log: StoredLog, tasks: list[TaskSpan], staged: set[str], last: Outcome | None, others_wait: bool = False
) -> Outcomes:
    """`staged` is what the session has now, and `last` its last review, which alone has a name."""
    try:
        told = _from_log(log, tasks, staged, last)
    except StoreUnavailable:
        raise
    except AuditError:
        told = {each.id: _outcome("unknown", 0) for each in tasks}
    if len(tasks) == 1 and last and not staged and not (told[tasks[0].id] or {}).get("by"):
        return {tasks[0].id: _outcome(**last)}  # No log is needed to tell whose review that was.
    for each in tasks:
        if _stored(each) in ("undone", "unknown"):
            del told[each.id]  # That stands, though a later task may stage the same again.
    waiting = (each for each in told.values() if each and each["outcome"] == "waiting")
    if staged and tasks and not others_wait and not any(waiting):
        told[tasks[-1].id] = _outcome("waiting", len(staged))  # Or no approver would find the session.
    return told


def _from_log(log: StoredLog, tasks: list[TaskSpan], staged: set[str], last: Outcome | None) -> Outcomes:
    told: Outcomes = {}
    batch, reviewed = _Batch(), Outcomes()
    for task, following in zip_longest(tasks, tasks[1:]):
        batch.add(task, staged_in(log, task_log.records(log, task.log_start, task.log_end)))
        if review := review_in(task_log.records(log, task.log_end, following and following.log_start)):
            reviewed = dict(batch.outcomes(review.outcome, review.paths or None, review.at))
            told |= reviewed
            batch = _Batch()
    for each in reviewed.values():
        if each and last and each["outcome"] == last["outcome"]:
            each |= {"by": last["by"], "at": last["at"]}
    return told | dict(batch.outcomes("waiting", staged, None))


class _Batch:
    """The tasks between two reviews."""

    def __init__(self) -> None:
        self._tasks: dict[TaskSpan, dict[str, OwnChange]] = {}
        self._standing: dict[str, set[TaskSpan]] = {}
        """By path, the tasks that have changed it since it was last as the workspace has it."""
        self._first: dict[str, OwnChange] = {}
        self._last: dict[str, TaskSpan] = {}
        self._vague: set[str] = set()
        """The paths that had a change without digests."""
        self._undone_by: dict[TaskSpan, TaskSpan] = {}

    def add(self, task: TaskSpan, changes: dict[str, OwnChange]) -> None:
        self._tasks[task] = changes
        for path, change in changes.items():
            self._standing.setdefault(path, set()).add(task)
            first, self._last[path] = self._first.setdefault(path, change), task
            if not change.has_digests:
                self._vague.add(path)
            elif path not in self._vague and change.after == first.before:
                self._undone_by |= dict.fromkeys(self._standing.pop(path), task)
                del self._first[path]

    def outcomes(
        self, outcome: str, paths: set[str] | None, at: str | None
    ) -> Iterator[tuple[str, Outcome | None]]:
        """`outcome` is for the tasks of which something is among `paths`. None stands for any path."""
        held = None if paths is None else _with_folders(paths)
        emptiers = self._emptiers(paths or set())
        for task, changes in self._tasks.items():
            standing = [path for path in changes if task in self._standing.get(path, ())]
            if task in emptiers or any(held is None or _may_be_among(path, held) for path in standing):
                yield task.id, _outcome(outcome, len(changes), at=at)
            elif task.outcome and not changes and held != set():
                yield task.id, _outcome(outcome, len(paths or ()), at=at)
            elif undoer := self._undoer(task, standing):
                yield task.id, _outcome("undone", len(changes), at=undoer.finished_at, undone_by=undoer.id)
            elif task.outcome or any(change.has_digests for change in changes.values()):
                yield task.id, _outcome("unknown", len(changes))  # As after a crash in the midst of a commit.
            else:
                yield task.id, None

    def _emptiers(self, paths: set[str]) -> set[TaskSpan]:
        """A write makes its folders unasked. One that is staged empty is laid to the task that emptied it."""
        left = {each[:-1] for each in paths if each.endswith("/")} - self._last.keys()
        return {task for path, task in self._last.items() if path.rpartition("/")[0] in left}

    def _undoer(self, task: TaskSpan, standing: list[str]) -> TaskSpan | None:
        """For a task of which nothing is staged any more, though `standing` may have been."""
        if not self._vague.issuperset(standing):
            return None
        # Without digests, a path was taken back by the last task that touched it.
        shared = (self._last[path] for path in standing if len(self._standing[path]) > 1)
        return self._undone_by.get(task) or next(shared, None)


def _outcome(
    outcome: str, files: int, by: str | None = None, at: str | None = None, undone_by: str | None = None
) -> Outcome:
    return {"outcome": outcome, "files": files, "by": by, "at": at, "undone_by": undone_by}


def _paths(changes: str, *, changed: bool = False) -> set[str]:
    """With `changed`, not those that were written back as they were."""
    return {each["path"] for each in json.loads(changes) if each["diff"] or not changed}


def _with_folders(paths: set[str]) -> set[str]:
    """A folder that holds changes is not listed itself."""
    found: set[str] = set()
    for path in (each.rstrip("/") for each in paths):
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found


def _may_be_among(logged: str, paths: set[str]) -> bool:
    """The log does not have the whole of a path that holds a sensitive value."""
    return logged in paths or (REDACTED in logged and bool(paths))

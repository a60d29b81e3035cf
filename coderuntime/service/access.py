"""The one way for a route to get a task, a session or a list. What its caller may not see does not exist."""

from dataclasses import dataclass
from typing import Any

from coderuntime.service.cursors import Cursors
from coderuntime.service.refusals import Refusal
from coderuntime.service.rows import SessionRow, Status, TaskRow
from coderuntime.service.scopes import Scope
from coderuntime.service.store import TaskStore


@dataclass(frozen=True, slots=True)
class Access:
    _store: TaskStore
    scope: Scope
    _cursors: Cursors | None = None
    """None where there is nothing to hide, and then a cursor is a task's place."""

    def task(self, task_id: str) -> TaskRow:
        if (task := self._store.task(task_id, self.scope)) is None:
            raise Refusal(404, f"There is no task {task_id[:100]!r}.")
        return task

    def session(self, session_id: str) -> SessionRow:
        if (row := self._store.session(session_id, self.scope)) is None:
            raise Refusal(404, f"There is no session {session_id[:100]!r}.")
        return row

    def status(self, task_id: str) -> Status | None:
        return self._store.status(task_id, self.scope)

    def page(self, limit: int, cursor: int | None, **filters: Any) -> tuple[list[dict[str, Any]], int | None]:
        """The newest tasks first, and the cursor of the next page."""
        before = self._cursors.place(cursor) if self._cursors and cursor is not None else cursor
        tasks = self._store.page(limit + 1, before, scope=self.scope, **filters)
        places = [each.pop("seq") for each in tasks]
        if len(tasks) <= limit:
            return tasks, None
        return tasks[:limit], self._cursors.cursor(places[limit - 1]) if self._cursors else places[limit - 1]

    def count(self, status: Status) -> int:
        return self._store.count(status, self.scope)

    def count_waiting(self, **equal: str | None) -> int:
        return self._store.count_waiting(scope=self.scope, **equal)

"""A frame can't send the token, and must never hold it. So it loads a view by a ticket, good for that alone.

Tickets are in the store, since the frame's request may reach another server than the one that gave it out.
"""

import hashlib
import secrets

from coderuntime.service.refusals import Refusal
from coderuntime.service.store import TaskStore

_SECONDS = 60


def issue(store: TaskStore, task_id: str, path: str | None) -> str:
    ticket, database = secrets.token_hex(24), store.database
    database.execute(f"DELETE FROM tickets WHERE lapses_at < {database.clock}")
    database.execute(
        f"INSERT INTO tickets (digest, task_id, path, lapses_at) VALUES (?, ?, ?, {database.clock} + ?)",
        _digest(ticket),
        *store.columns.stored(_digest(ticket), {"task_id": task_id, "path": path}),
        _SECONDS,
    )
    return ticket


def redeem(store: TaskStore, ticket: str) -> tuple[str, str | None]:
    """The task, and the path of its file or None for its report."""
    query = f"SELECT task_id, path FROM tickets WHERE digest = ? AND lapses_at >= {store.database.clock}"
    if not (found := store.database.execute(query, _digest(ticket)).rows):
        raise Refusal(404, "This view has expired. Open it again from the task.")
    view = store.columns.loaded(_digest(ticket), found[0])
    return view["task_id"], view["path"]


def _digest(ticket: str) -> str:
    return hashlib.sha256(ticket.encode(errors="replace")).hexdigest()

"""Work out the findings of some sessions. This runs as a process of its own, since it can take minutes."""

import json
import os
import pickle
import signal
import sys
import threading
from contextlib import closing
from typing import Any

from coderuntime.audit.findings import Finding, review
from coderuntime.audit.locating import ignore, log_of
from coderuntime.core.errors import CodeRuntimeError
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.reader import read
from coderuntime.stores.opening import Where, open_store

_MOST_PLACES, _NICENESS = 20, 10


def findings_of(
    where: Where, secret: Secret | None, key: bytes | None, tasks: dict[str, str], discreet: bool, most: int
) -> dict[str, Any]:
    """`tasks` has a task of each session, the oldest session first. Only their children's logs are added."""
    with closing(open_store(where, secret)) as store:
        logs = [log for session in tasks if (log := log_of(store, session))]
        for log in logs:  # A child's steps are in its parent's report.
            for record in (each for each in read(log, ignore) if each.event == "session.child"):
                if (child := log_of(store, record.text("child"))) and child.session not in tasks:
                    tasks[child.session] = tasks[log.session]
                    logs.append(child)
        done = review(logs, key, discreet=discreet)
    # One about the store's own logs has no report to open.
    unplaced = [each for each in done.findings if not tasks.keys() & each.sessions]
    placed = [each for each in done.findings if tasks.keys() & each.sessions]
    handled = sum(each.handled for each in placed)
    return {
        "sessions": len(logs),
        "open": len(placed) - handled,
        "handled": handled,
        "gaps": [*done.gaps, *(each.sentence for each in unplaced)],
        "findings": [_row(each, tasks) for each in placed[:most]],
    }


def _row(finding: Finding, tasks: dict[str, str]) -> dict[str, Any]:
    same = ("id", "kind", "severity", "score", "title", "text", "evidence", "times", "handled", "standing")
    places = [each for each in finding.places if each.session in tasks]
    return {
        **{name: getattr(finding, name) for name in same},
        "places": [
            {
                "task_id": tasks[each.session],
                "session_id": each.session,
                "call": each.call,
                "ts": each.ts,
                "anchor": each.anchor,
            }
            for each in places[-_MOST_PLACES:]
        ],
        "more_places": max(len(places) - _MOST_PLACES, 0),
    }


def _end_with_the_server() -> None:
    """It keeps our input open for as long as it lives. We hold its secrets, so we must not outlive it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main() -> None:
    os.nice(_NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then ends us.
    request = pickle.load(sys.stdin.buffer)  # The server wrote it.
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    try:
        answer = findings_of(*request)
    except (CodeRuntimeError, OSError) as error:
        sys.exit(str(error))
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    _main()

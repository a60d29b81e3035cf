"""What a running task has said that its log does not have yet, as entries of its history."""

import json
from typing import Any

from coderuntime.service.feeds import Feed
from coderuntime.service.history import Cursor, Entry, entry

_STARTS = ("request", "retry", "code", "observation", "check")
_CUT = "[... earlier text is left out until this step has ended ...]\n"


def live_entries(feed: Feed, cursor: Cursor) -> list[Entry]:
    """They have the keys that they will have in the log, which has been read up to `cursor`."""
    events, whole = _latest(feed)
    texts: dict[str, list[str]] = {}
    found: dict[str, Entry] = {}
    for kind, data in events:
        step = data.pop("step", None)
        if (step or 0) != cursor.step:
            continue  # The task went on after the log was read.
        if kind in ("text", "reasoning") or (kind in ("stdout", "stderr") and cursor.run):
            new = entry(kind, step if kind in ("text", "reasoning") else cursor.run, step)
            texts.setdefault(new["key"], [] if whole else [_CUT]).append(data["text"])
        elif kind == "picture" and cursor.run:
            new = entry(kind, f"{cursor.run}:{data['sha256']}", step, **data)
        elif kind == "progress":
            new = entry(kind, data["call"]["call"], step, **data | {"call": data["call"]["call"]})
        else:
            if kind == "call.end":
                found.pop(f"progress:{data['call']['call']}", None)
            continue
        found[new["key"]] = new
    return [each | {"text": "".join(texts[key])} if key in texts else each for key, each in found.items()]


def _latest(feed: Feed) -> tuple[list[tuple[str, dict[str, Any]]], bool]:
    """The events since the model or the snippet last began, and whether the feed still has them all."""
    entries, dropped = feed.after(0)
    start = next((n for n in reversed(range(len(entries))) if entries[n].kind in _STARTS), None)
    latest = entries if start is None else entries[start + 1 :]
    return [(each.kind, json.loads(each.data)) for each in latest], start is not None or not dropped

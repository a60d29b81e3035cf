"""What a task's feed can add to its history: that which the log does not have yet, or does not keep."""

import json
from typing import Any

from coderuntime.service.feeds import Feed, FeedEntry
from coderuntime.service.history import Entry, Page, entry

_STARTS = ("request", "retry", "code", "observation", "check")
_CUT = "[... earlier text is left out here ...]\n"


def live_entries(feed: Feed, page: Page) -> list[Entry]:
    """What has happened since the model or the snippet last began. `page` is the last of the log."""
    events, dropped = feed.after(0)
    start = next((n for n in reversed(range(len(events))) if events[n].kind in _STARTS), None)
    found: dict[str, Entry] = {}
    pieces: dict[str, list[str]] = {}
    for event in events[start:]:
        data = json.loads(event.data)
        if (new := _live(event, data, page)) is not None:
            found[new["key"]] = new
            if "text" not in new and "text" in data:
                pieces.setdefault(new["key"], [_CUT] * bool(dropped and start is None)).append(data["text"])
        if event.kind == "call.end":
            found.pop(f"progress:{data['call']['call']}", None)
    return [each | {"text": "".join(pieces[key])} if key in pieces else each for key, each in found.items()]


def fill_in(feed: Feed, withheld: list[Entry]) -> None:
    """Give their texts to entries of which the log has only a digest, where the feed can tell them."""
    events, dropped = feed.after(0)
    steps: dict[int | None, dict[str, list[str]]] = {}
    for event in events:
        data = json.loads(event.data)
        texts = steps.setdefault(data.get("step"), {})
        if event.kind == "retry":
            texts.clear()
        texts.setdefault(event.kind, []).append(data.get("text", ""))
    for each in withheld:
        texts = steps.get(each["step"], {})
        ran_several = len(texts.get("code", ())) > 1 and each["kind"] not in ("text", "reasoning")
        if each["kind"] in texts and each["kind"] != "notice" and not ran_several:
            is_cut = bool(dropped) and each["step"] == next(iter(steps))
            each["text"] = _CUT * is_cut + "".join(texts[each["kind"]])


def _live(event: FeedEntry, data: dict[str, Any], page: Page) -> Entry | None:
    """An entry without its `text`, if that comes in pieces."""
    kind, step, run = event.kind, data.pop("step", None), page.cursor.run
    if (step or 0) != page.cursor.step:
        return None  # The task went on after the log was read.
    match kind:
        case "text" | "reasoning":
            return entry(kind, step, step)
        case "stdout" | "stderr" if run:
            return entry(kind, run, step)
        case "picture" if run:
            return entry(kind, f"{run}:{data['sha256']}", step, **data)
        case "code" if not run:
            return entry(kind, "next", step, **data)
        case "notice":
            return entry(kind, f"event-{event.id}", step, **data)
        case "progress":
            return entry(kind, data["call"]["call"], step, **data | {"call": data["call"]["call"]})
        case "call.start" | "call.end":
            return _call_ahead(data["call"], step, page)
    return None


def _call_ahead(call: dict[str, Any], step: int | None, page: Page) -> Entry | None:
    """A call is announced before it is logged, and a read's end stays unwritten until the next record."""
    logged = page.unfinished.get(number := call["call"])
    if logged is None and number <= page.cursor.call:
        return None
    asked = {name: logged and logged[name] for name in ("request_id", "approval")}
    took = None if call["status"] == "running" else call["duration_ms"]
    return entry("call", number, step, call=call | asked | {"duration_ms": took})

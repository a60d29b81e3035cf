"""A task's latest events, kept within a fixed size, and the readers who wait for more."""

import asyncio
import contextlib
import json
import threading
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from coderuntime.serialize import call_to_json
from coderuntime.service.task_pictures import reference

MOST_EVENTS, MOST_BYTES = 2000, 512 * 1024
PREVIEW_CHARS = 2000
_TEXT_CHARS, _ARGUMENT_BYTES, _MOST_RESOURCES = 16_000, 2000, 20
_OUTPUT_STOPS = "The limit output_chars is reached. If more is printed, its end is shown when the run ends."
_IDS_PER_ATTEMPT = 10**9  # So that a task resumed after a crash never gives out an id again.


class FeedEntry(NamedTuple):
    id: int
    kind: str
    data: str


class FeedPart(NamedTuple):
    text: str
    last_id: int
    last_dropped: int
    """Of the whole feed. Earlier parts that end at or before it are of no more use."""


def brief_call(call: dict[str, Any]) -> dict[str, Any]:
    """Bounded, and with each resource once: a move needs its source both to read it and to delete it."""
    args, resources = call["args"], list(dict.fromkeys(call["resources"]))
    stored_apart = type(args) is dict and "$sha256" in args
    more = [f"… and {len(resources) - _MOST_RESOURCES:,} more"] * (len(resources) > _MOST_RESOURCES)
    return call | {
        "args": None if stored_apart or len(json.dumps(args)) > _ARGUMENT_BYTES else args,
        "resources": [_start_of(each, 500) for each in resources[:_MOST_RESOURCES]] + more,
        "error": call["error"] and _start_of(call["error"], 2000),
    }


def _start_of(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}\n… [{len(text):,} characters in all]"


class Feed:
    def __init__(self, saved: str | None = None, preview: str = "") -> None:
        state = json.loads(saved) if saved else {}
        self.preview = preview
        self._lock = threading.Lock()
        self._entries = deque(FeedEntry(*each) for each in state.get("entries", ()))
        self._size = sum(len(each.data) for each in self._entries)
        self._attempt: int = state.get("attempt", 0)
        self._dropped: int = state.get("dropped", 0)
        self._last_dropped: int = state.get("last_dropped", 0)
        self._printed: dict[str, int] = state.get("printed", {})
        self._repeated: dict[str, int] = {}
        self._id = self._most_printed = 0

    @classmethod
    def for_attempt(cls, attempt: int, saved: str | None, preview: str, most_printed: int = 0) -> "Feed":
        """Goes on from a pause. After a crash it starts empty, since what was saved is not all there was."""
        feed = cls(saved, preview)
        crashed = feed._attempt != attempt - 1
        if crashed:
            feed = cls()
        feed._attempt, feed._id, feed._repeated = attempt, (attempt - 1) * _IDS_PER_ATTEMPT, {**feed._printed}
        feed._most_printed = most_printed
        if crashed:
            feed.add("notice", "The server stopped during this task, which now goes on from its log.")
        return feed

    @classmethod
    def of_parts(cls, parts: list[str]) -> "Feed | None":
        """From parts that follow one another, and may overlap."""
        if not parts:
            return None
        feed = cls(parts[0])
        for part in parts[1:]:
            feed._entries += cls(part)._newer(feed._entries[-1].id)
        return feed

    def add(self, kind: str, text: str = "", **fields: Any) -> None:
        with self._lock:
            if kind in ("stdout", "stderr"):
                # A resumed run prints again from its start.
                known = min(self._repeated.get(kind, 0), len(text))
                self._repeated[kind], text = self._repeated.get(kind, 0) - known, text[known:]
                self._printed[kind] = self._printed.get(kind, 0) + len(text)
            elif kind == "picture":  # And it draws again.
                if self._repeated.get(kind):
                    self._repeated[kind] -= 1
                    return
                self._printed[kind] = self._printed.get(kind, 0) + 1
            elif kind == "observation":
                self._printed, self._repeated = {}, {}
            if kind in ("stdout", "stderr", "text"):
                self.preview = (self.preview + text[-PREVIEW_CHARS:])[-PREVIEW_CHARS:]
                for start in range(0, len(text), _TEXT_CHARS):
                    self._append(kind, {"text": text[start : start + _TEXT_CHARS], **fields})
                if text and self._printed.get(kind) == self._most_printed:
                    self._append("notice", {"text": _OUTPUT_STOPS, **fields})
            else:
                if kind in ("request", "code") and self.preview[-1:] not in ("", "\n"):
                    self.preview += "\n"
                self._append(kind, {"text": _start_of(text, _TEXT_CHARS), **fields} if text else fields)

    def hear(self, event: Any) -> None:
        """Take a session's `Event` or an agent's `AgentEvent`."""
        fields = {"step": event.step} if hasattr(event, "step") else {}
        if event.call is not None:
            fields["call"] = brief_call(call_to_json(event.call))
        if event.kind == "progress":
            fields |= {"done": event.done, "total": event.total}
        if event.kind == "picture":
            fields |= reference(event.outputs[0])
        if event.kind != "end":
            self.add(event.kind, event.text, **fields)

    def after(self, id: int) -> tuple[list[FeedEntry], int | None]:
        """What followed `id`. If it is unknown, all that is kept, with the count of events dropped before."""
        with self._lock:
            newer: list[FeedEntry] = []
            for entry in reversed(self._entries):
                if entry.id == id:
                    return newer[::-1], None
                newer.append(entry)
            return newer[::-1], None if id == self._last_dropped else self._dropped

    def save(self) -> str:
        with self._lock:
            state = {"attempt": self._attempt, "dropped": self._dropped, "last_dropped": self._last_dropped}
            return json.dumps({**state, "printed": self._printed, "entries": list(self._entries)})

    def part_after(self, id: int) -> FeedPart | None:
        """What followed `id`, saved as a feed that has dropped all that came before."""
        with self._lock:
            if not (newer := self._newer(id)):
                return None
            older = len(self._entries) - len(newer)
            state = {"dropped": self._dropped + older, "last_dropped": id if older else self._last_dropped}
            return FeedPart(json.dumps({**state, "entries": newer}), newer[-1].id, self._last_dropped)

    def _newer(self, id: int) -> list[FeedEntry]:
        return list(takewhile(lambda entry: entry.id > id, reversed(self._entries)))[::-1]

    def _append(self, kind: str, fields: dict[str, Any]) -> None:
        self._id += 1
        self._entries.append(entry := FeedEntry(self._id, kind, json.dumps(fields)))
        self._size += len(entry.data)
        while len(self._entries) > MOST_EVENTS or (self._size > MOST_BYTES and len(self._entries) > 1):
            oldest = self._entries.popleft()
            self._size -= len(oldest.data)
            self._dropped, self._last_dropped = self._dropped + 1, oldest.id


class Feeds:
    """A reader has no queue, only a flag, so a slow one costs no memory and holds up no task."""

    def __init__(self) -> None:
        self.live: dict[str, Feed] = {}
        """Those of the tasks that run on this server. The others are in the store."""
        self.closed = False
        self._readers: dict[str, dict[asyncio.Event, tuple[asyncio.AbstractEventLoop, bool]]] = {}

    @contextlib.contextmanager
    def watching(self, task_id: str, *, output: bool) -> Iterator[asyncio.Event]:
        """On the loop: a flag that is set whenever the task has news. Clear it before you look.

        Without `output`, a new event does not count as news.
        """
        news, readers = asyncio.Event(), self._readers.setdefault(task_id, {})
        readers[news] = asyncio.get_running_loop(), output
        try:
            yield news
        finally:
            del readers[news]
            if not readers:
                del self._readers[task_id]

    def watched(self) -> set[str]:
        return set(self._readers)

    def wake(self, task_id: str, *, only_output: bool = False) -> None:
        """From any thread."""
        for news, (loop, wants_output) in self._readers.get(task_id, {}).copy().items():
            if (wants_output or not only_output) and not news.is_set():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(news.set)

    def close(self) -> None:
        self.closed = True
        for task_id in self.watched():
            self.wake(task_id)

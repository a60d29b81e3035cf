"""From the bytes of a successful response to a reply. No I/O."""

import codecs
import json
from typing import Any

from coderuntime.agent.endpoint import wire
from coderuntime.agent.endpoint.events import EventStream
from coderuntime.agent.model import Reply
from coderuntime.text import to_text

_STREAM_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_LONGEST_START = 16


class NotJson(Exception):
    """The body is neither JSON nor an event stream."""


class ResponseBody:
    """Tells a stream from a document by its first bytes, since servers mislabel and ignore `stream`."""

    def __init__(self, reader: wire.ReplyReader) -> None:
        self._reader = reader
        self._held = bytearray()
        self._events: EventStream | None = None

    @property
    def done(self) -> bool:
        return self._reader.done

    def feed(self, chunk: bytes) -> bool:
        """Take more bytes, and say whether they were progress. Keep-alives are not."""
        if self._events is None:
            self._held += chunk if self._held else chunk.lstrip()
            start = bytes(self._held[:_LONGEST_START]).removeprefix(codecs.BOM_UTF8)
            if not start.startswith(_STREAM_STARTS):
                return bool(chunk.strip())
            self._events, chunk = EventStream(), bytes(self._held)
        progress = False
        for data in self._events.feed(chunk):
            progress |= self._event(data)
        return progress

    def _event(self, data: str) -> bool:
        if self.done:
            return False
        if data.strip() == "[DONE]":
            self._reader.done = True
            return True
        try:
            event = _load(data)
        except ValueError:
            # Skipping it could drop a piece from the middle of the code.
            raise wire.MalformedReply("an event in the stream is not JSON") from None
        self._reader.event(event)
        return event.get("type") != "ping"

    def reply(self) -> Reply:
        if self._events is None:
            try:
                document = _load(to_text(bytes(self._held), errors="replace"))
            except ValueError:
                raise (wire.Unfinished if bytes(self._held[:1]) in (b"{", b"") else NotJson) from None
            self._reader.whole(document)
        else:
            for data in self._events.close():
                try:
                    self._event(data)
                except wire.MalformedReply:
                    raise wire.Unfinished from None
        try:
            return self._reader.reply()
        except RecursionError:
            raise wire.MalformedReply("it is nested too deep") from None


def _load(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise wire.MalformedReply("it is nested too deep") from None
    if not isinstance(value, dict):
        raise wire.MalformedReply("it is not a JSON object")
    return value

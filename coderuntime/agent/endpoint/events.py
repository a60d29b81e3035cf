"""Server-sent events, from bytes in any chunking to the data of each event."""

import codecs
import re

# Split before decoding: text-level splitting also breaks at U+2028 and U+0085, which JSON may hold raw.
_LINE_END = re.compile(rb"\r\n|\r|\n")


class EventStream:
    """Comments, blank lines and fields other than `data` give nothing."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[str]:
        """The events that `chunk` completes."""
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        *lines, rest = _LINE_END.split(chunk)
        if lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        events = []
        for line in lines:
            name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data.clear()
        return [event for event in events if event.strip()]

    def close(self) -> list[str]:
        """The last event, from a server that sends no blank line after it. It may be torn."""
        self._after_cr = False
        return self.feed(b"\n\n")

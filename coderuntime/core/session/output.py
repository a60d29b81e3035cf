"""A run's output, within bounds."""

from collections import deque


class BoundedText:
    """Keeps the start and the end of a stream, in memory that does not grow with it."""

    total = _tail_chars = 0

    def __init__(self, most: int) -> None:
        self._most = most

    def add(self, text: str) -> None:
        if not self.total:  # Most streams stay empty.
            self._head: list[str] = []
            self._tail: deque[str] = deque()
        room = self._most // 2 - self.total
        self.total += len(text)
        if room > 0 and text:
            self._head.append(text[:room])
            text = text[room:]
        if text:
            self._tail.append(text)
            self._tail_chars += len(text)
            while self._tail_chars - len(self._tail[0]) > self._most // 2:
                self._tail_chars -= len(self._tail.popleft())

    def text(self) -> str:
        if not self.total:
            return ""
        kept = "".join(self._head) + "".join(self._tail)
        if self.total <= self._most:
            return kept
        return cut(kept, self._most, self.total, "; the limit output_chars was passed")


def cut(text: str, most: int, total: int, note: str) -> str:
    marker = "\n[... {:,} characters omitted" + note + " ...]\n"
    half = max((most - len(marker.format(total))) // 2, 0)
    return text[:half] + marker.format(total - 2 * half) + text[len(text) - half :]

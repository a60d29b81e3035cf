"""Output within bounds, and the text that a model reads after a run."""

from collections import deque

from coderuntime.core.results import Result

_STATE_LOST = "The session's variables are gone: define again what you need."


class Output:
    """Keeps the start and the end of a stream, in memory that does not grow with it."""

    def __init__(self, most: int) -> None:
        self.total = 0
        self._most = most
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._tail_chars = 0

    def add(self, text: str) -> None:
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
        return _cut(kept, self._most, self.total, "; the limit output_chars was passed")


def observe(result: Result, shown: str, most: int) -> str:
    """`shown` is the last value. How the run ended comes last, and is the last thing to be shortened."""
    if result.status == "ok" and not (result.stdout or result.stderr or result.state_lost):
        return shorten(shown or "(no output)", most)
    ending = [_STATE_LOST] if result.state_lost else []
    if result.error is not None:
        error = result.error
        summary = f"{error.type}: {error.message}".removesuffix(": ")
        whole = error.traceback.rstrip()
        if error.message[:60] not in whole or error.type not in whole:
            whole = f"{whole}\n{summary}".lstrip()
        ending.insert(0, shorten(whole, most * 2 // 3))
    elif result.pending:
        names = ", ".join(sorted({request.name for request in result.pending}))
        ending.insert(0, f"Paused until someone approves {names}.")
    elif shown:
        ending.insert(0, shorten(shown, most * 3 // 4 if result.stdout or result.stderr else most))
    room = most - sum(len(part) + 1 for part in ending)
    stderr = shorten(f"stderr:\n{result.stderr.rstrip()}", room // 3) if result.stderr else ""
    stdout, room = result.stdout.removesuffix("\n"), room - len(stderr) - 1
    if len(stdout) > room:
        kept = "" if result.state_lost else "; the printed text is in the variable _output"
        stdout = shorten(stdout, room, f" from {stdout.count(chr(10)) + 1:,} lines{kept}")
    return "\n".join(part for part in (stdout, stderr, *ending) if part)[-most:] or "(no output)"[:most]


def shorten(text: str, most: int, note: str = "") -> str:
    return text if len(text) <= most else _cut(text, max(most, 0), len(text), note)


def _cut(text: str, most: int, total: int, note: str) -> str:
    marker = "\n[... {:,} characters omitted" + note + " ...]\n"
    half = max((most - len(marker.format(total))) // 2, 0)
    return text[:half] + marker.format(total - 2 * half) + text[len(text) - half :]

"""Talking to a person. Whatever came from a snippet goes out through `visible`, never as markup."""

import contextlib
import getpass
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TextIO

from coderuntime.core.results import Approval, ApprovalRequest, Event, Result
from coderuntime.text import visible

_MOST_LINES, _MOST_CHARACTERS = 40, 400
_MARKER_CHARACTERS = 200
_DIFF_COLOURS = {"+": "32", "-": "31", "@": "36"}
# Held round a question, so that a snippet's output can't be printed into the middle of it.
_screen = threading.RLock()
_line_is_open = False


def write(text: str, stream: TextIO) -> None:
    global _line_is_open
    if text:
        with _screen:
            stream.write(visible(text.replace("\r\n", "\n")))
            stream.flush()
            if stream is sys.stderr or stream.isatty():
                _line_is_open = not text.endswith("\n")


def say(text: str) -> None:
    """A line of our own, on stderr."""
    write("\n" * _line_is_open + text + "\n", sys.stderr)


def show_progress(action: str, text: str) -> None:
    say(visible(f"  {action} ... {text}", one_line=True))


def print_json(data: Any) -> None:
    # ASCII only, so that escapes and bidi controls stay inert here too.
    print(json.dumps(data, indent=2 if sys.stdout.isatty() else None), flush=True)


def quote(text: str, *, diff: bool = False, stream: TextIO | None = None) -> None:
    """Show a snippet's text behind a bar, so that none of its lines can pass for ours."""
    stream = stream or sys.stderr
    colour = diff and stream.isatty() and not os.environ.get("NO_COLOR")
    for line in visible(text).removesuffix("\n").split("\n"):
        code = colour and _DIFF_COLOURS.get(line[:1])
        stream.write(f"  | \x1b[{code}m{line}\x1b[0m\n" if code else f"  | {line}\n")
    stream.flush()


class Printer:
    """An `on_event` that passes a snippet's output on as it comes, and `cancel`s once nobody reads it.

    Output over `most` characters loses its middle, so only its start is streamed. `finish` gives the rest.
    """

    def __init__(self, most: int, cancel: Callable[[], object]) -> None:
        self._start = max(most // 2 - _MARKER_CHARACTERS, 0)
        self._room = {"stdout": self._start, "stderr": self._start}
        self._sent: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._cancel = cancel

    def __call__(self, event: Event) -> None:
        if event.kind == "progress" and event.call:
            show_progress(event.call.name, event.text)
        elif (room := self._room.get(event.kind, -1)) >= 0:
            self._room[event.kind] -= len(event.text)
            self._send(event.kind, event.text[:room])

    def finish(self, result: Result, last_value: str) -> None:
        for kind, whole in (("stdout", result.stdout), ("stderr", result.stderr)):
            if self._room[kind] < 0:  # After a resume, `whole` starts with what an earlier process printed.
                self._send(kind, whole[max(whole.find("".join(self._sent[kind])), 0) + self._start :])
        if last_value:
            open_line = self._sent["stdout"] and not self._sent["stdout"][-1].endswith("\n")
            self._send("stdout", "\n" * bool(open_line) + last_value + "\n")

    def _send(self, kind: str, text: str) -> None:
        if not text:
            return
        self._sent[kind].append(text)
        stream = getattr(sys, kind)
        try:
            write(text, stream)
        except BrokenPipeError:  # As under `| head`.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            threading.Thread(target=self._cancel, daemon=True).start()


def show_request(request: ApprovalRequest, *, whole: bool = False) -> bool:
    """Show the call, its line of code, and the diff or the arguments. Returns whether any was left out."""
    cut = False

    def short(text: str) -> str:
        nonlocal cut
        if whole or len(text) <= _MOST_CHARACTERS:
            return text
        cut = True
        return f"{text[:_MOST_CHARACTERS]} ... [{len(text) - _MOST_CHARACTERS:,} more characters]"

    def line(text: str) -> None:
        say(visible(short(text), one_line=True))

    on = f" on {', '.join(dict.fromkeys(request.resources))}" if request.resources else ""
    line(f"Approval needed: {request.name}{on}")
    if request.source:
        line(f"  line {request.line}: {request.source.strip()}")
    line(f"  rule: {request.rule}" + (f" ({request.reason})" if request.reason else ""))
    if request.preview and not whole:
        lines = request.preview.removesuffix("\n").split("\n")
        quote("\n".join(map(short, lines[:_MOST_LINES])), diff=True)
        if len(lines) > _MOST_LINES:
            cut = True
            say(f"  ... [{len(lines) - _MOST_LINES:,} more lines]")
        return cut
    for name, value in request.args.items():
        line(f"  {name} = {literal(value)}")
    if request.preview:
        quote(request.preview, diff=True)
    return cut


def literal(value: object) -> str:
    """`repr`, which refuses an int of over 4,300 digits since the time it takes is quadratic."""
    try:
        return repr(value)
    except ValueError:
        return hex(value) if isinstance(value, int) else f"<a {type(value).__name__} with a huge int in it>"


class TerminalApprover:
    """Asks the person at the terminal. Anything but a yes is a no."""

    def __init__(self) -> None:
        self._stops = 0

    def __call__(self, request: ApprovalRequest) -> Approval:
        stops, expiry = self._stops, request.expires_at.timestamp()

        def waiting() -> bool:
            return self._stops == stops and time.time() < expiry

        answer = None
        with _screen:
            if waiting():
                cut = show_request(request)
                answer = ask(f"Allow? [y/N{', v to view it all' * cut}]", waiting)
            while answer in ("v", "view"):
                show_request(request, whole=True)
                answer = ask("Allow? [y/N]", waiting)
        return Approval(answer in ("y", "yes"), user_name(), "no answer" * (answer is None), "terminal")

    def stop(self) -> None:
        """Withdraw the open questions."""
        self._stops += 1


def choose_approver() -> TerminalApprover | Literal["pause"]:
    return TerminalApprover() if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else "pause"


def ask(question: str, waiting: Callable[[], bool] = lambda: True) -> str | None:
    """A line from stdin in lower case. None at the end of input, or once `waiting` is false."""
    global _line_is_open
    write(f"{question} ", sys.stderr)
    answer = b""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stdin may be closed.
        # Polled, and unbuffered: a thread stuck in a read would take the next question's answer.
        while not answer.endswith(b"\n") and waiting():
            if select.select([sys.stdin], [], [], 0.1)[0]:
                if not (byte := os.read(sys.stdin.fileno(), 1)):
                    break
                answer += byte
    if not (answer.endswith(b"\n") and sys.stdin.isatty()):
        write("\n", sys.stderr)
    _line_is_open = False
    return answer.decode(errors="replace").strip().lower() if answer and waiting() else None


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):
        return f"uid {os.getuid()}" if hasattr(os, "getuid") else "unknown"


@contextlib.contextmanager
def interruptible(*cancels: Callable[[], object]) -> Iterator[threading.Event]:
    """Make Ctrl-C call `cancels` and set the event. A second one raises KeyboardInterrupt."""
    hit = threading.Event()

    def cancel() -> None:
        for each in cancels:
            each()

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hit.set()
        # On a thread, since the code that the signal interrupted may hold the session's lock.
        threading.Thread(target=cancel, daemon=True).start()

    if threading.current_thread() is not threading.main_thread():
        yield hit
        return
    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield hit
    finally:
        signal.signal(signal.SIGINT, previous)

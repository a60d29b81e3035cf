"""The call of a package that a snippet is in, so as to learn later whether that call failed.

A package that fails half-way still closes its output, and native code knows a refusal only as an errno.
"""

import sys
import threading
from collections.abc import Iterator
from opcode import opname
from types import FrameType

from coderuntime.worker.tracebacks import PREFIX

_NOT_PACKAGES = frozenset({"__main__", "coderuntime", *sys.stdlib_module_names})
_LAST_STEPS = ("RETURN_", "YIELD_", "RESUME")
_under_way: list["Attempt"] = []


class Attempt:
    def __init__(self, caller: FrameType | None, entry: FrameType | None) -> None:
        self.site = caller and (caller.f_code, caller.f_lasti)
        self.line = caller.f_lineno if caller else None
        self.in_package = entry is not None
        """False where the snippet called native code or the standard library directly."""
        self.entry = entry
        """The package's outermost frame, until it ends."""
        exiting = caller if entry is None else entry.f_back if entry.f_code.co_name == "__exit__" else None
        self.failed = exiting is not None and _is_unwinding(exiting)

    def raised(self, error: BaseException | None) -> bool:
        """Whether that error came from this place in the snippet."""
        step = error and error.__traceback__
        while step and (step.tb_frame.f_code, step.tb_lasti) != self.site:
            step = step.tb_next
        return bool(step)


def current() -> Attempt:
    """Native threads work for the call that the main thread is in."""
    conclude()
    caller = entry = None
    for frame in _stack():
        if frame.f_code.co_filename.startswith(PREFIX):
            caller = frame
            break
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_PACKAGES:
            entry = frame
    for attempt in _under_way:
        if attempt.entry is entry:
            return attempt
    attempt = Attempt(caller, entry)
    if entry is not None:
        _under_way.append(attempt)
    return attempt


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def conclude() -> None:
    """Let go of the frames that have ended. One that raised has stopped short of a `return`."""
    if not _under_way:
        return
    running = set(map(id, _stack()))  # To hold this very frame would keep every caller's variables alive.
    for attempt in [each for each in _under_way if id(each.entry) not in running]:
        if (frame := attempt.entry) is not None:
            attempt.failed |= not opname[frame.f_code.co_code[frame.f_lasti]].startswith(_LAST_STEPS)
            attempt.entry = None
            _under_way.remove(attempt)


def _stack() -> Iterator[FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_unwinding(frame: FrameType) -> bool:
    """Whether it is calling `__exit__` for a `with` block that ended in an exception."""
    return opname[frame.f_code.co_code[frame.f_lasti]] == "WITH_EXCEPT_START"

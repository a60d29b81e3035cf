"""An exception as the model reads it: the snippet's own lines, quoted, and nothing of ours."""

import contextlib
import linecache
import os
import re
from itertools import groupby
from traceback import FrameSummary, StackSummary
from typing import Any

from coderuntime.core.wire.frames import Error
from coderuntime.worker import fallback, levels
from coderuntime.worker.allowlist import STANDARD
from coderuntime.worker.refusals import RefusedCall, RefusedImport, Restricted, note_for

PREFIX = "<snippet"
_MODULE = f"{PREFIX}: "
_MESSAGE_CHARS = 4000
_TRACEBACK_CHARS = 50_000
_LINE_CHARS = 200
_FRAMES = 16
_RELATED = 4
_SIGNATURE = re.compile(r"\s*caps\.\w+\.\w+\((\w+: |\) ->)")

Frame = tuple[str, int, str]
"""File, line and function."""


def module_filename(path: str) -> str:
    return f"{_MODULE}{path}>"


def remember(filename: str, source: str) -> None:
    """Keep the lines of some code, for tracebacks to quote."""
    linecache.cache[filename] = (len(source), None, [line + "\n" for line in source.split("\n")], filename)


def describe(error: BaseException, filename: str, frames: list[Frame] | None = None) -> Error:
    """Describe an error of the run whose code is `filename`, as far as the language knows its kind.

    `frames` are for one that was foreseen, and never raised.
    """
    frames = frames or _frames(error)
    syntax = isinstance(error, SyntaxError) and not frames
    if not frames and isinstance(error, (SyntaxError, Restricted)):
        line = error.lineno if isinstance(error, SyntaxError) else error.line
        frames = [(filename, line, "<module>")] if line else []
    message = _clip(str(error.msg), _MESSAGE_CHARS) if syntax and hasattr(error, "msg") else _message(error)
    lines = [*_causes(error, filename), *_quote(frames, filename), _headline(error, message)]
    lines += _details(error, filename)
    own = [frame for frame in frames if frame[0] == filename] or frames
    refused = isinstance(error, (Restricted, RefusedImport))
    return Error(
        kind="restricted" if refused else "syntax" if syntax else "exception",
        type=_printable(type(error).__name__[:_LINE_CHARS])[:_LINE_CHARS],
        message=message,
        line=own[-1][1] if own else None,
        traceback=_printable("\n".join(lines)[:_TRACEBACK_CHARS]),
    )


def hide_own_frames() -> None:
    """Keep the worker's frames, and the host paths in them, out of tracebacks that a snippet formats."""
    show, package = StackSummary.format_frame_summary, os.path.dirname(os.path.dirname(__file__)) + "/"

    def format_frame(stack: StackSummary, frame: FrameSummary, **options: Any) -> str | None:
        return None if frame.filename.startswith(package) else show(stack, frame, **options)

    StackSummary.format_frame_summary = format_frame  # type: ignore[method-assign,assignment]


def reached_snippet(error: BaseException) -> bool:
    """Whether the error was raised into the snippet's code, rather than lost in a finalizer."""
    return bool(_frames(error))


def _frames(error: BaseException) -> list[Frame]:
    frames, step = [], error.__traceback__
    while step is not None:
        code = step.tb_frame.f_code
        if code.co_filename.startswith(PREFIX):
            frames.append((code.co_filename, step.tb_lineno or code.co_firstlineno, code.co_name))
        step = step.tb_next
    return frames


def _quote(frames: list[Frame], filename: str) -> list[str]:
    lines = []
    for (file, number, function), same in groupby(frames):
        origin = file[len(_MODULE) : -1] if file.startswith(_MODULE) else f"run {file[len(PREFIX) + 1 : -1]}"
        place = f"line {number}" if file == filename else f"{origin}, line {number}"
        if function != "<module>":
            place += f", in {function}"
        text = _clip(f"{place}: {linecache.getline(file, number).strip()}", _LINE_CHARS)
        count = sum(1 for _ in same)
        lines.append(text if count == 1 else f"{text}  [{count} times]")
    if len(lines) > _FRAMES:
        lines[_FRAMES // 2 : -_FRAMES // 2] = [f"[{len(lines) - _FRAMES} more frames]"]
    return lines


def _causes(error: BaseException, filename: str) -> list[str]:
    """The errors that led to this one, oldest first, leaving out those that never reached the snippet."""
    lines: list[str] = []
    for _ in range(_RELATED):
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None:
            break
        if frames := _frames(cause):
            link = "That caused:" if error.__cause__ else "While handling that:"
            lines[:0] = [*_quote(frames[-2:], filename), _brief(cause), link]
        error = cause
    return lines


def _details(error: BaseException, filename: str) -> list[str]:
    notes = vars(error).get("__notes__")
    notes = notes[:_RELATED] if type(notes) is list else []
    lines = [_clip(note, _LINE_CHARS) for note in notes if isinstance(note, str)]
    if levels.has("libraries") and not isinstance(error, Restricted):
        message, cause = _message(error), error.__cause__ or error.__context__
        lines += fallback.note_for(message) or note_for(message)
        if isinstance(cause, RefusedCall) and str(cause) not in message:
            lines.append(f"That is because {cause}")
    if isinstance(error, NameError) and type(error.name) is str and error.name in STANDARD:
        lines.append(f"Add `import {error.name}`.")
    if isinstance(error, AttributeError) and type(error.obj) is dict and type(error.name) is str:
        with contextlib.suppress(Exception):  # A key's own __eq__ may raise.
            if error.name in error.obj:
                lines.append(_clip(f"It is a dict: write [{error.name!r}].", _LINE_CHARS))
    if isinstance(error, SyntaxError) and type(error.text) is str and _SIGNATURE.match(error.text):
        lines.append("That is a signature. Call the action with values, and leave the types out.")
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions[:_RELATED]:
            lines += [f"  {line}" for line in (*_quote(_frames(member)[-2:], filename), _brief(member))]
    return lines


def _brief(error: BaseException) -> str:
    return _clip(_headline(error, _message(error)), 2 * _LINE_CHARS)


def _headline(error: BaseException, message: str) -> str:
    name = type(error).__name__[:_LINE_CHARS]
    return f"{name}: {message}" if message else name


def _message(error: BaseException) -> str:
    try:
        return _clip(str(error), _MESSAGE_CHARS)
    except Exception:
        return "<exception str() failed>"


def _clip(text: str, most: int) -> str:
    if len(text) > most:
        text = f"{text[:most]}... [{len(text) - most:,} more characters]"
    return _printable(text)


def _printable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()

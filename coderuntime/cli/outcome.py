"""Seeing a run through for `run`, `resume` and `repl`: its output, its ending, and what to do next."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from coderuntime import pictures
from coderuntime.api.effects import effects
from coderuntime.cli import terminal
from coderuntime.cli.terminal import Printer, TerminalApprover, say
from coderuntime.config import Settings
from coderuntime.core.errors import CapabilityError, CodeRuntimeError, ConfigError
from coderuntime.core.pictures import Output
from coderuntime.core.results import ApprovalRequest, Result, RunError
from coderuntime.text import visible

if TYPE_CHECKING:
    from coderuntime.api.session import Session

DONE, FAILED, PAUSED, INTERRUPTED = 0, 1, 3, 130
_EFFECTS_CHARS = 2000


def with_review(settings: Settings, wanted: bool) -> Settings:
    if not wanted:
        return settings
    if settings.root is None:
        raise ConfigError("--review stages the writes of caps.fs, so it needs --root DIR.")
    return settings.with_flags([(("capabilities", "fs", "staged"), True)])


def watch(
    session: "Session",
    start: Callable[..., Result],
    approver: object,
    settings: Settings,
    *,
    quiet: bool = False,
) -> tuple[Result, bool]:
    """Run `start(on_event=)` and show how it goes. Returns its result, and whether Ctrl-C stopped it."""
    printer = Printer(session.limits.output_chars, session.cancel)
    withdraw = [approver.stop] if isinstance(approver, TerminalApprover) else []
    with terminal.interruptible(session.cancel, *withdraw) as interrupted:
        result = start(on_event=None if quiet else printer)
    for each in withdraw:
        each()
    if not quiet:
        last = [
            _last_value(result),
            *save_pictures(result.outputs, settings),
        ]
        printer.finish(result, "\n".join(filter(None, last)))
        if result.error:
            say(
                "\n".join(filter(None, [describe_error(result.error), effects(result.calls, _EFFECTS_CHARS)]))
            )
    return result, interrupted.is_set()


def see_through(
    session: "Session", start: Callable[..., Result], approver: object, settings: Settings, as_json: bool
) -> int:
    """One whole run, with the review of what it staged. Returns the exit status."""
    result, interrupted = watch(session, start, approver, settings, quiet=as_json)
    if as_json:
        from coderuntime.serialize import result_to_json

        terminal.print_json(result_to_json(result))
    elif result.error and result.error.kind in ("denied", "invalid_call") and not settings.has_rules:
        say("No rules were given, so every call is denied. See --root, --capability and --allow.")
    if result.status == "paused":
        print_paused(session.log, result.pending, settings)
        return PAUSED
    if interrupted:
        return INTERRUPTED
    status = review(session, settings, failed=not result.ok) if settings.staged else DONE
    return status if result.ok else FAILED


def save_pictures(outputs: Sequence[Output], settings: Settings) -> list[str]:
    """Write them to a new private folder, since a terminal can't show them. Gives a line to print on each."""
    if not outputs:
        return []
    if settings.audit_values == "encrypted":
        return ["Images are not saved in clear. `coderuntime audit report` shows them."]
    from tempfile import mkdtemp

    lines = []
    try:
        folder = Path(mkdtemp(prefix="coderuntime-images-"))
        for number, each in enumerate(outputs, 1):
            (path := folder / f"{number}.{each.mime.removeprefix('image/')}").write_bytes(each.data)
            lines.append(f"Image saved to {path}")
    except OSError as error:
        lines.append(f"An image could not be saved: {error.strerror}. Set TMPDIR to a folder with room.")
    return lines


def describe_error(error: RunError) -> str:
    ending = f"{error.type}: {error.message}" if error.message else error.type
    lines = error.traceback.rstrip("\n")
    if not lines:
        return f"line {error.line}: {ending}" if error.line else ending
    return lines if ending.rstrip("\n") in lines else f"{lines}\n{ending}"


def print_paused(log: Path, pending: Sequence[ApprovalRequest], settings: Settings) -> None:
    key = [word for path in settings.audit_key_file or () for word in ("--key-file", str(path))]
    secret = ["--secret-file", str(settings.audit_secret_file)] if settings.audit_secret_file else []
    for request in pending:
        if terminal.show_request(request):
            say(f"  To see it all: coderuntime audit show {shlex.join([str(log), '--json', *secret])}")
    say("Paused. Answer each request (add --deny to refuse it), then resume:")
    for request in pending:
        _say_command("approve", str(log), request.id, "--by", terminal.user_name(), *key, *secret)
    _say_resume(log, settings)


def review(session: "Session", settings: Settings, *, failed: bool = False) -> int:
    """Show the staged changes and ask once. With nobody to answer they stay staged. Returns the status."""
    changes = session.changes()
    if not changes.files:
        say("No files were changed.")
        return DONE
    files = f"{len(changes.files)} file{'s' * (len(changes.files) != 1)}"
    say(f"Staged changes to {files}{', from a run that failed' * failed}:")
    terminal.quote(changes, diff=True)
    answer = terminal.ask("Apply them? [y/N]")
    if answer is None:
        say("No answer, so they stay staged. To review them again:")
        _say_resume(session.log, settings)
        return PAUSED
    if answer not in ("y", "yes"):
        session.discard()
        say("Discarded.")
        return DONE
    try:
        session.commit()
    except (CodeRuntimeError, CapabilityError, OSError) as error:
        say(f"coderuntime: {visible(str(error), one_line=True)}")
        return FAILED
    say(f"Applied to {files}.")
    return DONE


def _last_value(result: Result) -> str:
    if result.value is None:
        return result.value_repr
    return terminal.literal(pictures.labelled(result.value) if result.outputs else result.value)


def _say_resume(log: Path, settings: Settings) -> None:
    _say_command("resume", str(log), *settings.argv, *["--review"] * settings.staged)


def _say_command(*words: str) -> None:
    say(f"  coderuntime {shlex.join(words)}")

"""`coderuntime repl`: type snippets into one session."""

import ast
import codeop
import contextlib
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from coderuntime.cli import outcome
from coderuntime.cli.options import Review, Settings, make_app, runtime_flags
from coderuntime.cli.terminal import choose_approver, say
from coderuntime.core.errors import CodeRuntimeError

if TYPE_CHECKING:
    from coderuntime.api.runtime import Runtime
    from coderuntime.authoring import Capability

app = make_app()


@app.command()
@runtime_flags
def repl(settings: Settings, review: Review = False) -> None:
    """Type snippets into one session. A capability is reloaded when its file changes."""
    settings = outcome.with_review(settings, review)
    chosen = choose_approver()
    approver = None if isinstance(chosen, str) else chosen  # A pause would swallow the rest of the input.
    watched = [_Reloadable(settings, spec) for spec in settings.specs()]
    capabilities = [*(each for source in watched for each in source.capabilities), *settings.servers()]
    with (
        settings.make_runtime(capabilities, approver=approver) as runtime,
        runtime.session(labels=settings.labels) as session,
    ):
        if interactive := sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Gives input() editing and history.
            say(f"Logging to {session.log}\nhelp(caps) lists what you can call. Ctrl-D leaves.")
        while (code := _read(interactive)) is not None:
            for source in watched:
                source.reload_if_changed(runtime)
            result, _ = outcome.watch(session, partial(session.run, code), approver, settings)
            if result.state_lost:
                say("The worker was replaced, so the variables are gone.")
        status = outcome.review(session, settings) if settings.staged else outcome.DONE
    raise typer.Exit(status)


class _Reloadable:
    """The capabilities of one spec, and the state of their files when they were loaded."""

    def __init__(self, settings: Settings, spec: str) -> None:
        self._load = partial(settings.load, spec)
        self.capabilities = self._load()
        self._stamps = _stamps(self.capabilities)

    def reload_if_changed(self, runtime: "Runtime") -> None:
        stamps = _stamps(self.capabilities)
        if stamps == self._stamps:
            return
        self._stamps = stamps
        try:
            fresh = self._load()
            for capability in fresh:
                runtime.reload(capability)
                say(f"Reloaded caps.{capability.name}.")
        except CodeRuntimeError as error:
            say(f"Not reloaded, so the earlier version stays: {error}")
        else:
            self.capabilities = fresh


def _stamps(capabilities: Sequence["Capability"]) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for source in {Path(source) for capability in capabilities for source in capability.sources}:
        for path in source.rglob("*.py") if source.is_dir() else [source]:
            with contextlib.suppress(OSError):
                info = path.stat()
                stamps[path] = info.st_mtime_ns, info.st_size
    return stamps


def _read(interactive: bool) -> str | None:
    """One whole statement, or None at the end."""
    lines: list[str] = []
    while True:
        try:
            lines.append(input(("... " if lines else ">>> ") * interactive))
        except EOFError:
            if interactive:
                print()
            return "\n".join(lines) or None
        except KeyboardInterrupt:
            if not interactive:
                raise
            say("\nKeyboardInterrupt")
            lines.clear()
            continue
        code = "\n".join(lines)
        if code.strip() in ("exit", "exit()", "quit", "quit()"):
            return None
        if not code.strip():
            lines.clear()
        elif not _is_unfinished(code):
            return code


def _is_unfinished(code: str) -> bool:
    """What is compiled here is thrown away: only the worker runs code."""
    parser = codeop.CommandCompiler()
    parser.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            return parser(code) is None
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return False

"""The `coderuntime` command. Each subcommand is a module, imported only when it runs."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from typing import NoReturn

from coderuntime.core.errors import AuditError, CodeRuntimeError, ReplayError
from coderuntime.core.spelling import unknown
from coderuntime.text import visible

COMMANDS = {
    "run": "Run a snippet: confined, permitted by the policy, and logged.",
    "repl": "Type snippets into one session.",
    "agent": "Let a model do a task by writing snippets.",
    "approve": "Answer a request that paused a run.",
    "resume": "Go on with a paused or crashed session.",
    "audit": "Read, verify, replay, export and prune the logs.",
    "policy": "Check a policy, explain a decision, or suggest a policy from logs.",
    "caps": "List capabilities, or start a new one.",
    "config": "Show each setting with its layer, or trust a project file.",
    "mcp": "Serve run_python to an MCP client.",
    "serve": "Serve tasks over HTTP, with a page to watch and approve them.",
    "doctor": "Show which confinement layers work on this machine.",
}
_STATUSES = "Exit status: 0 done, 1 the run or check failed, 2 bad usage or configuration, 3 paused."


def main(argv: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = _warning
    try:
        sys.exit(_dispatch(list(sys.argv[1:] if argv is None else argv)))
    except CodeRuntimeError as error:
        print(f"coderuntime: {visible(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, (AuditError, ReplayError)) else 2)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushed at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _warning(message: object, *where: object, **line: object) -> str:
    """The line of ours that gave it means nothing to someone at a terminal."""
    return f"coderuntime: {visible(str(message))}\n"


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_usage(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    name, *rest = argv
    if name in ("-V", "--version"):
        from coderuntime import __version__

        print(f"coderuntime {__version__}")
        return 0
    if name not in COMMANDS:
        problem = (
            "options go after the command." if name.startswith("-") else unknown("command", name, COMMANDS)
        )
        print(f"coderuntime: {problem} See `coderuntime --help`.", file=sys.stderr)
        return 2
    if name in ("run", "repl") and {"-h", "--help"}.isdisjoint(rest):
        _prestart(rest)
    if name == "run":
        from coderuntime.cli.snippet import run_directly

        if (status := run_directly(rest)) is not None:
            return status

    import typer.main

    # Not `app()`, which installs a hook that prints tracebacks with their locals, keys among them.
    command = typer.main.get_command(import_module(f"coderuntime.cli.{name}").app)
    command.main(rest, prog_name=f"coderuntime {name}", help_option_names=["-h", "--help"])
    return 0


def _prestart(argv: list[str]) -> None:
    """Let the fork server boot while this process imports the rest. A wrong guess only costs time."""
    from coderuntime.core.isolation.launch import prestart

    words = [word for each in argv for word in (each.split("=", 1) if each.startswith("--") else [each])]
    imports = [name for flag, name in pairwise(words) if flag == "--import"]
    if "--isolation" not in words:
        with contextlib.suppress(CodeRuntimeError, OSError):  # Runtime meets it again, and reports it.
            prestart(list(dict.fromkeys(imports)))


def _usage() -> str:
    commands = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
    return (
        "Usage: coderuntime COMMAND [OPTIONS]\n\n"
        "Let a model act by writing Python: confined by the kernel, permitted by policy, and logged.\n\n"
        f"Commands:\n{commands}\n\n"
        f"`coderuntime COMMAND --help` gives a command's options, and --version the version.\n{_STATUSES}"
    )

"""Checks of a task's goal: the evidence behind `verified`."""

import os
import shlex
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from coderuntime import ConfigError
from coderuntime.agent.outcome import CheckResult
from coderuntime.api.awaiting import call, offload

if TYPE_CHECKING:
    from coderuntime.api.runtime import Runtime

Verdict = bool | tuple[bool, str] | None
Check = Callable[[str], Verdict | Awaitable[Verdict]]
Checks = Mapping[str, Check] | Iterable[Check] | Check

_DETAIL_CHARS = 3000
_SHELL_COULD_NOT_START = (126, 127)


def named(checks: Checks) -> dict[str, Check]:
    """Checks by name. One given without a name takes its function's."""
    if isinstance(checks, Mapping):
        pairs = list(checks.items())
    else:
        pairs = [(getattr(c, "__name__", repr(c)), c) for c in ([checks] if callable(checks) else checks)]
    if not all(isinstance(name, str) and callable(check) for name, check in pairs):
        raise ConfigError("verify takes functions of the answer, by name. For a command, use command_check.")
    if len(dict(pairs)) < len(pairs):
        raise ConfigError('Two checks have one name. Give verify a dict, as in {"tests pass": check}.')
    return dict(pairs)


async def make_check(name: str, check: Check | None, answer: str) -> CheckResult:
    """Only True passes. False or an AssertionError fails, and anything else could not be checked."""
    if check is None:
        return CheckResult(name, "unchecked", "The task was resumed without this check.")
    try:
        verdict = await call(check, answer)
    except AssertionError as error:
        verdict = (False, str(error))
    except Exception as error:
        return CheckResult(name, "unchecked", _clip(f"{type(error).__name__}: {error}"))
    match verdict:
        case bool(passed):
            return CheckResult(name, "passed" if passed else "failed")
        case (bool(passed), str(detail)):
            return CheckResult(name, "passed" if passed else "failed", _clip(detail))
    return CheckResult(name, "unchecked", f"The check returned {type(verdict).__name__}, not True or False.")


def _clip(text: str) -> str:
    half = _DETAIL_CHARS // 2
    return text.strip() if len(text) <= _DETAIL_CHARS else f"{text[:half]}\n[…]\n{text[-half:]}".strip()


def command_check(
    runtime: "Runtime", command: str, *, root: str | os.PathLike[str] | None = None, timeout: float = 600
) -> Check:
    """A check that passes when `sh -c command` exits 0, confined as `caps.shell` is.

    It runs in `root`, by default that of `caps.fs`, with the agent's answer on its standard input.
    """
    from coderuntime.capabilities.shell import run_confined

    if not command.strip():
        raise ConfigError("The command of a check is empty, so it could never fail.")
    files = next((each for each in runtime.capabilities if each.name == "fs"), None)
    folder = root or (files.root if files else None)
    if folder is None:
        raise ConfigError(f"The check {shlex.quote(command)} needs a folder to run in. Give --root DIR.")
    if files and files.stage and root is None:
        raise ConfigError("A command would not see staged writes. Drop the check, or the staging.")

    async def check(answer: str) -> Verdict:
        cancelled = threading.Event()
        given: dict[str, Any] = {
            "stdin": answer.encode(errors="replace"),
            "timeout": timeout,
            "cancelled": cancelled,
        }
        run = partial(run_confined, ["sh", "-c", command], folder, protected=runtime.protected, **given)
        done = await offload(None, run, cancelled.set)
        output = f"{done['stdout']}\n{done['stderr']}".strip()
        if done["timed_out"]:
            raise TimeoutError(f"the command took over {timeout:g} s.")
        if done["exit_code"] in _SHELL_COULD_NOT_START:
            raise OSError(f"the command could not start: {output}")
        return done["exit_code"] == 0, f"Exit status {done['exit_code']}.\n{output}"

    check.__name__ = command
    return check

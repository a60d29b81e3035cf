"""`caps.shell`: run a program, confined to one folder."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from coderuntime import (
    Capability,
    CapabilityError,
    ConfigError,
    ConfinementError,
    Context,
    InvalidCall,
    PermissionDenied,
)
from coderuntime.capabilities.fs.paths import refuse_staged
from coderuntime.capabilities.shell.launch import ROOT_ALIAS, Completed, environment, locate, run_confined
from coderuntime.capabilities.shell.view import check_root

__all__ = ["Completed", "Shell", "run_confined"]

# About the most that Linux starts a program with.
_PATH_CHARS, _WORD_CHARS, _COMMAND_CHARS = 4096, 128 << 10, 2 << 20
_TIME_TO_ANSWER = 0.25  # Stop this long before the call is abandoned, so that the output gets back.


class Shell(Capability):
    """Programs that may change `root`, read the system's software and `readable`, and reach nothing else.

    `env` adds to a clean environment, and `allow_env` names the variables that a call may set. `timeout` is
    the most seconds that one program may take, `max_output` the bytes kept of each stream, `memory_mb` what
    its processes may hold between them, and `disk_mb` what they may write.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        network: bool = False,
        env: Mapping[str, str] | None = None,
        readable: Sequence[str | os.PathLike[str]] = (),
        timeout: float = 120,
        max_output: int = 200_000,
        memory_mb: int = 4096,
        disk_mb: int = 4096,
        allow_env: Sequence[str] = (),
    ) -> None:
        if not isinstance(network, bool):
            raise ConfigError(f"shell: network must be true or false, not {network!r}.")
        sizes = {"max_output": max_output, "memory_mb": memory_mb, "disk_mb": disk_mb}
        for name, value in {"timeout": timeout, **sizes}.items():
            if type(value) not in ((int, float) if name == "timeout" else (int,)) or not value > 0:
                raise ConfigError(f"shell: {name} must be a number above zero, not {value!r}.")
        if not isinstance(env or {}, Mapping) or not all(map(_is_variable, (env or {}).items())):
            raise ConfigError('shell: env must map names to strings, such as {"CI": "1"}.')
        if not isinstance(allow_env, list | tuple | set | frozenset) or not all(map(_is_name, allow_env)):
            raise ConfigError('shell: allow_env must be a list of whole names, such as ["CI", "NO_COLOR"].')
        if isinstance(readable, str | os.PathLike):
            raise ConfigError(f"shell: readable must be a list of paths, such as [{os.fspath(readable)!r}].")
        readable = [os.path.abspath(os.path.expanduser(path)) for path in readable]
        for path in readable:
            if path == "/" or not os.path.exists(path):
                raise ConfigError(f"shell: the readable path {path} must exist, and can't be / itself.")
        self._root = Path(root).expanduser().resolve()
        if not self._root.is_dir():
            raise ConfigError(f"shell: the root {os.fspath(root)} is not a folder. Make it, or name another.")
        try:
            check_root(self._root)
        except ConfinementError as error:
            raise ConfigError(f"shell: {error}") from None
        reach = "with network but no .git" if network else "without network or .git"
        super().__init__("shell", f"Run programs in the workspace, {reach}.")
        self.root = self._root
        # Otherwise running the tests leaves `__pycache__` folders, which the next commit takes in.
        self._env = {"PYTHONDONTWRITEBYTECODE": "1"} | environment(env)
        self._allow_env, self._timeout = frozenset(allow_env), timeout
        self._settings: dict[str, Any] = {"network": network, "readable": readable, **sizes}
        effect: Final = "external" if network else "write"
        self.action(
            self.run,
            effect=effect,
            resource=self._resolve,
            errors=(OSError,),
            added=("env", "merge_stderr", "raw"),
            unlisted=("merge_stderr", "raw"),
            brief="No shell: no pipes, globs or quoting.",
        )
        self.on_join(lambda others: refuse_staged("shell", self._root, others))

    def run(
        self,
        ctx: Context,
        argv: list[str],
        cwd: str = ".",
        stdin: str | bytes = "",
        timeout: float | None = None,
        env: dict[str, str] | None = None,
        merge_stderr: bool = False,
        raw: bool = False,
    ) -> Completed:
        """Run a program and wait, as in run(["ls", "-l"]). No shell: no pipes, globs or quoting."""
        if timeout is not None and not timeout > 0:
            raise InvalidCall("timeout must be a number of seconds above zero.")
        seconds = min(
            timeout or self._timeout, self._timeout, ctx.deadline - time.monotonic() - _TIME_TO_ANSWER
        )
        if seconds <= 0:
            raise CapabilityError("The run has no time left to start a program.", retryable=True)
        # The program as it was allowed. Splitting the arguments too would take time by their length squared.
        (program,) = shlex.split(ctx.resources[0].name.removesuffix(shlex.join(argv[1:])))
        try:
            done = run_confined(
                [self._program(program, env or {}), *argv[1:]],
                self._root,
                protected=ctx.protected,
                cwd=cwd,
                stdin=stdin.encode(errors="surrogatepass") if isinstance(stdin, str) else stdin,
                timeout=seconds,
                cancelled=ctx.cancelled,
                env=self._env | (env or {}),
                merge_stderr=merge_stderr,
                raw=raw,
                **self._settings,
            )
        except ConfinementError as error:
            raise CapabilityError(str(error)) from None

        if raw and done["truncated"]:  # `subprocess` has no other way to say so.
            ctx.remark(f"kept only {self._settings['max_output']:,} bytes of the output, without its middle")
        return done

    def _program(self, allowed: str, env: Mapping[str, str]) -> str:
        if "/" in allowed:
            return str(self._root / allowed)
        # A snippet's `sys.executable` is "python", and many systems have only a python3.
        if allowed == "python" and not shutil.which(allowed, path=self._env["PATH"]):
            return os.path.abspath(sys.executable)
        # With its own PATH, a call could give the name that was allowed to a script.
        return locate(allowed, self._root, self._env["PATH"]) if "PATH" in env else allowed

    def _resolve(self, argv: list[str], cwd: str, env: dict[str, str] | None) -> str:
        if refused := sorted((env or {}).keys() - self._allow_env):
            raise PermissionDenied(
                f"A program's environment may not be given {', '.join(map(repr, refused))[:200]}. "
                f"Allowed: {', '.join(sorted(self._allow_env)) or 'none'}. "
                "The application lists such names in the shell's allow_env."
            )
        if any("\0" in value or len(name + value) >= _WORD_CHARS - 1 for name, value in (env or {}).items()):
            raise InvalidCall(
                f"A variable can hold no NUL character, and must be under {_WORD_CHARS:,} long."
            )
        return self._command(argv, cwd)

    def _command(self, argv: list[str], cwd: str) -> str:
        """The command as rules see it, so that /bin/rm is `rm` and a script named rm is `./rm`."""
        if not argv or not argv[0] or any("\0" in word for word in (*argv, cwd)):
            raise InvalidCall('argv must name a program and hold no NUL character, as in ["ls", "-l"].')
        if max(len(argv[0]), len(cwd)) > _PATH_CHARS:
            raise InvalidCall(f"The program's name and cwd may each have at most {_PATH_CHARS:,} characters.")
        if max(map(len, argv)) > _WORD_CHARS or sum(map(len, argv)) + 8 * len(argv) > _COMMAND_CHARS:
            raise InvalidCall(
                f"Linux takes {_WORD_CHARS:,} characters in one argument and {_COMMAND_CHARS:,} in all. "
                "Pass data by stdin or in a file."
            )
        program = argv[0]
        if "/" in program:
            path = Path(locate(program, self._root / cwd, ""))
            if ROOT_ALIAS and path.is_relative_to(ROOT_ALIAS):
                path = Path(locate(f"./{path.relative_to(ROOT_ALIAS)}", self._root, ""))
            inside = path.is_relative_to(self._root)
            try:
                known = not inside and path.samefile(locate(path.name, self._root, self._env["PATH"]))
            except OSError:
                known = False
            program = path.name if known else f"./{path.relative_to(self._root)}" if inside else str(path)
        return shlex.join([program, *argv[1:]])


def _is_name(name: object) -> bool:
    return _is_variable((name, "")) and "*" not in str(name)


def _is_variable(item: tuple[object, object]) -> bool:
    name, value = item
    if not (isinstance(name, str) and isinstance(value, str)):
        return False
    return bool(name) and "=" not in name and "\0" not in name + value

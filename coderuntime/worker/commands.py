"""A snippet's `subprocess`, `os.system` and `os.popen`, as calls of `caps.shell.run`.

Only the views have these. A package keeps the real modules, so its probing for programs makes no call.
"""

import errno
import io
import os
import posixpath
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from subprocess import DEVNULL, PIPE, STDOUT
from types import FunctionType, GenericAlias
from typing import Any, Self

from coderuntime.core.errors import PermissionDenied
from coderuntime.worker.files import for_files
from coderuntime.worker.routing import WORKSPACE, router
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import os_error

environ: dict[str, str] = {}
"""The snippet's `os.environ`."""
_unstarted: dict["_Program", str] = {}
# Words and quotes that mean to a shell just what they say. `~`, `#` and `^` do so inside a word.
_PLAIN = re.compile(r"""(?:[\w@%+=:,./ \t-]|(?<=\w)[~#^]|'[^']*+'|"[^"$`\\]*+")*+""")
_SHELLS_OWN = frozenset(shlex.split("""
    . : alias break case cd command continue eval exec exit export for getopts hash if jobs local read
    readonly return set shift source time times trap type ulimit umask unalias unset until wait while
"""))  # fmt: skip
_NEEDED_SHELL = "That line needs a shell. One without pipes, globs, variables or redirections does not."
_OWN_TMP = "[A program has a /tmp of its own, which starts empty. Keep its files in the workspace.]"
_NO_GIT = "[A program does not see the repository. Use caps.git.]"
_NO_BACKGROUND = (
    "Nothing runs in the background: a program with a pipe runs when you wait for it or read from it."
)
_MEANINGLESS = frozenset({"close_fds", "pipesize", "process_group", "restore_signals", "start_new_session"})
_OVER_POPEN = ("call", "check_call", "check_output", "getoutput", "getstatusoutput", "run")


class _Input(io.BytesIO):
    """The pipe to a program, which gets all of it at once."""

    sent = b""

    def close(self) -> None:
        if not self.closed:
            self.sent = self.getvalue()
        super().close()


class _Program:
    """Acts as a `Popen`. The program runs, from start to end, when something first waits for it."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]
    pid = 2  # As the program sees it, in its own namespace.

    def __init__(
        self,
        args: Any,
        bufsize: int = -1,
        executable: Any = None,
        stdin: Any = None,
        stdout: Any = None,
        stderr: Any = None,
        *,
        shell: bool = False,
        cwd: Any = None,
        env: Mapping[Any, Any] | None = None,
        text: bool | None = None,
        universal_newlines: bool | None = None,
        encoding: str | None = None,
        errors: str | None = None,
        **others: Any,
    ) -> None:
        for name in sorted(others.keys() - _MEANINGLESS):
            if others[name]:
                raise TypeError(f"{name} is not available for a program here. Leave it out.")
        self.args, self._shell = args, shell
        self.returncode: int | None = None
        self._argv, self._via_shell = _argv(args, shell, executable)
        assert router.gate is not None
        self._run = router.gate.calls.action("shell.run", f"run {shlex.join(self._argv)[:100]}")
        self._options = {"cwd": _folder(cwd), "env": _variables(environ if env is None else env)}
        self._codec = (
            (encoding or "utf-8", errors) if text or universal_newlines or encoding or errors else None
        )
        self._input, self._targets = _Input(_read(stdin)), {"stdout": stdout, "stderr": stderr}
        self.stdin = self._stream(self._input) if stdin == PIPE else None
        self._pipes = {name: io.BytesIO() for name, target in self._targets.items() if target == PIPE}
        self._readers = {name: self._stream(pipe) for name, pipe in self._pipes.items()}
        _unstarted[self] = shlex.join(self._argv)[:100]

    @property
    def stdout(self) -> Any:
        return self._reader("stdout")

    @property
    def stderr(self) -> Any:
        return self._reader("stderr")

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[Any, Any]:
        if input and self.stdin:
            self.stdin.write(input)
        self.wait(timeout)
        return self.stdout and self.stdout.read(), self.stderr and self.stderr.read()

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            self.returncode = -signal.SIGKILL  # Whatever goes wrong, it is not run a second time.
            _unstarted.pop(self, None)
            (self.stdin or self._input).close()
            self._finish(timeout)
        return self.returncode

    def poll(self) -> int:
        return self.wait()

    def send_signal(self, sig: int) -> None:
        if self.returncode is None:
            self.returncode = -sig
            _unstarted.pop(self, None)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.wait() if kind is None else self.kill()

    def __repr__(self) -> str:
        return f"<Popen: returncode: {self.returncode} args: {self.args!r}>"

    def _stream(self, pipe: io.BytesIO) -> Any:
        return io.TextIOWrapper(pipe, *self._codec) if self._codec else pipe

    def _reader(self, name: str) -> Any:
        if name in self._readers:
            self.wait()
        return self._readers.get(name)

    def _finish(self, timeout: float | None) -> None:
        started = time.monotonic()
        done = self._call(None if timeout is None else max(timeout, 1e-3))
        self.returncode = done["exit_code"]
        for name in self._targets:
            self._deliver(name, done[name].encode(errors="surrogateescape"), done["truncated"])
        if done["timed_out"]:
            waited = round(time.monotonic() - started, 1)  # The host's own limit may have come first.
            stdout, stderr = (self._pipes[n].getvalue() if n in self._pipes else None for n in self._targets)
            seconds = timeout if timeout and timeout <= waited + 0.1 else waited
            raise subprocess.TimeoutExpired(self.args, seconds, stdout or None, stderr or None)
        if self.returncode and any(f"{router.temporary_folder}/" in word for word in self._argv):
            print(_OWN_TMP, file=sys.stderr)
        if self.returncode and "not a git repository" in (done["stdout"] + done["stderr"]).lower():
            print(_NO_GIT, file=sys.stderr)

    def _call(self, timeout: float | None) -> Any:
        given = self._options | {
            "stdin": _as_text(self._input.sent),
            "timeout": timeout,
            "merge_stderr": self._targets["stderr"] == STDOUT,
        }
        try:
            return self._run(self._argv, raw=True, **given)
        except PermissionDenied as error:
            if self._via_shell:
                error.add_note(_NEEDED_SHELL)
            raise
        except OSError as error:
            if not self._shell and isinstance(error, FileNotFoundError):
                raise os_error(errno.ENOENT, self._argv[0]) from None
            if not self._shell or isinstance(error, (NotADirectoryError, TimeoutError)):
                raise
            # A shell would have said this, and ended so.
            said = {"stdout": "", "stderr": "", "timed_out": False, "truncated": False}
            said["stdout" if given["merge_stderr"] else "stderr"] = f"sh: {error.strerror or error}\n"
            return said | {"exit_code": 127 if isinstance(error, FileNotFoundError) else 126}

    def _deliver(self, name: str, data: bytes, truncated: bool) -> None:
        target = self._targets[name]
        if not data or target == DEVNULL:
            return
        if target == PIPE:
            self._pipes[name].write(data)
            self._pipes[name].seek(0)
        elif target in (None, STDOUT, 1, 2):  # Where stderr is merged, it has only the host's notes.
            _write({1: sys.stdout, 2: sys.stderr}.get(target) or getattr(sys, name), data)
        elif truncated and b" bytes left out]\n" in data and target not in (sys.stdout, sys.stderr):
            raise OSError(
                f"The program ran, but its {name} is too long to hand over whole, and was not written. "
                "Have the program write the file itself."
            )
        else:
            _write(target, data)


class Popen(_Program):
    """Nothing runs in the background. With a pipe, the program waits for its input or its reader."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not (self.stdin or self._pipes):
            self.wait()


def tell_unstarted() -> None:
    """At the end of a run. To start them instead would hold it up for as long as a server lives."""
    if _unstarted:
        commands = ", ".join([*dict.fromkeys(_unstarted.values())][:5])
        _unstarted.clear()
        print(f"[Not started yet: {commands}. {_NO_BACKGROUND}]", file=sys.stderr)


def _over_programs() -> dict[str, Any]:
    """The standard library's own functions, in a copy of their module that has our `Popen`."""
    module: dict[str, Any] = vars(subprocess) | {"Popen": _Program}
    for name in _OVER_POPEN:
        real = module[name]
        module[name] = FunctionType(real.__code__, module, name, real.__defaults__)
        module[name].__kwdefaults__ = real.__kwdefaults__
    return {name: module[name] for name in _OVER_POPEN}


SUBPROCESS = _over_programs() | {"Popen": Popen}


def system(command: Any) -> int:
    code = _Program(os.fsdecode(command), shell=True).wait()
    return -code if code < 0 else code << 8


def popen(cmd: str, mode: str = "r", buffering: int = -1) -> Any:
    if mode not in ("r", "w"):
        raise ValueError(f"invalid mode {mode!r}")
    end = "stdout" if mode == "r" else "stdin"
    pipe: dict[str, Any] = {end: PIPE}
    program = _Program(cmd, shell=True, text=True, **pipe)
    return vars(os)["_wrap_close"](getattr(program, end), program)


def _argv(args: Any, shell: bool, executable: Any) -> tuple[list[str], bool]:
    """What is really to run, and whether that is a shell."""
    words = [*map(os.fsdecode, [args] if isinstance(args, (str, bytes, os.PathLike)) else args)]
    if not shell:
        return [os.fsdecode(executable), *words[1:]] if executable else words, False
    if len(words) == 1 and _PLAIN.fullmatch(line := words[0].strip(" \t\n")):
        plain = shlex.split(line)
        if plain and plain[0] and plain[0] not in _SHELLS_OWN and "=" not in plain[0]:
            return plain, False
    return [os.fsdecode(executable or "sh"), "-c", *words], True


def _folder(cwd: Any) -> str:
    path = posixpath.normpath(posixpath.join(router.cwd, os.fsdecode(cwd or ".")))
    if not f"{path}/".startswith(f"{WORKSPACE}/"):
        raise NotADirectoryError(f"A program can run only in the workspace, and {path} is outside it.")
    return posixpath.relpath(path, WORKSPACE)


def _variables(env: Mapping[Any, Any]) -> dict[str, str] | None:
    """Without the session's time zone, which the snippet did not ask for."""
    pairs = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    return {
        name: value for name, value in pairs.items() if (name, value) != ("TZ", scratch.setup.timezone)
    } or None


def _read(source: Any) -> bytes:
    if source in (None, PIPE, DEVNULL, 0):
        return b""
    if isinstance(source, int):
        return b"".join(iter(lambda: for_files(os.read)(source, 1 << 20), b""))
    return os.fsencode(getattr(source, "buffer", source).read())


def _write(target: Any, data: bytes) -> None:
    if isinstance(target, int):
        for_files(os.write)(target, data)
    elif hasattr(target, "buffer"):
        target.flush()
        target.buffer.write(data)
    else:
        target.write(data.decode(errors="replace") if isinstance(target, io.TextIOBase) else data)


def _as_text(data: bytes) -> str | bytes:
    """Approvers, rules and reviewers can read text."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data

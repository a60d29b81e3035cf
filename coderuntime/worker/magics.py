"""IPython's `%` and `!` lines, which models write out of habit. Line numbers never change."""

import ast
import os
import re
import shlex
import sys
import time
import tokenize
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from coderuntime.worker.refusals import Restricted

BUILTIN = "__magic__"
_LINE = re.compile(r"(\s*)(?:([A-Za-z_]\w*)\s*=\s*(?=!))?(%%?|!(?!=))\s*(\S*)\s*(.*?)\s*")
_INSTALL = re.compile(r"((python[\d.]*|\{sys\.executable\}) -m |uv |sudo )?(pip3?|conda|mamba) .*\binstall\b")
_IDLE = frozenset({"aimport", "autoreload", "config", "load_ext", "matplotlib", "reload_ext", "xmode"})
_QUOTES = "'\""
_SHELL = "Run a command with subprocess.run or caps.shell.run."
_ADVICE = {
    "bash": _SHELL,
    "capture": "Use contextlib.redirect_stdout.",
    "env": "Use os.environ.",
    "reset": "Use del for the variables that you no longer want.",
    "run": "Import the file as a module.",
    "sh": _SHELL,
    "timeit": "Use %time to time one pass, or the timeit module for many.",
    "who": "Use dir().",
    "whos": "Use dir().",
    "writefile": "Write the file with open().",
}


def translate(source: str) -> str:
    """Python for each such line that begins a statement. Raises Restricted for one that can't work."""
    lines, done = source.split("\n"), []
    depth = ended = 0  # The brackets that are open, and the last line that a statement or comment ended on.

    def feed() -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if ended == number - 1 and not depth and (found := _LINE.fullmatch(line)):
                line = found[1] + _python(number, *found.groups()[1:])
            done.append(line)
            yield line + "\n"

    reader = feed()
    with suppress(SyntaxError, tokenize.TokenError):  # The parser will say that better.
        for token in tokenize.generate_tokens(lambda: next(reader, "")):
            if token.type in (tokenize.NEWLINE, tokenize.NL):
                ended = token.start[0]
            elif token.type == tokenize.OP:
                depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
    return "\n".join([*done, *lines[len(done) :]])


def _python(number: int, target: str | None, mark: str, name: str, rest: str) -> str:
    command = f"{name} {rest}".strip()
    if _INSTALL.match(command):
        return f"{BUILTIN}.install()"
    if mark == "!" or name in ("ls", "pwd"):
        return f"{target} = {BUILTIN}.lines({command!r})" if target else f"{BUILTIN}.run({command!r})"
    if name in _IDLE:
        return "pass"
    if (mark, name) == ("%%", "time"):
        return f"{BUILTIN}.start()"
    if name == "time" and rest:
        return _timed(rest)
    if name == "cd" and rest:
        return f"{BUILTIN}.chdir({rest.strip(_QUOTES)!r})"
    advice = _ADVICE.get(name, "Write it in plain Python.")
    raise Restricted(f"{mark}{name} is IPython's, and does not work here. {advice}", number)


def _timed(code: str) -> str:
    try:
        body = ast.parse(code).body
    except SyntaxError:
        return code
    match body:
        case [ast.Expr(value)]:
            return f"{BUILTIN}.start(); {BUILTIN}.stop(({ast.unparse(value)}))"
    if any(hasattr(each, "body") for each in body):  # Nothing can follow a block on its line.
        return code
    return "; ".join([f"{BUILTIN}.start()", *map(ast.unparse, body), f"{BUILTIN}.stop()"])


class Magic:
    """What the translated lines call. `load` gives a module as a snippet has it."""

    def __init__(self, load: Callable[[str], Any], has_shell: Callable[[], bool]) -> None:
        self._load, self._has_shell = load, has_shell
        self.timers: list[float] = []

    def start(self) -> None:
        self.timers.append(time.perf_counter())

    def stop(self, value: Any = None) -> Any:
        print(f"Wall time: {(time.perf_counter() - self.timers.pop()) * 1000:,.1f} ms")
        return value

    def install(self) -> None:
        print(
            "Packages can't be installed here, so that line was skipped. Just import them.", file=sys.stderr
        )

    def chdir(self, path: str) -> None:
        os.chdir(path)

    def run(self, command: str) -> None:
        if (lines := self._without_shell(command)) is None:
            self._load("os").system(command)
        else:
            print(*lines, sep="\n")

    def lines(self, command: str) -> list[str]:
        found = self._without_shell(command)
        return self._load("subprocess").getoutput(command).splitlines() if found is None else found

    def _without_shell(self, command: str) -> list[str] | None:
        """The output of a command that only looks at the files, or None if it is the shell's to run."""
        variables = sys._getframe(2).f_globals
        if name := next((each for each in re.findall(r"[{$](\w+)", command) if each in variables), None):
            raise Restricted(
                f"a ! line does not fill in the variable {name}. Use subprocess.run with a list."
            )
        if command == "pwd":
            return [os.getcwd()]
        if self._has_shell():
            return None
        if re.fullmatch(r"""ls( +-\w+)*( +[\w./'" -]+)?""", command):
            paths = [word for word in shlex.split(command)[1:] if word[:1] != "-"] or ["."]
            return [name for path in paths for name in sorted(os.listdir(path))]
        raise Restricted(
            "a ! line needs caps.shell, which this session lacks. For files, use open(), os and pathlib."
        )

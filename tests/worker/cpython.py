"""The reference: the same programs, run by a plain interpreter."""

import json
import re
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
WITHOUT_LANDLOCK = ("rlimits", "seccomp")

# Each program gets a child of its own, as each session does.
_RUNNER = """
import asyncio, io, json, linecache, os, sys, types
for line in sys.stdin:
    source, folder = json.loads(line)
    if os.fork() == 0:
        os.chdir(folder)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        linecache.cache["<program>"] = (len(source), None, source.splitlines(True), "<program>")
        out = sys.stdout = io.StringIO()
        error = None
        try:
            exec(compile(source, "<program>", "exec"), vars(main))
        except BaseException as caught:
            error = [type(caught).__name__, str(caught.msg if isinstance(caught, SyntaxError) else caught)]
        printed = out.getvalue()
        for each in list(vars(main).values()):
            if isinstance(each, io.IOBase):
                each.close()
        print(json.dumps([printed, error]), file=sys.__stdout__, flush=True)
        os._exit(0)
    os.wait()
"""


class CPython:
    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", _RUNNER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={"PYTHONHASHSEED": "1", "PYTHONUTF8": "1", "TZ": "UTC"},
        )
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def run(self, source, folder="/"):
        """What the program printed, and the type and message of its error or None."""
        print(json.dumps([source, str(folder)]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def outcome(result):
    """A Result in the shape of `CPython.run`."""
    return [result.stdout, result.error and [result.error.type, result.error.message]]


def programs(name):
    """The programs of one file by title, without those that need a later Python."""
    _, *parts = re.split(r"^### (.*)\n", (PROGRAMS / name).read_text("utf-8"), flags=re.MULTILINE)
    return {
        title: source
        for title, source in zip(parts[::2], parts[1::2], strict=True)
        if not (needs := re.search(r"\(3\.(\d+)\)", title)) or sys.version_info.minor >= int(needs[1])
    }

"""How soon each limit ends a run, how well calls overlap, and how fast a session with packages starts.

Usage: python benchmarks/limits.py
"""

import importlib.util
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

from harness import COLUMNS, cells, compare, duration, machine, print_table, timed

from coderuntime import Capability, Limits, Policy, Runtime

LIMIT = 1.0
ENDLESS = {
    "endless loop": "while True: pass",
    "the same inside `except BaseException`": (
        "while True:\n try: [n for n in range(10**15) if n < 0]\n except BaseException: pass"
    ),
    "`10**10**9`": "10**10**9",
    "a loop in C that ignores signals": "sum(range(10**15))",
    "backtracking regex": "import re\nre.match('(a+)+$', 'a' * 60 + 'b')",
    "long sleep": "import time\ntime.sleep(600)",
    "a handler that hangs": "caps.slow.nap(600)",
    "flood of prints": "while True: print('x' * 1000)",
    "one huge allocation": "b'x' * 10**11",
    "growth in a loop": "held = []\nwhile True: held.append('x' * 1000 + str(len(held)))",
    "endless recursion": "def f(): f()\nf()",
    "too many calls": "while True: caps.slow.nap(0)",
}
OVERLAPPING = {
    "fifty 200 ms blocking calls, `.map`": "len(caps.slow.nap.map([0.2] * 50))",
    "the same, `gather`": "import asyncio\nlen(await asyncio.gather(*map(caps.slow.nap.aio, [0.2] * 50)))",
}
IMPORTS = {
    "pandas": ["pandas"],
    "pandas, matplotlib, scikit-learn and polars": ["pandas", "matplotlib.pyplot", "sklearn", "polars"],
}
slow = Capability("slow")


@slow.action
def nap(seconds: float) -> None:
    time.sleep(seconds)


def endings(runtime: Runtime) -> Iterator[list[str]]:
    for name, code in {**ENDLESS, "`session.cancel()` after 1 s": "while True: pass"}.items():
        cancels = name not in ENDLESS
        with runtime.session(
            limits=Limits(wall_seconds=60 if cancels else LIMIT, memory_mb=128, calls=100)
        ) as session:
            if cancels:
                threading.Timer(LIMIT, session.cancel).start()
            began = time.perf_counter()
            result = session.run(code)
            seconds = time.perf_counter() - began
        assert result.error is not None
        yield [name, f"`{result.error.kind}`", duration(seconds), "lost" if result.state_lost else "kept"]


def ratios(runtime: Runtime, folder: str) -> Iterator[list[str]]:
    for name, code in OVERLAPPING.items():
        ours = timed(lambda code=code: runtime.run(code).value, 50)  # type: ignore[misc]
        yield cells(compare(name, "one 200 ms sleep", ours, timed(lambda: time.sleep(0.2), None), 2, 5))
    for name, modules in IMPORTS.items():
        if all(importlib.util.find_spec(module.partition(".")[0]) for module in modules):
            yield importing(name, modules, folder)


def importing(name: str, modules: list[str], folder: str) -> list[str]:
    code = f"import {', '.join(modules)}"
    with Runtime(imports=modules, audit=folder) as data:
        ours = timed(lambda: data.run(f"{code}\npandas.__name__").value, "pandas", times=10)
        theirs = timed(lambda: subprocess.run([sys.executable, "-c", code]).returncode, 0)
        return cells(compare(f"a new session imports {name}", f'`python -c "{code}"`', ours, theirs, 0.05, 5))


if __name__ == "__main__":
    print(f"{machine()}.\n")
    with (
        tempfile.TemporaryDirectory() as logs,
        Runtime([slow], policy=Policy(allow=["*"]), audit=logs) as shared,
    ):
        print_table([f"With a limit of {LIMIT:g} s", "Kind", "Ended after", "Variables"], endings(shared))
        print_table(COLUMNS, ratios(shared, logs))

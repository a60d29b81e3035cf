"""What one tenant's heavy arguments cost the host and a quiet tenant beside it.

Each case runs in a process of its own. Name some cases to run only those.
"""

import importlib
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from coderuntime import Capability, Limits, Policy, Runtime

ROWS = "[{f'field{k}': f'v{n}' if k % 2 else n for k in range(COLUMNS)} for n in range(100_000)]"
CASES = {
    "a million numbers": "caps.x.numbers([n / 7 for n in range(1_000_000)])",
    "five million numbers": "caps.x.numbers([1000] * 5_000_000)",
    "100,000 rows of 10": f"caps.x.rows({ROWS.replace('COLUMNS', '10')})",
    "100,000 rows of 20": f"caps.x.rows({ROWS.replace('COLUMNS', '20')})",
    "60 MB of text": "caps.x.take('a' * 60_000_000)",
    "60 MB of Cyrillic": "caps.x.take('я' * 30_000_000)",
    "45 MB of text with an emoji": "caps.x.take('a' * 45_000_000 + '😀')",
    "48 MB of bytes": "caps.x.take(b'a' * 48_000_000)",
    "60 MB as the last expression": "'a' * 60_000_000",
    "1.5 million empty lists": "caps.x.take([[]] * 1_500_000)",
    "8 million empty lists": "caps.x.take([[]] * 8_000_000)",
    "deep nesting": "v = 0\nfor _ in range(95): v = [v]\ncaps.x.take([v] * 15_000)",
    "a million keys": "caps.x.take({str(n): n for n in range(1_000_000)})",
    "500,000 int keys": "caps.x.take({n: n for n in range(500_000)})",
    "a set of a million": "caps.x.take(set(range(1_000_000)))",
    "a set of a million, as a list": "caps.x.numbers(set(range(1_000_000)))",
    "a million dates": "import datetime\ncaps.x.take([datetime.date(2026, 1, 1)] * 1_000_000)",
    "10,000 long ints": "caps.x.take([10**4000] * 10_000)",
    "a table of a million rows": "import pandas as pd\n"
    "caps.x.take(pd.DataFrame({'n': range(1_000_000), 's': [str(n) for n in range(1_000_000)]}))",
    "a huge int under a rule": "caps.x.pay(1 << 16_000_000)",
    "backtracking under a rule": "caps.x.say('a' * 99 + '!')",
    "60 MB under a pattern": "caps.x.say('a' * 60_000_000 + '!')",
    "60 MB as a resource": "caps.x.open('a/' * 30_000_000)",
}
RULES = [
    {"decision": "allow", "calls": "x.pay", "args": {"amount": {"maximum": 99.99}}},
    {"decision": "allow", "calls": "x.say", "args": {"text": {"pattern": "^(a|aa)+$"}}},
    {"decision": "allow", "calls": "x.open", "resources": "**/*b*/**"},
    {"decision": "allow", "calls": ["x.take", "x.numbers", "x.rows"]},
]

x = Capability("x")


@x.action(effect="read")
def take(value) -> None: ...
@x.action(effect="read")
def numbers(values: list[float]) -> None: ...
@x.action(effect="read")
def rows(rows: list[dict[str, int | str]]) -> None: ...
@x.action(effect="read")
def pay(amount: int) -> None: ...
@x.action(effect="read")
def say(text: str) -> None: ...
@x.action(effect="read", resource="name")
def open(name: str) -> None: ...


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def measure(name: str) -> None:
    limits, slowest, longest, over = Limits(memory_mb=2048), [0.0], [0.0], threading.Event()
    imports = ["pandas"] if "pandas" in CASES[name] else []
    for module in imports:
        importlib.import_module(module)
    with (
        tempfile.TemporaryDirectory() as logs,
        Runtime([x], policy=Policy(rules=RULES), audit=logs, limits=limits, imports=imports) as runtime,
        runtime.session() as quiet,
    ):

        def call_quietly() -> None:
            while not over.wait(0.01):
                began = time.monotonic()
                assert quiet.run("caps.x.take(1)").ok
                slowest[0] = max(slowest[0], time.monotonic() - began)

        def tick() -> None:  # The host's CPU time between two turns of this thread.
            before = time.process_time()
            while not over.wait(0.002):
                longest[0], before = max(longest[0], time.process_time() - before), time.process_time()

        quiet.run("caps.x.take(1)")
        threads = [threading.Thread(target=each) for each in (call_quietly, tick)]
        before, began = peak_bytes(), time.monotonic()
        for thread in threads:
            thread.start()
        result = runtime.run(CASES[name])
        took, grew = time.monotonic() - began, (peak_bytes() - before) / limits.value_bytes
        over.set()
        for thread in threads:
            thread.join()
    ending = result.error.kind if result.error else "ok"
    figures = f"{took:.1f} s | {slowest[0] * 1000:.0f} ms | {longest[0] * 1000:.0f} ms | {grew:.1f}"
    print(f"| {name} | {ending} | {figures} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        print("| Case | Ending | Took | Slowest quiet call | Longest step | Growth, in `value_bytes` |")
        print("|---|---|---|---|---|---|", flush=True)
        for case in sys.argv[1:] or CASES:
            subprocess.run([sys.executable, __file__, case], check=True)

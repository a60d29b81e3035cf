"""What one heavy tenant costs the others: a quiet tenant's time for a small call, and the host's memory.

Usage: python benchmarks/tenants.py [WORDS...], for the rows whose names have any of those words.

Each row has a fresh host process, which is killed if it hangs or grows too large.
"""

import argparse
import importlib
import json
import os
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from harness import duration, machine, print_table

from coderuntime import Capability, Limits, Policy, Result, Runtime, Session
from coderuntime.capabilities import Database, Files

TARGET_SECONDS = 0.25
TARGET_GROWTH = 8
PAUSE_SECONDS = 0.01
SPARE_SECONDS = 30
MOST_HOST_BYTES = 2 << 30


class Small(NamedTuple):
    name: str
    code: str
    value: object


CALL = Small("call", "caps.app.double(21)", 42)
SEARCH = Small("search", "len(caps.fs.search('hello', 'small.txt'))", 1)
QUERY = Small("query", "caps.db.query('select 1 as n')", [{"n": 1}])
WRITE = Small("write", "caps.fs.write('quiet.txt', 'x')", None)


class Heavy(NamedTuple):
    """`setup` runs once, before the clock starts. `code` then runs again and again."""

    small: Small
    code: str
    setup: str = "pass"


ENDLESS_SQL = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"
BIG_FILE = "caps.fs.write('big.txt', ''.join(f'{n * 2}\\n' for n in range(400_000)))"
ROWS = "[{{f'field{{k}}': f'v{{n}}' if k % 2 else n for k in range(10)}} for n in range({})]"
NESTED = "v = 0\nfor _ in range(95): v = [0, v]\nv = [v] * {}"
HEAVY = {
    "slow searches": Heavy(SEARCH, "caps.fs.search.map([('(a+)+$', 'small.txt')] * 16)"),
    "slow queries": Heavy(QUERY, f"caps.db.query.map([{ENDLESS_SQL!r}] * 16)"),
    "a big diff": Heavy(
        WRITE,
        "texts.reverse()\ncaps.fs.write('big.txt', texts[0])",
        f"{BIG_FILE}\ntexts = [''.join(f'{{n * k}}\\n' for n in range(400_000)) for k in (2, 3)]",
    ),
    "appends to a large file": Heavy(WRITE, "caps.fs.write('big.txt', 'a line\\n', append=True)", BIG_FILE),
    "a huge int under a condition": Heavy(CALL, "caps.app.pay(n)", "n = 1 << 1_000_000"),
    "decoding tiny lists": Heavy(CALL, "caps.app.take(v)", "v = [[] for _ in range(2_000_000)]"),
    "decoding Decimals": Heavy(
        CALL, "caps.app.take(v)", "from decimal import Decimal\nv = [Decimal(n) for n in range(500_000)]"
    ),
    "decoding long Fractions": Heavy(
        CALL, "caps.app.take(v)", "from fractions import Fraction\nv = [Fraction(3**9000, 7**5000)] * 2000"
    ),
    "decoding named tuples": Heavy(
        CALL,
        "caps.app.take(v)",
        "import collections\nv = [collections.namedtuple('P', 'x y')(1, 2)] * 300_000",
    ),
    "decoding a large set": Heavy(CALL, "caps.app.take(v)", "v = {(n, n) for n in range(300_000)}"),
    "decoding 100,000 rows": Heavy(CALL, "caps.app.take(v)", f"v = {ROWS.format(100_000)}"),
    "decoding 60 MB of text": Heavy(CALL, "caps.app.take(v)", "v = 'я' * 30_000_000"),
    "decoding a million keys": Heavy(CALL, "caps.app.take(v)", "v = {str(n): n for n in range(1_000_000)}"),
    "decoding long ints": Heavy(CALL, "caps.app.take(v)", "v = [10**4000] * 2000"),
    "decoding deep nesting": Heavy(CALL, "caps.app.take(v)", NESTED.format(2000)),
    "decoding a table": Heavy(
        CALL, "caps.app.take(v)", "import pandas\nv = pandas.DataFrame({'s': map(str, range(1_000_000))})"
    ),
    "validating a set as a list": Heavy(CALL, "caps.app.add(v)", "v = set(range(300_000))"),
    "validating many records": Heavy(
        CALL, "caps.app.order(v)", "v = [{'item': 'tea', 'price': '2.50'}] * 200_000"
    ),
    "validating JSON text": Heavy(CALL, "caps.app.add(v)", "v = str([1] * 5_000_000)"),
    "a condition on every item": Heavy(CALL, "caps.app.rate(v)", "v = [1.5] * 300_000"),
    "a condition of unique items": Heavy(CALL, "caps.app.tag(v)", "v = [{'n': n} for n in range(3000)]"),
    "a condition with a pattern": Heavy(CALL, "caps.app.mail(v)", "v = 'a' * 30_000"),
    "a pattern on 60 MB": Heavy(CALL, "caps.app.mail(v)", "v = 'a' * 60_000_000"),
    "a rule on a long resource": Heavy(CALL, "caps.app.visit(v)", "v = 'a/' * 131_000"),
    "a `.map` of large results": Heavy(CALL, "len(caps.app.text.map([3_000_000] * 64))"),
    "hung handlers": Heavy(CALL, "caps.app.hang.map(range(64))"),
    "a flood of small refused calls": Heavy(CALL, "caps.app.refused.map(range(5000))"),
    "a flood of large refused calls": Heavy(
        CALL, "n += 1\ncaps.app.refused(v + str(n))", "n, v = 0, 'x' * 1_000_000"
    ),
}

# `size` is nine tenths of value_bytes, so that each value is just within the limits.
GATHER = "import asyncio\nlen(await asyncio.gather(*[{} for _ in range(32)]))"
SWELLING = {
    "one large result": "len(caps.app.text(size))",
    "a `.map` of large results": "len(caps.app.text.map([size] * 64))",
    "a `.map` of large files": "len(caps.fs.read.map(['large.txt'] * 64))",
    "one large argument": "caps.app.take('x' * size)",
    "one large argument, with an emoji": "caps.app.take('x' * size + '\\N{SNAKE}')",
    "one large argument, of bytes": "caps.app.take(bytes(size * 3 // 4))",
    "large arguments in turn": "for n in range(32): caps.app.take('x' * size)",
    "large refused arguments in turn": (
        "for n in range(32):\n try: caps.app.refused('x' * size)\n except PermissionDenied: pass"
    ),
    "tiny lists as an argument": "caps.app.take([[] for _ in range(size // 16)])",
    "tiny dicts as an argument": "caps.app.take([{'a': 1} for _ in range(size // 24)])",
    "tiny sets as an argument": "caps.app.take([set() for _ in range(size // 32)])",
    "rows as an argument": f"caps.app.take({ROWS.format('size // 600')})",
    "int keys as an argument": "caps.app.take({n: n for n in range(size // 100)})",
    "deep nesting as an argument": NESTED.format("(size // 2000)") + "\ncaps.app.take(v)",
    "tiny lists as the last expression": "[[] for _ in range(size // 16)]",
    "large output": "for n in range(32): print('x' * size)",
    "concurrent async calls with large arguments": GATHER.format("caps.app.hold.aio('x' * size)"),
    "concurrent async calls with large results": GATHER.format("caps.app.text.aio(size)"),
}

CONDITIONS = {
    "pay": {"amount": {"maximum": 99.99}},
    "rate": {"scores": {"items": {"minimum": 0, "maximum": 9.9}}},
    "tag": {"tags": {"uniqueItems": True}},
    "mail": {"to": {"pattern": "[a-z]+@example[.]com"}},
}
PLAIN = ("double", "take", "hold", "text", "hang", "order", "add")
POLICY = Policy(
    allow=["fs.*", "db.*", "app.visit:**/*b*/**", *(f"app.{name}" for name in PLAIN)],
    rules=[
        {"decision": "allow", "calls": [f"app.{name}"], "args": args} for name, args in CONDITIONS.items()
    ],
)
app = Capability("app")


@dataclass
class Line:
    item: str
    price: Decimal


@app.action(effect="read")
def double(n: int) -> int:
    return 2 * n


@app.action(effect="read")
def text(size: int) -> str:
    return "x" * size


@app.action(effect="read")
def hold(value: Any) -> None:
    time.sleep(0.2)


@app.action(effect="read", timeout=0.05)
def hang(n: int) -> None:
    time.sleep(600)


@app.action(effect="read")
def take(value: Any) -> None: ...


@app.action(effect="read")
def refused(value: Any) -> None: ...


@app.action(effect="read")
def order(lines: list[Line]) -> None: ...


@app.action(effect="read")
def add(numbers: list[int]) -> None: ...


@app.action(effect="read")
def pay(amount: int) -> None: ...


@app.action(effect="read")
def rate(scores: list[float]) -> None: ...


@app.action(effect="read")
def tag(tags: list[Any]) -> None: ...


@app.action(effect="read")
def mail(to: str) -> None: ...


@app.action(effect="read", resource="place")
def visit(place: str) -> None: ...


def host(folder: Path, limits: Limits, imports: Sequence[str] = ()) -> Runtime:
    for module in imports:  # Or the host would leave a table unbuilt.
        importlib.import_module(module)
    (folder / "root").mkdir()
    (folder / "root/small.txt").write_text(f"hello\n{'a' * 40}!\n")
    with closing(sqlite3.connect(folder / "shop.db")) as database:
        database.execute("create table orders (item)")
    capabilities = [app, Files(folder / "root"), Database(folder / "shop.db")]
    return Runtime(capabilities, policy=POLICY, audit=folder / "logs", limits=limits, imports=imports)


def ending(result: Result) -> str:
    """How a heavy run ended. A limit or a refusal may end it, but a mistake in this file may not."""
    if result.error and result.error.kind in ("syntax", "restricted", "exception"):
        raise AssertionError(result.observation)
    return f"`{result.error.kind}`" if result.error else "ok"


def small_calls(session: Session, small: Small, seconds: float) -> tuple[list[float], int]:
    """The time of each call, and how many failed. It counts from when the call was due, since a host that is
    frozen also holds up the thread that is about to call."""
    times, failed, end = [], 0, time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        due = time.perf_counter() + PAUSE_SECONDS
        time.sleep(PAUSE_SECONDS)
        result = session.run(small.code)
        times.append(time.perf_counter() - due)
        failed += not result.ok or result.value != small.value
    return times, failed


def stall(name: str, folder: Path, seconds: float) -> list[str]:
    heavy, steps = HEAVY[name], [0.0]
    runtime = host(folder, Limits(), ["pandas"] if "pandas" in heavy.setup else [])
    quiet, noisy, endings, stop = runtime.session(), runtime.session(), set(), threading.Event()
    for session, code in ((noisy, heavy.setup), (quiet, heavy.small.code)):
        assert (result := session.run(code)).ok, result.observation
    alone, failed = small_calls(quiet, heavy.small, seconds / 6)
    assert not failed, "the small call fails on a quiet host"

    def make_noise() -> None:
        while not stop.is_set():
            endings.add(ending(noisy.run(heavy.code)))

    def time_steps() -> None:
        """The host's CPU time between two turns of this thread, which a busy machine does not inflate."""
        before = time.process_time()
        while not stop.wait(PAUSE_SECONDS / 2):
            steps.append(time.process_time() - before)
            before += steps[-1]

    def hush() -> None:
        stop.set()
        noisy.cancel()

    for target in (make_noise, time_steps):
        threading.Thread(target=target, daemon=True).start()
    threading.Timer(seconds, hush).start()  # Which frees a small call that is still waiting.
    beside, failed = small_calls(quiet, heavy.small, seconds)
    usual, median, worst = statistics.median(alone), statistics.median(beside), max(beside)
    verdict = f" ({failed} failed)" if failed else " (missed)" if worst >= TARGET_SECONDS else ""
    logged = sum(each.stat().st_size for each in folder.glob("logs/**/*") if each.is_file())
    return [
        heavy.small.name,
        *map(duration, (usual, median, worst)),
        *(f"{each / usual:,.1f}" for each in (median, worst)),
        duration(TARGET_SECONDS) + verdict,
        duration(max(steps)),
        ", ".join(sorted(endings.copy())) or "still running",
        str(threading.active_count()),
        f"{logged / 1e6:,.0f} MB",
    ]


def own_memory(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def growth(name: str, folder: Path, value_bytes: int) -> list[str]:
    session = host(folder, Limits(value_bytes=value_bytes, memory_mb=1024 + (value_bytes >> 14))).session()
    size = value_bytes * 9 // 10
    with (folder / "root/large.txt").open("w") as file:
        file.writelines("x" * 1000 for _ in range(size // 1000))
    assert session.run(f"{CALL.code}, caps.fs.read('small.txt')", inputs={"size": size}).ok
    before = own_memory("VmRSS")
    result = session.run(SWELLING[name])
    grown = own_memory("VmHWM") - before
    verdict = "" if grown < TARGET_GROWTH * value_bytes else " (missed)"
    return [
        f"{grown / 2**20:,.0f} MiB",
        f"{grown / value_bytes:.1f}",
        f"{TARGET_GROWTH}{verdict}",
        ending(result),
    ]


def be_the_host(table: str, name: str, folder: Path, options: argparse.Namespace) -> None:
    def fail(failure: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(failure)
        os._exit(1)

    threading.excepthook = fail
    if table == "time":
        cells = stall(name, folder, options.seconds)
    else:
        cells = growth(name, folder, options.value_mb << 20)
    (folder / "row.json").write_text(json.dumps(cells))
    os._exit(0)  # Closing would wait for whatever the heavy tenant has left running.


def measure(table: str, name: str, options: argparse.Namespace) -> list[str]:
    """A row's cells, from a process that is watched from outside, since it may freeze."""
    most = min(MOST_HOST_BYTES, psutil.virtual_memory().available // 2)
    deadline = time.monotonic() + 2 * options.seconds + SPARE_SECONDS
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = [sys.executable, __file__, *sys.argv[1:], "--host", table, name, folder]
        process, started = psutil.Popen(command, stdin=subprocess.DEVNULL), set()
        try:
            while process.poll() is None:
                started.update(process.children(recursive=True))
                if process.memory_info().rss > most:
                    return [f"killed at {most >> 20:,} MiB (missed)"]
                if time.monotonic() > deadline:
                    return ["killed, as it hung (missed)"]
                time.sleep(0.1)
        finally:
            for each in (process, *started):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        if process.returncode:
            sys.exit(f"The row {name!r} failed, with status {process.returncode}.")
        return json.loads(Path(folder, "row.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--only", choices=["time", "memory"], help="print just this table")
    parser.add_argument("--seconds", type=float, default=3, help="how long each heavy tenant goes on")
    parser.add_argument("--value-mb", type=int, default=8, help="value_bytes for the memory table, in MiB")
    parser.add_argument("--host", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.host:
        table, name, folder = options.host
        be_the_host(table, name, Path(folder), options)

    def chosen(table: str, names: dict[str, Any]) -> list[str]:
        wanted = [name for name in names if any(word in name for word in options.words or [""])]
        return wanted if options.only in (None, table) else []

    def show(table: str, names: list[str], head: list[str]) -> None:
        def rows() -> Iterator[list[str]]:
            for name in names:
                cells = [name, *measure(table, name, options)]
                yield cells + [""] * (len(head) - len(cells))

        print_table(head, rows())

    stalls, growths = chosen("time", HEAVY), chosen("memory", SWELLING)
    if not stalls and not growths:
        parser.error(f"no row has those words. The rows are: {'; '.join(HEAVY | SWELLING)}")
    print(f"{machine()}.\n")
    if stalls:
        print(
            f"A small call beside {duration(options.seconds)} of heavy work. Ratios are to its time alone.\n"
        )
        head = ["Heavy tenant", "Small call", "Alone", "Median", "Worst", "Median ratio", "Worst ratio"]
        show("time", stalls, [*head, "Target", "Longest step", "Heavy runs ended", "Host threads", "Logs"])
    if growths:
        print(f"The host's peak growth in one run, with `value_bytes` at {options.value_mb} MiB.\n")
        show("memory", growths, ["Run", "Growth", "Times `value_bytes`", "Target", "Ended"])


if __name__ == "__main__":
    main()

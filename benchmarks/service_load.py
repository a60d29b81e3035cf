"""Load a real `coderuntime serve` on loopback, beside the same work through `Runtime.run`.

    python benchmarks/service_load.py [--tasks 1000] [--clients 50] [--rounds 3] [--update docs/service.md]

Each task is a new session that makes one logged call. A client sends its next task when the last has ended,
so its time includes waiting behind the other clients. Exits 1 if a task is lost, wrong or done twice.
"""

import argparse
import json
import os
import platform
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import psutil

from coderuntime import Policy, Runtime
from coderuntime.capabilities import Files

SNIPPET = "int(caps.fs.read('base.txt')) + {}"
BASE, WORKERS, IDLE_SESSIONS, MB = 1_000_000, 8, 100, 1 << 20


@dataclass(frozen=True)
class Round:
    p50: float
    p99: float
    per_second: float


class Server:
    def __init__(self, process: psutil.Process, port: int, token: str) -> None:
        self.process, self._port, self._token = process, port, token
        self._local = threading.local()
        self.accepted: list[str] = []

    def send(self, path: str, body: object = None, key: str | None = None) -> HTTPResponse:
        """`body` is JSON data, or an open file."""
        if not hasattr(self._local, "connection"):
            self._local.connection = HTTPConnection("127.0.0.1", self._port, timeout=90, blocksize=MB)
        data = body if body is None or hasattr(body, "read") else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self._token}"} | ({"Idempotency-Key": key} if key else {})
        self._local.connection.request("GET" if body is None else "POST", path, data, headers)
        response: HTTPResponse = self._local.connection.getresponse()
        return response

    def ask(self, path: str, body: object = None, key: str | None = None) -> Any:
        response = self.send(path, body, key)
        answer = json.load(response)
        if response.status > 201:
            sys.exit(f"{path} answered {response.status}: {answer}")
        return answer

    def run(self, code: str, **more: str) -> Any:
        task_id = self.ask("/api/tasks", {"code": code, **more})["task_id"]
        self.accepted.append(task_id)
        return (self.ask(f"/api/tasks/{task_id}?wait=60")["result"] or {}).get("value")

    def done(self) -> set[str]:
        found, cursor = set(), ""
        while cursor is not None:
            page = self.ask(f"/api/tasks?status=done&limit=500{cursor}")
            found |= {each["task_id"] for each in page["tasks"]}
            cursor = page["next_cursor"] and f"&cursor={page['next_cursor']}"
        return found

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for each in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += measure(each)
        return total

    def memory_mb(self) -> float:
        """With its workers. Shared pages count once."""
        return self._total(lambda each: each.memory_full_info().pss) / MB


@contextmanager
def serving(folder: Path, *flags: str) -> Iterator[Server]:
    token = secrets.token_hex(24)
    output = folder / f"output-{time.monotonic_ns()}.txt"
    with output.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "coderuntime", "serve", *flags, "--port", "0", "--workers", str(WORKERS)],
            cwd=folder,
            env=os.environ | {"CODERUNTIME_TOKEN": token, "XDG_CONFIG_HOME": str(folder / "config")},
            stderr=file,
        )
    try:
        give_up = time.monotonic() + 60
        while not (found := re.search(r"Serving on \S+:(\d+)\n", output.read_text())):
            if process.poll() is not None or time.monotonic() > give_up:
                sys.exit(f"The server did not start:\n{output.read_text()}")
            time.sleep(0.05)
        yield Server(psutil.Process(process.pid), int(found[1]), token)
    finally:
        process.terminate()
        process.wait()


def measure(run: Callable[[str], Any], tasks: int, clients: int) -> Round:
    def one(number: int) -> float:
        began = time.perf_counter()
        if (value := run(SNIPPET.format(number))) != BASE + number:
            sys.exit(f"Task {number} gave {value!r}.")
        return time.perf_counter() - began

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        cuts = statistics.quantiles(pool.map(one, range(tasks)), n=100, method="inclusive")
    return Round(cuts[49] * 1000, cuts[98] * 1000, tasks / (time.perf_counter() - began))


def compare(name: str, ours: list[float], direct: list[float]) -> str:
    def cell(values: list[float]) -> str:
        form = ".0f" if min(values) >= 20 else ".1f"
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    ratio = statistics.median(ours) / statistics.median(direct)
    return f"| {name} | {cell(ours)} | {cell(direct)} | {ratio:.2f} |"


def benchmark(folder: Path, tasks: int, clients: int, rounds: int) -> str:
    (root := folder / "workspace").mkdir()
    (root / "base.txt").write_text(str(BASE))
    load, cores = os.getloadavg()[0], len(os.sched_getaffinity(0))
    runtime = Runtime([Files(root)], policy=Policy(allow=["fs.read"]), audit=folder / "direct")
    flags = ["--root", "workspace", "--allow", "fs.read", "--audit", "served"]
    with runtime, serving(folder, *flags) as server:
        sides = (server.run, lambda code: runtime.run(code).value)
        for run in sides:
            measure(run, tasks // 2, clients)  # Threads, caches and pools reach their size.
        memory, cpu = [server.memory_mb()], 0.0
        many: tuple[list[Round], ...] = ([], [])
        alone: tuple[list[Round], ...] = ([], [])
        for _ in range(rounds):
            for side, run in enumerate(sides):
                before = sum(server.process.cpu_times()[:2])
                many[side].append(measure(run, tasks, clients))
                cpu += (sum(server.process.cpu_times()[:2]) - before) * (side == 0)
                alone[side].append(measure(run, max(tasks // 10, 2), 1))
            memory.append(server.memory_mb())
        lost = len(set(server.accepted) - server.done())
        logs = list((folder / "served").glob("*.jsonl"))
        twice = sum(log.read_bytes().count(b'"event":"run.start"') > 1 for log in logs)
        accepted = len(server.accepted)
        disk = sum(each.stat().st_blocks * 512 for each in (folder / "served").iterdir()) / accepted
        for _ in range(IDLE_SESSIONS):
            server.run("kept = 1", session_id=server.ask("/api/sessions", {})["session_id"])
        per_session = (server.memory_mb() - memory[-1]) / IDLE_SESSIONS
    if lost or twice or len(logs) != accepted:
        sys.exit(f"Of {accepted} tasks, {lost} were lost, {twice} ran twice, and {len(logs)} have a log.")

    def row(name: str, pair: tuple[list[Round], ...], field: str) -> str:
        return compare(name, *([getattr(each, field) for each in side] for side in pair))

    sizes = ", ".join(f"{each:.0f}" for each in memory)
    rate = statistics.median(each.per_second for each in many[0])
    return "\n".join(
        [
            f"{rounds} rounds of {tasks:,} tasks on {cores} cores ({platform.machine()}, Python "
            f"{platform.python_version()}), shared with the clients,",
            f"at a load average of {load:.1f} beforehand. Each figure is the median round, with the range.",
            "",
            "| | `serve` | Direct `run` | Ratio |",
            "|---|---|---|---|",
            row(f"{clients} clients: p50, ms", many, "p50"),
            row(f"{clients} clients: p99, ms", many, "p99"),
            row(f"{clients} clients: tasks a second", many, "per_second"),
            row("One client: p50, ms", alone, "p50"),
            row("One client: p99, ms", alone, "p99"),
            f"| Tasks lost or run twice, of {accepted:,} | {lost + twice} | | |",
            f"| Memory with workers, warm and after each round, MB | {sizes} | | |",
            f"| Per core: tasks a second | {rate / cores:.0f} | | |",
            f"| Per task: CPU in the server process, ms | {cpu / rounds / tasks * 1000:.1f} | | |",
            f"| Per GB of memory: idle sessions, from {IDLE_SESSIONS} | {1024 / per_session:,.0f} | | |",
            f"| Per GB of disk: tasks, with their logs | {round(1024 * MB / disk, -3):,.0f} | | |",
        ]
    )


def replace_table(page: Path, name: str, table: str) -> None:
    start, end = f"<!-- {name} -->\n", f"\n<!-- /{name} -->"
    head, opened, rest = page.read_text().partition(start)
    _, closed, tail = rest.partition(end)
    if not (opened and closed):
        sys.exit(f"{page} has no table between {start.strip()} and {end.strip()}.")
    page.write_text(head + start + table + end + tail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--update", type=Path, metavar="PAGE", help="replace the table in this page too")
    options = parser.parse_args()
    if options.tasks < 10 or options.clients < 1 or options.rounds < 1:
        parser.error("it takes at least 10 tasks, one client and one round")
    with tempfile.TemporaryDirectory() as folder:
        print(table := benchmark(Path(folder), options.tasks, options.clients, options.rounds))
    if options.update:
        replace_table(options.update, "service_load", table)


if __name__ == "__main__":
    main()

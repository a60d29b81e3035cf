"""Send tasks to two `coderuntime serve` processes on one PostgreSQL database, and kill one part-way.

    python benchmarks/service_failover.py [--url URL] [--tasks 1000] [--clients 20] [--update docs/service.md]

Without --url, which names an empty database, it starts a PostgreSQL server of its own on loopback.
Each task has two effects, which a handler writes to a file. A quarter of the tasks belong to ten lasting
sessions. One server kills itself inside a handler, just after an effect. A client that gets no answer asks
the other, with the same idempotency key. Exits 1 if a task is lost, an effect happens twice, or a session's
tasks run out of order.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime
from http.client import HTTPException
from pathlib import Path
from typing import Any

from service_load import Server, replace_table, serving

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import postgres_server

SESSIONS = 10
CAPABILITY = """
import itertools, os, signal, time
from pathlib import Path
from coderuntime import Capability

shop, effects = Capability("shop", "A shop."), itertools.count(1)

@shop.action
def ship(parcel: str) -> None:
    with open("effects.txt", "a") as file:
        file.write(parcel + "\\n")
    if next(effects) == {last_effect}:
        Path("killed.txt").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
"""
SNIPPET = """
unknown = []
for parcel in ("{0} a", "{0} b"):
    try:
        caps.shop.ship(parcel)
    except OutcomeUnknown:
        unknown.append(parcel)
unknown
"""


def flags(folder: Path, name: str, url: str, tasks: int, last_effect: int) -> list[str]:
    (folder / f"{name}.py").write_text(CAPABILITY.format(last_effect=last_effect))
    return ["--capability", f"{name}.py:shop", "--allow", "shop.*", "--audit", url, "--max-queue", str(tasks)]


def submit(servers: list[Server], number: int, session_id: str | None) -> str:
    request = "/api/tasks", {"code": SNIPPET.format(number), "session_id": session_id}, f"task {number}"
    try:
        return str(servers[number % 2].ask(*request)["task_id"])
    except (OSError, HTTPException):
        return str(servers[0].ask(*request)["task_id"])


def benchmark(folder: Path, url: str, tasks: int, clients: int) -> str:
    with (
        serving(folder, *flags(folder, "stays", url, tasks, 0)) as survivor,
        serving(folder, *flags(folder, "dies", url, tasks, max(tasks // 4, 1))) as victim,
        ThreadPoolExecutor(clients) as pool,
    ):
        if survivor.ask("/api/tasks")["tasks"]:
            sys.exit("The database has tasks already. Give an empty one.")
        sessions = [survivor.ask("/api/sessions", {})["session_id"] for _ in range(SESSIONS)]
        homes = [sessions[n // 4 % SESSIONS] if n % 4 == 3 else None for n in range(tasks)]
        began = time.time()
        ids = list(pool.map(submit, [[survivor, victim]] * tasks, range(tasks), homes))
        ended = list(pool.map(lambda id: survivor.ask(f"/api/tasks/{id}?wait=60"), ids))
        seconds = time.time() - began
        queues = [survivor.ask(f"/api/tasks?session_id={id}&limit=500")["tasks"][::-1] for id in sessions]
        stored = survivor.done()
    if not (folder / "killed.txt").exists():
        sys.exit("The second server did too little to reach the effect that kills it. Give more tasks.")

    done = [each for each in ended if each["status"] == "done"]
    unsure = [each for each in done if each["result"]["value"]]
    unknown = {parcel for each in unsure for parcel in each["result"]["value"]}
    effects = Counter((folder / "effects.txt").read_text().splitlines())
    due = {f"{number} {part}" for number in range(tasks) for part in "ab"}
    faults = {
        "Tasks lost or failed": tasks - len(done),
        "Tasks stored twice": len(stored - set(ids)),
        "Effects that happened twice": sum(count > 1 for count in effects.values()),
        "Effects that are missing, and were not reported as unknown": len(due - effects.keys() - unknown),
        "Sessions whose tasks overlapped or ran out of order": sum(map(is_out_of_order, queues)),
    }
    killed_at = float((folder / "killed.txt").read_text())
    ends = [datetime.fromisoformat(each["finished_at"]).timestamp() - killed_at for each in unsure]
    table = "\n".join(
        [
            f"{tasks:,} tasks from {clients} clients, in {seconds:.0f} s. The servers, the database and the "
            f"clients shared {len(os.sched_getaffinity(0))} cores",
            f"({platform.machine()}, Python {platform.python_version()}).",
            "",
            "| | |",
            "|---|---|",
            *(f"| {name} | {count} |" for name, count in faults.items()),
            f"| Calls that the kill cut short, which raised `OutcomeUnknown` | {len(unknown)} |",
            f"| Seconds from the kill until their tasks had ended elsewhere | {max(ends, default=0):.0f} |",
        ]
    )
    if any(faults.values()) or not unknown:
        sys.exit(table)
    return table


def is_out_of_order(queue: list[dict[str, Any]]) -> bool:
    times = [each[name] or "" for each in queue for name in ("started_at", "finished_at")]
    return times != sorted(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url")
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--update", type=Path, metavar="PAGE", help="replace the table in this page too")
    options = parser.parse_args()
    if options.tasks < 10 or options.clients < 1:
        parser.error("it takes at least 10 tasks and one client")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if not (url := options.url):
            if not (programs := postgres_server.find_programs()):
                sys.exit("Install PostgreSQL's server, or give --url.")
            url = stack.enter_context(closing(postgres_server.Server(programs, fsync=True))).new_database()
        print(table := benchmark(Path(folder), url, options.tasks, options.clients))
    if options.update:
        replace_table(options.update, "service_failover", table)


if __name__ == "__main__":
    main()

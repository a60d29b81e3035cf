"""Time a short task on a real `coderuntime serve` while one client has a backlog.

    python benchmarks/service_fairness.py [--backlog 2000] [--url postgresql://...] [--update docs/clients.md]

The task is sent with another client's token, and then with the busy client's own, as if they shared one.
"""

import argparse
import os
import platform
import secrets
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from service_load import WORKERS, Server, replace_table, serving

SLEEP_SECONDS, SAMPLES = 0.2, 20


def milliseconds(server: Server, samples: int) -> float:
    def one() -> float:
        began = time.perf_counter()
        path = f"/api/tasks/{server.ask('/api/tasks', {'code': '6 * 7'})['task_id']}?wait=60"
        while (task := server.ask(path))["status"] in ("queued", "running"):
            pass
        if task["status"] != "done":
            sys.exit(f"The task ended as {task}.")
        return (time.perf_counter() - began) * 1000

    return statistics.median(one() for _ in range(samples))


def benchmark(folder: Path, backlog: int, audit: str) -> str:
    os.environ["CODERUNTIME_CLIENTS"] = f"quiet={(token := secrets.token_hex(24))}"
    with serving(folder, "--audit", audit, "--max-queue", str(backlog + 1)) as busy:
        quiet = Server(busy.process, busy._port, token)
        milliseconds(quiet, SAMPLES)  # It warms the server.
        times = {"On an idle server": milliseconds(quiet, SAMPLES)}
        body = {"code": f"import time; time.sleep({SLEEP_SECONDS})"}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: busy.ask("/api/tasks", body), range(backlog)))
        times["Beside the backlog, as another client"] = milliseconds(quiet, SAMPLES)
        if not (left := busy.ask("/api/health")["queued"]):
            sys.exit("The backlog ran out too soon. Give a larger --backlog.")
        times["Behind the backlog, with the same token"] = milliseconds(busy, 1)
    idle, cores = next(iter(times.values())), len(os.sched_getaffinity(0))
    return "\n".join(
        [
            f"{WORKERS} workers, and {left:,} queued tasks that each sleep for {SLEEP_SECONDS} s, on "
            f"{cores} cores ({platform.machine()}, Python {platform.python_version()}).",
            f"The first two figures are medians of {SAMPLES} tasks, and the last is one task.",
            "",
            "| A short task | ms | Ratio |",
            "|---|---|---|",
            *(f"| {name} | {each:,.0f} | {each / idle:,.1f} |" for name, each in times.items()),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backlog", type=int, default=2000)
    parser.add_argument("--url", default="logs", help="an empty PostgreSQL database, in place of SQLite")
    parser.add_argument("--update", type=Path, metavar="PAGE", help="replace the table in this page too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(table := benchmark(Path(folder), options.backlog, options.url))
    if options.update:
        replace_table(options.update, "service_fairness", table)


if __name__ == "__main__":
    main()

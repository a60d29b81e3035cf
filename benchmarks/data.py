"""Sum a column of a large CSV file, and of a Parquet file of the same rows, beside plain CPython.

Usage: python benchmarks/data.py [--mb 300] [--rounds 7] [--only WORD]

Both sides run the same code in a process that has its imports already. Ours has the default limits, and
raised ones if it fails with those. The first read of a file also computes its SHA-256, which the host then
remembers.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
from harness import COLUMNS, cells, compare, duration, machine, print_table, timed

from coderuntime import Limits, Policy, Runtime, Session
from coderuntime.capabilities import Files

TARGET = 1.15
JOBS = {
    ("csv", "rows.csv"): "sum(int(row[3]) for row in islice(csv.reader(open(name, newline='')), 1, None))",
    ("pandas", "rows.csv"): "int(pandas.read_csv(name, usecols=['units'])['units'].sum())",
    ("polars", "rows.csv"): "polars.scan_csv(name).select(polars.col('units').sum()).collect().item()",
    ("duckdb", "rows.csv"): "duckdb.sql(f'SELECT sum(units) FROM {name!r}').fetchall()[0][0]",
    ("pandas", "rows.parquet"): "int(pandas.read_parquet(name, columns=['units'])['units'].sum())",
    (
        "polars",
        "rows.parquet",
    ): "polars.scan_parquet(name).select(polars.col('units').sum()).collect().item()",
    ("duckdb", "rows.parquet"): "duckdb.sql(f'SELECT sum(units) FROM {name!r}').fetchall()[0][0]",
}
COSTS = ["Work", "First read", "Plain CPython", "Host's growth", "Log", "CPU", "Worker's memory", "Limits"]
RAISED = Limits(memory_mb=2048, cpu_seconds=120)
# In another process, so that the host's memory has no slack left over from it.
MAKE = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.parquet
random, total, rows = np.random.default_rng(0), 0, 0
with open("rows.csv", "wb") as text:
    while text.tell() < int(sys.argv[1]) * 10**6:
        size = 250_000
        part = pa.table({
            "id": np.arange(rows, rows + size),
            "region": random.choice(["north", "south", "east", "west"], size),
            "price": random.uniform(1, 500, size).round(6),
            "units": random.integers(0, 1000, size),
        })
        packed = packed if rows else pa.parquet.ParquetWriter("rows.parquet", part.schema)
        packed.write_table(part)
        pa.csv.write_csv(part, text, pa.csv.WriteOptions(include_header=not rows))
        total, rows = total + int(part["units"].to_numpy().sum()), rows + size
packed.close()
print(total)
"""
PLAIN = """
import sys
for line in sys.stdin:
    print('\\n=', eval(line), flush=True)
"""


@contextmanager
def host_growth() -> Iterator[list[int]]:
    """Holds the most that this process has grown by, in bytes."""
    process, done = psutil.Process(), threading.Event()
    before, most = process.memory_info().rss, [0]

    def watch() -> None:
        while not done.wait(0.02):
            most[0] = max(most[0], process.memory_info().rss - before)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield most
    finally:
        done.set()


def answer(session: Session, code: str) -> object:
    result = session.run(code)
    if not result.ok:
        raise RuntimeError(result.observation.splitlines()[-1])
    return result.value


def measure(
    folder: Path, library: str, name: str, total: int, rounds: int, limits: Limits
) -> tuple[list[str], list[str]]:
    """A row of `COLUMNS` and one of `COSTS`."""
    work, code = f"{name.partition('.')[2]}, with {library}", JOBS[library, name]
    setup = f"import {library}\nfrom itertools import islice\nname = {name!r}\n"
    imports, policy = [library] * (library != "csv"), Policy(allow=["fs.read"])
    os.utime(folder / name)  # So that the host forgets its digest.
    with (
        tempfile.TemporaryDirectory() as logs,
        Runtime([Files(folder)], policy=policy, imports=imports, audit=logs, limits=limits) as runtime,
        runtime.session() as session,
        subprocess.Popen(
            [sys.executable, "-c", setup + PLAIN], cwd=folder, text=True, stdin=-1, stdout=-1, bufsize=1
        ) as plain,
    ):

        def unconfined(line: str = code) -> int:
            assert plain.stdin is not None and plain.stdout is not None
            plain.stdin.write(line + "\n")
            return int(next(each for each in plain.stdout if each[0] == "=")[1:])  # Past any progress bar.

        answer(session, setup), unconfined("0")
        ours, theirs = timed(lambda: answer(session, code), total), timed(unconfined, total)
        plain_first = theirs()
        with host_growth() as growth:
            first = ours()
        logged = sum(path.stat().st_size for path in Path(logs).rglob("*") if path.is_file())
        end = json.loads(session.log.read_text().splitlines()[-1])
        row = compare(work, "plain CPython", ours, theirs, TARGET, rounds)
    times = [duration(first), duration(plain_first)]
    used = [duration(end["cpu_ms"] / 1000), f"{end['peak_memory_mb']:.0f} MB"]
    sizes = [f"{growth[0] / 1e6:.1f} MB", f"{logged / 1e3:.1f} KB"]
    return cells(row), [work, *times, *sizes, *used, "default" if limits == Limits() else "raised"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mb", type=int, default=300, help="the size of the CSV file")
    parser.add_argument("--rounds", type=int, default=7, help="2 or more")
    parser.add_argument("--only", default="", help="a library, or a file's name")
    options = parser.parse_args()
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as made:
        folder, costs, failures = Path(made), [], []
        total = int(subprocess.check_output([sys.executable, "-c", MAKE, str(options.mb)], cwd=folder))
        print(
            *(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB" for path in folder.iterdir()), "", sep="\n"
        )

        def rows() -> Iterator[list[str]]:
            for library, name in JOBS:
                if options.only in ("", library, name) and importlib.util.find_spec(library):
                    job = partial(measure, folder, library, name, total, options.rounds)
                    try:
                        row, cost = job(Limits())
                    except RuntimeError as error:
                        failures.append(f"With the default limits, {library} fails on {name}: {error}")
                        row, cost = job(RAISED)
                    costs.append(cost)
                    yield row

        print_table(COLUMNS, rows())
    print_table(COSTS, costs)
    print(*failures, sep="\n")


if __name__ == "__main__":
    main()

"""What the stores cost: a call with effects on PostgreSQL, and `pending()` beside many logs.

Usage: python benchmarks/stores.py [--url URL] [--rounds N] [--calls N] [--logs N]

Without --url it starts a server of its own on loopback. With one, it adds tables and logs to that database.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
from harness import COLUMNS, Row, cells, compare, machine, print_table, timed

from coderuntime import Capability, Limits, Policy, Runtime

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from postgres_server import Server, find_programs

shop = Capability("shop", "Orders.")


@shop.action()
def pay(item: int) -> int:
    """Pay."""
    return item


def call_with_effects(url: str, calls: int, rounds: int) -> Row:
    """The insert is of one row as long as a `call.start`, prepared, on a connection that is kept open."""
    limits = Limits(calls=calls, wall_seconds=600)
    with (
        Runtime([shop], policy=Policy(allow=["*"]), audit=url, limits=limits) as runtime,
        runtime.session() as session,
        psycopg.connect(url, autocommit=True) as connection,
    ):
        session.call("shop.pay", {"item": 0})
        line = next(each for each in session.log.read_bytes().splitlines() if b'"call.start"' in each)
        connection.execute(
            "CREATE TABLE benchmark (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, data bytea)"
        )
        try:
            code = f"sum(caps.shop.pay(1) for _ in range({calls}))"
            ours = timed(lambda: session.run(code).value, calls, units=calls)
            insert = "INSERT INTO benchmark (data) VALUES (%b)"
            theirs = timed(lambda: connection.execute(insert, [line]).rowcount, 1, times=calls)
            return compare(
                "A call with effects on PostgreSQL", "One committed insert", ours, theirs, 2, rounds
            )
        finally:
            connection.execute("DROP TABLE benchmark")


def pending(name: str, many: str, few: str, logs: int, rounds: int) -> Row:
    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        options = {"policy": Policy(ask=["*"]), "approver": "pause"}
        crowded, quiet = (stack.enter_context(Runtime([shop], audit=each, **options)) for each in (many, few))
        list(threads.map(lambda _: crowded.session().close(), range(logs)))
        for runtime in (crowded, quiet) * 10:
            runtime.run("caps.shop.pay(1)")
        ours, theirs = (
            timed(lambda each=each: len(each.pending()), 10, times=5) for each in (crowded, quiet)
        )
        return compare(
            f"`pending()` of 10 among {logs:,} logs, {name}", "The 10 alone", ours, theirs, None, rounds
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="Time only the call, on this database.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--logs", type=int, default=20_000)
    given = parser.parse_args()
    print(f"{machine()}, psycopg {psycopg.__version__}\n")
    if given.url:
        return print_table(COLUMNS, [cells(call_with_effects(given.url, given.calls, given.rounds))])
    if not (programs := find_programs()):
        sys.exit("Install PostgreSQL's server, or give --url.")
    with closing(Server(programs, fsync=True)) as server, tempfile.TemporaryDirectory() as folder:
        rows = [
            call_with_effects(server.new_database(), given.calls, given.rounds),
            pending("in PostgreSQL", server.new_database(), server.new_database(), given.logs, given.rounds),
            pending("in a folder", f"{folder}/many", f"{folder}/few", given.logs, given.rounds),
        ]
    print_table(COLUMNS, map(cells, rows))


if __name__ == "__main__":
    main()

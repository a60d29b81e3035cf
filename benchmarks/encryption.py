"""What encrypted values cost, beside the same work on a log in clear.

Usage: python benchmarks/encryption.py [ROUNDS [AUDIT]]

AUDIT is a folder on the disk to measure, or a PostgreSQL URL. By default it is a temporary folder.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from harness import COLUMNS, Timed, cells, compare, machine, print_table, timed

from coderuntime import Capability, Policy, Runtime
from coderuntime.capabilities import Files

CALLS, MEGABYTES = 200, 50
probe = Capability("probe")


@probe.action(effect="read")
def look(number: int) -> int:
    return number


@probe.action
def act(number: int) -> int:
    return number


def jobs(runtime: Runtime) -> Iterator[tuple[str, Timed]]:
    session = runtime.session()
    for work, action in (("A read", "look"), ("A call with effects", "act")):
        code = f"sum(caps.probe.{action}(1) for _ in range({CALLS}))"
        yield work, timed(lambda code=code: session.run(code).value, CALLS, units=CALLS)
    yield "A session of one run", timed(lambda: runtime.run("1 + 1").value, 2, times=10)

    with runtime.session() as first:
        first.run(f"total = sum(caps.probe.look(1) for _ in range({CALLS}))")

    def resume() -> Any:
        with runtime.resume(first.id) as resumed:
            return resumed.run("total").value

    yield f"A resume after {CALLS} reads", timed(resume, CALLS)

    def stage() -> Any:
        size = session.run(f"open('a', 'wb').write(bytes({MEGABYTES << 20})); len(open('a', 'rb').read())")
        session.discard()
        return size.value

    yield f"Staging {MEGABYTES} MB and reading it", timed(stage, MEGABYTES << 20)


def main(rounds: str = "15", audit: str | None = None) -> None:
    with ExitStack() as stack:
        root, folder = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        usual: dict[str, Any] = {"policy": Policy(allow=["*"]), "audit": audit or folder}
        encrypted, clear = (
            stack.enter_context(Runtime([probe, Files(root, staged=True)], **usual, **options))
            for options in ({"audit_values": "encrypted", "audit_secret": os.urandom(32)}, {})
        )
        pairs = zip(jobs(encrypted), jobs(clear), strict=True)
        rows = [
            compare(work, "in clear", ours, theirs, None, int(rounds)) for (work, ours), (_, theirs) in pairs
        ]
    print(machine())
    print_table(COLUMNS, map(cells, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])

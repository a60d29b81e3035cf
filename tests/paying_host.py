"""A host whose handler counts its effects in a file, and which can kill or freeze itself at a chosen point.

Usage: paying_host.py AUDIT BOOK SESSION SIGNAL POINT
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from coderuntime import Capability, Policy, Runtime

ITEMS = list(range(4))
PAY_ALL = f"""
for item in {ITEMS}:
    try:
        caps.shop.pay(item)
    except OutcomeUnknown:
        pass
"""


def make_runtime(audit, book, at_point=lambda: None, **options):
    shop = Capability("shop", "Orders.")

    @shop.action()
    def pay(item: int) -> int:
        """Pay."""
        at_point()
        with open(book, "a") as file:
            file.write(f"{item}\n")
        at_point()
        return item

    return Runtime([shop], **{"policy": Policy(allow=["shop.*"]), "audit": audit, **options})


def paid(book):
    return list(map(int, Path(book).read_text().split())) if Path(book).exists() else []


def main(audit, book, session, how, point):
    from coderuntime.core.journal.writer import LogWriter

    points, commit = itertools.count(), LogWriter.commit

    def at_point():
        if next(points) == int(point):
            os.kill(os.getpid(), getattr(signal, how))

    def commit_between_points(self, **options):
        at_point()
        receipt = commit(self, **options)
        at_point()
        return receipt

    with make_runtime(audit, book, at_point) as runtime, runtime.session(id=session) as opened:
        LogWriter.commit = commit_between_points
        result = opened.run(PAY_ALL)
    print(json.dumps(result.error and [result.error.kind, result.error.message]))


if __name__ == "__main__":
    main(*sys.argv[1:])

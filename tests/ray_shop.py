"""A capability whose effects are lines in a file, so that they can be counted whatever dies."""

import os
import time
from pathlib import Path

from coderuntime import Capability, Context, Policy, Runtime
from coderuntime.capabilities import Files

shop = Capability("shop", "A shop.")


def _note(book, item):
    with open(book, "a") as file:
        file.write(f"{item} {os.getpid()}\n")


@shop.action()
def order(book: str, item: str) -> int:
    _note(book, item)
    return os.getpid()


@shop.action()
def refund(book: str, item: str) -> str:
    _note(book, item)
    return "refunded"


@shop.action()
def coupon(book: str, item: str) -> None:
    _note(book, item)


@shop.action()
def hold(book: str, item: str, ctx: Context) -> int:
    """Takes effect, then stays open until the book is released."""
    _note(book, item)
    while not (os.path.exists(f"{book}.released") or ctx.cancelled.wait(0.01)):
        pass
    return os.getpid()


@shop.action(effect="read")
def recount(ctx: Context) -> None:
    ctx.progress(1, 2, "shelves")


@shop.action(effect="read")
def customer(ctx: Context) -> str:
    return ctx.context["customer"]


def make_runtime(folder, private_logs=False):
    policy = Policy(
        allow=["shop.order", "shop.hold", "shop.customer", "shop.recount", "fs.*"],
        ask=["shop.refund"],
        rules=[{"id": "one-coupon", "decision": "allow", "calls": ["shop.coupon"], "max_calls": 1}],
    )
    audit = folder / (f"logs-{os.getpid()}" if private_logs else "logs")
    return Runtime([shop, Files(folder / "root", staged=True)], policy=policy, audit=audit, approver="pause")


class Book:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()
        self.inputs = {"book": str(path)}

    def entries(self):
        """Each effect, with the process that it happened in."""
        return [(item, int(pid)) for item, pid in map(str.split, self.path.read_text().splitlines())]

    def items(self):
        return [item for item, _ in self.entries()]

    def wait_for(self, item):
        return until(lambda: dict(self.entries()).get(item))

    def release(self):
        Path(f"{self.path}.released").touch()


def until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
    return found

"""What a call costs under each kind of rule, beside the same call under a plain allow.

Usage: python benchmarks/rules.py [--audit URL] [--against PYTHON] [--rounds N]

`--against` names the interpreter of another checkout, and compares the plain allow with that one's.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from harness import COLUMNS, Row, Timed, cells, compare, machine, print_table, timed

from coderuntime import Capability, Policy, Runtime

PLAIN = {"decision": "allow", "calls": "shop.*", "resources": "acme/*"}
BUDGET = {"max_total": {"amount": 10**9}, "window": "24h"}
KINDS: dict[str, dict[str, Any]] = {
    "labels": {"labels": {"role": "support"}, "resources": "${labels.customer}/*"},
    "vouched": {"vouched": {"order": "user"}},
    "a session's total": BUDGET,
    "a shared total": {**BUDGET, "per": "labels.customer"},
}
CALLS = {"read": 2000, "write": 200}


def calling(stack: ExitStack, keys: dict[str, Any], effect: Any, audit: str | None = None) -> Timed:
    shop = Capability("shop")

    @shop.action(effect=effect, resource="order")
    def refund(order: str, amount: float) -> float:
        return amount

    audit = audit or stack.enter_context(tempfile.TemporaryDirectory())
    runtime = stack.enter_context(Runtime([shop], policy=Policy(rules=[PLAIN | keys]), audit=audit))
    session = runtime.session(labels={"role": "support", "customer": "acme"})
    if "vouched" in keys:
        session.vouch("acme/1")
    code = f"sum(caps.shop.refund('acme/1', 0.5) for _ in range({CALLS[effect]}))"
    return timed(lambda: session.run(code).value, CALLS[effect] / 2, units=CALLS[effect])


def elsewhere(stack: ExitStack, python: str) -> Timed:
    """The plain read, timed by this file in another interpreter."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    other = stack.enter_context(subprocess.Popen([python, __file__, "--serve"], **pipes))

    def measure() -> float:
        assert other.stdin and other.stdout
        print(file=other.stdin, flush=True)
        return float(other.stdout.readline())

    return measure


def rows(options: argparse.Namespace) -> Iterator[Row]:
    if options.against:
        with ExitStack() as stack:
            pair = elsewhere(stack, sys.executable), elsewhere(stack, options.against)
            yield compare("a read, with no new key", "the other checkout", *pair, 1.05, options.rounds)
    for effect in CALLS:
        for name, keys in KINDS.items():
            with ExitStack() as stack:
                ours, plain = (calling(stack, each, effect, options.audit) for each in (keys, {}))
                yield compare(f"a {effect}, under {name}", "a plain allow", ours, plain, None, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audit")
    parser.add_argument("--against")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    if (options := parser.parse_args()).serve:
        with ExitStack() as stack:
            measure = calling(stack, {}, "read")
            for _ in sys.stdin:
                print(measure(), flush=True)
    else:
        print(f"{machine()}. Medians of {options.rounds} rounds.\n")
        print_table(COLUMNS, map(cells, rows(options)))

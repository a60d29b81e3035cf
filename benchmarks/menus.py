"""What opening a session, its first run and its first call cost with 10 actions and with 1,000.

python benchmarks/menus.py [--sessions 200] [--audit postgresql://...]
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from statistics import median

from coderuntime import Capability, Policy, Runtime

SIZES = (10, 1000)
SCHEMA = {"properties": {name: {"type": "string", "description": f"The {name}."} for name in ("id", "note")}}
POLICY = Policy(rules=[{"decision": "allow", "calls": ["erp.*"], "resources": ["${labels.who}"]}])


def erp(size):
    tools = [
        {"name": f"get_{n}", "description": "Look it up. " * 40, "parameters": SCHEMA} for n in range(size)
    ]
    options = {each["name"]: {"resource": "id"} for each in tools}
    return Capability.from_tools("erp", tools, lambda name, args: 1, effects="read", options=options)


def once(runtime, who, narrowed, own):
    desk = Capability("desk")
    desk.action(name="who")(lambda: who)
    policy = Policy(allow=[f"erp.*:{who}"]) if narrowed else None
    times = [time.perf_counter()]
    with runtime.session(labels={"who": who}, policy=policy, capabilities=[desk] * own) as session:
        for code in ("1", f"caps.erp.get_1({who!r})"):
            times.append(time.perf_counter())
            assert session.run(code).value == 1
        times.append(time.perf_counter())
    return [1000 * (times[at + 1] - times[at]) for at in range(3)]


def compare(title, audit, sessions, narrowed=False, own=False, **options):
    with ExitStack() as stack:
        runtimes = [
            stack.enter_context(Runtime([erp(n)], policy=POLICY, audit=audit, **options)) for n in SIZES
        ]
        rounds = [[once(each, f"user{n}", narrowed, own) for each in runtimes] for n in range(sessions)]
    for at, step in enumerate(("open", "first run", "first call")):
        few, many = (median(each[size][at] for each in rounds) for size in (0, 1))
        print(
            f"{title:10} {step:10} {few:7.2f} ms with 10, {many:7.2f} ms with 1,000, ratio {many / few:.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--audit")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        where = args.audit or folder
        compare("labels", where, args.sessions)
        compare("narrowed", where, args.sessions, narrowed=True)
        compare("own", where, args.sessions, own=True)
        compare("encrypted", where, args.sessions, audit_values="encrypted", audit_secret=b"s" * 40)

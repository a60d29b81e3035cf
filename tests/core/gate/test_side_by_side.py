"""What one of a run's concurrent calls may do to the others."""

import threading

import pytest
from sessions import EVERYTHING

from coderuntime import Capability, Context, Limits, Policy

MB = 1 << 20


@pytest.mark.parametrize(
    "before",
    [
        "import asyncio\nslow = asyncio.ensure_future(caps.c.slow.aio())\nawait caps.c.load.aio(0)\n"
        "for _ in range(20): caps.c.load(0)\ncaps.c.signal()\nawait slow",
        "try: caps.c.late()\nexcept CapabilityError: caps.c.signal(); caps.c.wait_for_late()",
    ],
    ids=["outlasted by small calls", "reserved after its timeout"],
)
def test_a_reservation_is_always_given_back(make_runtime, before):
    cap, signalled, reserved = Capability("c"), threading.Event(), threading.Event()

    @cap.action(effect="read")
    def load(ctx: Context, size: int, wait: bool = False) -> None:
        ctx.reserve(size)
        assert not wait or signalled.wait(10)

    @cap.action(effect="read", timeout=0.05)
    def late(ctx: Context) -> None:
        signalled.wait(10)
        ctx.reserve(40 * MB)
        reserved.set()

    cap.action(name="signal", effect="read")(lambda: signalled.set())
    cap.action(name="wait_for_late", effect="read")(lambda: reserved.wait(10))
    runtime = make_runtime([cap], policy=EVERYTHING, limits=Limits(wall_seconds=15))
    code = before.replace("slow.aio()", f"load.aio({40 * MB}, True)") + f"\ncaps.c.load({30 * MB})"
    assert runtime.run(code).error is None


def test_one_actions_large_results_hold_up_no_other_action(make_runtime):
    cap, signalled = Capability("c"), threading.Event()
    cap.action(name="wait", effect="read")(lambda: signalled.wait(5))
    cap.action(name="signal", effect="read")(lambda: signalled.set())
    cap.action(name="big", effect="read")(lambda: "x" * (MB // 2))
    runtime = make_runtime([cap], policy=EVERYTHING, limits=Limits(value_bytes=MB))
    calls = "*[caps.c.wait.aio() for _ in range(4)], caps.c.big.aio(), caps.c.signal.aio()"
    assert (
        runtime.run(f"import asyncio\ncaps.c.big()\n(await asyncio.gather({calls}))[:4]").value == [True] * 4
    )


@pytest.mark.parametrize(
    "code", ["caps.c.write.map('AB')", "import asyncio\nawait asyncio.gather(*map(caps.c.write.aio, 'AB'))"]
)
def test_each_of_two_approved_writes_does_what_its_preview_showed(make_runtime, code):
    cap, document, shown, done = Capability("c"), ["first"], [], []

    @cap.action(effect="write", preview=lambda text: f"-{document[0]} +{text}")
    def write(text: str) -> None:
        threading.Event().wait(0.1)
        done.append(f"-{document[0]} +{text}")
        document[0] = text

    def approver(request):
        shown.append(request.preview)
        return True

    assert make_runtime([cap], policy=Policy(ask=["c.*"]), approver=approver).run(code).ok
    assert shown == done == ["-first +A", "-A +B"]


def test_a_timeout_too_long_for_the_system_is_no_error(make_runtime):
    cap = Capability("c")
    cap.action(name="one", timeout=1e12)(lambda: 1)
    assert make_runtime([cap], policy=EVERYTHING).run("caps.c.one()").value == 1

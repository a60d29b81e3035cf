"""What a run's calls hold in the host is bounded: threads for handlers that hang, memory for results."""

import threading
import time

import pytest
from sessions import EVERYTHING, eventually, records

from coderuntime import Capability, Context, Limits, Runtime

CONCURRENCY, MB = 2, 1 << 20
RETRY = """
for _ in range(12):
    try: caps.api.{}()
    except CapabilityError as error: last = error
str(last)
"""


class Backend:
    """Hangs until `back` is set. `inside` has an item for each thread that it holds."""

    def __init__(self):
        self.back, self.inside, self.on_entry = threading.Event(), [], lambda: None
        self.capability = cap = Capability("api", "For tests.")

        def hang(item: int = 0) -> int:
            self.inside.append(item)
            self.on_entry()
            self.back.wait(60)
            return self.inside.pop()

        cap.action(name="read", effect="read", timeout=0.05)(hang)
        cap.action(name="write", timeout=0.05)(hang)
        cap.action(name="retried", effect="read", timeout=0.05, retries=3)(hang)
        cap.action(name="patient", effect="read")(hang)
        cap.action(name="ping", effect="read")(lambda: "pong")

    def recover(self):
        self.back.set()
        assert eventually(lambda: not self.inside)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    limits = Limits(concurrency=CONCURRENCY)
    with Runtime(policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs"), limits=limits) as made:
        yield made


@pytest.fixture
def backend(runtime):
    runtime.reload((made := Backend()).capability)
    yield made
    made.recover()


@pytest.mark.parametrize(
    "action",
    [
        "read",
        "write",
        "retried",
    ],
)
def test_a_session_that_retries_a_hung_action_is_refused_until_it_answers(runtime, backend, action):
    with runtime.session() as session:
        assert "have still not returned" in session.run(RETRY.format(action)).value
        assert len(backend.inside) == CONCURRENCY
        assert session.run("caps.api.ping()").value == "pong"
        backend.recover()
        assert eventually(lambda: session.run(f"caps.api.{action}()").ok)


def test_a_map_over_a_hung_action_leaves_few_threads(runtime, backend):
    result = runtime.run("caps.api.read.map(range(100))")
    assert (result.error.kind, result.error.retryable, len(result.calls)) == ("capability", True, 100)
    assert CONCURRENCY <= len(backend.inside) < 2 * CONCURRENCY


def test_handlers_without_a_timeout_count_once_their_runs_have_ended(runtime, backend):
    with runtime.session() as session:
        backend.on_entry = session.cancel
        kinds = [session.call("api.patient").error.kind for _ in range(CONCURRENCY + 2)]
    assert (kinds, len(backend.inside)) == (["cancelled"] * CONCURRENCY + ["capability"] * 2, CONCURRENCY)


def test_one_sessions_hung_calls_do_not_stop_anothers(runtime, backend):
    runtime.run(RETRY.format("read"))
    hung, backend.back = backend.back, threading.Event()
    backend.back.set()
    try:
        with runtime.session() as other:
            assert eventually(lambda: other.run("caps.api.read()").ok)
    finally:
        hung.set()


def test_many_sessions_together_leave_a_bounded_number_of_threads(runtime, backend):
    for _ in range(12):
        runtime.run("caps.api.read.map(range(2))")
    assert len(backend.inside) <= 9 * CONCURRENCY
    assert runtime.run("caps.api.ping()").value == "pong"
    backend.recover()
    assert eventually(lambda: runtime.run("caps.api.read()").ok)


def loader(reserves, first=lambda: None, **options):
    """`most[0]` is the most large results that were alive at once."""
    cap, alive, most = Capability("big", "For tests."), [], [0]

    class Counted(str):
        def __del__(self):
            alive.pop()

    @cap.action(effect="read", **options)
    def load(ctx: Context, size: int, fail: bool = False) -> str:
        first()
        for part in reserves:
            ctx.reserve(int(size * part))
        alive.append(size)
        result = Counted("x" * size)
        most[0] = max(most[0], len(alive))
        time.sleep(0.01)
        if fail:
            del result
            raise OSError
        return result

    return [cap], most


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    limits = Limits(value_bytes=MB, wall_seconds=30)
    with Runtime(policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs"), limits=limits) as made:
        yield made


AT_ONCE = {
    "map": "sum(map(len, caps.big.load.map([{size}] * 24)))",
    "gather": "import asyncio\n"
    "sum(map(len, await asyncio.gather(*[caps.big.load.aio({size}) for _ in range(24)])))",
}


@pytest.mark.parametrize("reserves", [[1], [0.1, 0.5, 1]], ids=["at once", "as it grows"])
@pytest.mark.parametrize("how", AT_ONCE)
def test_calls_that_reserve_hold_about_value_bytes_between_them(wide, how, reserves):
    all_inside = threading.Barrier(24)  # As with requests to a server, no size is known until all have begun.
    caps, most = loader(reserves, lambda: all_inside.wait(20))
    assert wide.run(AT_ONCE[how].format(size=300_000), capabilities=caps).value == 24 * 300_000
    assert most[0] <= 5


@pytest.mark.parametrize("how", AT_ONCE)
def test_small_results_still_run_side_by_side(wide, how):
    barrier, cap = threading.Barrier(24), Capability("big", "For tests.")

    @cap.action(effect="read")
    def load(ctx: Context, size: int) -> str:
        ctx.reserve(size)
        barrier.wait(20)
        return "x" * size

    assert wide.run(AT_ONCE[how].format(size=20_000), capabilities=[cap]).value == 24 * 20_000


def test_once_an_action_has_given_a_large_result_few_run_at_once_without_reserving(wide):
    caps, most = loader([])
    code = "caps.big.load(300_000)\n" + AT_ONCE["map"].format(size=300_000)
    assert wide.run(code, capabilities=caps).value == 24 * 300_000
    assert most[0] <= 5


@pytest.mark.parametrize("options", [{}, {"timeout": 20}, {"retries": 1}], ids=str)
def test_a_call_that_fails_or_reserves_too_much_does_not_block_the_rest(wide, options):
    caps, _ = loader([3], **options)
    with wide.session(capabilities=caps) as session:
        result = session.run("caps.big.load.map([(600_000, i % 3 == 0) for i in range(6)])")
    assert [each.status for each in result.calls] == ["error", "ok", "ok"] * 2


def test_a_call_that_waits_for_room_ends_with_its_run(wide):
    cap, waiting = Capability("big", "For tests."), []

    @cap.action(effect="read")
    def load(ctx: Context, item: int) -> None:
        waiting.append(item)
        try:
            ctx.reserve(MB)
            ctx.cancelled.wait(20)
        finally:
            waiting.remove(item)

    with wide.session(capabilities=[cap]) as session:
        code = "caps.big.load.map(range(3))"
        threading.Timer(0.3, session.cancel).start()
        assert session.run(code).error.kind == "cancelled"
    assert eventually(lambda: not waiting)


def test_calls_that_wait_for_their_capabilitys_turn_do_not_start_once_the_run_has_stopped(wide):
    cap, begun = Capability("till", "One at a time.", concurrency=1), []

    @cap.action
    def pay(item: int) -> None:
        begun.append(item)
        if len(begun) == 1:
            eventually(lambda: len(records(session.log, "call.start")) == 8)
            time.sleep(0.02)
            session.cancel()

    with wide.session(capabilities=[cap]) as session:
        assert (session.run("caps.till.pay.map(range(8))").error.kind, len(begun)) == ("cancelled", 1)

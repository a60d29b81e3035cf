import hashlib
import json
import random
import time

import pytest
from sessions import EVERYTHING, kit
from stored_logs import replay

from coderuntime import AuditError, Capability, Limits, ReplayError, Runtime

CALLED = []
luck = Capability("luck")


@luck.action(effect="read")
def draw(n: int = 0) -> float:
    CALLED.append(n)
    time.sleep(random.random() / 100)
    return random.random()


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([kit(), luck], policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


def recorded(runtime, *cells, **limits):
    with runtime.session(limits=Limits(**limits)) as session:
        results = [session.run(cell) for cell in cells]
    return session.log, results


NONDETERMINISTIC = [
    "import asyncio, datetime, random, secrets, time, uuid\nsay = caps.kit.echo",
    "say([random.random(), random.Random().random(), str(uuid.uuid4()), secrets.token_hex(4)])",
    "random.seed()\nsay(random.SystemRandom().random() + random.random())",
    "say([time.time(), time.monotonic_ns(), time.perf_counter(), time.process_time(), time.strftime('%c')])",
    "now = datetime.datetime.now\nsay([now(), now(datetime.UTC), datetime.date.today(), time.gmtime()])",
    "words = {f'w{n}' for n in range(30)}\nsay(list(words))\nwords",
    "end, turns = time.time() + 0.05, 0\nwhile time.time() < end: turns += 1\nsay(turns)",
    """
async def chain(n):
    for step in range(3):
        order.append((n, await caps.luck.draw(len(order))))
        await asyncio.sleep(random.random() / 200)
order = []
await asyncio.gather(*map(chain, range(12)))
print(order)
""",
    """
async def race(n):
    try:
        return await asyncio.wait_for(caps.luck.draw(n), 0.005)
    except TimeoutError:
        return "late"
say([await each for each in asyncio.as_completed([race(n) for n in range(20)])])
""",
    "say(caps.luck.draw.map(range(40)))",
    "done, _ = await asyncio.wait([asyncio.create_task(caps.kit.echo(n)) for n in range(40)])\n"
    "say([each.result() for each in done] + [time.clock_gettime(time.CLOCK_MONOTONIC)])",
    "try: caps.kit.nap('x')\nexcept InvalidCall as error: print(error)",
]


def test_a_session_replays_from_its_log_with_no_handler(runtime):
    log, results = recorded(runtime, *NONDETERMINISTIC, "1 / 0")
    assert [result.error for result in results[:-1]] == [None] * len(NONDETERMINISTIC)
    CALLED.clear()
    before, report = log.read_bytes(), replay(log)
    assert (report.runs, report.calls) == (len(results), sum(len(result.calls) for result in results))
    assert (CALLED, log.read_bytes()) == ([], before)


def test_replay_goes_on_past_a_lost_worker(runtime):
    log, _ = recorded(runtime, "caps.kit.echo(1)\nsum(range(10**15))", "caps.luck.draw()", wall_seconds=0.3)
    assert (replay(log).runs, replay(log).partial) == (2, 1)


@pytest.mark.parametrize(
    ("code", "place"),
    [
        ("\ncaps.kit.echo(id(object()))", r"record 2 \(call.start.*line 2 called kit.echo with other"),
        ("print(object())", r"record 2 \(run.end.*its stdout"),
    ],
)
def test_divergence_stops_it_and_names_the_place(runtime, code, place):
    with pytest.raises(ReplayError, match=place):
        replay(recorded(runtime, code)[0])


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("caps.kit.nap(1)", "not kit.echo"),
        ("1", "without calling kit.echo"),
        ("caps.kit.echo(1), caps.luck.draw()", "a further call"),
        ("caps.kit.echo(1) + 1", "its value"),
        ("caps.kit.echo(1) / 0", "ZeroDivisionError"),
    ],
)
def test_other_code_under_a_rebuilt_chain_diverges(runtime, code, says):
    log, _ = recorded(runtime, "caps.kit.echo(1)")
    lines, prev = [], "0" * 64
    for record in map(json.loads, log.read_text().splitlines()):
        lines.append(json.dumps({**record, "prev": prev} | ({"code": code} if "code" in record else {})))
        prev = hashlib.sha256(lines[-1].encode()).hexdigest()
    log.write_text("\n".join(lines) + "\n")
    CALLED.clear()
    with pytest.raises(ReplayError, match=says):
        replay(log)
    assert CALLED == []


def test_an_edited_log_is_neither_replayed_nor_resumed(runtime):
    log, (result,) = recorded(runtime, "caps.kit.echo(1)")
    log.write_text(log.read_text().replace("echo(1)", "echo(2)"))
    for attempt in (lambda: replay(log), lambda: runtime.resume(result.session_id)):
        with pytest.raises(AuditError, match="line 3"):
            attempt()


def test_a_log_cannot_choose_what_loads_outside_confinement(make_runtime):
    log, _ = recorded(make_runtime(imports=["idna"]), "import idna")
    with pytest.raises(ReplayError, match=r"idna.*--import"):
        replay(log)
    assert replay(log, imports=["idna"]).runs == 1

"""Kill a real host at seeded points. No effect happens twice, none is unlogged, and every log opens."""

import os
import random
from collections import Counter

import pytest
from sessions import EVERYTHING, kit, records, start_program
from stored_logs import read_records

from coderuntime import Capability, SessionError

pytestmark = pytest.mark.stress
POINTS = 200 if os.environ.get("CI") or os.environ.get("CODERUNTIME_STRESS") else 15
CELLS = [
    "import asyncio, random\nseen = []\n"
    "async def note(key):\n"
    "    try: seen.append(await caps.tally.add(key))\n"
    "    except OutcomeUnknown: seen.append(key)\n"
    "await note('first')",
    "for n in range(3):\n    await note(f'loop {n} {caps.tally.peek()} {random.random()}')\n"
    "await asyncio.gather(*[note(f'gather {n}') for n in range(4)])\n"
    "seen += caps.tally.add.map([f'map {n}' for n in range(4)], return_exceptions=True)\n"
    "len(seen)",
]
# Each host is forked from this one program, and dies at the given call of one of our functions.
HOSTS = """
    import os, runpy, signal, sys, threading
    from sessions import EVERYTHING
    from coderuntime import Runtime
    shared = runpy.run_path(sys.argv[1])

    def host(id, point):
        runtime = Runtime([shared["tally"](f"{sys.argv[2]}/{id}.txt")], policy=EVERYTHING, audit=sys.argv[2])
        steps = iter(range(10**9))
        def step(frame, event, arg):
            if event in ("call", "c_return") and any(part in frame.f_code.co_filename for part in ("/core/gate/", "/core/journal/", "test_crash")):
                if next(steps) == point:
                    os.kill(os.getpid(), signal.SIGKILL)
        threading.setprofile(step), sys.setprofile(step)
        with runtime.session(id=id) as session:
            for cell in shared["CELLS"]:
                assert session.run(cell).ok
        print(next(steps), flush=True)

    for id, point in zip(sys.argv[3::2], sys.argv[4::2]):
        if not (pid := os.fork()):
            host(id, int(point))
            os._exit(0)
        os.waitpid(pid, 0)
"""  # noqa: E501


def tally(path):
    cap = Capability("tally")

    @cap.action
    def add(key: str) -> str:
        with open(path, "a") as file:
            file.write(key + "\n")
        return key

    @cap.action(effect="read")
    def peek() -> float:
        return random.random()

    return cap


@pytest.mark.timeout(900)
def test_a_killed_host_repeats_no_effect_and_leaves_none_unlogged(tmp_path, make_runtime):
    with start_program(HOSTS, __file__, tmp_path, "whole", -1) as whole:
        steps = int(whole.stdout.read())
    points = random.Random(4).sample(range(steps * 9 // 10), POINTS)
    with start_program(HOSTS, __file__, tmp_path, *(x for p in points for x in (f"s{p}", p))) as hosts:
        assert hosts.stdout.read() == ""
    runtime, unknown = make_runtime(policy=EVERYTHING, audit=tmp_path), 0
    for point in points:
        effects, log = tmp_path / f"s{point}.txt", tmp_path / f"s{point}.jsonl"
        runtime.reload(tally(effects))
        try:
            session = runtime.resume(f"s{point}")
        except SessionError:  # It died before its first record.
            assert not effects.exists()
            continue
        with session:
            started = len(records(log, "run.start"))
            results = [session.proceed()] if started else []
            results += [session.run(cell) for cell in CELLS[started:]]
        assert results[-1].value == 12, (point, results[-1].observation)
        ends = {each["call"]: each["status"] for each in read_records(log) if each["event"] == "call.end"}
        starts = records(log, "call.start")
        assert sorted(ends) == sorted(each["call"] for each in starts)
        logged = {each["args"]["key"]: ends[each["call"]] for each in starts if each["name"] == "tally.add"}
        happened = Counter(effects.read_text().splitlines())
        assert set(happened.values()) == {1} and len(logged) == 12
        assert {key for key, status in logged.items() if status == "ok"} <= happened.keys() <= logged.keys()
        unknown += "unknown" in logged.values()
    assert unknown > POINTS // 10


def test_a_torn_last_line_is_cut_and_kept_in_the_next_record(make_runtime):
    effects = []
    runtime = make_runtime([kit(effects)], policy=EVERYTHING)
    with runtime.session() as session:
        session.run("try: caps.kit.act('a')\nexcept OutcomeUnknown: told = True\ntold")
    lines = session.log.read_bytes().splitlines(keepends=True)
    session.log.write_bytes(b"".join(lines[:3]) + lines[3][:30])
    with runtime.resume(session.id) as resumed:
        assert (resumed.proceed().value, effects) == (True, ["a"])
    assert [each["torn"] for each in read_records(session.log) if "torn" in each] == [lines[3][:30].decode()]

"""A stand-in that writes to the channel itself. The host stays up and on time, and grants nothing."""

import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sessions import eventually, is_gone, kit, records
from stored_logs import read_records

from coderuntime import Limits, Policy, Runtime
from coderuntime.core.wire import frames
from coderuntime.core.wire.frames import CALL, DONE, pack

pytestmark = pytest.mark.stress
EFFECTS = []
LIMITS = Limits(wall_seconds=15, value_bytes=1 << 20, calls=500)
SOON = replace(LIMITS, wall_seconds=1)  # Only for a run that is to time out.
DONE_OK = pack(DONE, b"[]\nnull")
ALLOWED = pack(CALL, b'["kit.act",1,true,[]]\n[["open"],{}]')


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    policy = Policy(allow=["kit.echo", "kit.nap", "kit.act:open"])
    logs = tmp_path_factory.mktemp("logs")
    with Runtime([kit(EFFECTS)], policy=policy, limits=LIMITS, audit=logs, _language=False) as made:
        yield made


def misbehave(runtime, data, then="time.sleep(60)", limits=LIMITS):
    EFFECTS.clear()
    code = (
        f"import os, signal, time\nsignal.signal(signal.SIGUSR1, signal.SIG_IGN)\nos.write(3, {data})\n{then}"
    )
    with runtime.session(limits=limits) as session:
        began = time.monotonic()
        result = session.run(code)
        assert time.monotonic() - began < 30  # Not held by the stand-in's sleep.
        effects = EFFECTS[:]
        assert session.run("pass").ok or session.run("pass").ok
    events = [record["event"] for record in read_records(session.log)]
    assert events.count("call.start") == events.count("call.end")
    return result, effects


@pytest.mark.parametrize(
    "data",
    [
        b"this is not a frame",
        b"\xde\xc0\x05\xff\xff\xff\xff",
        pack(frames.READY, b"1"),
        pack(frames.RUN, b"[1]"),
        pack(frames.REPLY, b"0\n1"),
        pack(CALL, b"{"),
        pack(CALL, b'["kit.act","one",true,[]]\n[["open"],{}]'),
        pack(CALL, b'["kit.act",1,true,[1]]\n[["open"],{}]'),
        pack(CALL, b'["kit.act",1,true,[]]\n{"what":"open"}'),
        pack(CALL, b'["kit.act",1,true,[]]\n[[{"$type":"pickle","value":"x"}],{}]'),
        pack(DONE, b'[{"kind":"timeout","type":"T","message":""}]\nnull'),
        pack(DONE, b"[]\n{"),
        DONE_OK + ALLOWED,
    ],
    ids=range(13),
)
def test_a_forged_frame_is_a_crash(runtime, data):
    result, effects = misbehave(runtime, data)
    assert (result.error.kind, result.state_lost, effects) == ("crashed", True, [])


def test_the_stand_in_can_make_an_allowed_call_and_no_other(runtime):
    _, effects = misbehave(runtime, ALLOWED + ALLOWED.replace(b"open", b"shut"), limits=SOON)
    assert effects == ["open"]


@pytest.mark.parametrize(
    "data",
    ["b''", repr(ALLOWED[:-3]), f"{pack(frames.STDOUT, b'')!r} * 10**6"],
    ids=["none", "half", "empty"],
)
def test_no_frame_or_no_end_is_a_timeout(runtime, data):
    result, effects = misbehave(runtime, data, limits=SOON)
    assert (result.error.kind, result.state_lost, effects) == ("timeout", True, [])


@pytest.mark.parametrize("blocking", ["true", "false"])
def test_a_worker_that_never_reads_times_out(runtime, blocking):
    call = f"""pack(5, b'["kit.echo",1,{blocking},[]]\\n[["' + b'x' * 400_000 + b'"],{{}}]')"""
    then = f"from coderuntime.core.wire.frames import pack\nwhile True: os.write(3, {call})"
    result, _ = misbehave(runtime, "b''", then, SOON)
    assert result.error.kind == "timeout"
    assert 0 < len(result.calls) < 10


@pytest.mark.parametrize("body", ["b'[' * 100_000 + b']' * 100_000", "b'[' + b'[],' * 300_000 + b'[]]'"])
def test_a_value_that_would_swell_is_over_budget(runtime, body):
    for kind, head in ((CALL, b'["kit.echo",1,true,[]]\n'), (DONE, b"[]\n")):
        then = f"from coderuntime.core.wire.frames import pack\nos.write(3, pack({kind}, {head!r} + {body}))"
        assert misbehave(runtime, "b''", then + "\ntime.sleep(60)")[0].error.kind == "budget"


def test_a_worker_that_is_busy_between_runs_is_killed(runtime):
    with runtime.session() as session:
        assert session.run(f"import os\nos.write(3, {DONE_OK!r})\nwhile True: pass").ok
        pid = session._state.sandbox.worker.pid
        assert eventually(lambda: is_gone(pid))
        after = session.run("pass")
        assert (after.error.kind, after.state_lost) == ("crashed", True)
        assert records(session.log, "call.start") == []


heads = st.sampled_from([b'["kit.act",1,true,[]]\n', b'["kit.act",null,false,[]]\n', b"[]\n", b""])
bodies = st.binary(max_size=40) | st.sampled_from(
    [b'[["shut"],{}]', b'[[],{"what":["open"]}]', b'!"x"', b"!"]
)
noise = st.builds(pack, st.integers(1, 9), st.builds(bytes.__add__, heads, bodies)) | st.binary(max_size=9)


@given(st.lists(noise, max_size=5))
def test_any_frames_give_a_result_and_no_effect(runtime, parts):
    result, effects = misbehave(runtime, b"".join(parts), "os._exit(0)")
    assert effects == []
    assert result.ok or result.error.kind in ("crashed", "budget")

"""A session whose worker had to be killed goes on with the variables from before that run."""

import os
import signal

import pytest
from sessions import kit, records

from coderuntime import Limits, Policy, Runtime
from coderuntime.audit.replay import replay
from coderuntime.audit.verify import verify_log
from coderuntime.stores.opening import open_store

POLICY = Policy(allow=["kit.echo"], ask=["kit.act"])
FILL = "held = []\nwhile True: held.append(b'x' * 10**5)"
DRAW = "import random, uuid\ncaps.kit.echo([uuid.uuid4().hex, random.random()])\n"
SMALL = {"memory_mb": 32, "cpu_seconds": 5}
LOST = "what run 2 assigned or changed"


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([kit()], policy=POLICY, audit=tmp_path_factory.mktemp("logs"), approver="pause") as made:
        yield made


@pytest.mark.parametrize(
    ("limits", "killer", "checkpoint"),
    [
        ({"cpu_seconds": 0.2}, "held = 1\nsum(range(10**15))", 1),
        (SMALL | {"checkpoint_mb": 0}, FILL, None),
    ],
)
def test_the_variables_go_back_and_the_result_names_what_was_lost(runtime, limits, killer, checkpoint):
    with runtime.session(limits=Limits(**limits)) as session:
        session.run("rows = [1]\nseen = {2}\ntotal = 3")
        killed = session.run(f"rows.append(9)\ntotal = 4\n{killer}")
        assert (killed.ok, killed.state_lost, killed.recovery.lost) == (False, False, (LOST, "held"))
        assert f"{LOST}, held" in killed.observation
        after = session.run("rows, seen, total, 'held' in dir()")
        assert (after.value, after.state_lost, after.recovery) == (([1], {2}, 3, False), False, None)
        assert session.recovery.checkpoint == checkpoint


def test_what_the_killed_run_drew_is_not_drawn_again_and_the_log_replays(runtime):
    with runtime.session(limits=Limits(**SMALL, checkpoint_mb=0)) as session:
        session.run("n = 0")
        results = [session.run(f"n += 1\n{DRAW}{end}") for end in (FILL, FILL, "", FILL, "")]
        drawn = [each for result in results for each in next(iter(result.calls[0].args.values()))]
        assert len(set(drawn)) == 10
        [request] = session.run("caps.kit.act('a')\nn").pending
    runtime.decide(session.id, request.id, True)
    with runtime.resume(session.id) as resumed:
        assert resumed.proceed().value == 2
    log = open_store(session.log.parent).log(session.id)
    assert verify_log(log, None).ok and replay(log).runs == 7


@pytest.mark.parametrize("secret", [None, b"s" * 40], ids=["plain", "encrypted"])
def test_a_resume_goes_back_too(either_store, secret):
    sealed = {"audit_values": "encrypted", "audit_secret": secret} if secret else {}
    with Runtime(audit=either_store, limits=Limits(**SMALL), **sealed) as runtime:
        with runtime.session() as session:
            session.run("total = 3")
            session.run(f"total = 4\n{FILL}")
        for lost in ((LOST, "held"), ()):
            with runtime.resume(session.id) as resumed:
                assert (resumed.run("total").value, resumed.recovery.lost) == (3, lost)


def test_where_no_replay_is_possible_the_variables_are_gone_and_a_tool_call_still_pauses(runtime):
    with runtime.session(limits=Limits(**SMALL)) as session:
        session.conceal("hunter2-canary")
        session.run("word = 'hunter2-canary'")
        assert session.run(FILL).state_lost
        [request] = session.call("kit.act", {"what": "a"}).pending
    runtime.decide(session.id, request.id, True)
    with runtime.resume(session.id) as resumed:
        assert resumed.state_lost and resumed.proceed().ok
        assert resumed.run("word").error.type == "NameError"


def test_if_the_way_back_fails_the_next_result_says_so(runtime):
    with runtime.session(limits=Limits(**SMALL, checkpoint_mb=0)) as session:
        session.run("import os\nprint(os.getpid(), id([]), id(object()))\ntotal = 3")
        session.run(FILL)
        after = session.run("total")
    assert (after.error.type, after.state_lost) == ("NameError", True)
    assert "seed" in records(session.log, "run.start")[-1]


def test_a_worker_that_the_kernel_kills_is_replaced(runtime):
    with runtime.session() as session:
        session.run("total = 3")
        os.kill(session._state.sandbox.worker.pid, signal.SIGKILL)
        assert session.run("total += 1").recovery.lost == (LOST,)
        assert session.run("total").value == 3

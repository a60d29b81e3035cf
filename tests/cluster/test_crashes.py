import json
import pickle
from functools import partial

import psutil
import pytest
from ray_shop import make_runtime, until
from stored_logs import read_records

from coderuntime import Policy, SessionError

HOLD = "caps.shop.order(book, 'before'); caps.shop.hold(book, 'held'); caps.shop.order(book, 'after')"


def crash(session, book, meanwhile, code=HOLD):
    running = meanwhile(session.run, code, inputs=book.inputs)
    psutil.Process(book.wait_for("held")).kill()
    result = running.result()
    assert (result.error.kind, result.state_lost, result.session_id) == ("crashed", True, session.id)
    book.release()


def test_killing_a_node_fails_its_open_runs_and_the_batch_goes_on(cluster, pool, book, meanwhile):
    snippets = [f"caps.shop.hold(book, '{n}')" for n in range(40)]
    batch = meanwhile(pool.map, snippets, inputs=book.inputs)
    until(lambda: len(book.items()) == 4)
    victim = book.wait_for("0")
    doomed = {int(item) for item, pid in book.entries() if pid == victim}
    cluster.kill_node(psutil.Process(victim).parent())
    book.release()
    results = batch.result()

    assert len(doomed) == 2
    assert {n: each.error.kind for n, each in enumerate(results) if not each.ok} == dict.fromkeys(
        doomed, "crashed"
    )
    for n in doomed:
        assert "may have taken effect" in results[n].observation
        log = (pool.audit / f"{results[n].session_id}.jsonl").read_text()
        assert json.loads(log.splitlines()[-1])["event"] == "call.start"

    assert pool.actors_up == 1
    cluster.add_node()
    until(lambda: pool.actors_up == 2)
    again = pool.map([f"caps.shop.order(book, '{n}')" for n in range(40, 50)], inputs=book.inputs)
    assert len({each.value for each in again} - {victim, None}) == 2
    assert sorted(map(int, book.items())) == list(range(50))


def test_what_the_user_vouched_for_outlives_an_actor(pool, book, meanwhile):
    known = {"decision": "allow", "calls": "shop.coupon", "vouched": {"item": "user"}}
    with pool.session(policy=Policy(allow=["shop.order", "shop.hold"], rules=[known])) as session:
        session.vouch("named")
        crash(session, book, meanwhile)
        assert session.run("caps.shop.coupon(book, 'other')", inputs=book.inputs).error.kind == "denied"
        assert session.run("caps.shop.coupon(book, 'named')", inputs=book.inputs).ok
    assert book.items() == ["before", "held", "named"]


def test_after_a_crash_a_session_goes_on_with_what_the_policy_had_counted(pool, book, meanwhile):
    with pool.session(context={"customer": "c42"}) as session:
        session.conceal("hunter2-hunter2")
        assert session.run("caps.shop.coupon(book, 'first')", inputs=book.inputs).ok
        crash(session, book, meanwhile)
        assert session.run("caps.shop.coupon(book, 'second')", inputs=book.inputs).error.kind == "denied"
        assert session.run("caps.shop.customer(), 'hunter2-hunter2'").value[0] == "c42"
    assert book.items() == ["first", "before", "held"]
    assert [each["event"] for each in read_records(session.log)][-1] == "session.end"
    assert "hunter2" not in session.log.read_text()


def test_proceed_finishes_a_crashed_run_without_repeating_a_call(pool, book, meanwhile):
    code = (
        "caps.shop.order(book, 'before')\n"
        "try: caps.shop.hold(book, 'held')\n"
        "except OutcomeUnknown: caps.shop.order(book, 'unknown')"
    )
    with pool.session() as session:
        crash(session, book, meanwhile, code)
        assert session.proceed().ok
    assert book.items() == ["before", "held", "unknown"]


def test_proceed_does_not_pass_off_an_earlier_result_as_that_of_a_run_that_never_began(pool, book, meanwhile):
    with pool.session() as session:
        actor = psutil.Process(session.run("caps.shop.order(book, 'a')", inputs=book.inputs).value)
        actor.suspend()
        running = meanwhile(session.run, "caps.shop.order(book, 'b')")
        until(session._turn.locked)
        actor.kill()
        assert running.result().error.kind == "crashed"
        with pytest.raises(SessionError, match="never began"):
            session.proceed()
    assert book.items() == ["a"]


def test_an_idle_session_is_rebuilt_when_its_actor_dies(pool, book):
    with pool.session() as session:
        pid = session.run("x = 42; caps.shop.order(book, 'a')", inputs=book.inputs).value
        psutil.Process(pid).kill()
        until(lambda: session._place.gone)
        result = session.run("x")
    assert (result.value, result.state_lost, book.items()) == (42, False, ["a"])


def test_without_its_log_a_session_refuses_to_go_on(make_pool, folder, book, meanwhile):
    with make_pool(partial(make_runtime, folder, private_logs=True)) as pool, pool.session() as session:
        crash(session, book, meanwhile)
        with pytest.raises(SessionError, match="audit folder which all nodes share"):
            session.run("caps.shop.order(book, 'next')", inputs=book.inputs)
        assert pool.run("1").ok
    assert book.items() == ["before", "held"]


def test_a_request_that_ray_sends_again_is_refused(make_pool, monkeypatch, book):
    """With Ray's retries forced on, the restarted actor itself turns the repeat away."""
    from coderuntime.cluster import fleet, jobs, pickling

    monkeypatch.setitem(fleet.FIXED_OPTIONS, "max_task_retries", -1)
    with make_pool() as pool:
        import ray

        [member] = pool._fleet.members
        request = pickling.request(jobs.run_once, HOLD, book.inputs, {})
        call = member.handle.begin.remote(pickle.dumps((member.life, -1, request, False, False)))
        psutil.Process(book.wait_for("held")).kill()
        book.release()
        assert ray.get(call) is None
    assert book.items() == ["before", "held"]


def test_an_actor_that_was_out_of_reach_stops_what_was_reported_as_crashed(pool, book, meanwhile):
    with pool.session() as session:
        running = meanwhile(session.run, HOLD, inputs=book.inputs)
        pid = book.wait_for("held")
        pool._fleet.lose(session._place.member, session._place.life)
        assert running.result().error.kind == "crashed"
        until(lambda: pool.actors_up == 2)
        book.release()
        assert session.run("1").ok and psutil.pid_exists(pid)
    assert book.items() == ["before", "held"]


def test_with_no_actor_left_a_batch_still_gives_every_result(make_pool, folder, book, meanwhile, tmp_path):
    broken = tmp_path / "broken"

    def factory():
        if broken.exists():
            raise OSError("the disk is gone")
        return make_runtime(folder)

    with make_pool(factory, runs_per_actor=1) as pool:
        pool._fleet._patience = 0.5
        batch = meanwhile(pool.map, ["1", HOLD, "3", "4"], inputs=book.inputs)
        pid = book.wait_for("held")
        broken.touch()
        psutil.Process(pid).kill()
        done, open_run, *unsent = batch.result()
    assert (done.value, open_run.error.kind) == (1, "crashed")
    assert [(each.error.kind, "did not start" in each.observation) for each in unsent] == [
        ("crashed", True)
    ] * 2


def test_an_error_that_would_not_unpickle_arrives_as_text(cluster):
    from coderuntime.cluster.actor import portable

    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    assert str(pickle.loads(pickle.dumps(portable(Odd(1, 2))))) == "Odd: 1 and 2"


def test_a_context_that_never_reached_the_node_does_not_come_back_after_a_crash(pool, book, meanwhile):
    from coderuntime.cluster.actor import ActorLost

    def lost(*_, **__):
        raise ActorLost

    with pool.session(context={"customer": "ann"}) as session:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ActorLost):
            patch.setattr(session, "_send", lost)
            session._renew(context={"customer": "bob"})
        crash(session, book, meanwhile)
        assert session.run("caps.shop.customer()").value == "ann"

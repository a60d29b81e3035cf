import asyncio
import contextlib
import ipaddress
import json
import socket
import subprocess
import sys
import threading
from decimal import Decimal

import psutil
import pytest
from ray_shop import until

from coderuntime import Approval, ConfigError, Limits, Policy, SessionError

HOLD = "caps.shop.hold(book, 'held'); caps.shop.order(book, 'after')"


def test_without_ray_the_package_works_and_the_pool_names_its_extra():
    code = "import sys; sys.modules['ray'] = None\nfrom coderuntime import *\nprint(Runtime.__name__)\n"
    done = subprocess.run(
        [sys.executable, "-c", code + "from coderuntime import RayPool"], capture_output=True, text=True
    )
    assert done.stdout == "Runtime\n"
    assert done.stderr.endswith("RayPool needs Ray. Install coderuntime with its extra `ray`.\n")


def test_the_cluster_uses_loopback_alone(cluster, pool):
    sockets = []
    for process in cluster.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    hosts = {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
    assert {str(getattr(host, "ipv4_mapped", None) or host) for host in hosts} == {"127.0.0.1"}


def test_a_run_is_confined_gated_and_logged(pool, book):
    code = "print('hi')\n(price * 2, b'x', caps.shop.customer())"
    result = pool.run(code, inputs={"price": Decimal("1.5")}, context={"customer": "c42"}, labels={"a": "b"})
    assert (result.value, result.stdout) == ((Decimal(3), b"x", "c42"), "hi\n")
    start = json.loads((pool.audit / f"{result.session_id}.jsonl").read_text().splitlines()[0])
    assert start["labels"] == {"a": "b"} and "seccomp" in start["confinement"]["layers"]

    denied = pool.run("caps.shop.order(book, 'x')", inputs=book.inputs, policy=Policy(allow=["fs.*"]))
    assert (denied.error.kind, book.items()) == ("denied", [])
    assert pool.run("while True: pass", limits=Limits(cpu_seconds=0.1)).error.kind == "timeout"
    assert pool.run("'x' * 3_000_000").value == "x" * 3_000_000


def test_a_session_keeps_its_variables_and_staged_writes(pool, folder):
    with pool.session(labels={"a": "b"}) as session:
        session.run("x = 41")
        assert session.run("x + 1").value == 42
        assert session.call("fs.write", {"path": "a.txt", "content": "new"}).ok
        assert [each.path for each in session.changes().files] == ["a.txt"]
        assert not (folder / "root" / "a.txt").exists()
        session.commit()
        assert (folder / "root" / "a.txt").read_text() == "new"
        session.reset()
        assert session.run("x").error.type == "NameError"
        assert session.describe() == pool.describe() and "caps.shop.order" in pool.describe()
        assert session.tools() == pool.tools() != []
        session.conceal("hunter2-hunter2")
        session.record("agent.notice", step=1, text="it is hunter2-hunter2")
    log = session.log.read_text()
    assert "it is [redacted]" in log and "hunter2" not in log and '"session.end"' in log
    with pytest.raises(SessionError, match="is closed"):
        session.run("1")


def test_events_arrive_while_the_run_is_open(pool, book):
    heard = []

    def hear(event):
        heard.append((event.kind, event.text or event.call.status))
        if event.kind == "call.start":
            book.release()

    assert pool.run("print(1); caps.shop.hold(book, 'x'); print(2)", inputs=book.inputs, on_event=hear).ok
    assert heard == [("stdout", "1\n"), ("call.start", "running"), ("call.end", "ok"), ("stdout", "2\n")]


def test_a_handlers_progress_reaches_the_driver(pool):
    heard = []
    assert pool.run("caps.shop.recount()", on_event=heard.append).ok
    assert (heard[1].kind, heard[1].text, heard[1].done) == ("progress", "1 of 2: shelves", 1)


def test_no_event_is_lost_when_there_are_many(pool):
    heard = []
    code = "for n in range(1500): caps.shop.customer()"
    assert pool.run(code, context={"customer": "c"}, on_event=heard.append).ok
    assert [event.call.call for event in heard] == [n for n in range(1, 1501) for _ in "se"]


def test_cancel_stops_the_run_and_not_the_next(pool, book, meanwhile):
    with pool.session() as session:
        running = meanwhile(session.run, HOLD, inputs=book.inputs)
        book.wait_for("held")
        session.cancel()
        assert running.result().error.kind == "cancelled"
        assert session.run("import time; time.sleep(0.1); 7").value == 7
    assert book.items() == ["held"]


def test_ctrl_c_ends_the_run_before_it_is_raised(pool, book):
    def interrupt(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pool.run(HOLD, inputs=book.inputs, on_event=interrupt, id="interrupted")
    log = (pool.audit / "interrupted.jsonl").read_text()
    assert '"kind":"cancelled"' in log and '"session.end"' in log and "after" not in book.items()


def test_the_async_twins_run_and_cancel(pool, book):
    async def main():
        threads = set()
        async with await pool.asession() as session:
            result = await session.arun("print(1); 2", on_event=lambda _: threads.add(threading.get_ident()))
        assert (result.value, threads) == (2, {threading.get_ident()})
        assert [each.value for each in await pool.amap(["1", "2"])] == [1, 2]
        task = asyncio.create_task(pool.arun(HOLD, inputs=book.inputs, id="awaited"))
        await asyncio.to_thread(book.wait_for, "held")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert '"kind":"cancelled"' in (pool.audit / "awaited.jsonl").read_text() and book.items() == ["held"]


@pytest.mark.parametrize("how", ["the same object", "after its block", "resume"])
def test_a_paused_run_goes_on_once_decided(pool, book, how):
    session = pool.session()
    paused = session.run("caps.shop.order(book, 'a'); caps.shop.refund(book, 'b')", inputs=book.inputs)
    assert (paused.status, session.paused, book.items()) == ("paused", True, ["a"])
    if how != "the same object":
        session.close()
    with pytest.raises(SessionError, match="is paused"):
        session.run("1")
    [request] = [each for each in pool.pending() if each.session_id == session.id]
    pool.decide(session.id, request.id, Approval(True, by="alice"))
    with pool.resume(session.id) if how == "resume" else session as session:
        assert session.proceed().value == "refunded"
    assert book.items() == ["a", "b"]


def test_a_resume_takes_the_runtimes_keywords_and_only_a_session_has_checkpoints(pool):
    with pool.session() as session:
        mark = session.run("mark = id([])\nmark").value
    alone = pool.audit / f"{pool.run('mark = id([])').session_id}.jsonl"
    assert "session.checkpoint" not in alone.read_text()
    with pool.resume(session.id, accept_changes=True) as resumed:
        assert resumed.run("mark").value == mark
    assert '"accept_changes":true' in session.log.read_text()
    with pool.resume(session.id, variables=False) as resumed:
        assert resumed.run("mark").error.type == "NameError"


def test_an_abandoned_run_makes_no_call(pool, book):
    paused = pool.run("caps.shop.refund(book, 'b')", inputs=book.inputs)
    pool.decide(paused.session_id, paused.pending[0].id, True)
    with pool.resume(paused.session_id) as session:
        assert session.abandon().error.kind == "cancelled"
    assert book.items() == []


def test_map_keeps_order_and_uses_both_nodes(pool, book, capsys):
    code = "import time; time.sleep(0.2 * (n == 0)); (n, caps.shop.order(book, str(n)))"
    snippets, ended = [*({"code": code, "inputs": {"n": n}} for n in range(20)), "1 / 0"], []
    results = pool.map(snippets, inputs=book.inputs, progress=True, on_result=lambda n, _: ended.append(n))
    assert [each.value[0] for each in results[:-1]] == list(range(20))
    assert results[-1].error.type == "ZeroDivisionError" and sorted(ended) == list(range(21))
    assert len({psutil.Process(each.value[1]).ppid() for each in results[:-1]}) == 2
    printed = capsys.readouterr()
    assert "21/21 1 failed" in printed.err and printed.out == ""
    assert pool.map([]) == [] and capsys.readouterr().err == ""


def test_map_takes_snippets_only_as_places_come_free(pool, book, meanwhile):
    taken = []

    def snippets():
        for n in range(12):
            taken.append(n)
            yield f"caps.shop.hold(book, '{n}')"

    batch = meanwhile(pool.map, snippets(), inputs=book.inputs)
    until(lambda: len(book.items()) == 4)
    pool.describe()
    assert (len(book.items()), len(taken)) == (4, 5)
    book.release()
    assert [each.ok for each in batch.result()] == [True] * 12


def test_a_bad_snippet_does_not_cost_the_batch_its_results(pool):
    with pytest.raises(ConfigError, match="Snippet 1 must be text") as raised:
        pool.map(["1", None, {"code": "x", "inputs": {"x": object()}}, {"code": "1", "input": {}}, "5"])
    first, _, on_the_node, misspelt, last = raised.value.results
    assert (first.value, last.value) == (1, 5)
    assert isinstance(on_the_node, ConfigError) and "not 'input'" in str(misspelt)


def test_an_error_in_the_callers_code_stops_the_batch(pool, book):
    def snippets():
        yield {"code": HOLD, "id": "stopped"}
        book.wait_for("held")
        raise OSError("the data set is gone")

    with pytest.raises(OSError, match="data set"):
        pool.map(snippets(), inputs=book.inputs)
    assert '"kind":"cancelled"' in (pool.audit / "stopped.jsonl").read_text() and book.items() == ["held"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": "runtime"}, "must be a function"),
        ({"factory": lambda lock=threading.Lock(): lock}, "can't be sent to a Ray node"),  # noqa: B008
        ({"factory": lambda: 1}, "must return a Runtime, not int"),
        ({"actors": 0}, "actors must be a whole number"),
        ({"wait_seconds": float("nan")}, "wait_seconds must be"),
        ({"actor_options": {"max_task_retries": 3}}, "can't set max_task_retries"),
        ({"actor_options": {"cpus": 1}}, "Ray refuses these actor_options"),
        ({"address": "another-cluster:6379"}, "is connected to Ray at 127.0.0.1"),
    ],
)
def test_a_bad_pool_is_refused_with_the_cause(make_pool, options, message):
    with pytest.raises(ConfigError, match=message):
        make_pool(**options)


def test_a_program_connects_by_address_and_disconnects_cleanly(cluster, tmp_path):
    program = """
import functools, sys, ray
from coderuntime import ConfigError, RayPool, Runtime
make, (nowhere, address) = functools.partial(Runtime, audit=sys.argv[1]), sys.argv[2:]
try:
    RayPool(make, nowhere)
except ConfigError as error:
    print(error)
with RayPool(make, address, actors=1, actor_options={"num_cpus": 0}) as pool, pool.session() as session:
    print(session.run("6 * 7").value)
print(ray.is_initialized(), sum(not each.done() for each in pool._fleet._unanswered.copy()))
"""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        arguments = [tmp_path, f"127.0.0.1:{deaf.getsockname()[1]}", cluster.address]
        done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    refused, value, ended = done.stdout.splitlines()
    assert "Can't connect to Ray" in refused and "Connection refused" in refused
    assert (value, ended) == ("42", "False 0")


def test_a_pool_that_fits_nowhere_says_so(make_pool):
    with pytest.raises(SessionError, match="No Ray actor has been up"):
        make_pool(actor_options={"num_cpus": 64}, wait_seconds=0.3)


def test_closing_cancels_runs_and_ends_the_actors(make_pool, pool, book, meanwhile):
    with make_pool() as own:
        running = meanwhile(own.run, HOLD, inputs=book.inputs)
        actor = psutil.Process(book.wait_for("held"))
        processes = [actor, *actor.children(recursive=True)]
    assert (running.result().error.kind, book.items()) == ("cancelled", ["held"])
    until(lambda: not any(each.is_running() for each in processes))
    with pytest.raises(SessionError, match="pool is closed"):
        own.run("1")
    assert pool.run("1").ok


def test_a_run_can_have_a_context_of_its_own(pool):
    with pool.session(context={"customer": "ada"}) as session:
        assert session.run("caps.shop.customer()", context={"customer": "bob"}).value == "bob"
        assert session.call("shop.customer").value == "ada"


def test_a_cancelled_asession_gives_its_place_back(pool):
    async def main():
        opening = asyncio.create_task(pool.asession())
        await asyncio.sleep(0)
        opening.cancel()
        await asyncio.wait([opening])

    before = sum(member.sessions for member in pool._fleet.members)
    asyncio.run(main())
    assert sum(member.sessions for member in pool._fleet.members) == before

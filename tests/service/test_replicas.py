"""What only several servers show. The other modules run on two as well, behind a load balancer."""

from contextlib import closing, contextmanager
from itertools import takewhile

import pytest
from postgres_server import PASSWORD
from service.serving import Api, Served, until

from coderuntime.audit.verify import verify_log
from coderuntime.service.feeds import MOST_BYTES

ACROSS_AN_OUTAGE = """
caps.shop.order('1')
caps.shop.wait('outage')
try:
    caps.shop.order('2')
except OutcomeUnknown:  # A database that hung may store the call's start after the server has given it up.
    caps.shop.order('2')
"""


@pytest.fixture(scope="module")
def new_database(postgres_server):
    postgres_server.start()
    return postgres_server.new_database


@contextmanager
def home_and_away(served, task_id):
    """The server that runs the task, and the other."""
    until(lambda: any(task_id in each.service.feeds.live for each in served.replicas))
    home, away = sorted(served.replicas, key=lambda each: task_id not in each.service.feeds.live)
    with closing(Api(home.url)) as here, closing(Api(away.url)) as there:
        yield here, there


def printed(events):
    return "".join(data["text"] for _, kind, data in events if kind == "stdout")


def until_call(api, task_id, after=0):
    events = list(takewhile(lambda event: event[1] != "call.start", api.events(task_id, after)))
    return events, max(int(id) for id, _, _ in events if id)


def test_a_reader_moves_between_servers_while_the_task_runs_and_misses_nothing(served):
    task_id = served.submit("for n in 'abc':\n    print(n); caps.shop.wait('move ' + n)")
    with home_and_away(served, task_id) as (home, away):
        seen, last = [], 0
        for name, api in zip("abc", (away, home, away), strict=True):
            events, last = until_call(api, task_id, last and last + 1)
            seen += events
            assert printed(events) == f"{name}\n"
            until(lambda name=name: away.get(task_id)["stream_preview"].endswith(f"{name}\n"))
            served.gate(f"move {name}").set()
        seen += away.events(task_id, last)
    assert seen[-1][2] == {"status": "done"} and "reset" not in [kind for _, kind, _ in seen]


def test_the_stored_part_of_a_live_feed_stays_bounded_and_goes_with_the_run(served):
    code = "for n in range(6):\n    print('x' * 150_000, n); caps.shop.wait(f'flood {n}')"
    task_id, database = served.submit(code), served.service.store.database
    with home_and_away(served, task_id) as (_, away):
        for n in range(6):
            until(lambda n=n: away.get(task_id)["stream_preview"].endswith(f" {n}\n"))
            if n < 5:
                served.gate(f"flood {n}").set()
        (stored,) = database.read("SELECT sum(length(part)) AS size FROM feed_parts")
        _, kind, data = next(away.events(task_id))
        assert kind == "reset" and data["dropped"] > 0 and stored["size"] < MOST_BYTES + 160_000
        served.gate("flood 5").set()
        assert away.wait(task_id)["status"] == "done" and not database.read("SELECT 1 FROM feed_parts")


@pytest.mark.parametrize("kind", ["code", "task"])
def test_a_task_is_cancelled_through_a_server_that_does_not_run_it(served, kind):
    task_id = served.submit(**{kind: "# Sleep.\nimport time; time.sleep(100); caps.shop.order('too late')"})
    with home_and_away(served, task_id) as (_, away):
        away.cancel(task_id).raise_for_status()
        assert away.wait(task_id)["status"] == "cancelled" and "order too late" not in served.effects


def test_when_its_server_is_busy_a_session_moves_unless_it_cannot_be_replayed(tmp_path, postgres, caplog):
    with Served(tmp_path, postgres, workers=1) as server:
        plain, secretive, store = server.session(), server.session(), server.service.store
        server.block("away")  # So all that follows starts on the other server.
        server.run("n = caps.shop.order('moved')", session_id=plain)
        server.run("n = len(caps.shop.password())", session_id=secretive)
        server.block("home")
        home = store.session(plain).warm_on
        server.gate("away").set()
        waiting = server.submit("n", session_id=secretive)
        assert server.run("n + 1", session_id=plain)["result"]["value"] == 2
        assert store.session(plain).warm_on not in (home, None) and server.effects == ["order moved"]
        until(lambda: "Only the server that has" in caplog.text)
        server.gate("home").set()
        assert server.wait(waiting)["result"]["value"] == len("correct horse battery")


@pytest.mark.parametrize("outage", ["away", "hung", "crashed"])
def test_while_the_database_is_away_requests_get_503_and_then_all_goes_on(
    tmp_path, postgres, postgres_server, postgres_proxy, outage
):
    url = postgres if outage == "crashed" else postgres_proxy.url
    with Served(tmp_path, f"{url}?timeout_seconds=2") as server:
        running = server.submit(ACROSS_AN_OUTAGE)
        until(lambda: "outage" in server.gates)
        paused = server.run("caps.shop.refund('paused')")
        if outage == "away":
            postgres_proxy.go_away()
        elif outage == "crashed":
            postgres_server.stop(crash=True)
        postgres_proxy.hung = outage == "hung"
        server.gate("outage").set()
        for answer in (
            server.client.post("/api/tasks", json={"code": "1"}),
            server.client.get(f"/api/tasks/{running}/events"),
            server.client.get("/health"),
            server.decide(paused),
        ):
            assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
            assert "is unavailable" in answer.text and PASSWORD[:6] not in answer.text
        assert "postgresql://" not in server.client.get("/health").text
        until(lambda: not any(each.service._scheduler.jobs for each in server.replicas))
        assert server.effects == ["order 1"]

        postgres_server.start()
        postgres_proxy.away = postgres_proxy.hung = False
        until(lambda: all(server.client.get("/health").is_success for _ in range(4)))
        server.decide(paused).raise_for_status()
        for id in (running, paused["task_id"], server.submit("caps.shop.order('new')")):
            assert (task := server.wait(id))["status"] == "done", task["result"] or task["error"]
            assert verify_log(server.log(id), None).ok
        assert sorted(server.effects) == ["order 1", "order 2", "order new", "refund paused"]


@pytest.mark.parametrize("kind", ["code", "task"])
def test_a_task_goes_on_after_an_outage_that_costs_it_one_write(tmp_path, postgres_proxy, kind):
    cuts = ["before"] * 2  # A write is sent twice before it counts as failed.
    postgres_proxy.cut = lambda data: cuts.pop() if cuts and b'"item":"2"' in data else None
    with Served(tmp_path, f"{postgres_proxy.url}?lease_seconds=3", replicas=1) as server:
        task = server.run(**{kind: "# Order.\nfor n in '123':\n    caps.shop.order(n)"})
        assert (task["status"], cuts, server.effects) == ("done", [], ["order 1", "order 2", "order 3"])
        assert verify_log(server.log(task["session_id"]), None).ok


def test_a_task_starts_whenever_the_lease_on_its_empty_log_lapses(tmp_path, postgres, monkeypatch, caplog):
    """A server froze just after it made the log. Its lease ends at the worst moment, if there is one."""
    with Served(tmp_path, postgres, replicas=1) as server:
        session_id, resume = server.session(), server.runtime.resume
        lease = server.log(session_id).lease(create=True)
        monkeypatch.setattr(server.runtime, "resume", lambda *a, **k: lease.release() or resume(*a, **k))
        task_id = server.submit("caps.shop.order('once')", session_id=session_id)
        until(lambda: "tried again" in caplog.text or server.get(task_id)["finished_at"])
        lease.release()
        assert (server.wait(task_id)["error"], server.effects) == (None, ["order once"])

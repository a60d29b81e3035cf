import os
import subprocess
import threading
from collections import Counter

import httpx
import pytest
from prometheus_client import REGISTRY
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families
from service.serving import ALICE, CLIENT, Served, until

from coderuntime import Approval
from coderuntime.core.journal.cipher import Secret
from coderuntime.service.routes import metrics as route
from coderuntime.service.tokens import Tokens

SCRAPER = "scraper-0123456789abcdef"


def serve(folder, database=None, **options):
    tokens = Tokens(CLIENT, [("alice", ALICE)], scraper=SCRAPER)
    return Served(folder, database, tokens=tokens, **options)


def get(url, path="/metrics", token=SCRAPER, method="GET", **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.request(method, url + path, headers=headers, trust_env=False, verify=False, timeout=60)


def scrape(url):
    """By name and label, as in `tasks queued`, without the histograms' buckets."""
    families = text_string_to_metric_families(get(url).raise_for_status().text)
    return {
        " ".join([each.name.removeprefix("coderuntime_"), *each.labels.values()]): each.value
        for family in families
        for each in family.samples
        if not each.name.endswith(("_bucket", "_created"))
    }


def counted(served):
    """The counters that have moved, summed over the servers."""
    total = Counter()
    for replica in served.replicas:
        total.update(
            {name: n for name, n in scrape(replica.url).items() if "_total " in name or "_count " in name}
        )
    return dict(+total)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("metrics")) as served:
        yield served


def test_the_queue_is_the_same_on_every_server_and_each_decision_counts_once(tmp_path, new_database):
    with serve(tmp_path, new_database(), staged=True, workers=1) as served:
        staging = served.run("caps.fs.write('a.txt', 'b')")
        task = served.run(
            "caps.shop.order('a')\n"
            "for call in (caps.shop.wipe, caps.shop.refund, caps.shop.refund, caps.shop.pay):\n"
            "    try: call('b')\n"
            "    except Exception: pass"
        )
        busy = [served.block(f"held {n}") for n, _ in enumerate(served.replicas)]
        queued, dropped = served.submit("1 / 0"), served.submit("1")
        for replica in served.replicas:
            now = scrape(replica.url)
            states = ("queued", "running", "waiting_for_approval", "waiting_for_review")
            assert [now[f"tasks {each}"] for each in states] == [2, len(busy), 1, 1]
            assert (now["workers busy"], now["workers idle"], now["store_up"]) == (1, 0, 1)
            ages = [now[f"oldest_task_age_seconds {each}"] for each in states]
            assert ages == sorted(ages) and ages[-1] > 0
        served.cancel(dropped).raise_for_status()
        for gate in served.gates.values():
            gate.set()
        served.decide(task).raise_for_status()
        again = until(lambda: (new := served.wait(task["task_id"]))["pending"] != task["pending"] and new)
        served.runtime.decide(
            task["session_id"], again["pending"][0]["id"], Approval(False, "bob", "", "cli")
        )
        until(lambda: served.get(task["task_id"])["status"] == "done" and served.wait(queued))
        served.alice.post(f"/api/sessions/{staging['session_id']}/discard").raise_for_status()
        expected = {
            "policy_decisions_total allow": 2 + len(busy),
            "policy_decisions_total ask": 2,
            "policy_decisions_total deny": 1,
            "policy_decisions_total invalid": 1,
            "approval_decisions_total approved": 1,
            "approval_decisions_total refused": 1,
            "review_decisions_total discarded": 1,
            "run_duration_seconds_count ok": 2 + len(busy),
            "run_duration_seconds_count error": 1,
            "task_duration_seconds_count done": 2 + len(busy),
            "task_duration_seconds_count failed": 1,
            "task_duration_seconds_count cancelled": 1,
        }
        until(lambda: sum(n for name, n in counted(served).items() if "task_" in name) >= 4 + len(busy))
        assert counted(served) == expected
        assert sum(scrape(each.url)["run_duration_seconds_sum ok"] for each in served.replicas) > 0
        assert not any(n for name, n in scrape(served.url).items() if name.startswith(("tasks", "oldest")))


def test_a_request_that_expires_counts_as_unanswered_in_an_encrypted_log_too(tmp_path):
    secret = b"s" * 32
    runtime = {"approval_seconds": 0.1, "audit_values": "encrypted", "audit_secret": secret}
    with serve(tmp_path, runtime=runtime, secret=Secret.read(secret)) as served:
        served.submit("caps.shop.refund('a')")
        until(lambda: "task_duration_seconds_count failed" in counted(served))
        assert counted(served) == {
            "policy_decisions_total ask": 1,
            "approval_decisions_total unanswered": 1,
            "run_duration_seconds_count error": 1,
            "task_duration_seconds_count failed": 1,
        }


def test_only_the_scrapers_token_opens_the_metrics_and_it_opens_nothing_else(plain):
    assert [get(plain.url, token=each).status_code for each in (None, "guess", CLIENT, ALICE)] == [
        401,
        401,
        403,
        403,
    ]
    assert get(plain.url, "/metrics%0A", token=None).status_code == 401  # Older Starlettes route it.
    for path, methods in get(plain.url, "/openapi.json").json()["paths"].items():
        for method in methods:
            assert get(plain.url, path, method=method).status_code == 403


def test_no_request_adds_a_series_and_none_is_global(plain):
    before = scrape(plain.url)
    plain.run("caps.shop.made_up()", labels={"user": "made_up"})
    until(lambda: scrape(plain.url)["task_duration_seconds_count failed"])
    assert scrape(plain.url).keys() == before.keys()
    assert not [each for each in REGISTRY.collect() if each.name.startswith("coderuntime")]
    response = get(plain.url, Accept="application/openmetrics-text; version=1.0.0")
    assert "openmetrics" in response.headers["Content-Type"]
    assert "coderuntime_tasks" in [
        each.name for each in openmetrics.text_string_to_metric_families(response.text)
    ]


def test_a_store_that_hangs_costs_a_scrape_only_the_stores_figures(plain, monkeypatch):
    database, back, asked = plain.service.store.database, threading.Event(), []
    read = database.read

    def hanging(query, *values):
        asked.append(query)
        back.wait(60)
        return read(query, *values)

    with monkeypatch.context() as patch:
        patch.setattr(database, "read", hanging)
        patch.setattr(route, "_PATIENCE_SECONDS", 0.05)
        scrapes = [scrape(plain.url) for _ in range(2)]
        back.set()
    assert all(
        each["store_up"] == 0 and "tasks queued" not in each and "workers idle" in each for each in scrapes
    )
    assert sum("oldest" in each for each in asked) == 1
    assert until(lambda: scrape(plain.url)["store_up"])


def test_the_counters_outlast_an_outage_of_the_database(tmp_path, postgres_server, postgres):
    with serve(tmp_path, postgres, replicas=1) as served:
        served.run("1")
        until(lambda: counted(served).get("task_duration_seconds_count done"))
        postgres_server.stop()
        try:
            away = scrape(served.url)
        finally:
            postgres_server.start()
        assert (away["store_up"], away["task_duration_seconds_count done"]) == (
            0,
            1,
        ) and "tasks queued" not in away
        assert until(lambda: "tasks queued" in scrape(served.url))


@pytest.mark.skipif("CODERUNTIME_PROMTOOL" not in os.environ, reason="needs promtool, from .ci/tools")
def test_promtool_finds_no_fault(plain):
    command = [os.environ["CODERUNTIME_PROMTOOL"], "check", "metrics"]
    done = subprocess.run(command, input=get(plain.url).text, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")

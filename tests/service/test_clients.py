"""Clients, and approvers with limits, know of nothing but their own."""

import itertools
import re

import pytest
from service.serving import Served, until
from service.tenants import Team, tokens

from coderuntime import ConfigError, Policy
from coderuntime.audit.report import render_report
from coderuntime.service.cursors import Cursors

CANARY = "acme's own words"
WRITE = "caps.fs.write({!r}, 'x')".format
BODIES = {"approvals": {"approved": True}, "commit": {"digest": "0"}, "views": {}}


@pytest.fixture(scope="module")
def team(tmp_path_factory, new_database):
    with Team(tmp_path_factory.mktemp("team"), new_database(), staged=True) as team:
        yield team


@pytest.fixture(scope="module")
def acmes(team):
    """Tasks of one client in each state that a route could tell of."""
    acme = team.of("acme")
    staged = acme.run(f"caps.fs.write('a.html', {CANARY!r})", session_id=acme.session())
    paused = acme.run(f"caps.shop.refund({CANARY!r})")
    running = acme.submit("caps.shop.wait('walk')")
    until(lambda: acme.get(running)["status"] == "running")
    return [staged, paused, acme.get(running)]


def routes(team):
    for path, methods in team.client.get("/openapi.json").json()["paths"].items():
        yield from ((method, path) for method in methods)


def ask(api, method, path, task):
    """The reply, without the ids that were asked for."""
    url = re.sub(r"{(\w+)}", lambda name: task.get(name[1], "0" * 64), path)
    body = next((body for word, body in BODIES.items() if word in path), None)
    reply = api.client.request(method, url, json=body, params={"path": "a.html", "wait": 60}, timeout=30)
    headers = {name: value for name, value in reply.headers.items() if name != "date"}
    return reply.status_code, headers, re.sub(f"{task['task_id']}|{task['session_id']}", "ID", reply.text)


@pytest.mark.parametrize("stranger", ["zeta", "zoe", "client"])
def test_every_route_answers_for_anothers_task_as_for_none(team, acmes, stranger):
    api, refused = team.of(stranger), set()
    walked = [each for each in routes(team) if re.search("{(task|session)_id}", each[1])]
    for (method, path), task in itertools.product(walked, acmes):
        ids = {name: task[name] for name in ("task_id", "session_id")}
        request = {"request_id": task["pending"][0]["id"]} if task["pending"] else {}
        answer = ask(api, method, path, ids | request)
        assert answer == ask(api, method, path, {name: "9" * len(id) for name, id in ids.items()}), path
        if answer[0] != 404:
            assert answer[0] == 403, path
            refused.add(path)
    assert len(walked) > 15 > 5 > len(refused)
    assert [team.of("ann").get(each["task_id"]) for each in acmes] == acmes and team.effects == []


@pytest.mark.parametrize("stranger", ["zeta", "zoe", "client"])
def test_no_list_count_or_body_reaches_anothers_task(team, acmes, stranger):
    client, (staged, paused, _) = team.of(stranger).client, acmes
    for path in (path for method, path in routes(team) if method == "get" and "{" not in path):
        for query in ({}, {"waiting": True}, {"session_id": staged["session_id"]}):
            assert not re.search(
                "|".join(["acme", *(each["task_id"] for each in acmes)]), client.get(path, params=query).text
            )
    assert client.get("/api/tasks?waiting=true").json()["total"] == 0
    assert [client.get("/api/health").json()[status] for status in ("running", "paused")] == [0, 0]
    if stranger == "zoe":
        answer = {"task_id": paused["task_id"], "request_id": paused["pending"][0]["id"], "approved": True}
        assert client.post("/api/approvals", json={"answers": [answer]}).json()["results"][0]["status"] == 404
    else:
        theirs, none = (
            client.post("/api/tasks", json={"code": "1", "session_id": id})
            for id in (staged["session_id"], "x")
        )
        assert (theirs.status_code, theirs.text) == (422, none.text)
    assert team.of("acme").get(paused["task_id"]) == paused


@pytest.mark.parametrize("name", ["acme", "ann", "alice"])
def test_the_client_and_its_approvers_see_and_count_its_tasks(team, acmes, name):
    client = team.of(name).client
    waiting = client.get("/api/tasks?waiting=true").json()
    assert [each["task_id"] for each in waiting["tasks"]] == [each["task_id"] for each in acmes[1::-1]]
    assert (waiting["total"], client.get("/api/health").json()["paused"]) == (2, 1)
    assert client.get("/api/me").json()["labels"] == ({"client": ["acme"]} if name == "ann" else {})


@pytest.mark.parametrize(("path", "body"), [("/api/tasks", {"code": "1"}), ("/api/sessions", {})])
def test_each_client_has_its_own_idempotency_keys(team, path, body):
    def post(name, key="k", **more):
        return team.of(name).client.post(path, json=body | more, headers={"Idempotency-Key": key})

    first = [post(name).json() for name in ("acme", "client")]
    assert post("zeta", timezone="UTC").status_code == 201
    assert first[0] != first[1] and [post(name).json() for name in ("acme", "client")] == first
    assert post("acme", timezone="UTC").status_code == 409


def test_a_cursor_pages_on_any_server_and_does_not_count_the_tasks_of_others(team):
    zeta = team.of("zeta")
    ids = [zeta.submit("1") for _ in range(3)]
    listed, cursors = [], []
    for _ in range(2):
        page = zeta.client.get(
            "/api/tasks", params={"limit": 1} | ({"cursor": cursors[-1]} if cursors else {})
        ).json()
        listed.append(page["tasks"][0]["task_id"]), cursors.append(page["next_cursor"])
    assert listed == ids[:0:-1] and abs(cursors[0] - cursors[1]) > 1000
    shuffle = Cursors(b"key")
    assert all(shuffle.place(shuffle.cursor(n)) == n and shuffle.cursor(n) < 2**53 for n in (0, 1, 2**40))


RULES = [
    {"decision": "allow", "calls": "shop.wipe", "labels": {"client": "acme"}},
    {"decision": "allow", "calls": "fs.*", "resources": "${labels.client}/**"},
    {"decision": "allow", "calls": "shop.order", "max_calls": 1, "per": "labels.client"},
    {"decision": "allow", "calls": "shop.wait", "labels": {"client": ["acme", "zeta"]}, "id": "for both"},
    {"decision": "ask", "calls": "shop.refund", "labels": {"client": ["acme", "zeta"]}},
]


@pytest.fixture(scope="module")
def ruled(tmp_path_factory):
    with Team(tmp_path_factory.mktemp("ruled"), policy=Policy(rules=RULES), allow_labels=["client"]) as team:
        yield team


def test_a_policy_gives_each_client_its_own_rights_folder_and_budget(ruled):
    for code, allowed in [
        ("caps.shop.wipe('all')", ["acme"]),
        (WRITE("zeta/x"), ["zeta"]),
        ("caps.shop.order('tea')", ["acme", "zeta"]),
        ("caps.shop.order('more')", []),
    ]:
        done = [name for name in ("client", "acme", "zeta") if ruled.of(name).run(code)["status"] == "done"]
        assert done == allowed, code
    assert ruled.effects == ["wipe all", "order tea", "order tea"]


def test_no_request_sets_the_clients_label_whatever_is_allowed(ruled):
    before, claim = list(ruled.effects), {"labels": {"client": "acme"}}
    for path, body in (("/api/tasks", {"code": "caps.shop.wipe('x')"}), ("/api/sessions", {})):
        assert ruled.of("zeta").client.post(path, json=body | claim).status_code == 422
    single = ruled.run("caps.shop.wipe('x')", **claim)
    assert (single["labels"], single["result"]["error"]["kind"]) == ({"requested_client": "acme"}, "denied")
    assert ruled.effects == before


@pytest.mark.parametrize("name", ["Client", "client ", "cli\u200bent", "\uff43lient", "cli\xe9nt"])
def test_no_request_sets_a_label_that_reads_like_the_clients(ruled, name):
    body = {"labels": {name: "acme", "client_id": "7"}}
    assert ruled.of("zeta").client.post("/api/sessions", json=body).status_code == 422
    single = ruled.client.post("/api/sessions", json=body).json()
    assert single["labels"] == {"requested_client": "acme", "client_id": "7"}


def test_a_client_is_told_of_no_rule_that_is_for_another(ruled):
    zeta = ruled.of("zeta")
    task = zeta.run("caps.shop.refund('x')")
    ruled.decide(task, approved=False)  # A resumed session logs the policy again.
    resumed, refused = zeta.wait(task["task_id"]), zeta.run("caps.shop.wipe('x')")
    assert "Allowed: shop.order" in refused["result"]["error"]["message"]
    for path in (f"/api/tasks/{each['task_id']}" for each in (resumed, refused)):
        view = zeta.client.post(f"{path}/views", json={}).json()["url"]
        reports = [zeta.client.get(each).text for each in (view, f"{path}/report")]
        told = [zeta.client.get(path + end).text for end in ("", "/events", "/history")]
        assert all("for both" in each for each in reports) and "acme" not in repr(reports + told)
    assert "acme" in render_report(ruled.log(refused["session_id"]))


def test_a_label_that_the_single_token_once_chose_is_kept_and_grants_nothing(tmp_path):
    with Served(tmp_path, model=False, staged=True) as before:
        own, posing = (before.session(labels={"client": name}) for name in ("web", "acme"))
        before.run(WRITE("acme/x"), session_id=posing)
        old = before.run("caps.shop.refund('x')", labels={"client": "acme"})
        assert old["labels"] == {"client": "acme"}
    with Team(tmp_path, staged=True) as team:
        seen = [
            team.of(name).client.get(f"/api/tasks/{old['task_id']}").status_code
            for name in ("client", "acme", "ann")
        ]
        assert seen == [200, 404, 404]
        assert team.run("1", session_id=own)["status"] == "done"
        assert "a request set it" in team.run("1", session_id=posing)["error"]
        seen = {"digest": team.client.get(f"/api/sessions/{posing}/changes").json()["digest"]}
        assert "a request set it" in team.alice.post(f"/api/sessions/{posing}/commit", json=seen).text
        assert team.client.post(f"/api/sessions/{posing}/discard").is_success
    with Team(tmp_path, policy=Policy(rules=RULES), tokens=tokens((), {}), allow_labels=["client"]) as team:
        assert "a request set it" in team.run(WRITE("web/x"), session_id=own)["error"]
        assert not (team.root / "web").exists()


def test_a_request_chooses_its_approver_only_by_a_label_that_is_left_to_requests(tmp_path):
    with Team(tmp_path) as before:
        chosen = before.of("acme").session(labels={"site": "eu", "desk": "tax"})
    limits = {"ann": "ann[client=acme desk=tax desk='pay roll']", "zoe": "zoe[site=eu]"}
    with Team(
        tmp_path, tokens=tokens(approvers=limits), labels={"site": "eu"}, allow_labels=["desk"]
    ) as team:

        def seen_by(id):
            return [name for name in limits if team.of(name).client.get(f"/api/sessions/{id}").is_success]

        assert seen_by(chosen) == ["ann"]
        assert seen_by(team.of("acme").session(labels={"desk": "pay roll"})) == ["ann", "zoe"]
        assert seen_by(team.of("acme").session()) == ["zoe"]
        assert seen_by(team.of("zeta").session(labels={"desk": "tax"})) == ["zoe"]
        task = team.of("acme").run("caps.shop.refund('x')", labels={"desk": "tax"})
        path = f"/api/tasks/{task['task_id']}/approvals/{task['pending'][0]['id']}"
        assert team.of("ann").client.post(path, json={"approved": True}).is_success
        assert team.of("acme").wait(task["task_id"])["status"] == "done"


@pytest.mark.parametrize("limit", ["desk=tax", "client=acmee", "site=us"])
def test_a_server_refuses_an_approvers_limit_that_it_could_not_enforce(team, limit):
    from coderuntime.service.service import Service, ServiceOptions

    options = ServiceOptions(tokens=tokens(approvers={"ann": f"ann[{limit}]"}), labels={"site": "eu"})
    with pytest.raises(ConfigError, match=f"ann is limited to {limit}"):
        Service(team.runtime, None, options)


def test_a_client_with_many_idle_sessions_pushes_out_only_its_own(tmp_path):
    with Team(tmp_path, idle_sessions=2) as team:
        acme, zeta = team.of("acme"), team.of("zeta")
        zeta.run("p = caps.shop.password()", session_id=(unreplayable := zeta.session()))
        tasks = [acme.run("1", session_id=acme.session()) for _ in range(3)]
        assert [bool(team.records(each, "session.end")) for each in tasks] == [True, True, False]
        assert zeta.run("len(p)", session_id=unreplayable)["result"]["value"] == 21


def test_what_waits_for_an_approver_counts_towards_a_clients_limit(tmp_path, new_database):
    with Team(tmp_path, new_database(), staged=True, max_queue=2) as team:
        acme = team.of("acme")
        paused, _ = acme.run("caps.shop.refund('x')"), acme.run(WRITE("a"))
        refused = acme.client.post("/api/tasks", json={"code": "1"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert "2 of them wait for an approver" in refused.text
        assert team.of("zeta").run("1")["status"] == "done"
        acme.cancel(paused["task_id"])
        assert acme.run("1")["status"] == "done"


def test_the_single_token_alone_is_limited_only_in_its_queue(tmp_path):
    with Served(tmp_path, model=False, max_queue=1) as server:
        assert [server.run(code)["status"] for code in ("caps.shop.refund('x')", "1")] == ["paused", "done"]


def test_a_full_queue_refuses_its_own_client_only_and_a_removed_clients_work_waits(tmp_path):
    with Team(tmp_path, workers=2, max_queue=2) as team:
        acme, zeta = team.of("acme"), team.of("zeta")
        long = acme.submit("caps.shop.wait('long')")
        until(lambda: acme.get(long)["status"] == "running")
        queued = [acme.submit(f"caps.shop.order('{n}')") for n in range(2)]
        refused = acme.client.post("/api/tasks", json={"code": "1"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert zeta.run("caps.shop.order('zeta')")["status"] == "done" and team.effects == ["order zeta"]
        team.service._scheduler.close(0)
    with Team(tmp_path, tokens=tokens(["zeta"], {}), max_queue=2) as team:
        assert team.of("acme").client.get("/api/me").status_code == 401
        assert team.of("zeta").run("1")["status"] == "done" and team.effects == []
        assert team.of("alice").cancel(queued[0]).json()["status"] == "cancelled"
    with Team(tmp_path) as team:
        team.gate("long").set()
        assert team.of("acme").wait(queued[1])["status"] == "done" and team.effects == ["order 1"]
